"""OpenAI Realtime, Azure, and servers that are compatible with them."""
