"""Peers that misbehave lose their own connection, and nobody else notices."""

import asyncio
import contextlib
import dataclasses
from urllib.parse import urlsplit

import pytest

from bridge.call.events import CallEnded, ModelFailed
from bridge.carriers.base import socket_line
from bridge.models.base.session import SocketSession
from bridge.server import connections
from tests.fakes.twilio import TwilioPhone
from tests.support import tone, tone_ms, until


@pytest.fixture
async def bridge(harness):
    """With a bystander's call, which must still work at the end."""
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    yield bridge
    phone.say(tone(700, 100))
    await model.speak(100)
    await until(lambda: tone_ms(phone.played, 500) == 100 and tone_ms(model.heard, 700) >= 80)


async def connect(bridge):
    address = urlsplit(bridge.service.local_url)
    return await asyncio.open_connection(address.hostname, address.port)


async def closed(reader):
    with contextlib.suppress(ConnectionError):
        return await asyncio.wait_for(reader.read(), 15)


def frame(opcode, payload, fin=True):
    head = bytes([0x80 * fin | opcode, 0x80 | min(126, len(payload))])
    return head + (len(payload).to_bytes(2) if len(payload) > 125 else b"") + bytes(4) + payload


def raw(phone):
    return phone.socket._response.connection.transport


async def test_useless_messages_are_skipped_and_counted(bridge):
    phone, _ = await bridge.call()
    junk = ["", "{", "[]", '{"event": 1}', '{"event": "new"}', '{"event": "media"}', "[" * 50_000]
    junk += ['{"event": "media", "media": {"payload": "not base64"}}']
    for text in junk:
        await phone.socket.send_str(text)
    await phone.socket.send_bytes(b"\xff" * 160)
    raw(phone).write(frame(1, b'{"event": "\xff"}'))
    await phone.send("start", {"streamSid": "MZ2", "callSid": phone.sid})
    await until(lambda: bridge.skipped("line") == len(junk) + 3)
    assert not bridge.events(CallEnded)


async def test_a_message_in_fragments_is_joined(bridge):
    phone, _ = await bridge.call()
    phone.streaming = False
    raw(phone).write(frame(1, b'{"event":', fin=False) + frame(9, b"") + frame(0, b'"stop"}'))
    assert await bridge.ending() == "caller_hung_up"


async def test_audio_from_before_the_start_is_kept(bridge):
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    await phone.send_audio(early := tone(900, 100))
    await phone.start()
    model = await bridge.provider.session(1)
    await until(lambda: model.heard.startswith(early))


async def test_audio_from_before_the_start_is_bounded(bridge):
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    for _ in range(15):
        await phone.send_audio(tone(900, 1000))
    await until(lambda: bridge.skipped("line") == 3)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x81\xff" + (1 << 30).to_bytes(8), "line_malformed"),
        (
            frame(1, bytes(60_000), fin=False) + frame(0, bytes(60_000), fin=False) * 5,
            "line_malformed",
        ),
        (b"GET / HTTP/1.1\r\n\r\n", "line_malformed"),
        (frame(0, b"no beginning"), "line_malformed"),
        (frame(1, b'{"event":"connected"}') * 6000, "line_flooded"),
        (frame(9, b"") * 6000, "line_flooded"),
        (None, "line_lost"),
    ],
    ids=[
        "oversized",
        "oversized in pieces",
        "no frame",
        "stray piece",
        "flood",
        "ping flood",
        "reset",
    ],
)
async def test_worse_ends_that_call_with_a_reason(bridge, data, reason):
    phone, model = await bridge.call()
    phone.streaming = False
    raw(phone).write(data) if data else raw(phone).abort()
    assert await bridge.ending() == reason
    await until(lambda: model.closed)
    assert phone.hung_up_by_bridge


async def test_a_socket_that_never_starts_is_closed(bridge, monkeypatch):
    monkeypatch.setattr(socket_line, "START_DEADLINE_S", 0.2)
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    assert (await phone.socket.receive(15)).type.name in ("CLOSE", "CLOSED")
    assert await bridge.ending() == "no_stream"


async def test_a_line_that_neither_sends_nor_reads_is_closed(bridge, monkeypatch):
    limits = dataclasses.replace(socket_line.LIMITS, ping_every_s=0.2)
    monkeypatch.setattr(socket_line, "LIMITS", limits)
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    phone.sends_frames = False
    await phone.start(listen=False)
    assert await bridge.ending() == "line_stalled"


async def test_a_model_that_stops_reading_is_replaced(bridge, monkeypatch):
    monkeypatch.setattr(
        SocketSession, "limits", dataclasses.replace(SocketSession.limits, ping_every_s=0.5)
    )
    _, model = await bridge.call()
    model.request.transport.pause_reading()
    assert (await bridge.event(ModelFailed)).detail == "socket stalled"
    model.drop()


async def test_unsent_bytes_cannot_pile_up_until_the_next_ping(bridge, monkeypatch):
    limits = dataclasses.replace(SocketSession.limits, ping_every_s=600)
    monkeypatch.setattr(SocketSession, "limits", limits)
    _, model = await bridge.call()
    model.request.transport.pause_reading()
    *_, call = bridge.service.switchboard.calls.values()
    for _ in range(16):
        call._performer._model.send_audio(bytes(1 << 20))
    assert (await bridge.event(ModelFailed)).detail == "socket stalled"
    model.drop()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"POST /twilio/voice HTTP/1.1\r\nHo",
        b"POST /twilio/voice HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nab",
    ],
)
async def test_a_request_that_drips_is_closed(bridge, monkeypatch, data):
    monkeypatch.setattr(connections, "REQUEST_DEADLINE_S", 0.2)
    reader, writer = await connect(bridge)
    writer.write(data)
    assert not await closed(reader)
    writer.close()


async def test_idle_connections_cannot_keep_a_webhook_out(bridge, monkeypatch):
    monkeypatch.setattr(connections, "MAX_WAITING", 5)
    idle = [await connect(bridge) for _ in range(20)]
    assert not await closed(idle[0][0])
    assert await bridge.carrier.ring()
    for _, writer in idle:
        writer.close()


async def test_an_oversized_body_is_refused(bridge):
    async with bridge.request("POST", "/twilio/voice", data=b"a" * 70_000) as response:
        assert response.status == 413


async def test_a_line_that_sends_audio_but_no_pong_is_alive(bridge, monkeypatch):
    limits = dataclasses.replace(socket_line.LIMITS, ping_every_s=0.3)
    monkeypatch.setattr(socket_line, "LIMITS", limits)
    phone = TwilioPhone(bridge.carrier)
    await phone.webhook()
    await phone.open()
    await phone.start(listen=False)
    model = await bridge.provider.session(1)
    await until(lambda: model.heard_ms > 1200 or bridge.events(CallEnded))
    assert not bridge.events(CallEnded)


@pytest.mark.parametrize(
    "after", [b"", frame(8, (1000).to_bytes(2)), frame(1, b'{"event":"stop"}')], ids=len
)
async def test_an_oversized_message_is_the_reason_whatever_follows_it(bridge, after):
    phone, _ = await bridge.call()
    phone.streaming = False
    size = (256 << 10) + 1
    raw(phone).write(b"\x81\xff" + size.to_bytes(8) + bytes(4) + b" " * size + after)
    assert await bridge.ending() == "line_malformed"
