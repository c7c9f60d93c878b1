"""Runs an agent's declared tools: HTTP endpoints and Python functions."""

from bridge.legs.tools import ToolError

__all__ = ["ToolError"]
