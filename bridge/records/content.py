"""Bounds and cleans the values that callers, models and tools supply, before they are stored."""

import json
import re
from typing import Any

MAX_VALUE_CHARS = 16_000
_MAX_DEPTH = 20
_MASK = "•"
_SHORTEST_SECRET = 3  # a menu choice would mask every 1 and 2 that is spoken afterwards
_MATCHING_DIGITS = 4  # so many digits in a row are seldom the same by chance
_REMEMBERED_DIGITS = 1000
_NO_SEPARATORS = str.maketrans("", "", " ,.-")
_MASKED = str.maketrans(dict.fromkeys("0123456789", _MASK))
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

    __slots__ = ("_digits", "_secrets")

    def __init__(self) -> None:
        self._digits = ""  # all entries as one, since a slow typist's number comes as several
        self._secrets: set[str] = set()

    def add(self, keys: str) -> str:
        """Remember them, and return them masked."""
        entry = re.sub(r"\D", "", keys)
        self._digits = (self._digits + entry)[-_REMEMBERED_DIGITS:]
        self._secrets.update(_parts(self._digits, _MATCHING_DIGITS))
        if len(entry) == _SHORTEST_SECRET:
            self._secrets.add(entry)
        return re.sub(r"[^*#]", _MASK, keys)

    def hide(self, value: Any) -> Any:
        if not self._digits:
            return value
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        masked = _DIGIT_RUN.sub(self._mask, text := str(value))
        return value if masked == text else masked

    def _mask(self, run: re.Match[str]) -> str:
        digits = run[0].translate(_NO_SEPARATORS)
        parts = _parts(digits, _SHORTEST_SECRET) + _parts(digits, _MATCHING_DIGITS)
        is_keyed = digits in self._digits or not self._secrets.isdisjoint(parts)
        return run[0].translate(_MASKED) if is_keyed else run[0]


def _parts(digits: str, size: int) -> list[str]:
    return [digits[at : at + size] for at in range(len(digits) - size + 1)]
