"""Makes what callers, models and tools said fit to be stored."""

import json
import re
from typing import Any

MAX_VALUE_CHARS = 16_000
_MAX_DEPTH = 20
_MASK = "•"
_SHORTEST_SECRET = 3  # a menu choice would mask every 1 and 2 that is spoken afterwards
_REMEMBERED_ENTRIES = 32
_DIGIT_RUN = re.compile(r"[0-9](?:[ ,.-]{0,2}[0-9]){2,}")


def storable(value: Any) -> Any:
    """Bounded JSON, free of the broken Unicode and the NaN that one bad value could carry."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        text = text.encode(errors="replace").decode()
        if len(text) > MAX_VALUE_CHARS:
            return text[:MAX_VALUE_CHARS] + "…"
        return _shallow(json.loads(text, parse_constant=str), _MAX_DEPTH)
    except (ValueError, RecursionError):
        return "…"


def _shallow(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return {key: _shallow(each, depth - 1) for key, each in value.items()} if depth else "…"
    if isinstance(value, list):
        return [_shallow(each, depth - 1) for each in value] if depth else "…"
    return str(value) if isinstance(value, int) and value.bit_length() > 63 else value


class KeyedDigits:
    """Masks what the caller keyed in, also where the model repeats it or hands it to a tool."""

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: tuple[str, ...] = ()

    def add(self, keys: str) -> str:
        """Remember them, and return them masked."""
        self._entries = (*self._entries, re.sub(r"\D", "", keys))[-_REMEMBERED_ENTRIES:]
        return re.sub(r"[^*#]", _MASK, keys)

    def hide(self, value: Any) -> Any:
        if not self._entries:
            return value
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        masked = _DIGIT_RUN.sub(self._mask, text := str(value))
        return value if masked == text else masked

    def _mask(self, run: re.Match[str]) -> str:
        digits = re.sub(r"\D", "", run[0])
        secrets = (entry for entry in self._entries if len(entry) >= _SHORTEST_SECRET)
        # A slow typist's number comes as several entries, hence the join.
        keyed = digits in "".join(self._entries) or any(entry in digits for entry in secrets)
        return re.sub(r"\d", _MASK, run[0]) if keyed else run[0]
