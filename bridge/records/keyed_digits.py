"""What the caller keyed in, and where it turns up again."""

import re

MASK = "•"
SHORTEST_PIN = 4  # so many single keys in a row are no menu choices
_SHORTEST_SECRET = 3  # a menu choice would mask every 1 and 2 that is spoken afterwards
_MATCHING_DIGITS = 4  # so many digits in a row are seldom the same by chance
_REMEMBERED_DIGITS = 1000
_NO_SEPARATORS = str.maketrans("", "", " ,.-")
_MASKED = str.maketrans(dict.fromkeys("0123456789", MASK))
_DIGIT_RUN = re.compile(r"[0-9](?:[ ,.-]{0,2}[0-9]){2,}")


class KeyedDigits:
    """Masks what the caller keyed in, also where the model repeats it or hands it to a tool."""

    __slots__ = ("_digits", "_secrets")

    def __init__(self) -> None:
        self._digits = ""  # all entries as one, since a slow typist's number comes as several
        self._secrets: set[str] = set()

    @property
    def digits(self) -> str:
        return self._digits

    def add(self, keys: str) -> str:
        """Remember them, and return them masked."""
        entry = re.sub(r"\D", "", keys)
        self._digits = (self._digits + entry)[-_REMEMBERED_DIGITS:]
        self._secrets.update(_parts(self._digits, _MATCHING_DIGITS))
        if len(entry) == _SHORTEST_SECRET:
            self._secrets.add(entry)
        return re.sub(r"[^*#]", MASK, keys)

    def hide(self, text: str) -> str:
        """The text keeps its length."""
        return _DIGIT_RUN.sub(self._mask, text) if self._digits else text

    def _mask(self, run: re.Match[str]) -> str:
        digits = run[0].translate(_NO_SEPARATORS)
        parts = _parts(digits, _SHORTEST_SECRET) + _parts(digits, _MATCHING_DIGITS)
        is_keyed = digits in self._digits or not self._secrets.isdisjoint(parts)
        return run[0].translate(_MASKED) if is_keyed else run[0]


def _parts(digits: str, size: int) -> list[str]:
    return [digits[at : at + size] for at in range(len(digits) - size + 1)]
