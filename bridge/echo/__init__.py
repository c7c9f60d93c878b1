"""The embedded model: a small server of the Realtime protocol, and a mind that repeats you."""
