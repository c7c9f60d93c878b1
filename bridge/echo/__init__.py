"""The embedded model: a small Realtime server, and a responder that repeats the caller."""
