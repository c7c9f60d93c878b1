"""A line with no carrier and no socket, between a simulated phone and a call in one process."""

import asyncio

from bridge.audio.formats import MULAW
from bridge.legs.call import Call
from bridge.legs.facts import EndReason
from bridge.legs.line import LineTraits, Transfer, TransferOutcome
from bridge.testing.link import Connection, Earpiece


class MemoryLine(Connection):
    """The call's `Line` and the phone's `Connection` at once. The phone keeps the time."""

    format = MULAW
    traits = LineTraits(MULAW, MULAW, sends_digits=True)

    def __init__(self, call: Call, earpiece: Earpiece) -> None:
        self._call, self._earpiece = call, earpiece
        self._closed = asyncio.Event()

    # From the phone.

    async def connect(self) -> None:
        self._call.claim_line(self)

    async def listen(self) -> None:
        self._call.attach_line(self)  # only now will the phone play what it is sent
        await self._closed.wait()

    async def send_audio(self, frame: bytes) -> None:
        self._call.on_caller_audio(frame)

    async def send_mark(self, name: str) -> None:
        self._call.on_mark(name)

    async def send_key(self, key: str) -> None:
        self._call.on_digit(key)

    async def hang_up(self) -> None:
        self._call.end(EndReason.CALLER_HUNG_UP)

    # From the call.

    def play(self, audio: bytes) -> None:
        self._earpiece.play(audio)

    def mark(self, name: str) -> None:
        self._earpiece.mark(name)

    def flush(self) -> None:
        self._earpiece.flush()

    def send_digits(self, digits: str) -> None:
        """Nothing is at the far end to hear them."""

    def close(self) -> None:
        self._closed.set()

    async def wait_closed(self) -> None:
        await self._closed.wait()


class NoCarrier:
    """The `CallControl` of such a call. Every transfer has that outcome, and rings nobody."""

    def __init__(self, outcome: TransferOutcome) -> None:
        self._outcome = outcome

    async def hang_up(self, call: Call) -> None:
        pass

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        return self._outcome

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        call.answered()
