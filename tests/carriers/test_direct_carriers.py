"""The habits and traps of Exotel, chan_websocket and AudioSocket."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from bridge.call.events import CallStarted, LineAttached
from bridge.carriers.asterisk import chan_websocket
from bridge.carriers.base import direct
from tests.carriers.test_conformance import transferring
from tests.fakes.asterisk import AudioSocketPhone, FakeAsterisk, FakeAudioSocket
from tests.fakes.carrier import PCM_8K, PCM_16K
from tests.fakes.direct import DirectPhone
from tests.fakes.exotel import FakeExotel
from tests.support import http_server, tone, tone_ms, until

every_direct_line = pytest.mark.parametrize("carrier", [FakeExotel, FakeAsterisk, FakeAudioSocket])
both_asterisks = pytest.mark.parametrize("carrier", [FakeAsterisk, FakeAudioSocket])


@every_direct_line
async def test_only_the_pbx_may_ask_for_a_destination(harness, carrier):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    bridge.carrier.forges = True
    path = f"transfer?CallSid={phone.id}" if carrier is FakeExotel else f"transfer/{phone.id}"
    assert await phone.get(path) == (401, "")


async def test_audiosocket_has_no_transfer_route_without_a_password(harness):
    bridge = await harness.bridge(
        carrier=FakeAudioSocket, carriers={"audiosocket": {"password": None}}
    )
    assert await AudioSocketPhone(bridge.carrier).get("transfer/1") == (404, "")


async def test_a_dialplan_that_asks_late_is_still_told_the_destination(harness, monkeypatch):
    monkeypatch.setattr(direct, "ASK_WITHIN_S", 0)
    monkeypatch.setattr(DirectPhone, "on_stream_closed", lambda phone: asyncio.sleep(0))
    bridge, phone, _ = await transferring(harness, FakeAsterisk)
    assert await bridge.ending() == "transferred"
    assert await phone.get(f"transfer/{phone.id}") == (200, "+12025550103|25")


async def test_exotel_is_asked_for_its_longest_talk_and_no_more_ringing_than_it_gives(harness):
    _, phone, _ = await transferring(harness, FakeExotel, desk={"ring_s": 120})
    assert await phone.transfer_target() and phone.conversation_s == 4500


@both_asterisks
async def test_an_id_that_is_used_again_never_joins_another_conversation(harness, carrier):
    bridge, first, _ = await transferring(harness, carrier)
    await first.transfer_target()
    for count in (1, 2):
        phone, _ = await bridge.call(id=first.id)
        await phone.hang_up()
        assert await bridge.ending(count - 1) == "caller_hung_up"
    assert len(bridge.events(CallStarted)) == 3


@pytest.mark.parametrize("carrier", [FakeExotel, FakeAsterisk])
async def test_custom_values_become_parameters(harness, carrier):
    bridge = await harness.bridge(carrier=carrier)
    await bridge.call(params={"tenant": "t 1"})
    assert bridge.seen[0][0].facts.params == {"tenant": "t 1"}


@pytest.mark.parametrize("carrier", [FakeExotel, FakeAudioSocket])
@pytest.mark.parametrize("caller_waits", [True, False])
async def test_a_slow_admission_loses_no_audio_and_leaves_no_call(harness, carrier, caller_waits):
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def hook(request):
        asked.set()
        await may_answer.wait()
        return web.json_response({})

    address = await harness.stack.enter_async_context(http_server(hook))
    hooks = {"call_start": {"url": f"http://{address}", "timeout_s": 10}}
    bridge = await harness.bridge(carrier=carrier, hooks=hooks)
    bridge.carrier.spawn(bridge.carrier.ring())
    await asked.wait()
    (phone,) = bridge.carrier.phones
    phone.say(tone(700, 200, PCM_8K))
    await until(lambda: phone.has_said_it)
    if not caller_waits:
        await phone.hang_up()
    may_answer.set()
    if caller_waits:
        model = await bridge.provider.session()
        await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 180)
    else:
        assert await bridge.ending() == "caller_hung_up"


async def test_a_second_exotel_stream_cannot_take_over_a_call(harness):
    bridge = await harness.bridge(carrier=FakeExotel)
    first, _ = await bridge.call()
    second = type(first)(bridge.carrier)
    second.id, second.facts = first.id, first.facts
    await second.open()
    await until(lambda: not second.streaming)
    assert first.streaming and len(bridge.events(LineAttached)) == 1


async def test_asterisks_audio_may_come_before_its_start(harness):
    bridge = await harness.bridge(carrier=FakeAsterisk)
    _, model = await bridge.call(early_audio=tone(700, 200))
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 180)


async def queue_full(bridge):
    phone, model = await bridge.call()
    await phone.send("MEDIA_XOFF")
    await phone.press("1#")  # once these have arrived, so has that
    await until(lambda: model.texts)
    phone.queue_is_full = True
    await model.speak(1000)
    return phone


async def test_nothing_is_sent_or_lost_while_asterisks_queue_is_full(harness):
    bridge = await harness.bridge(carrier=FakeAsterisk)
    phone = await queue_full(bridge)
    await until(lambda: bridge.seen[0][0].state.agent.playout.utterances)
    phone.queue_is_full = False
    await phone.send("MEDIA_XON")
    await until(lambda: tone_ms(phone.played, 500) == 1000)


async def test_a_queue_that_stays_full_ends_the_call(harness, monkeypatch):
    monkeypatch.setattr(chan_websocket, "_MAX_HELD_S", 0.5)
    bridge = await harness.bridge(carrier=FakeAsterisk)
    await queue_full(bridge)
    assert await bridge.ending() == "line_stalled"


@pytest.mark.parametrize(("codec", "size"), [("g729", 20), ("ulaw", 0), ("slin", 321)])
async def test_a_format_that_cannot_be_carried_ends_an_asterisk_call(harness, codec, size):
    bridge = await harness.bridge(carrier=FakeAsterisk)
    url = f"{bridge.service.local_url}/asterisk/stream?from=+12025550101"
    async with bridge.http.ws_connect(url, headers=bridge.carrier.login()) as socket:
        start = {"event": "MEDIA_START", "format": codec, "optimal_frame_size": size}
        await socket.send_str(json.dumps(start))
        await socket.receive()
    assert await bridge.ending() == "line_malformed"
    assert bridge.seen[0][0].facts.from_number == "+12025550101"


async def test_audiosocket_is_paced_and_kept_alive(harness):
    bridge = await harness.bridge(carrier=FakeAudioSocket)
    phone, model = await bridge.call(sends_frames=False)
    await until(lambda: phone.received)
    assert not any(phone.received)
    began_at = asyncio.get_running_loop().time()
    await model.speak(10_000)
    await until(lambda: tone_ms(phone.received, 500, PCM_8K) >= 200)
    elapsed_ms = (asyncio.get_running_loop().time() - began_at) * 1000
    assert tone_ms(phone.received, 500, PCM_8K) <= elapsed_ms + 200


async def test_audiosocket_takes_split_packets_and_a_change_of_rate(harness):
    bridge = await harness.bridge(carrier=FakeAudioSocket)
    phone, model = await bridge.call()
    phone.sends_frames = False
    packet = b"\x12\x19\x00" + tone(700, 200, PCM_16K)
    for piece in (packet[:1], packet[1:4], packet[4:]):
        phone.socket.write(piece)
        await asyncio.sleep(0.01)
    await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 180)


async def test_audiosocket_turns_away_what_is_not_asterisk(harness):
    bridge = await harness.bridge(carrier=FakeAudioSocket)
    reader, writer = await asyncio.open_connection("127.0.0.1", bridge.carrier.port)
    writer.write(b"\x10\x00\x02ab")
    assert await reader.readexactly(3) == bytes(3)
    writer.close()
    assert not bridge.seen


async def test_audiosocket_hangs_up_if_admission_crashes(harness, monkeypatch):
    async def crash(*arguments):
        raise RuntimeError

    bridge = await harness.bridge(carrier=FakeAudioSocket)
    monkeypatch.setattr(bridge.service.switchboard, "admit", crash)
    reader, writer = await asyncio.open_connection("127.0.0.1", bridge.carrier.port)
    with contextlib.closing(writer):
        writer.write(b"\x01\x00\x10" + bytes(16))
        assert await asyncio.wait_for(reader.readexactly(3), 10) == bytes(3)
    assert not bridge.service.carriers["audiosocket"].unstarted
