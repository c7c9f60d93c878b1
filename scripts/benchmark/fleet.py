"""Two nodes behind the shipped HAProxy file, with a PostgreSQL of their own. All on loopback."""

import asyncio
import contextlib
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter as now

import aiohttp
import psutil
import tomli_w
import trustme
from aiohttp import web
from aiohttp.test_utils import unused_port
from yarl import URL

from bridge.models.base.settings import merged

from .bridge import HERE, Bridge, family, kill_family
from .conversation import GREETING, Caller, Receptionist
from .phone import Clock, Score
from .twilio import ACCOUNT, PUBLIC_URL, SECRET

HAPROXY_FILE = HERE.parent.parent / "configs/deploy/haproxy.cfg"
BOOKING_S = 0.3  # long enough for kills to fall within it
START_S = 60
SETTLE_S = 90


def add_fleet_arguments(parser):
    parser.add_argument("--calls", type=int, default=100, help="at once")
    parser.add_argument("--workers", type=int, default=2, help="on each of the two nodes")
    parser.add_argument("--no-tls", action="store_true", help="between the carrier and HAProxy")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep logs and records there")


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, debian)]
    if path := shutil.which(name, path=":".join(folders)):
        return path
    raise SystemExit(f"{name} is not installed")


@contextlib.contextmanager
def postgres():
    """Yields its URL and its main process. It syncs to disk, as a real one does."""
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = (program("pg_ctl"), "--silent", "--pgdata=data", *arguments)
            subprocess.run(command, user=user, cwd=folder, check=True)

        control("init", "-o", "--auth=trust --username=bridge --no-sync -E UTF8")
        port = unused_port()
        options = f"-h 127.0.0.1 -p {port} -k '' -c shared_preload_libraries=pg_stat_statements"
        control("start", "--log=log", "-o", options)
        try:
            pid = int(Path(folder, "data/postmaster.pid").read_text().split()[0])
            yield f"postgresql://bridge@127.0.0.1:{port}/postgres", psutil.Process(pid)
        finally:
            control("stop", "--mode=immediate")


class Node:
    def __init__(self, name, rig, tables, log_folder):
        self.name, self.rig, self.port = name, rig, unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        own = {"node": name, "port": self.port, "peer_url": self.url, "data_dir": name}
        self.config, self.log_path = rig.folder / f"{name}.toml", log_folder / f"{name}.log"
        self.config.write_text(tomli_w.dumps(merged(tables, {"server": own})))
        self.log_path.write_text("")

    def start(self):
        command = (sys.executable, "-m", "bridge", "serve", "--config", self.config)
        env = os.environ | {"SSL_CERT_FILE": str(self.rig.folder / "ca.pem")}
        with self.log_path.open("ab") as log:
            self.process = psutil.Popen(command, env=env, stdout=log, stderr=log)

    def kill(self):
        kill_family(self.process)

    def busy_workers(self):
        """Its processes that have a session with the model."""
        port, found = URL(self.rig.model_origin).port, []
        for member in family(self.process):
            with contextlib.suppress(psutil.Error):
                if any(each.raddr and each.raddr.port == port for each in member.net_connections()):
                    found.append(member)
        return found


class Fleet:
    """The deployment, and all around it: the carrier's API, a booking system and a CRM."""

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, options):
        fleet = cls()
        fleet.score, fleet.callers = Score(), []
        fleet.kills_at = []
        fleet.bookings = defaultdict(list)  # idempotency keys, by call and slot
        fleet.webhooks = defaultdict(list)  # ids and records, by call
        fleet._by_number, fleet._by_sid = {}, {}
        async with Bridge.surroundings(lambda _: Receptionist(fleet._caller_in)) as fleet.rig:
            fleet.log_folder = options.logs or fleet.rig.folder
            fleet.log_folder.mkdir(parents=True, exist_ok=True)
            await fleet._start(options)
            yield fleet

    async def _start(self, options):
        rig, stack = self.rig, self.rig.stack
        self.database_url, self.database = stack.enter_context(postgres())
        tables = await self._tables(options.workers)
        for change in options.set:
            tables = merged(tables, change)
        self.nodes = [Node(name, rig, tables, self.log_folder) for name in "ab"]
        for node in self.nodes:
            node.start()
            stack.callback(node.kill)
        for node in self.nodes:
            await self.until_ready(node)

        authority, self.tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(self.tls)
        certificate, log_path = rig.folder / "voice.pem", self.log_folder / "haproxy.log"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
        self.address = f"127.0.0.1:{unused_port()}"
        env = {f"NODE_{node.name.upper()}": f"127.0.0.1:{node.port}" for node in self.nodes}
        env |= {"BIND": self.address, "CERTIFICATE": str(certificate)}
        file, self.has_tls = HAPROXY_FILE, not options.no_tls
        if options.no_tls:
            file = rig.folder / file.name
            file.write_text(HAPROXY_FILE.read_text().replace(' ssl crt "$CERTIFICATE"', ""))
        self.url = f"{'https' if self.has_tls else 'http'}://{self.address}"
        with log_path.open("wb") as log:
            command = (program("haproxy"), "-db", "-f", file)
            stack.callback(kill_family, psutil.Popen(command, env=env, stdout=log, stderr=log))
        connector = aiohttp.TCPConnector(ssl=self.tls, force_close=True, limit=0)
        self.http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        await self._until_ready(self.http, self.url, log_path)
        self.clock = Clock(self.score, max_lag_ms=5000)  # a node that starts may take its core
        stack.callback(asyncio.create_task(self.clock.run()).cancel)

    async def _tables(self, workers):
        serve = self.rig.serve_http
        book = {"name": "book", "description": "Book a slot.", "url": await serve(self._on_booking)}
        book["parameters"] = {"properties": {"slot": {"type": "integer"}}}
        model = {"provider": "openai", "api_key": "test", "url": self.rig.model_origin}
        agent = {"instructions": "{{caller}}", "greeting": {"text": GREETING}}
        twilio = {"account_sid": ACCOUNT, "auth_token": SECRET}
        return {
            "server": {"public_url": PUBLIC_URL, "admin_token": SECRET, "workers": workers},
            "carriers": {"twilio": twilio | {"api_url": await serve(self._on_carrier_api)}},
            "records": {"url": self.database_url},
            "hooks": {"call_end": {"url": await serve(self._on_webhook)}},
            "agents": {"default": agent | {"model": model, "tools": [book]}},
        }

    async def until_ready(self, node):
        await self._until_ready(self.rig.http, node.url, node.log_path)

    @staticmethod
    async def _until_ready(http, url, log_path):
        began = now()
        while now() - began < START_S:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(f"{url}/ready") as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.1)
        raise SystemExit(f"{log_path.stem} did not start:\n{log_path.read_text()[-2000:]}")

    async def call(self, questions):
        caller = Caller(len(self.callers), self, questions)
        self.callers.append(caller)
        self._by_number[caller.line.caller] = self._by_sid[caller.leg.sid] = caller
        await caller.converse()
        return caller

    async def settled_records(self):
        """By call, once none is live and every webhook is delivered, or else after `SETTLE_S`."""
        url, began = f"{self.url}/api/export?format=jsonl", now()
        while True:
            await asyncio.sleep(2)
            async with self.http.get(url, headers={"Authorization": f"Bearer {SECRET}"}) as answer:
                answer.raise_for_status()
                text = await answer.text()
            records = [json.loads(line) for line in text.splitlines()]
            if all(x["webhook"] == "delivered" for x in records) or now() - began > SETTLE_S:
                break
        (self.log_folder / "records.jsonl").write_text(text)
        by_call = defaultdict(list)
        for record in records:
            by_call[record["carrier_call_id"]].append(record)
        return by_call

    def _caller_in(self, instructions):
        return self._by_number.get(instructions.split('"')[1])

    async def _on_carrier_api(self, request):
        caller = self._by_sid.get(Path(request.path).stem)
        if caller is None or caller.leg.is_over:
            return web.json_response({"code": 21220}, status=400)
        if dict(await request.post()) != {"Status": "completed"}:
            raise SystemExit("the bridge asked the carrier for something other than a hang-up")
        caller.leg.end("hung up by the API")
        return web.json_response({"sid": caller.leg.sid})

    async def _on_booking(self, request):
        body = await request.json()
        slot = body["arguments"]["slot"]
        self.bookings[body["call"]["carrier_call_id"], slot].append(
            request.headers["Idempotency-Key"]
        )
        await asyncio.sleep(BOOKING_S)
        return web.json_response({"booked": slot})

    async def _on_webhook(self, request):
        record = (await request.json())["call"]
        self.webhooks[record["carrier_call_id"]].append((request.headers["webhook-id"], record))
        return web.Response()
