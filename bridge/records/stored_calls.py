"""What searches and totals need to know of a call, from its stored rows."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from bridge.records import search
from bridge.records.schema import calls, entries
from bridge.records.worker import throttled

_CALLS_AT_ONCE = 200

_IDS: sa.BindParameter[str] = sa.bindparam("ids", expanding=True)
_ENTRIES = sa.select(entries.c.call_id, entries.c.kind, entries.c.data)
_ENTRIES = _ENTRIES.where(entries.c.call_id.in_(_IDS))
_EVENTS = _ENTRIES.where(entries.c.kind == "event")
_COLUMNS = (
    "serial",
    "id",
    "started_us",
    "agent",
    "state",
    "end_reason",
    "facts",
    "summary",
    "review",
)
_CALLS = sa.select(*(calls.c[name] for name in _COLUMNS))


class _Facts(Struct):
    caller: str = msgspec.field(name="from")
    to: str


class _Message(Struct):
    at_s: float
    name: Any
    number: Any
    message: Any


class _Summary(Struct):
    carrier_call_id: str = ""
    duration_s: float = 0
    end_detail: Any = ""
    barge_ins: int = 0
    cost_usd: float | None = None
    agents: list[str] = []
    messages: list[_Message] = []


class _Review(Struct):
    summary: str | None = None
    outcome: dict[str, Any] | None = None


class _Line(Struct):
    speaker: str
    starts_s: float
    text: str | None


class _Event(Struct):
    type: str
    at_s: float
    delay_ms: Any = None
    name: Any = None
    outcome: Any = None
    arguments: Any = None
    text: Any = None


_decode_facts = msgspec.json.Decoder(_Facts).decode
_decode_summary = msgspec.json.Decoder(_Summary).decode
_decode_review = msgspec.json.Decoder(_Review).decode
_decode_line = msgspec.json.Decoder(_Line).decode
_decode_event = msgspec.json.Decoder(_Event).decode


class Kind(NamedTuple):
    """What many calls have in common."""

    agent: str
    state: str
    end_reason: str | None  # "interrupted" if its process died, and None while it is live
    refusal: str | None

    @classmethod
    def of(cls, agent: str, state: str, end_reason: str | None, end_detail: str = "") -> Self:
        refusal = end_detail if end_reason == "refused" else None
        return cls(agent, state, state if state == "interrupted" else end_reason, refusal)


class Text(NamedTuple):
    place: str
    at_s: float | None
    text: str


class StoredCall:
    """A call's row. `lines` and `events` are empty until `read_entries` fills them."""

    def __init__(self, row: Sequence[Any]) -> None:
        self.serial: int
        self.id: str
        self.started_us: int
        self.serial, self.id, self.started_us, agent, state, ending, self._facts = row[:7]
        self.summary, self.review = _decode_summary(row[7]), _decode_review(row[8] or "{}")
        self.kind = Kind.of(agent, state, ending, self.summary.end_detail)
        self.lines: list[_Line] = []
        self.events: list[_Event] = []

    @property
    def numbers(self) -> tuple[str, str]:
        facts = _decode_facts(self._facts)
        return facts.caller, facts.to

    def texts(self) -> Iterator[Text]:
        """All that a search looks at, but the numbers and ids."""
        for line in sorted(self.lines, key=lambda line: line.starts_s):
            yield Text(line.speaker, line.starts_s, line.text or "")
        for each in self.summary.messages:
            yield Text("message", each.at_s, _listed([each.name, each.number, each.message]))
        yield Text("summary", None, self.review.summary or "")
        yield Text("outcome", None, _listed(self.review.outcome))
        for event in self.events:
            if event.type == "tool":
                yield Text("tool", event.at_s, _listed(event.arguments))
            elif event.type in ("operator_message", "handed_back"):
                yield Text("operator", event.at_s, _listed(event.text))
        yield Text("agent_name", None, _listed(self.summary.agents or self.kind.agent))

    def words(self) -> str:
        ids = self.id, self.summary.carrier_call_id
        return search.index_text(ids, self.numbers, (each.text for each in self.texts()))


def _listed(value: object) -> str:
    return ", ".join(filter(None, search.texts_in(value)))


def read(db: sa.Connection, which: sa.ColumnElement[bool]) -> list[StoredCall]:
    return [StoredCall(row) for row in throttled(db.execute(_CALLS.where(which)).all())]


def read_entries(db: sa.Connection, found: Sequence[StoredCall], *, with_lines: bool) -> None:
    for some in batched(found, _CALLS_AT_ONCE, strict=False):
        by_id = {call.id: call for call in some}
        rows = db.execute(_ENTRIES if with_lines else _EVENTS, {"ids": list(by_id)})
        for part in throttled(rows.partitions(_CALLS_AT_ONCE)):
            for call_id, kind, data in part:
                if kind == "line":
                    by_id[call_id].lines.append(_decode_line(data))
                else:
                    by_id[call_id].events.append(_decode_event(data))
