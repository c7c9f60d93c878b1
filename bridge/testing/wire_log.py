"""A model's wire messages, in a form that can go into a public bug report.

A string is kept only if its field is known to describe something. So audio and secrets stay out
under any name and in any encoding, in fields that no adapter knows too.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from bridge.call.call import Call
from bridge.call.events import CallEvent
from bridge.wire.websocket import Closure

_HIDDEN = "<hidden>"
_MAX_MESSAGES = 20_000
_MAX_TEXT_CHARS = 1000
_MAX_DEPTH = 20
_MAX_KINDS = 5
_MAX_NUMBERS = 4  # a longer list may be samples
_MIN_QUOTED_CHARS = 4  # a shorter secret would be found in every word

_DESCRIPTIVE_FIELD = re.compile(
    r"(type|object|status|role|code|param|reason|error|message|description|model|name|voice"
    r"|format|encoding|codec|modality|modalities|language|text|transcript|content|instructions"
    r"|arguments|output|choice|behavior|scheduling|eagerness|provider)$",
    re.IGNORECASE,
)
_ID_OR_SECRET_FIELD = re.compile(
    r"(id|ids|handle|token|key|secret|password|signature|authorization|credentials?|cookie"
    r"|headers)$",
    re.IGNORECASE,
)
# In a text that is kept: anything encoded or random, a labelled secret, and a URL.
_OPAQUE = re.compile(
    r"""[\w+/=.-]*[A-Za-z0-9+/=]{16}[\w+/=.-]*
    | (?=[\w-]*[A-Z])(?=[\w-]*[a-z])(?=[\w-]*[0-9])[\w-]{20,}
    | (?i:(key|token|secret|password|handle)["']?\s*[:=]|bearer)\s*\S+
    | \w+://\S+
    | ([-0-9.]+,\s*){8,}""",
    re.VERBOSE | re.ASCII,
)


@dataclass
class _Message:
    at_s: float
    direction: str
    frame: str
    size: int
    body: Any  # with its ids replaced and its other strings hidden; `lines` scrubs the rest
    times: int = 1
    skipped: str = ""  # why the adapter could not use it


class WireLog:
    """The `Wiretap` of one call, and its observer. Equal messages in a row become one entry."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._aliases = {form: _HIDDEN for each in secrets for form in (each, quote(each, safe=""))}
        self._messages: list[_Message] = []
        self._began_at = time.monotonic()
        self._skipped: Counter[tuple[str, str]] = Counter()  # the call's own
        self.received_count = 0

    def observe(self, call: Call, event: CallEvent) -> None:
        self._skipped = call.skipped

    def on_sent(self, message: bytes, *, is_text: bool) -> None:
        self._add_frame("sent", message, is_text)

    @contextmanager
    def receiving(self, message: bytes, *, is_text: bool) -> Iterator[None]:
        self.received_count += 1
        entry, before = self._add_frame("received", message, is_text), self._skipped.copy()
        yield
        for _, why in self._skipped - before:
            entry.skipped = why

    def on_closed(self, closure: Closure) -> None:
        self._add("closed", "close", 0, vars(closure))

    def lines(self) -> Iterator[dict[str, Any]]:
        for each in self._messages:
            line = {"at_s": each.at_s, "direction": each.direction, "frame": each.frame}
            line |= {"bytes": each.size, "times": each.times}
            line |= {"skipped": each.skipped} if each.skipped else {}
            yield line | {"message": self._scrubbed(each.body)}

    def skipped_kinds(self) -> list[str]:
        """The first few: each message's type or, on a wire that has none, its fields."""
        kinds: dict[str, None] = {}
        for each in self._messages:
            if each.skipped and len(kinds) < _MAX_KINDS:
                body = self._scrubbed(each.body) or {}
                kind = body.get("type") or "+".join(body) or f"a {each.frame} frame"
                kinds[json.dumps(kind)[1:-1]] = None
        return list(kinds)

    def scrub(self, text: str) -> str:
        """Replace the secrets and ids seen in any message, and hide whatever looks like one."""
        for value, alias in sorted(self._aliases.items(), key=lambda pair: -len(pair[0])):
            if len(value) >= _MIN_QUOTED_CHARS:
                text = text.replace(value, alias)
        return _OPAQUE.sub(_HIDDEN, text[:_MAX_TEXT_CHARS])

    def _add_frame(self, direction: str, message: bytes, is_text: bool) -> _Message:
        try:
            parsed = json.loads(message.decode())
        except ValueError, RecursionError:
            parsed = None
        body = self._redacted(parsed) if isinstance(parsed, dict) else None
        return self._add(direction, "text" if is_text else "binary", len(message), body)

    def _add(self, direction: str, frame: str, size: int, body: Any) -> _Message:
        last = self._messages[-1] if self._messages else None
        if last and (last.direction, last.frame, last.body) == (direction, frame, body):
            last.times, last.size = last.times + 1, last.size + size
            return last
        entry = _Message(round(time.monotonic() - self._began_at, 3), direction, frame, size, body)
        if len(self._messages) < _MAX_MESSAGES:
            self._messages.append(entry)
        return entry

    def _redacted(self, value: Any, key: str = "", depth: int = 0, is_secret: bool = False) -> Any:
        is_secret = is_secret or bool(_ID_OR_SECRET_FIELD.search(key))
        match value:
            case _ if depth > _MAX_DEPTH or key == "event_id":
                return _HIDDEN
            case dict():
                return {k: self._redacted(v, k, depth + 1, is_secret) for k, v in value.items()}
            case list() if _count_numbers(value) > _MAX_NUMBERS:
                return _HIDDEN
            case list():
                return [self._redacted(each, key, depth + 1, is_secret) for each in value]
            case None | bool() | "":
                return value
            case _ if is_secret:
                return self._aliases.setdefault(str(value), f"<id {len(self._aliases)}>")
            case str() if not _DESCRIPTIVE_FIELD.search(key):
                return _HIDDEN
        return value

    def _scrubbed(self, value: Any) -> Any:
        match value:
            case dict():
                return {self._scrubbed_key(k): self._scrubbed(v) for k, v in value.items()}
            case list():
                return [self._scrubbed(each) for each in value]
            case str():
                return self.scrub(value)
        return value

    def _scrubbed_key(self, key: str) -> str:
        """A name in camel case is long enough to pass for something encoded."""
        is_name = re.fullmatch(r"[a-z]{2,15}([A-Z][a-z]{1,15})+", key) and key not in self._aliases
        return key if is_name else self.scrub(key)


def _count_numbers(values: list[Any]) -> int:
    """A list in a list counts as one, since it may be a sample of each channel."""
    return sum(isinstance(each, int | float | list) for each in values)
