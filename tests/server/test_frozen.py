"""A process that was frozen reads what has arrived before any deadline counts."""

import asyncio
import dataclasses
import time
from urllib.parse import urlsplit

from bridge.call.events import CallEnded, LineAttached, TransferFinished
from bridge.carriers.asterisk.audiosocket import line as audiosocket
from bridge.carriers.base import rest, socket_line
from bridge.carriers.webhook import flow
from bridge.server import connections
from bridge.sip import network, referral, transactions
from tests.carriers.test_callbacks import transferring
from tests.fakes.asterisk import FakeAudioSocket
from tests.fakes.twilio import FakeTwilio, TwilioPhone
from tests.sip.conftest import rig  # noqa: F401
from tests.sip.test_calls_out import refer
from tests.support import until

DEADLINE_S = 0.4


async def freeze():
    """Stop the loop until the deadline is long past, and then let its timers run first."""
    time.sleep(DEADLINE_S + 0.8)  # noqa: ASYNC251
    await asyncio.sleep(0.02)


async def test_a_streams_start_a_ping_and_a_request(harness, monkeypatch):
    bridge = await harness.bridge()
    monkeypatch.setattr(socket_line, "START_DEADLINE_S", DEADLINE_S)
    monkeypatch.setattr(connections, "REQUEST_DEADLINE_S", DEADLINE_S)
    limits = dataclasses.replace(socket_line.LIMITS, ping_every_s=DEADLINE_S)
    monkeypatch.setattr(socket_line, "LIMITS", limits)
    pinged, starting = TwilioPhone(bridge.carrier), TwilioPhone(bridge.carrier)
    await pinged.webhook()
    await starting.webhook()
    await pinged.open()
    pinged.sends_frames = False
    await pinged.start(listen=False)
    await asyncio.sleep(1.2 * DEADLINE_S)  # its first ping is out, and unanswered
    await starting.open()
    address = urlsplit(bridge.service.local_url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    await asyncio.sleep(0.02)
    await freeze()
    assert not bridge.events(CallEnded)
    pinged.sends_frames = True
    await starting.start()
    writer.write(b"GET /ready HTTP/1.1\r\nHost: a\r\n\r\n")
    assert b"200 OK" in await reader.readline()
    writer.close()
    await bridge.event(LineAttached, 1)


async def test_an_audiosockets_first_packet(harness, monkeypatch):
    monkeypatch.setattr(audiosocket, "START_DEADLINE_S", DEADLINE_S)
    bridge = await harness.bridge(carrier=FakeAudioSocket)
    _, writer = await asyncio.open_connection("127.0.0.1", bridge.carrier.port)
    await until(lambda: bridge.service.carriers["audiosocket"].unstarted)
    await freeze()
    assert bridge.service.carriers["audiosocket"].unstarted
    writer.write(b"\x01\x00\x10" + bytes(16))
    await bridge.event(LineAttached)
    writer.close()


async def test_a_rest_request_and_the_start_of_a_transfer(harness, monkeypatch):
    monkeypatch.setattr(rest, "_TRY_TIMEOUT_S", DEADLINE_S)
    monkeypatch.setattr(flow, "BEGIN_WITHIN_S", DEADLINE_S)
    on_rest, answered = FakeTwilio.on_rest, asyncio.Event()

    async def frozen_meanwhile(carrier, request):
        if not answered.is_set():
            await freeze()
        answered.set()
        return await on_rest(carrier, request)

    monkeypatch.setattr(FakeTwilio, "on_rest", frozen_meanwhile)
    bridge, phone, _ = await transferring(harness, FakeTwilio, stalls=True)
    await answered.wait()
    await asyncio.sleep(0.05)
    await freeze()
    assert not bridge.events(TransferFinished)
    await bridge.carrier.stalled.pop()()
    await phone.transfer_target()
    await phone.pick_up_transfer()
    assert await bridge.ending() == "transferred"


async def test_a_sip_ack_and_a_new_connection(rig, monkeypatch):  # noqa: F811
    monkeypatch.setattr(transactions, "T1_S", DEADLINE_S / 64)
    monkeypatch.setattr(network, "UNAUTHENTICATED_DEADLINE_S", DEADLINE_S)
    bridge, phone = await rig.start(), rig.peer()
    ok = await phone.ask("INVITE", phone.sdp())
    _, writer = await asyncio.open_connection(*rig.address)
    await until(lambda: rig.sip.network.connections)
    await freeze()
    assert rig.sip.network.connections and not bridge.events(CallEnded)
    phone.send("ACK", "", {"To": ok["To"]})
    await bridge.event(LineAttached)
    writer.close()


async def test_a_sip_refer(rig, monkeypatch):  # noqa: F811
    monkeypatch.setattr(referral, "BEGIN_WITHIN_S", DEADLINE_S)
    phone, _, request = await refer(rig)
    await freeze()
    phone.reply(request, 202)
    await phone.notify(486)
    assert (await rig.bridge.event(TransferFinished)).outcome == "busy"
