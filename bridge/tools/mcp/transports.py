"""The two ways to a server. The SDK's own would take a message of any size, and bypass `wire`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable
from subprocess import DEVNULL, PIPE
from typing import Any

import aiohttp
import anyio
import httpx2
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter
from yarl import URL

from bridge.tools.mcp.settings import Address
from bridge.wire.outgoing import new_http_client

MAX_MESSAGE_BYTES = 1 << 20  # parsing one holds the interpreter, and so the audio
_GOODBYE_S = 2  # for each step of ending a session or a process
_SET_BY_AIOHTTP = ("accept-encoding", "connection", "host", "user-agent")


class Http(httpx2.AsyncBaseTransport):
    """Streamable HTTP, with the SDK's requests sent by our own client."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.problem: str | None = None  # with the latest message, in words fit for /health

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        assert self._address.url
        async with (
            new_http_client() as self._http,
            httpx2.AsyncClient(transport=self, trust_env=False) as client,
        ):
            for name in _SET_BY_AIOHTTP:
                client.headers.pop(name, None)
            client.headers.update(dict(self._address.headers))
            async with streamable_http_client(
                self._address.url, http_client=client, keep_open_on_network_error=True
            ) as streams:
                yield streams

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            answer = await self._http.request(
                request.method,
                URL(str(request.url), encoded=True).with_user(None),  # it is in a header by now
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(_GOODBYE_S if request.method == "DELETE" else None),
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            self.problem = f"it could not be reached ({type(error).__name__})"
            is_unsent = isinstance(error, aiohttp.ClientConnectorError)
            raise (httpx2.ConnectError if is_unsent else httpx2.ReadError)(self.problem) from None
        if request.method == "POST":
            self.problem = f"it answered HTTP {answer.status}" if answer.status >= 300 else None
        headers = [each for each in answer.raw_headers if each[0].lower() != b"content-encoding"]
        return httpx2.Response(answer.status, headers=headers, stream=_Body(answer, self))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: aiohttp.ClientResponse, transport: Http) -> None:
        self._answer, self._transport = answer, transport

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in self._answer.content.iter_any():
                if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                    self._transport.problem = "its answer is over 1 MiB"
                    raise httpx2.ReadError(self._transport.problem)
                yield chunk
        except aiohttp.ClientError as error:
            raise httpx2.ReadError(type(error).__name__) from None

    async def aclose(self) -> None:
        self._answer.release()


class Stdio:
    """A child process, with a message on each line. It inherits PATH and such, no secret."""

    def __init__(self, address: Address, on_exit: Callable[[], None], shows_stderr: bool) -> None:
        self._address, self._on_exit, self._shows_stderr = address, on_exit, shows_stderr
        self.problem: str | None = None

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        try:
            process = await asyncio.create_subprocess_exec(
                *self._address.command,
                cwd=self._address.folder,
                env=get_default_environment() | dict(self._address.env),
                stdin=PIPE,
                stdout=PIPE,
                stderr=None if self._shows_stderr else DEVNULL,
                limit=MAX_MESSAGE_BYTES,
                start_new_session=True,  # Ctrl-C drains the calls, which still need their tools
            )
        except OSError as error:
            self.problem = f"its command did not start ({error.strerror})"
            raise
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, to_write = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [
            asyncio.create_task(self._read(process, deliver)),
            asyncio.create_task(self._write(process, to_write)),
        ]
        try:
            with incoming, outgoing:
                yield incoming, outgoing
        finally:
            try:
                await _end(process)
            finally:
                _signal_group(process, signal.SIGKILL)  # and what it has started, as npx does
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    async def _read(
        self, process: asyncio.subprocess.Process, deliver: anyio.abc.ObjectSendStream[Any]
    ) -> None:
        assert process.stdout
        async with deliver:
            while not process.stdout.at_eof():
                # A line that is too long or is no message, such as a banner, is skipped.
                with contextlib.suppress(ValueError, anyio.BrokenResourceError):
                    line = await process.stdout.readline()
                    message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                    await deliver.send(SessionMessage(message))
            self.problem = "its process has ended"
            if await _has_exited(process):
                self.problem += f" (code {process.returncode})"
        self._on_exit()

    async def _write(
        self, process: asyncio.subprocess.Process, messages: anyio.abc.ObjectReceiveStream[Any]
    ) -> None:
        assert process.stdin
        async with messages:
            async for each in messages:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                if not process.stdin.is_closing():
                    process.stdin.write(f"{line}\n".encode())
                    with contextlib.suppress(ConnectionError):  # the reader reports its end
                        await process.stdin.drain()


async def _end(process: asyncio.subprocess.Process) -> None:
    """In the order that the protocol asks for: the end of its input, SIGTERM, SIGKILL."""
    assert process.stdin
    process.stdin.close()
    for number in (signal.SIGTERM, signal.SIGKILL):
        if await _has_exited(process):
            return
        _signal_group(process, number)
    await _has_exited(process)


async def _has_exited(process: asyncio.subprocess.Process) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), _GOODBYE_S)
    return process.returncode is not None


def _signal_group(process: asyncio.subprocess.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
