"""The bridge under test: a core for each worker, while the rig keeps the last. Linux only."""

import asyncio
import contextlib
import json
import os
import shlex
import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
import picows
import psutil
import tomli_w
import trustme
from aiohttp import web
from aiohttp.test_utils import unused_port

from bridge.models.base.settings import merged

from .twilio import PUBLIC_URL, SECRET

HERE = Path(__file__).resolve().parent
OURS = f"{shlex.quote(sys.executable)} -m bridge serve --config {{CONFIG}}"
OPERATOR = {"Authorization": f"Bearer {SECRET}"}


def answering(json_text):
    return lambda _: asyncio.sleep(0, web.json_response(text=json_text))


def family(process):
    return [process, *process.children(recursive=True)]


def cpu_s(process):
    """With that of its children, living or not."""
    total_s = 0
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_s += sum(member.cpu_times()[:4])
    return total_s


def kill_family(process):
    """The parent goes first, so that it starts no new child."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Bridge:
    @classmethod
    @contextlib.asynccontextmanager
    async def surroundings(cls, new_model):
        """A model endpoint over TLS, and a carrier API that agrees to everything."""
        bridge = cls()
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        (issued := authority.issue_cert("127.0.0.1", "localhost")).configure_cert(tls)
        async with contextlib.AsyncExitStack() as bridge.stack:
            bridge.folder = Path(bridge.stack.enter_context(tempfile.TemporaryDirectory()))
            authority.cert_pem.write_to_path(bridge.folder / "ca.pem")
            issued.private_key_and_cert_chain_pem.write_to_path(bridge.folder / "cert.pem")
            models = await picows.ws_create_server(new_model, "127.0.0.1", 0, ssl=tls, backlog=1024)
            bridge.stack.callback(models.close)
            bridge.model_origin = f"wss://127.0.0.1:{models.sockets[0].getsockname()[1]}"
            bridge.rest_url = await bridge.serve_http(answering("{}"))
            bridge.port, bridge.media_port = unused_port(), unused_port()
            bridge.http = await bridge.stack.enter_async_context(aiohttp.ClientSession())
            yield bridge

    async def serve_http(self, handler):
        """Returns the address of a server that gives every request to that handler."""
        runner = web.ServerRunner(web.Server(handler))
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def start(self, command, tables, env=(), stderr=subprocess.STDOUT):
        server = {"host": "127.0.0.1", "port": self.port, "public_url": PUBLIC_URL}
        server |= {"data_dir": str(self.folder), "max_calls": 5000, "admin_token": SECRET}
        config, self.log_path = self.folder / "bridge.toml", self.folder / "bridge.log"
        tables = merged({"server": server}, tables)
        config.write_text(tomli_w.dumps(tables))
        env = dict(env) | {"PORT": str(self.port), "CONFIG": str(config)}
        env["MODEL_URL"] = tables["agents"]["default"]["model"]["url"]
        env |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(self.folder / "ca.pem"))
        cores = sorted(os.sched_getaffinity(0))
        self.stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, (cores[:-1] or cores)[: tables["server"].get("workers", 1)])
        with self.log_path.open("wb") as log:
            words = shlex.split(command.format(**env))
            self.process = psutil.Popen(words, env=os.environ | env, stdout=log, stderr=stderr)
        self.stack.callback(kill_family, self.process)
        os.sched_setaffinity(0, cores[-1:])
        for _ in range(1200):
            self.check_alive()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            await asyncio.sleep(0.05)
        self.give_up("the bridge did not start")

    def check_alive(self):
        if self.process.poll() is not None:
            self.give_up("the bridge died")

    def give_up(self, why):
        raise SystemExit(f"{why}:\n{self.log_path.read_text()[-2000:]}")

    async def post(self, path, **options):
        async with self.http.post(f"http://127.0.0.1:{self.port}{path}", **options) as response:
            response.raise_for_status()
            return await response.text()

    async def get(self, path):
        async with self.http.get(
            f"http://127.0.0.1:{self.port}{path}", headers=OPERATOR
        ) as response:
            return await response.text()

    async def live_call_ids(self, count):
        """Waits until that many are in the records."""
        async with asyncio.timeout(15):
            while True:
                live = json.loads(await self.get(f"/api/calls?state=live&limit={count}"))["calls"]
                if len(live) == count:
                    return [call["id"] for call in live]
                await asyncio.sleep(0.1)

    def cpu_s(self):
        return cpu_s(self.process)

    async def cpu_ms_per_s(self, score, seconds):
        """Over the next seconds, which are then all that the score holds."""
        cpu_s = self.cpu_s()
        score.reset()
        await asyncio.sleep(seconds)
        return (self.cpu_s() - cpu_s) * 1e3 / seconds

    def memory_mb(self):
        return sum(member.memory_info().rss for member in family(self.process)) / 1e6
