"""Keeps the models' process alive for exactly as long as the server.

The server owns the listening socket, so the address stays the same over restarts. The child reports
that it is ready on a control socket, and exits when that closes. The kernel closes it however the
server dies.
"""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Sequence

import structlog

from bridge.echo.responder import ResponderError
from bridge.echo.server import url_of
from bridge.legs.restarts import RestartPauses
from bridge.local.options import CHAT_KEY_VARIABLE, KEY_VARIABLE

COMMAND = [sys.executable, "-P", "-m", "bridge.local"]
_START_TIMEOUT_S = 3600  # the first start downloads the models
_STEADY_S = 60  # a child that has run for this long is replaced at once

log = structlog.get_logger()


class Parent:
    """The child's view of the server."""

    def __init__(self, listener_fd: int, control_fd: int) -> None:
        self.listener = socket.socket(fileno=listener_fd)
        self._control = socket.socket(fileno=control_fd)
        # A service manager signals every process, and the server still has calls to finish.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=self._exit_with_parent, daemon=True).start()

    def report(self, problem: str = "") -> None:
        self._control.sendall(" ".join(problem.split())[:1000].encode(errors="replace") + b"\n")

    def _exit_with_parent(self) -> None:
        with contextlib.suppress(OSError):
            self._control.recv(1)
        os._exit(0)


class LocalProcess:
    """Runs the child, and restarts it whenever it ends, as an async context manager.

    Entering waits until it serves, or raises `ResponderError`.
    """

    def __init__(self, arguments: Sequence[str], chat_key: str = "") -> None:
        self.key = secrets.token_hex(16)
        self._command = [*COMMAND, *arguments]
        self._environment = os.environ | {KEY_VARIABLE: self.key, CHAT_KEY_VARIABLE: chat_key}

    async def __aenter__(self) -> LocalProcess:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url_of(self._listener)
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._supervisor = asyncio.create_task(self._supervise(started))
        try:
            await started
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        self._listener.close()

    async def _supervise(self, started: asyncio.Future[None]) -> None:
        now, pauses = asyncio.get_running_loop().time, RestartPauses(_STEADY_S)
        while True:
            began_at = now()
            try:
                async with self._child() as child:
                    log.info("local model is ready", pid=child.pid)
                    if not started.done():
                        started.set_result(None)
                    problem = f"it ended with status {await child.wait()}"
            except (ResponderError, OSError) as error:
                problem = str(error) or "it was not ready in time"
                if not started.done():
                    started.set_exception(ResponderError(problem))
                    return
            pause_s = pauses.after(now() - began_at)
            log.error("local model stopped; starting it again", detail=problem, in_s=pause_s)
            await asyncio.sleep(pause_s)

    @contextlib.asynccontextmanager
    async def _child(self) -> AsyncIterator[asyncio.subprocess.Process]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            inherited = (self._listener.fileno(), theirs.fileno())
            child = await asyncio.create_subprocess_exec(
                *self._command,
                "--inherit",
                *map(str, inherited),
                pass_fds=inherited,
                env=self._environment,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which drains its calls first
            )
            theirs.close()
            try:
                async with asyncio.timeout(_START_TIMEOUT_S):
                    report = await asyncio.get_running_loop().sock_recv(ours, 4096)
                if not report:
                    raise ResponderError(f"it ended with status {await child.wait()} while loading")
                if problem := report.decode(errors="replace").strip():
                    raise ResponderError(problem)
                yield child
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
                await child.wait()
