"""Runs an agent's declared tools: HTTP endpoints and Python functions."""
