"""Runs an agent's declared tools: HTTP endpoints, Python functions and those of MCP servers."""

from bridge.legs.tools import ToolError

__all__ = ["ToolError"]
