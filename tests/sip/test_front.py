"""The SIP front and two workers, all in this process. `test_workers.py` has real processes."""

import asyncio
import socket
from functools import partial
from pathlib import Path

import pytest

from bridge.call.events import CallStarted
from bridge.carriers.base import channel
from bridge.server import Service
from bridge.sip.settings import SipSettings
from bridge.workers.shared import SharedMachine, private_folder
from tests.sip.peer import CALLER, DIALLED, auth_params, digest
from tests.sip.secure_peer import Authority, SecurePeer
from tests.sip.test_calls_out import CHALLENGE, LOGIN, proves_login
from tests.sip.test_trunks import at, dial_again
from tests.support import http_server, until

OUTBOUND = {"allow": ["+1"], "from": CALLER}


class Node:
    def __init__(self, rig, folder, monkeypatch):
        self.rig, self.folder, self.monkeypatch = rig, folder, monkeypatch
        self.workers, self.other_loads = [], {}

    async def start(self, sip=(), count=2, **tables):
        sip = {"host": "127.0.0.1", "port": 0, "allow": ["127.0.0.1"]} | dict(sip)
        self.path = self.folder / "sip.front"
        self.front = SipSettings.model_validate(sip).front("sip", self.loads, self.path)
        await self.front.start()
        self.rig.harness.stack.push_async_callback(self.front.stop)
        for number in range(count):
            machine = SharedMachine("a", self.folder, count, number)
            self.monkeypatch.setattr("tests.harness.Service", partial(Service, machine=machine))
            self.workers.append(await self.rig.start(sip, **tables))

    def loads(self):
        boards = enumerate(worker.service.switchboard for worker in self.workers)
        ours = {n: len(board.calls) for n, board in boards if not board.refusal_reason}
        return ours | self.other_loads

    @property
    def calls_started(self):
        return [len(worker.events(CallStarted)) for worker in self.workers]

    def sip_of(self, number):
        return self.workers[number].service.carriers["sip"]

    def kill(self, number):
        """As far as the front can tell."""
        self.sip_of(number).network._channel.close()
        for request in list(self.sip_of(number).transactions.outgoing.values()):
            request._expire()

    async def add_stuck_worker(self):
        """It has the fewest calls, and never reads."""
        stuck = self.rig.stack.enter_context(socket.socket(socket.AF_UNIX))
        stuck.connect(str(self.path))
        stuck.send(b"\0\x09")
        self.other_loads[9] = -1
        await until(lambda: len(self.front.workers) > len(self.workers))
        return stuck


@pytest.fixture
async def node(rig, monkeypatch):
    folder = rig.harness.stack.enter_context(private_folder())
    yield (node := Node(rig, Path(folder), monkeypatch))
    for number in range(len(node.workers)):
        for leg in list(node.sip_of(number).legs.values()):
            leg.abandon()


def login(challenge):
    params = auth_params(challenge["WWW-Authenticate"])
    params |= {"uri": f"sip:{DIALLED}@127.0.0.1", "nc": "00000001", "cnonce": "c"}
    params |= {"username": "desk", "response": digest(params, "INVITE", "desk", "made-up")}
    return {"Authorization": "Digest " + ", ".join(f'{k}="{v}"' for k, v in params.items())}


async def test_a_login_is_good_once_on_the_whole_machine_but_its_invite_may_be_repeated(node, rig):
    await node.start({"allow": [], "users": {"desk": "made-up"}})
    phone = rig.peer()
    credentials = login(await phone.invite())
    ok = await phone.ask("INVITE", phone.sdp(), credentials)
    invite = phone.last
    phone.them = ok["To"]
    phone.send("ACK")
    answers = len(phone.got(200))
    phone.socket.sendto(invite, phone.bridge)
    await until(lambda: len(phone.got(200)) > answers)
    assert {each["To"] for each in phone.got(200)} == {ok["To"]}
    assert (await rig.peer().invite(headers=credentials)).kind == 401
    assert node.calls_started == [1, 0]


async def test_a_late_repeat_of_an_invite_starts_no_call_on_another_worker(node, rig):
    await node.start()
    phone = rig.peer()
    untagged = phone.them
    await phone.invite()
    phone.them = untagged
    assert (await phone.invite()).kind == 482 and node.calls_started == [1, 0]


async def test_an_invite_that_waits_for_the_hook_is_cancelled_or_outlives_its_worker(node, rig):
    may_answer = asyncio.Event()

    async def hook(request):
        await may_answer.wait()

    async with http_server(hook) as address:
        await node.start(hooks={"call_start": {"url": f"http://{address}/", "timeout_s": 10}})
        cancelling, orphaned = rig.peer(), rig.peer()
        for phone in (cancelling, orphaned):
            phone.send("INVITE", phone.sdp())
            await phone.expect(100)
        assert (await cancelling.ask("CANCEL", same_branch=True)).kind == 200
        await cancelling.expect(487)
        node.kill(1)
        await orphaned.expect(503)
        may_answer.set()


async def test_options_speaks_for_the_machine_and_a_worker_words_the_refusal(node, rig):
    await node.start(server={"overflow_to": "+12025550199"})
    first, second = (worker.service.switchboard for worker in node.workers)
    first.draining = True
    assert (await rig.peer().ask("OPTIONS")).kind == 200
    assert (await rig.peer().invite()).kind == 200 and node.calls_started == [0, 1]
    second.draining = True
    assert (await rig.peer().ask("OPTIONS")).kind == 503
    assert (await rig.peer().invite()).kind == 302


async def test_a_stranger_reaches_no_worker_and_is_counted_once(node, rig, monkeypatch):
    monkeypatch.setattr("bridge.sip.workers.front._REPORT_SKIPPED_S", 0.01)
    await node.start()
    phone, stranger, passed_on = rig.peer(), rig.peer("127.0.0.2"), []
    await phone.invite()
    await phone.ask("OPTIONS")
    for worker in node.front.workers:
        monkeypatch.setattr(worker.channel, "send", partial(note_down, passed_on, worker.channel))
    stranger.call_id, stranger.me = phone.call_id, phone.me
    assert (await stranger.ask("INVITE", stranger.sdp())).kind == 403
    assert (await stranger.ask("CANCEL", same_branch=True)).kind == 481
    assert (await stranger.ask("BYE", "", {"To": "<sip:1@127.0.0.1>;tag=guess"})).kind == 481
    stranger.socket.sendto(b"nonsense", stranger.bridge)
    await until(lambda: sum(worker.skipped("sip") for worker in node.workers) == 3)
    assert set(passed_on) == {"Skipped"}


def note_down(names, to, note):
    names.append(type(note).__name__)
    return channel.Channel.send(to, note)


async def test_there_is_one_registration_and_every_worker_shows_its_state(node, rig):
    trunk = rig.peer()
    await node.start({"trunk": at(trunk) | LOGIN | {"register": True}})
    trunk.reply(await trunk.expect("REGISTER"), 401, headers={"WWW-Authenticate": CHALLENGE})
    register = await trunk.expect("REGISTER")
    assert proves_login(register, "Authorization") and f":{rig.address[1]}>" in register["Contact"]
    trunk.reply(register, 200)
    await until(lambda: all(node.sip_of(n).checks["sip_registration"]() == "ok" for n in (0, 1)))
    stopping = asyncio.create_task(rig.harness.stack.aclose())
    leaving = await trunk.expect("REGISTER")
    trunk.reply(leaving, 200)
    await stopping
    assert leaving["Expires"] == "0"
    assert len({each["Call-ID"] for each in trunk.got("REGISTER")}) == 1


@pytest.mark.parametrize("status", [487, 200])
async def test_a_dead_workers_call_out_stops_ringing(node, rig, status):
    trunk = rig.peer()
    await node.start({"trunk": at(trunk) | LOGIN}, count=1, outbound=OUTBOUND)
    await dial_again(node.workers[0])
    invite = await trunk.expect("INVITE")
    trunk.reply(invite, 180)
    await until(lambda: any(leg.dialog.is_proceeding for leg in node.sip_of(0).legs.values()))
    copies = len(trunk.got("INVITE"))
    node.kill(0)
    await until(lambda: len(trunk.got("INVITE")) > copies)
    assert vars(trunk.got("INVITE")[-1]) | {"taken": True} == vars(invite)
    trunk.reply(invite, 180)
    cancel = await trunk.expect("CANCEL")
    trunk.reply(cancel, 200)
    trunk.reply(invite, status, trunk.sdp() if status == 200 else "")
    await trunk.expect("ACK")
    assert cancel["Via"] == invite["Via"]
    if status == 200:  # the answer has crossed the CANCEL
        trunk.reply(await trunk.expect("BYE"), 200)


async def test_a_dead_workers_bye_has_the_dialogs_route_sequence_and_login(node, rig):
    trunk = rig.peer()
    await node.start({"trunk": at(trunk) | LOGIN}, count=1, outbound=OUTBOUND)
    await dial_again(node.workers[0])
    invite, route = await trunk.expect("INVITE"), f"<sip:127.0.0.1:{trunk.port};lr>"
    trunk.reply(invite, 200, trunk.sdp(), {"Record-Route": route})
    await trunk.expect("ACK")
    moved = await trunk.ask("UPDATE", "", {"Contact": "<sip:moved@127.0.0.1>"})
    assert moved.kind == 200
    node.kill(0)
    bye = await trunk.expect("BYE")
    assert (bye.uri, bye["Route"], bye["CSeq"]) == ("sip:moved@127.0.0.1", route, "2 BYE")
    assert (bye["From"], bye["To"], bye["Call-ID"]) == (trunk.them, trunk.me, trunk.call_id)
    trunk.reply(bye, 407, headers={"Proxy-Authenticate": CHALLENGE})
    bye = await trunk.expect("BYE")
    assert proves_login(bye, "Proxy-Authorization")
    trunk.reply(bye, 200)


async def test_both_workers_call_out_on_the_fronts_one_tls_connection(node, rig, tmp_path):
    authority, trunk = Authority(), rig.peer(kind=SecurePeer)
    await trunk.serve(authority.server("127.0.0.1"))
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    table = {"trunk": at(trunk) | {"transport": "tls"}, "ca_certificates": str(trusted)}
    await node.start(table, outbound=OUTBOUND, records={"enabled": False})
    for worker in node.workers:  # they share the queue, so either could take any dial
        await worker.service.dialler.stop()
    for worker in node.workers:
        worker.service.dialler.start()
        await dial_again(worker)
        invite = await trunk.expect("INVITE")
        trunk.reply(invite, 486)
        assert await worker.ending() == "busy"
        await worker.service.dialler.stop()
        (connection,) = node.front.network.connections.values()
        assert f":{connection.local_port};transport=tls" in invite["Contact"]


async def test_a_stuck_worker_has_a_bounded_queue_and_loses_its_turn(node, rig, monkeypatch):
    monkeypatch.setattr(channel, "MAX_UNSENT_BYTES", 20_000)
    monkeypatch.setattr("bridge.carriers.base.front._SLOW_S", 0)
    await node.start(count=1)
    node.other_loads[0] = 5
    stuck = await node.add_stuck_worker()
    waiting, prober = rig.peer(), rig.peer()
    waiting.send("INVITE", waiting.sdp(), {"X-Padding": "x" * 15_000})
    for _ in range(100):
        waiting.repeat()
        await prober.ask("OPTIONS")
    assert (await rig.peer().invite()).kind == 200 and not waiting.inbox
    await until(lambda: (node.front.network.skipped + node.sip_of(0).skipped)["worker_behind"])
    stuck.close()
    await waiting.expect(503)
