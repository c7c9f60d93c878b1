"""`serve` with two workers, which share one SIP port and one AudioSocket port."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.fakes.asterisk import AudioSocketPhone, FakeAudioSocket
from tests.fakes.carrier import PCM_8K
from tests.fakes.openai import FakeOpenAI
from tests.processes import Node, write_config
from tests.sip.secure_peer import Authority, SecurePeer
from tests.sip.test_calls_out import ask_for_transfer
from tests.sip.test_real_peers import sipp_calls
from tests.support import tone, tone_ms, until

DESK = "+12025550166"


class Office:
    """The node, and the model and the Asterisk around it."""

    async def prepare(self, rig, folder):
        self.rig, self.authority = rig, Authority()
        self.provider = await rig.harness.fake(FakeOpenAI)
        self.asterisk = await rig.harness.fake(FakeAudioSocket)
        port, self.tls_port, self.asterisk.port = (rig.ports.peer_sip + n for n in (4, 5, 6))
        rig.address = ("127.0.0.1", port)
        sip = {"port": port, "tls_port": self.tls_port, "allow": ["127.0.0.1"]}
        agent = {"speak_first": False, "model": self.provider.table()}
        tables = self.asterisk.tables() | {
            "server": {"port": 0, "workers": 2, "max_lag_ms": 60_000},
            "sip": self.authority.table(folder) | sip | {"media_ports": rig.ports.bridge_media},
            "agents": {"default": agent | {"transfers": {"desk": {"to": DESK}}}},
        }
        tables["carriers"]["audiosocket"]["port"] = self.asterisk.port
        return write_config(folder / "callbridge.toml", tables)

    async def secure_phone(self):
        phone = self.rig.peer(kind=SecurePeer)
        await phone.connect(self.tls_port, self.authority.client())
        return phone

    async def call(self, phone):
        """The model's session."""
        phone.bridge, known = self.rig.address, len(self.provider.sessions)
        assert (await phone.invite()).kind == 200
        return await self.provider.session(known)

    async def stream(self):
        phone, known = AudioSocketPhone(self.asterisk), len(self.provider.sessions)
        phone.outbound = phone.inbound
        await phone.open()
        return phone, await self.provider.session(known)

    def worker_of(self, session):
        """The id of the process at the other end of a model's session."""
        return self.holder_of("tcp", session.request.transport.get_extra_info("peername")[1])

    def holder_of(self, protocol, local_port, remote_port=None):
        local, remote = f":{local_port:04X}", f":{remote_port:04X}" if remote_port else ""
        rows = map(str.split, Path("/proc/net", protocol).read_text().splitlines())
        ours = (row for row in rows if row[1].endswith(local) and row[2].endswith(remote))
        sockets = {f"socket:[{row[9]}]" for row in ours}
        pids = (self.node.process.pid, *self.node.workers.values())
        (holder,) = (pid for pid in pids if sockets & open_files(pid))
        return holder


def open_files(pid):
    return {Path(os.path.realpath(each)).name for each in Path(f"/proc/{pid}/fd").iterdir()}


@pytest.fixture
async def office(rig, tmp_path):
    office = Office()
    async with Node.serving(await office.prepare(rig, tmp_path)) as office.node:
        office.asterisk.local_url = office.node.local_url
        yield office


async def converse(phone, session, pitch_hz):
    session.heard.clear()
    await phone.say_until(lambda: tone_ms(session.heard, 900) >= 60)
    await session.speak(200, pitch_hz=pitch_hz)
    await until(lambda: tone_ms(phone.heard(), pitch_hz) >= 60)


async def test_sip_calls_spread_and_outlive_a_kill_a_reload_and_a_drain(office, rig, tmp_path):
    node, provider = office.node, office.provider
    down_one_connection = ("-t", "t1", "-m", 8, "-r", 50, "-d", 200)
    assert await sipp_calls(rig, tmp_path, "uac", *down_one_connection) == 0
    started = [line for line in node.log if line["event"] == "call started"]
    assert len(started) == 8 and len({line["worker"] for line in started}) == 2
    await until(lambda: all(session.closed for session in provider.sessions))

    phones = [rig.peer(), rig.peer(), await office.secure_phone(), await office.secure_phone()]
    calls = {}  # by worker
    for phone in phones:
        session = await office.call(phone)
        await converse(phone, session, 500)
        worker = office.worker_of(session)
        assert office.holder_of("udp", phone.bridge_media[1]) == worker != node.process.pid
        calls.setdefault(worker, []).append((phone, session))
    (doomed, lost), (_, spared) = calls.items()

    os.kill(doomed, signal.SIGKILL)
    for phone, _ in lost:
        phone.reply(bye := await phone.expect("BYE"), 200)
        assert (bye["From"], bye["To"]) == (phone.them, phone.me)
    for phone, session in spared:
        await converse(phone, session, 700)

    office.authority = Authority()
    office.authority.table(tmp_path)
    node.process.send_signal(signal.SIGHUP)
    await node.logged("config reloaded")
    late = await office.secure_phone()
    spared.append((late, await office.call(late)))

    node.process.terminate()
    await node.logged("draining")
    prober = rig.peer()
    prober.bridge = rig.address
    assert (await prober.ask("OPTIONS")).kind == 503
    for phone, session in spared:
        await converse(phone, session, 1100)
        assert not phone.got("BYE") and (await phone.ask("BYE")).kind == 200
    assert await node.process.wait() == 0


async def test_audiosocket_streams_spread_and_return_from_a_transfer(office):
    address, stranger = ("127.0.0.1", office.asterisk.port), ("127.0.0.2", 0)
    for source, answer in ((stranger, b""), (None, bytes(3))):
        reader, writer = await asyncio.open_connection(*address, local_addr=source)
        writer.write(b"" if source else b"GET")
        assert await reader.read() == answer
        writer.close()

    calls = [await office.stream() for _ in range(4)]
    workers = [office.worker_of(session) for _, session in calls]
    assert len(set(workers)) == 2

    # The next turn is another worker's, so only its UUID can bring this stream back.
    phone, session = calls[-1]
    await ask_for_transfer(session)
    assert await phone.transfer_target() == DESK
    await phone.refuse_transfer()
    await until(lambda: session.responses_due)
    await session.speak(200, pitch_hz=700)
    await until(lambda: tone_ms(phone.received, 700, PCM_8K) >= 60)
    phone_port = phone.socket.get_extra_info("sockname")[1]
    assert office.holder_of("tcp", office.asterisk.port, phone_port) == workers[-1]

    os.kill(workers[-1], signal.SIGKILL)
    for worker, (phone, session) in zip(workers, calls, strict=True):
        if worker == workers[-1]:
            await until(lambda phone=phone: not phone.streaming)
        else:
            phone.say(tone(900, 100, PCM_8K))
            await until(lambda s=session: tone_ms(s.heard, 900, s.input_format) >= 60)
