"""Keeps a side effect from being done twice by accident, and tells the model when it would be."""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from msgspec import structs

from bridge.call.past import SideEffect
from bridge.legs.ticket import Ticket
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


class Repeats:
    """Remembers the side effects of one phone call."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._effects: dict[str, SideEffect] = {}
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by digest
        self._latest: list[dict[str, Any]] = []
        self._count = 0

    def effect_of(self, name: str, arguments: dict[str, Any]) -> SideEffect:
        """Hold its lock while running it."""
        # Some providers send 2 as 2.0. A digest, because the arguments may hold private digits.
        plain = json.loads(json.dumps(arguments), parse_float=_whole_if_it_is)
        digest = hashlib.sha256(json.dumps([name, plain], sort_keys=True).encode()).hexdigest()
        effect = self._effects.pop(digest, None) or SideEffect(digest, name)
        self._effects[digest] = effect
        if len(self._effects) > _MAX_REMEMBERED:
            self.locks.pop(self._effects.pop(next(iter(self._effects))).digest, None)
        return effect

    def idempotency_key(self, effect: SideEffect) -> str:
        """It changes only after a success, in case an attempt that seemed to fail did get through.

        A process that takes the call back gets the same key, even if it has no record.
        """
        return self._ticket.key_for(f"tool {effect.digest} {effect.successes}")[:16].hex()

    def on_success(self, effect: SideEffect, arguments: dict[str, Any], output: Any) -> None:
        """`arguments` and `output` are as the model may see them."""
        self._count += 1
        done = {"arguments": _shortened(arguments), "result": _shortened(output)}
        effect.last_success, effect.number = {"tool": effect.tool, **done}, self._count
        effect.successes += 1
        self._latest = [*self._latest, effect.last_success][-_MAX_TOLD:]

    def refusal(self, effect: SideEffect) -> dict[str, Any]:
        """What the model is told in place of a result."""
        if effect.is_in_doubt:
            return {
                "not_run": "This was begun just before the line dropped, and may have taken "
                f"effect. If you find that it has not, call it with {DO_AGAIN}: true."
            }
        since = self._count - effect.number
        return {
            "not_run": "This was done earlier in this call, and has not been done again. If the "
            f"caller wants it once more, or it was undone since, call it with {DO_AGAIN}: true.",
            "earlier_result": effect.last_success and effect.last_success["result"],
            "side_effects_since": self._latest[-since:] if since else [],
        }

    def checkpoint(self, *, with_content: bool) -> list[SideEffect]:
        """Only the latest keep their arguments and results."""
        kept_after = self._count - (_MAX_TOLD if with_content else 0)
        return [
            structs.replace(x, last_success=x.last_success if x.number > kept_after else None)
            for x in self._effects.values()
        ]

    def restore(self, effects: Iterable[SideEffect]) -> None:
        for effect in sorted(effects, key=lambda each: each.number):
            self._effects[effect.digest], self._count = structs.replace(effect), effect.number
            if effect.last_success:
                self._latest.append(effect.last_success)


def _whole_if_it_is(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _shortened(value: Any) -> Any:
    text = json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _MAX_KEPT_CHARS else f"{text[:_MAX_KEPT_CHARS]}…"
