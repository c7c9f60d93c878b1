"""Keypad keys as RTP events (RFC 4733), and in INFO requests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from aiortp import DtmfEvent, RtpPacket

from bridge.sip.codecs import FRAME_BYTES
from bridge.sip.message import Message

KEY_FRAMES = 5
PAUSE_FRAMES = 5
_EVENTS = "0123456789*#ABCD"
_LONGEST_EVENT = 0xFFFF  # a key held for longer goes on under a new timestamp
_VOLUME_DBM0 = 10
_END_PACKETS = 3
_MAX_DISORDER = 50  # packets
_DISORDER_S = 1
_REPEAT_S = 0.1  # an end is repeated sooner than this
_SLACK = 2 * FRAME_BYTES  # in steps of the timestamp; no press and its pause are this short


@dataclass
class _Press:
    """What the packets of one press have shown. `packet` is the latest."""

    event: int
    packet: RtpPacket
    heard_at: float
    first_duration: int
    duration: int = 0
    ends: int = 0
    straggler_duration: int | None = None  # of a packet without an end that came after one


class DtmfReader:
    """Tells presses apart, though any packet may be lost, late or repeated.

    Each press should have a timestamp of its own and a marker on its first packet. Relays rewrite
    both, so the durations and the ends count as well.
    """

    def __init__(self) -> None:
        self.latest_key: str | None = None
        self._press: _Press | None = None
        self._previous: _Press | None = None

    def read(self, packet: RtpPacket, now: float) -> str | None:
        """The key, the first time that its press is seen. Raises `ValueError`."""
        event, press = DtmfEvent.parse(packet.payload), self._press
        if event.event >= len(_EVENTS) or (press and self._is_late(press, packet, event, now)):
            return None
        key = None
        if press is None or _begins_anew(press, packet, event, now):
            self._previous, press = press, _Press(event.event, packet, now, event.duration)
            key = self.latest_key = _EVENTS[event.event]
        elif press.ends and not event.end:
            press.straggler_duration = event.duration
        elif _moved(press, packet) == _LONGEST_EVENT:
            press.duration = 0
        self._press, press.packet, press.heard_at = press, packet, now
        press.duration = max(press.duration, event.duration)
        press.ends += event.end
        return key

    def _is_late(self, press: _Press, packet: RtpPacket, event: DtmfEvent, now: float) -> bool:
        last, previous = press.packet, self._previous
        if packet.ssrc != last.ssrc or now > press.heard_at + _DISORDER_S:
            return False
        if 0 < (last.sequence_number - packet.sequence_number) & 0xFFFF <= _MAX_DISORDER:
            return True
        # The previous press's end may be repeated after this one has begun.
        return (
            previous is not None
            and event.end
            and (event.event, packet.timestamp) == (previous.event, previous.packet.timestamp)
            and (event.event, packet.timestamp) != (press.event, last.timestamp)
            and not press.ends
        )

    def is_duplicate_info(self, key_by_info: str) -> bool:
        """Some phones follow each event with an INFO for the same press."""
        latest, self.latest_key = self.latest_key, None
        return key_by_info == latest


def _moved(press: _Press, packet: RtpPacket) -> int:
    """How far the timestamp has gone on. That of another stream says nothing."""
    last = press.packet
    return (packet.timestamp - last.timestamp) & 0xFFFFFFFF if packet.ssrc == last.ssrc else 0


def _begins_anew(press: _Press, packet: RtpPacket, event: DtmfEvent, now: float) -> bool:
    last, moved = press.packet, _moved(press, packet)
    if event.event != press.event:
        return True
    grown = event.duration - press.duration
    starts_later = moved > max(grown, 0) + _SLACK
    steps = (packet.sequence_number - last.sequence_number) & 0xFFFF
    is_after_pause = now > press.heard_at + _REPEAT_S
    is_adjacent = steps <= _END_PACKETS  # else audio, or a lost end, lies between them
    if (grown < 0 or press.ends) and is_after_pause and not is_adjacent and moved != _LONGEST_EVENT:
        return True
    if not press.ends:
        is_going_on = moved == _LONGEST_EVENT or (grown > 0 and is_adjacent)
        return not is_going_on and (starts_later or grown < -_SLACK)
    if event.end:
        is_marked = packet.marker > last.marker and grown <= 0
        is_one_too_many = press.ends >= _END_PACKETS and (is_after_pause or is_marked)
        return starts_later or (is_one_too_many and steps > 0)
    if press.straggler_duration is not None and event.duration > press.straggler_duration:
        return True
    return bool(moved or packet.marker or event.duration <= press.first_duration)


def dtmf_payloads(key: str) -> Iterator[bytes]:
    """The payloads of one press, to be sent 20 ms apart."""
    for frames in (*range(1, KEY_FRAMES), *[KEY_FRAMES] * _END_PACKETS):
        event = DtmfEvent(
            _EVENTS.index(key), frames == KEY_FRAMES, _VOLUME_DBM0, frames * FRAME_BYTES
        )
        yield event.serialize()


def key_in_info(info: Message) -> str | None:
    if info.with_params("content-type")[0] not in ("application/dtmf-relay", "application/dtmf"):
        return None
    found = re.search(r"^(?:SIGNAL *= *)?(1[0-5]|[0-9*#A-D]) *\r?$", info.raw.text.upper(), re.M)
    return found and (_EVENTS[int(found[1])] if found[1].isdigit() else found[1])
