"""Each rule reads the state and returns messages. None knows `Call`, or another rule."""
