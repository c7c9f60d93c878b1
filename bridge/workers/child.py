"""One worker's process, as the supervisor knows it."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from prometheus_client.core import Metric

from bridge.legs.schedule import timeout
from bridge.server import StartError
from bridge.workers.rpc import Gone, Handlers, Rpc

COMMAND = [sys.executable, "-P", "-m", "bridge", "serve", "--worker"]
HUNG_S = 8.0
_PING_EVERY_S = 2.0


class Child:
    """Get one with `Child.running`. Leaving that kills the process, if it still runs."""

    def __init__(self, process: asyncio.subprocess.Process, rpc: Rpc) -> None:
        self._process, self.pid, self.ask = process, process.pid, rpc.ask
        self.metrics: list[Metric] = []  # the latest that it gave

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, number: int, inherited: Sequence[int], folder: Path, handlers: Handlers
    ) -> AsyncIterator[Child]:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.closing(await Rpc.over(ours, handlers)) as rpc:
            descriptors = [theirs.fileno(), *inherited]
            process = await asyncio.create_subprocess_exec(
                *COMMAND,
                *map(str, [number, *descriptors, folder]),
                pass_fds=descriptors,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the supervisor, which counts the signals
            )
            theirs.close()
            child = cls(process, rpc)
            try:
                yield child
            finally:
                child._kill()
                await process.wait()

    async def read_metrics(self) -> None:
        self.metrics = await self.ask("metrics")

    async def wait(self) -> str:
        """Until it has ended, or been killed for not answering. Returns what went wrong, or ""."""
        pinging = asyncio.create_task(self._kill_once_hung())
        try:
            status = await self._process.wait()
        finally:
            pinging.cancel()
        if pinging.done():
            return f"it did not answer for {HUNG_S:g} s"
        if status < 0:
            return f"signal {-status} ended it"
        return f"it ended with status {status}" if status else ""

    async def _kill_once_hung(self) -> None:
        """Asking for its metrics serves as the ping, so few counts are lost if it dies."""
        try:
            while True:
                with contextlib.suppress(StartError):
                    async with timeout(HUNG_S):
                        await self.read_metrics()
                await asyncio.sleep(_PING_EVERY_S)
        except Gone:  # it is on its way out
            await asyncio.sleep(HUNG_S)
        except TimeoutError:
            pass
        self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
