"""Plivo: its XML, Audio Streams and REST API."""
