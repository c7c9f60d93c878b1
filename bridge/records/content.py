"""Bounds and cleans the values that callers, models and tools supply, before they are stored."""

import json
import re
from typing import Any

MAX_VALUE_CHARS = 16_000
_MAX_DEPTH = 20
_LAST_NUMBER = re.compile(r"\d[\d .,-]{0,60}\Z")


def storable(value: Any) -> Any:
    """Bounded JSON, free of the broken Unicode and the NaN that one bad value could carry."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        text = text.encode(errors="replace").decode()
        if len(text) > MAX_VALUE_CHARS:
            # Drop a number that the cut splits: part of a card would escape masking.
            return _LAST_NUMBER.sub("", text[:MAX_VALUE_CHARS]) + "…"
        return _shallow(json.loads(text, parse_constant=str), _MAX_DEPTH)
    except ValueError, RecursionError:
        return "…"


def _shallow(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return {key: _shallow(each, depth - 1) for key, each in value.items()} if depth else "…"
    if isinstance(value, list):
        return [_shallow(each, depth - 1) for each in value] if depth else "…"
    return str(value) if isinstance(value, int) and value.bit_length() > 63 else value
