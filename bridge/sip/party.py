"""One of the two people in a transfer through the bridge."""

import asyncio
from collections.abc import Callable

from bridge.audio.clips import Clip
from bridge.legs.facts import EndReason
from bridge.legs.line import Line, LineQuality
from bridge.sip.codecs import Framer
from bridge.sip.leg import Leg


class Party:
    """Owns a leg in place of a call: plays clips to it, then passes its audio on to another."""

    def __init__(self, leg: Leg, confirm_key: str | None = None) -> None:
        self.leg, self._confirm_key = leg, confirm_key
        loop = asyncio.get_running_loop()
        self.left: asyncio.Future[EndReason] = loop.create_future()
        self.confirmed: asyncio.Future[None] = loop.create_future()
        self._played: asyncio.Future[None] = loop.create_future()
        self._other: tuple[Leg, Framer] | None = None
        leg.media.give_to(self)

    def play(self, clip: Clip) -> asyncio.Future[None]:
        """Done once it has been sent."""
        self._played = self._played.get_loop().create_future()
        if line := self.leg.media.line:
            audio, traits = clip.in_format(line.traits.outbound), line.traits
            line.play(audio + traits.outbound.silence(-len(audio) % traits.frame_bytes))
            line.mark("played")
        return self._played

    def speak_to(self, other: Party) -> None:
        ours, theirs = self.leg.media.line, other.leg.media.line
        if ours and theirs:
            self.leg.media.pass_everything()
            theirs.flush()
            self._other = other.leg, Framer(ours.traits.inbound, theirs.traits.outbound)

    # As the leg's `Owner`.

    @property
    def ended(self) -> bool:
        return self.left.done()

    def on_caller_audio(self, audio: bytes) -> None:
        if self._other and (line := self._other[0].media.line):
            for frame in self._other[1].feed(audio):
                line.relay(frame)

    def on_digit(self, key: str) -> None:
        if self._other and (line := self._other[0].media.line):
            line.send_digits(key)
        elif key == self._confirm_key and not self.confirmed.done():
            self.confirmed.set_result(None)

    def on_mark(self, name: str) -> None:
        if not self._played.done():
            self._played.set_result(None)

    def end(self, reason: EndReason, detail: str = "") -> None:
        if not self.left.done():
            self.left.set_result(reason)
        self.leg.hang_up()

    def attach_line(self, line: Line) -> Callable[[bytes], None]:
        return self.on_caller_audio

    def answered(self) -> None: ...
    def drop_line(self) -> None: ...
    def on_line_held(self, held: bool) -> None: ...
    def on_underrun(self, gap_ms: int) -> None: ...
    def on_line_quality(self, quality: LineQuality) -> None: ...
    def note_skipped(self, leg: str, why: str) -> None: ...
