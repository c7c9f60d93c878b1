"""A simulated phone, for trying and testing an agent without a carrier."""

from bridge.testing.link import CallFailed
from bridge.testing.phone import Phone

__all__ = ["CallFailed", "Phone"]
