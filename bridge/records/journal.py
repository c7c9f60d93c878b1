"""Turns one call's events into rows. It runs on the event loop, so it does little per event."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

from bridge.call import events
from bridge.call.call import Call
from bridge.call.transcript import NUMBERS_PER_EPOCH, Entry
from bridge.legs.machine import split_name
from bridge.legs.model import Notice
from bridge.records import cards, checkpoints
from bridge.records.content import storable
from bridge.records.keyed_digits import MASK, SHORTEST_PIN
from bridge.records.masking import Masker
from bridge.records.schema import Row, microseconds, now_us, party_of
from bridge.records.settings import RecordSettings

MAX_EVENTS = 5000
RINGING_US = 240_000_000  # the longest ringing of a transfer, with its summary
_OVERTIME_S = 600  # beyond `max_call_s`: a dial's ringing, and the clean-up
_YEAR_S = 365 * 86_400
_ROW_OVERHEAD_BYTES = 300
_SAME_PIN_S = 15  # between two keys


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


@dataclass(slots=True)
class Change:
    """What has become of a call since its last change. Writing one twice does no harm."""

    call: Row
    entries: list[Row]
    is_last: bool
    begins_state: bool  # it is the first, or the call has been answered since the last
    size_bytes: int  # roughly, in memory


class _SingleKey(NamedTuple):
    number: int  # of its event
    at_s: float
    masked: str


class Journal:
    """Collects one call's events, and gives them out as `Change`s. It does no I/O.

    Whatever the settings withhold or mask is removed here, so nothing after it sees that.
    """

    def __init__(self, call: Call, node: str, settings: RecordSettings) -> None:
        self._call, self._settings, facts = call, settings, call.facts
        earlier = call.past.record if call.past else {}
        self._masker = Masker(earlier.get("secrets")) if settings.mask_digits else None
        self._numbers_from = call.epoch * NUMBERS_PER_EPOCH
        self._earlier_entries: int = earlier.get("entry_count", 0)
        self._earlier_node: str | None = earlier.get("node")
        self._kept: checkpoints.Kept | None = None  # as it was last given out
        self._single_keys: list[_SingleKey] = []  # the latest entries, if each was one digit
        self._changed_lines: dict[Entry, None] = {}
        self._written_ends_s: dict[int, float | None] = {}  # by line number
        self._new_events: list[Row] = []
        self._event_count = self._turns = self._delays_ms = self._barge_ins = self._recoveries = 0
        self._model: str | None = None
        self._state = ""
        self._ended: events.CallEnded | None = None
        self._closed = self._is_stream_lost = False
        self._agents, self._messages = [facts.agent], list[Row]()
        if summary := earlier.get("summary"):
            self._turns, self._barge_ins = summary["turns"], summary["barge_ins"]
            self._delays_ms = self._turns * (summary["mean_delay_ms"] or 0)
            self._recoveries, self._model = summary["recoveries"], summary["model"]
            self._agents, self._messages = summary["agents"], summary["messages"]
        self.call_id, self.agent = facts.id, self._agents[0]
        self.recording: str | None = None
        self.wants_review = False
        self.has_moved = False  # to another process, so its ending here is not the true one
        started_us = microseconds(facts.started_at)
        longest_s = min(call.settings.max_call_s, _YEAR_S) + _OVERTIME_S
        self._open_until_us = started_us + int(longest_s * 1e6)
        known = {key: storable(value) for key, value in facts.as_json().items()}
        content = {key: self._content(getattr(facts, key)) or {} for key in ("params", "headers")}
        self._fixed: Row = {
            "id": facts.id,
            "started_us": started_us,
            "node": node,
            "epoch": call.epoch,
            "agent": self.agent,
            "party": party_of(facts.to_number if facts.outbound else facts.from_number),
            "facts": _json(known | content | {"agent": self.agent}),
        }

    def note(self, event: events.CallEvent) -> None:
        if handler := self._HANDLERS.get(type(event)):
            handler(self, event)

    def take_change(self) -> Change:
        rows, self._new_events = self._new_events, []
        lines, self._changed_lines = self._changed_lines, {}
        if self._masker and self._settings.transcripts:
            now_s = None if self._closed else self._call.elapsed_s
            lines |= dict.fromkeys(self._masker.read_lines(lines, now_s))
        rows += map(self._line_row, lines)
        row: Row = self.call_row() | {"checkpoint": self._take_checkpoint()}
        texts = (row["facts"], row["summary"], row["checkpoint"] or "", *(x["data"] for x in rows))
        size_bytes = sum(map(len, texts)) + len(texts) * _ROW_OVERHEAD_BYTES
        begins_state = not self._state or (self._state, row["state"]) == ("ringing", "live")
        self._state = row["state"]
        return Change(row, rows, self._closed, begins_state, size_bytes)

    def call_row(self) -> Row:
        call = self._call
        return self._fixed | {
            "state": "ended" if call.ended else "live" if call.is_answered else "ringing",
            "end_reason": call.end_reason and call.end_reason.value,
            "open_until_us": None if self._closed else self._find_open_until_us(),
            "recording": self.recording,
            "review_state": "pending" if self.wants_review else None,
            "entry_count": self._earlier_entries + self._event_count + len(self._written_ends_s),
            "summary": _json(self._summary()),
        }

    def _find_open_until_us(self) -> int:
        """When it must be over. A near time also marks a call whose transfer is ringing."""
        call = self._call
        is_ringing = call.facts.asks_again and call.is_transferring
        return now_us() + RINGING_US if is_ringing else self._open_until_us

    def _take_checkpoint(self) -> bytes | None:
        """None leaves the stored one as it is."""
        call = self._call
        if not call.facts.asks_again:
            return None
        if call.ended:
            return b""
        secrets = self._masker.secrets if self._masker else ("", ())
        kept = call.checkpoint(with_content=self._settings.transcripts), secrets
        if kept == self._kept:
            return None
        self._kept = kept
        return checkpoints.seal(kept, call.ticket)

    def _summary(self) -> Row:
        call, ended = self._call, self._ended
        carrier_call_id = call.facts.carrier_call_id
        return {
            "carrier_call_id": carrier_call_id.encode(errors="replace").decode(),
            "answered_by": call.facts.answered_by,
            "model": self._model,
            "duration_s": ended.duration_s if ended else round(call.elapsed_s, 2),
            "end_detail": self._masked(ended.detail) if ended else "",
            "turns": self._turns,
            "mean_delay_ms": self._delays_ms // self._turns if self._turns else None,
            "barge_ins": self._barge_ins,
            "recoveries": self._recoveries,
            "agents": self._agents,
            "messages": self._messages,
            "line_quality": call.line_quality,
            "usage": call.usage,
            "cost_usd": call.bill.usd,
            "unpriced": call.bill.unpriced,
        }

    def _line_row(self, entry: Entry) -> Row:
        self._written_ends_s[entry.number] = entry.ends_s
        never_played = self._closed and entry.status == "open"
        line: Row = {
            "speaker": entry.speaker,
            "starts_s": round(entry.starts_s, 3),
            "ends_s": entry.ends_s and round(entry.ends_s, 3),
            "status": "unplayed" if never_played else entry.status,
            "text": None,
            "unheard_text": None,
        }
        if self._settings.transcripts:
            cut_at = 0 if never_played else len(entry.heard_text)
            heard, unheard = entry.text[:cut_at], entry.text[cut_at:]
            if self._masker:
                heard, unheard = self._masker.line(entry, cut_at)
            line["text"], line["unheard_text"] = heard, unheard.strip()
        return self._row("line", entry.number, line)

    def _row(self, kind: str, number: int, data: Row) -> Row:
        return {"call_id": self.call_id, "kind": kind, "number": number, "data": _json(data)}

    def _add(self, kind: str, **fields: Any) -> None:
        self._event_count += 1
        self._put_event(self._event_count, self._call.elapsed_s, kind, fields)

    def _put_event(self, number: int, at_s: float, kind: str, fields: Row) -> None:
        if number <= MAX_EVENTS:
            data = {"type": kind, "at_s": round(at_s, 3), **fields}
            self._new_events.append(self._row("event", self._numbers_from + number, data))

    def _masked(self, value: Any) -> Any:
        return self._masker.value(storable(value)) if self._masker else storable(value)

    def _content(self, value: Any) -> Any:
        return self._masked(value) if self._settings.transcripts else None

    def _on_said(self, event: events.Said) -> None:
        # A note to the model only repeats a tool's result or the keys, and those unmasked.
        if not event.entry.from_bridge and event.entry.number > self._numbers_from:
            self._changed_lines[event.entry] = None

    def _on_answered(self, event: events.Answered) -> None:
        self._turns += 1
        self._delays_ms += event.delay_ms
        self._add("reply", delay_ms=event.delay_ms)

    def _on_barged_in(self, event: events.BargedIn) -> None:
        self._barge_ins += 1
        self._add("barge_in", cause=event.cause, heard_ms=event.heard_ms, delay_ms=event.delay_ms)

    def _on_model_ready(self, event: events.ModelReady) -> None:
        self._model = event.model
        self._recoveries += event.recovered
        kind = "recovery" if event.recovered else "model_ready"
        self._add(kind, model=event.model, setup_ms=event.setup_ms)

    def _on_model_failed(self, event: events.ModelFailed) -> None:
        self._add(
            "model_failed", model=event.model, fault=event.fault, detail=self._masked(event.detail)
        )

    def _on_digits(self, event: events.DigitsEntered) -> None:
        keys = self._masker.keyed.add(event.digits) if self._masker else event.digits
        if keys.count(MASK) == 1 and self._settings.transcripts:
            self._add_single_key(event.digits, masked=keys)
        else:
            self._single_keys.clear()
            self._add("keys", keys=keys)

    def _add_single_key(self, keys: str, masked: str) -> None:
        """A menu choice is readable. Several in quick succession are a PIN that is typed slowly."""
        now_s, run = self._call.elapsed_s, self._single_keys
        if run and now_s - run[-1].at_s > _SAME_PIN_S:
            run.clear()
        is_pin = len(run) == SHORTEST_PIN - 1
        self._add("keys", keys=masked if is_pin else keys)
        run.append(_SingleKey(self._event_count, now_s, masked))
        if is_pin:
            for number, at_s, earlier in run[:-1]:
                self._put_event(number, at_s, "keys", {"keys": earlier})
            del run[0]

    def _on_tool(self, event: events.ToolFinished) -> None:
        self._add(
            "tool",
            name=event.name,
            outcome=event.outcome,
            duration_ms=event.duration_ms,
            arguments=self._content(event.arguments),
            output=self._content(event.output),
        )

    def _on_transfer(self, event: events.TransferFinished) -> None:
        self._add("transfer", destination=event.destination, outcome=event.outcome)

    def _on_handed_over(self, event: events.HandedOver) -> None:
        self._agents.append(event.agent)
        self._add("hand_over", agent=event.agent)

    def _on_stream_lost(self, event: events.StreamLost) -> None:
        self._is_stream_lost = True
        self._add("stream_lost", detail=event.detail)

    def _on_line(self, event: events.LineAttached) -> None:
        if self._is_stream_lost:
            self._add("stream_restored")
        self._is_stream_lost = False

    def _on_taken_back(self, event: events.TakenBack) -> None:
        self._add("taken_back", from_node=self._earlier_node and split_name(self._earlier_node)[0])

    def _on_operator_message(self, event: events.OperatorMessage) -> None:
        self._add("operator_message", text=self._content(event.text))

    def _on_listened_in(self, event: events.ListenedIn) -> None:
        self._add("listened_in")

    def _on_taken_over(self, event: events.TakenOver) -> None:
        self._add("taken_over")

    def _on_handed_back(self, event: events.HandedBack) -> None:
        self._add("handed_back", text=self._content(event.text))

    def _on_message(self, event: events.MessageTaken) -> None:
        """It is kept with transcripts off too, and so is a number to ring that was keyed in."""
        is_card = cards.is_issued("".join(filter(str.isdecimal, event.number)))
        message = {
            "at_s": round(self._call.elapsed_s, 3),
            "name": self._masked(event.name),
            "number": self._masked(event.number) if is_card else storable(event.number),
            "message": self._masked(event.message),
            "recorded": event.is_recorded,
        }
        self._messages.append(message)
        self._add("message", recorded=event.is_recorded)

    def _on_notice(self, event: Notice) -> None:
        detail, data = self._masked(event.detail), self._content(event.data)
        self._add("notice", name=event.kind, detail=detail, data=data)

    def _on_underrun(self, event: events.Underrun) -> None:
        self._add("underrun", gap_ms=event.gap_ms)

    def _on_resumed(self, event: events.Resumed) -> None:
        self._add("false_pause" if event.after == "noise" else "backchannel")

    def _on_ended(self, event: events.CallEnded) -> None:
        self._ended = event

    def _on_closed(self, event: events.CallClosed) -> None:
        """Write the turns that were never transcribed, or that grew after their last `Said`."""
        self._closed, written = True, self._written_ends_s
        for entry in self._call.transcript:
            if written.get(entry.number, -1) != entry.ends_s or entry.status == "open":
                self._on_said(events.Said(entry))

    _HANDLERS: ClassVar[dict[type, Callable[[Journal, Any], None]]] = {
        events.Said: _on_said,
        events.Answered: _on_answered,
        events.BargedIn: _on_barged_in,
        events.ModelReady: _on_model_ready,
        events.ModelFailed: _on_model_failed,
        events.DigitsEntered: _on_digits,
        events.ToolFinished: _on_tool,
        events.TransferFinished: _on_transfer,
        events.HandedOver: _on_handed_over,
        events.StreamLost: _on_stream_lost,
        events.LineAttached: _on_line,
        events.TakenBack: _on_taken_back,
        events.OperatorMessage: _on_operator_message,
        events.ListenedIn: _on_listened_in,
        events.TakenOver: _on_taken_over,
        events.HandedBack: _on_handed_back,
        events.MessageTaken: _on_message,
        Notice: _on_notice,
        events.Underrun: _on_underrun,
        events.Resumed: _on_resumed,
        events.CallEnded: _on_ended,
        events.CallClosed: _on_closed,
    }
