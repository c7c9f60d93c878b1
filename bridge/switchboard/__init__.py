"""All the calls of this process: admission, routing, tokens, models, dialling. Knows no HTTP."""

from bridge.switchboard.switchboard import Switchboard

__all__ = ["Switchboard"]
