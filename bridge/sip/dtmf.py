"""Keypad keys as RTP events (RFC 4733), and in INFO requests."""

import re
from collections import deque
from collections.abc import Iterator

from aiortp import DtmfEvent

from bridge.sip.message import Message
from bridge.sip.reorder import FRAME_BYTES

KEY_FRAMES = 5
PAUSE_FRAMES = 5
_EVENTS = "0123456789*#ABCD"
_LONGEST_EVENT = 0xFFFF  # a key held for longer goes on under a new timestamp
_VOLUME_DBM0 = 10
_END_PACKETS = 3


class DtmfReader:
    """All packets of one press share a timestamp. Any of them may be lost, or lack the marker."""

    def __init__(self) -> None:
        self._presses: deque[tuple[int, int, int]] = deque(maxlen=16)
        self._latest_key: str | None = None

    def read(self, ssrc: int, timestamp: int, payload: bytes) -> str | None:
        """The key, the first time that its press is seen. Raises `ValueError`."""
        event = DtmfEvent.parse(payload).event
        if event >= len(_EVENTS) or (ssrc, timestamp, event) in self._presses:
            return None
        still_held = (ssrc, (timestamp - _LONGEST_EVENT) & 0xFFFFFFFF, event) in self._presses
        self._presses.append((ssrc, timestamp, event))
        if still_held:
            return None
        self._latest_key = _EVENTS[event]
        return self._latest_key

    def is_duplicate_info(self, key_by_info: str) -> bool:
        """Some phones follow each event with an INFO for the same press."""
        latest, self._latest_key = self._latest_key, None
        return key_by_info == latest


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
