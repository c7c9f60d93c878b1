"""Keeps a side effect from being done twice by accident, and tells the model when it would be."""

import asyncio
import hashlib
import json
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.legs.tools import DO_AGAIN, ToolSpec

_MAX_REMEMBERED = 1000
_MAX_TOLD = 20  # side effects since the earlier call
_MAX_KEPT_CHARS = 2000  # of each result, and of each call's arguments
_DO_AGAIN_SCHEMA = {
    "type": "boolean",
    "description": "Leave it out, unless you were told that this was done already and the caller "
    "wants it done once more.",
}


def with_do_again(spec: ToolSpec) -> ToolSpec:
    if not spec.side_effects:
        return spec
    properties = {**spec.parameters.get("properties", {}), DO_AGAIN: _DO_AGAIN_SCHEMA}
    return replace(spec, parameters={**spec.parameters, "properties": properties})


@dataclass(eq=False)
class Work:
    """All the calls of one tool with equal arguments. Hold the lock while running one."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # It changes only after a success, in case an attempt that seemed to fail did get through.
    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_success: dict[str, Any] | None = None
    number: int = 0  # of that success, among all of the call's


class Repeats:
    """Remembers the side effects of one phone call."""

    def __init__(self) -> None:
        self._work: dict[bytes, Work] = {}
        self._latest: list[dict[str, Any]] = []
        self._count = 0

    def work_of(self, name: str, arguments: dict[str, Any]) -> Work:
        # Some providers send 2 as 2.0. A digest, because the arguments may hold private digits.
        plain = json.loads(json.dumps(arguments), parse_float=_whole_if_it_is)
        key = hashlib.sha256(json.dumps([name, plain], sort_keys=True).encode()).digest()
        self._work[key] = work = self._work.pop(key, None) or Work()
        if len(self._work) > _MAX_REMEMBERED:
            del self._work[next(iter(self._work))]
        return work

    def on_success(self, work: Work, name: str, arguments: dict[str, Any], output: Any) -> None:
        """`arguments` and `output` are as the model may see them."""
        self._count += 1
        done = {"tool": name, "arguments": _shortened(arguments), "result": _shortened(output)}
        work.last_success, work.number, work.idempotency_key = done, self._count, uuid.uuid4().hex
        self._latest = [*self._latest, done][-_MAX_TOLD:]

    def refusal(self, work: Work) -> dict[str, Any]:
        """What the model is told in place of a result."""
        assert work.last_success is not None
        since = self._count - work.number
        return {
            "not_run": "This was done earlier in this call, and has not been done again. If the "
            f"caller wants it once more, or it was undone since, call it with {DO_AGAIN}: true.",
            "earlier_result": work.last_success["result"],
            "side_effects_since": self._latest[-since:] if since else [],
        }


def _whole_if_it_is(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _shortened(value: Any) -> Any:
    text = json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _MAX_KEPT_CHARS else f"{text[:_MAX_KEPT_CHARS]}…"
