"""The Realtime protocol, of which OpenAI, Azure, xAI and our own models each speak a dialect."""
