"""A real MCP server, made with the SDK. Run as a script, it speaks over stdio."""

import asyncio
import contextlib
import datetime
import os
import socket
import sys
import threading

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS, ToolAnnotations
from pydantic import BaseModel
from starlette.responses import Response

READ_ONLY = ToolAnnotations(read_only_hint=True)


class Patient(BaseModel):
    name: str
    guardian: Patient | None = None


class Calendar:
    def __init__(self):
        self.booked, self.waits = [], []
        self.gate = threading.Event()
        self.mcp = mcp = MCPServer("calendar", log_level="CRITICAL")

        @mcp.tool(annotations=READ_ONLY)
        def free_slots(day: datetime.date) -> list[str]:
            """The free times of a day."""
            return [f"{day:%A} 09:00"]

        @mcp.tool(name="calendar.book")
        def book(patient: Patient, span: tuple[int, int], context: Context) -> dict[str, str]:
            self.booked.append(context.request_context.meta)
            return {"booked": patient.name}

        @mcp.tool()
        def unlock(pin: str) -> str:
            raise ToolError(f"{pin} is wrong.")

        @mcp.tool()
        def refuse(why: str) -> str:
            raise MCPError(INVALID_PARAMS, why)

        @mcp.tool()
        async def wait() -> str:
            self.waits.append("began")
            try:
                while not self.gate.is_set():  # noqa: ASYNC110 (another thread sets it)
                    await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                self.waits.append("cancelled")
                raise
            return "waited"

        @mcp.tool(structured_output=False)
        def report(size: int):
            return ["a" * size, Image(data=b"picture", format="png")]

        @mcp.tool(annotations=READ_ONLY)
        def process() -> dict[str, object]:
            return {"pid": os.getpid(), "folder": os.getcwd(), "env": dict(os.environ)}  # noqa: PTH109

        @mcp.tool()
        def crash() -> None:
            os._exit(3)


class HttpCalendar(Calendar):
    """In a thread, on loopback. With `has_sessions` it knows only the protocol of 2025."""

    def __init__(self, port=0, has_sessions=False, token=None):
        super().__init__()
        self.is_mute, self.has_sessions, self.token = False, has_sessions, token
        self._socket = socket.create_server(("127.0.0.1", port))
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self._app = self.mcp.streamable_http_app()

    async def __call__(self, scope, receive, send):
        headers, app = dict(scope.get("headers", ())), self._app
        if scope["type"] == "http":
            while self.is_mute:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            if self.token and headers.get(b"authorization") != self.token.encode():
                app = Response(status_code=401)
            elif self.has_sessions and headers.get(b"mcp-protocol-version", b"") > b"2026":
                app = Response(status_code=400)
        await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def running(self):
        config = uvicorn.Config(
            self, log_config=None, log_level="critical", timeout_graceful_shutdown=0, ws="none"
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)
        self._thread.start()
        try:
            yield self
        finally:
            await self.stop()

    async def stop(self):
        self._server.should_exit = True
        await asyncio.to_thread(self._thread.join)
        self._socket.close()


COMMAND = [sys.executable, __file__]

if __name__ == "__main__":
    print("A banner, which is no message.", flush=True)
    Calendar().mcp.run()
