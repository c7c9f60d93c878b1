"""The socket on which a person listens in, and takes over. docs/live-calls.md has its messages."""

from typing import Literal

import audioop
import msgspec

from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.call.events import CallEnded, CallEvent, HandedBack, ListenedIn, TakenOver
from bridge.legs.schedule import Timer
from bridge.records.mixdown import Collector, Mixdown
from bridge.wire.messages import BAD_JSON
from bridge.wire.websocket import Closure, Limits, WebSocket

MAX_TEXT_CHARS = 2000
# The caller hears nothing until a person who has vanished is noticed, hence the frequent pings.
_LIMITS = Limits(message_bytes=32 << 10, messages_per_s=200, unsent_bytes=64 << 10, ping_every_s=4)
_SEND_EVERY_S = 0.04
_JITTER_S = 0.08  # that the caller's frames may be late by


class _Message(msgspec.Struct):
    type: Literal["take_over", "hand_back"]
    text: str = ""


class _SharedMix:
    """Mixes a call once for all who listen to it, from the first of them until the last leaves."""

    def __init__(self, call: Call, first: OperatorSocket) -> None:
        self._call, self._listeners, self._collector = call, [first], Collector()
        self._mixdown = Mixdown(call.schedule.now(), hides_tones=False)
        self._timer = Timer(call.schedule.loop, self._send, allows_grace=False)
        call.add_listener(self._collector)
        self._timer.start(_SEND_EVERY_S)

    def add(self, listener: OperatorSocket) -> None:
        self._listeners.append(listener)
        self._call.post(ListenedIn())

    def remove(self, listener: OperatorSocket) -> None:
        self._listeners.remove(listener)
        if not self._listeners:
            self._timer.dispose()
            self._call.remove_listener(self._collector)

    def _send(self) -> None:
        self._timer.start(_SEND_EVERY_S)
        until = self._call.schedule.now() - _JITTER_S
        if stereo := self._mixdown.mix(self._collector.take(), until, last=True):
            for listener in tuple(self._listeners):
                listener.hear(stereo)


class OperatorSocket:
    """Hears one call until either ends. However it closes, the agent gets the call back."""

    def __init__(self, call: Call, others: set[OperatorSocket]) -> None:
        self.socket = WebSocket(self, _LIMITS)
        self._call, self._others = call, others
        self._mix: _SharedMix | None = None
        self._has_call = False
        others.add(self)

    def observe(self, event: CallEvent) -> None:
        if isinstance(event, CallEnded):
            self._tell(type="ended", reason=event.reason)
            self._has_call = False
            self.socket.close()
        elif isinstance(event, HandedBack) and self._has_call:
            self._has_call = False
            self._tell(type="handed_back")

    def hear(self, stereo: bytes) -> None:
        """Whoever has the call hears the caller alone: their own voice would come back late."""
        self.socket.send_binary(MULAW.encode(audioop.tomono(stereo, 2, 1, not self._has_call)))

    def on_open(self) -> None:
        self._tell(type="listening")
        if mix := next((other._mix for other in self._others if other._mix), None):
            mix.add(self)
        self._mix = mix or _SharedMix(self._call, self)

    def on_text(self, message: bytes) -> None:
        try:
            wish = msgspec.json.decode(message, type=_Message)
        except BAD_JSON:
            self._refuse('Send {"type": "take_over"} or {"type": "hand_back"}.')
            return
        if wish.type == "take_over":
            self._take_over()
        elif not self._has_call:
            self._refuse("You have not taken this call over.")
        elif len(wish.text) > MAX_TEXT_CHARS:
            self._refuse(f"The note may have {MAX_TEXT_CHARS} characters at most.")
        else:
            self._call.post(HandedBack(wish.text.strip()))

    def on_binary(self, message: bytes) -> None:
        if self._has_call:
            self._call.on_operator_audio(message)

    def on_closed(self, closure: Closure) -> None:
        self._others.discard(self)
        if self._mix:
            self._mix.remove(self)
        if self._has_call:
            self._call.post(HandedBack())

    def _take_over(self) -> None:
        if not self._has_call:
            state = self._call.state
            if why := "Somebody else has taken it over." if state.is_taken_over else state.why_busy:
                self._refuse(why)
                return
            self._has_call = True
            self._call.post(TakenOver())
        self._tell(type="taken_over")

    def _refuse(self, reason: str) -> None:
        self._tell(type="refused", reason=reason)

    def _tell(self, **message: str) -> None:
        self.socket.send_text(msgspec.json.encode(message))
