"""Several processes' fleets in one test process, each behind an HTTP server of its own."""

import asyncio
import contextlib

from aiohttp import web

from bridge.carriers.base.peers import Unreachable
from bridge.config.tables import Server
from bridge.fleet.fleet import Fleet
from bridge.legs.machine import Machine, split_name
from bridge.records.policy import Policy
from bridge.records.service import RecordService
from bridge.records.settings import RecordSettings
from bridge.server import Service
from bridge.server.listener import listen


class Worker(Machine):
    def __init__(self, rig, name, count):
        node, self.worker = split_name(name)
        self.worker_count, self._rig = count, rig
        super().__init__(node)

    def socket_path(self, worker):
        folder = self._rig.sockets / self.node
        folder.mkdir(exist_ok=True)
        return folder / str(worker)

    def loads(self):
        boards = {split_name(name): board for name, board in self._rig.boards.items()}
        return {
            worker: board.call_count
            for (node, worker), board in boards.items()
            if node == self.node and not board.refusal_reason
        }


class Process:
    """`/to/b,c/x` goes to b and from there to c, which answers with `on_request`."""

    refusal_reason, call_count = None, 0

    def __init__(self, name):
        self.name, self.requests, self.stack = name, [], contextlib.AsyncExitStack()

    async def on_request(self, request):
        return web.Response(text=self.name)

    async def follow(self, request):
        self.requests.append(request)
        way = request.match_info["way"].split(",")
        if not (ahead := way[way.index(self.name) + 1 :] if self.name in way else way):
            return await self.on_request(request)
        try:
            return await self.fleet.pass_on(request, ahead[0])
        except Unreachable as failure:
            return web.Response(status=502, text="known" if failure.is_known else "unknown")

    async def stop(self):
        await self.stack.aclose()


class Rig:
    def __init__(self, stack, folder, sockets, http):
        self.stack, self.folder, self.sockets, self.http = stack, folder, sockets, http
        self.boards = {}

    async def process(self, name, workers=1, records=(), **server):
        """A fleet with no bridge around it."""
        self.boards[name] = process = Process(name)
        stack = await self.stack.enter_async_context(process.stack)
        policy = Policy(RecordSettings(**dict(records)), None, {})
        process.records = RecordService(policy, name, self.folder / "data", self.http)
        stack.push_async_callback(process.records.stop)
        await process.records.open()
        server = Server(**{"port": 0} | server)
        process.fleet = Fleet(Worker(self, name, workers), server, process.records, process)
        routes = [web.route("*", "/to/{way}/{rest:.*}", process.follow)]
        process.port = await listen(routes, server, process.fleet, stack)
        await process.fleet.join()
        process.url = f"http://127.0.0.1:{process.port}"
        return process

    async def service(self, bridge, name, workers=1, **changes):
        """One more bridge with that one's config."""
        config = bridge.config(server={"node": split_name(name)[0]}, **changes)
        observers = [lambda *seen: bridge.seen.append(seen)]
        service = Service(config, observers, Worker(self, name, workers))
        await self.stack.enter_async_context(service)
        self.boards[name] = service.switchboard
        return service

    async def get(self, process, way, **options):
        async with self.http.get(f"{process.url}/to/{way}/", **options) as response:
            return response.status, await response.text()

    async def stranger(self, answer=b"", port=0):
        """A server that is no bridge. Returns its port, and all that it is sent."""
        received, writers = bytearray(), []

        async def on_connection(reader, writer):
            writers.append(writer)
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    received.extend(data)
                    writer.write(answer)

        server = await asyncio.start_server(on_connection, "127.0.0.1", port)
        self.stack.callback(lambda: [each.close() for each in (server, *writers)])
        return server.sockets[0].getsockname()[1], received
