"""An HTTP proxy on loopback. It reaches only loopback, whatever host it is asked for."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class FakeProxy:
    def __init__(self):
        self.complaints = []
        self.requests = []  # (method, port, headers)
        self.refusal = None  # an HTTP status for every request

    def ports(self, method):
        return {port for each, port, _ in self.requests if each == method}

    @contextlib.asynccontextmanager
    async def running(self, tls=None):
        tasks = []

        def accept(reader, writer):
            tasks.append(asyncio.create_task(self._serve(reader, writer)))

        server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        with contextlib.closing(writer):
            start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            method, target, version = start.split()
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            self.requests.append((method, url.port, dict(line.split(": ", 1) for line in lines)))
            if self.refusal:
                writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % self.refusal)
                return
            from_server, to_server = await asyncio.open_connection("127.0.0.1", url.port)
            if method == "CONNECT":
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                head = [f"{method} {url.path or '/'} {version}", *lines, "Connection: close"]
                to_server.write("\r\n".join([*head, "", ""]).encode())
            await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
