"""An RTP stream as a line: it paces audio and keys."""

from collections import deque
from collections.abc import Iterator
from typing import cast

from bridge.audio.tones import keypad_tone
from bridge.legs.call import Call
from bridge.legs.pacer import FRAME_MS, PacedLine, Pacer
from bridge.legs.schedule import Schedule
from bridge.sip.dtmf import KEY_FRAMES, PAUSE_FRAMES, dtmf_payloads
from bridge.sip.owner import Owner
from bridge.sip.stream import RtpStream

_MAX_WAITING_KEYS = 128


class RtpLine(PacedLine):
    """Sends a packet every 20 ms, speech or not: peers and NATs take a pause for a dead call.

    Closing it leaves the stream open, for another owner's line.
    """

    def __init__(self, pacer: Pacer, schedule: Schedule, owner: Owner, stream: RtpStream) -> None:
        call = cast(Call, owner)  # a paced line reports only marks and underruns
        super().__init__(pacer, stream.format, stream.format, call, sends_digits=True)
        self._schedule, self._stream = schedule, stream
        self._silence = stream.format.silence(self.traits.frame_bytes)
        self._presses: deque[Iterator[bool]] = deque()
        self._is_relaying = self._closed = False

    def send_digits(self, digits: str) -> None:
        self._presses.extend(map(self._press, digits[: _MAX_WAITING_KEYS - len(self._presses)]))

    def relay(self, frame: bytes) -> None:
        """Send another stream's frame at once. From the first on, that stream sets the pace."""
        self._is_relaying = True
        if not (self._presses or self._closed):
            self._stream.send_frame(frame)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.stop_pacing()
            self._presses.clear()
            self._call.on_line_quality(self._stream.reorderer.quality)

    async def wait_closed(self) -> None:
        pass

    def tick(self) -> None:
        if self._closed:
            return
        try:
            if self._presses and self._stream.terms.peer_listens:
                if not next(self._presses[0]):  # speech waits until the keys are out
                    self._presses.popleft()
            elif not self._is_relaying:
                super().tick()
            self._stream.tick()
        except Exception as error:
            self._schedule.on_crash(error)

    def send_frame(self, frame: bytes | None) -> None:
        self._stream.send_frame(frame or self._silence)

    def _press(self, key: str) -> Iterator[bool]:
        """Each step sends one packet, and says whether another follows."""
        stream, size = self._stream, self.traits.frame_bytes
        key_type, began = stream.terms.key_type, stream.timestamp
        if key_type is None:
            tone = keypad_tone(key, KEY_FRAMES * FRAME_MS).in_format(stream.format)
            for at in range(0, len(tone), size):
                self.send_frame(tone[at : at + size])
                yield True
        else:
            for event in dtmf_payloads(key):
                stream.send_event(key_type, began, event)
                yield True
        for left in reversed(range(PAUSE_FRAMES)):
            self.send_frame(None)
            yield left > 0
