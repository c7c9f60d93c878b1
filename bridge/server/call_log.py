"""Writes a call's events to the log: ids, timings and codes, and never what was said."""

import dataclasses
import re
from functools import cache
from logging import DEBUG, INFO, WARNING

from bridge.call import events
from bridge.call.call import Call
from bridge.legs.model import Notice, Usage
from bridge.logs import masked

_UNLOGGED = (events.Said, events.CallClosed)
_LEVELS = {
    Usage: DEBUG,
    events.Paused: DEBUG,
    events.Answered: DEBUG,
    events.ModelFailed: WARNING,
    events.Underrun: DEBUG,
    Notice: WARNING,
}


@cache
def _shape(kind: type) -> tuple[str, tuple[str, ...]]:
    name = re.sub(r"(?<!^)(?=[A-Z])", " ", kind.__name__).lower()
    return name, tuple(field.name for field in dataclasses.fields(kind) if field.repr)


def log_event(call: Call, event: events.CallEvent) -> None:
    kind: type = type(event)
    level = INFO if isinstance(event, Notice) and event.routine else _LEVELS.get(kind, INFO)
    if kind in _UNLOGGED or not call.log.is_enabled_for(level):
        return
    name, keys = _shape(kind)
    fields = {key: _plain(value) for key in keys if (value := getattr(event, key)) != ""}
    if isinstance(event, events.CallStarted):
        facts = call.facts
        fields = {"carrier": facts.carrier, "carrier_call_id": facts.carrier_call_id}
        fields |= {"agent": facts.agent, "from": masked(facts.from_number)}
        fields |= {"to": masked(facts.to_number)}
        if re.search(r"[@+]", facts.carrier_call_id):  # a SIP Call-ID can hold a number
            del fields["carrier_call_id"]
    elif isinstance(event, events.CallEnded):
        fields |= {what: count for what, count in vars(call.usage).items() if count}
        fields |= {f"skipped_{leg}_{why}": count for (leg, why), count in call.skipped.items()}
    call.log.log(level, name, **fields)


def _plain(value: object) -> object:
    return value if value is None or type(value) in (int, float, bool) else str(value)
