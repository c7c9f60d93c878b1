"""The aiohttp app: routes, health, metrics and the API."""

from bridge.server.service import Service, StartError

__all__ = ["Service", "StartError"]
