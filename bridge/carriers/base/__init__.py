"""What all carriers build on: settings, lines on a WebSocket, REST requests and transfers."""
