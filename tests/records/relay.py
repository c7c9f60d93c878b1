"""A TCP relay in front of the tests' PostgreSQL, whose connections can go mute."""

import asyncio
import contextlib


class Relay:
    """A mute connection stays open at both ends and passes nothing. New ones work."""

    def __init__(self, socket_path):
        self._socket_path, self._writers, self._mute = socket_path, [], set()
        self.mute_at = None  # the next connection to send these bytes goes mute instead

    @contextlib.asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            for writer in self._writers:
                writer.transport.abort()

    def mute_all(self):
        self._mute.update(self._writers)

    async def _join(self, client_in, client_out):
        server_in, server_out = await asyncio.open_unix_connection(self._socket_path)
        self._writers += [client_out, server_out]
        await asyncio.gather(
            self._pass(client_in, server_out, client_out),
            self._pass(server_in, client_out, server_out),
        )

    async def _pass(self, reader, writer, other_writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if self.mute_at and self.mute_at in data:
                    self.mute_at = None
                    self._mute |= {writer, other_writer}
                if writer not in self._mute:
                    writer.write(data)
        if writer not in self._mute:
            writer.close()
