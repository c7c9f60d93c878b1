"""Tools on MCP servers. Only `client` and `transports` import the SDK, in a server's own thread."""
