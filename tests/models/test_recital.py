import asyncio

import pytest

from bridge.audio.formats import MULAW
from tests.fakes.gemini import FakeGemini
from tests.fakes.omnia import FakeOmnia
from tests.fakes.openai import FakeOpenAI
from tests.support import tone_ms, until


async def reciting(harness, provider):
    bridge = await harness.bridge(provider)
    phone, _ = await bridge.call()
    call = bridge.seen[0][0]
    return bridge, phone, call, asyncio.create_task(call.recite("Wants a refund."))


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeGemini])
async def test_it_is_said_in_a_session_of_its_own_and_paid_for_by_the_call(harness, provider):
    bridge, phone, call, recital = await reciting(harness, provider)
    aside = await bridge.provider.session(1)
    await until(lambda: aside.texts)
    assert "Wants a refund." in aside.texts[-1][1]
    await aside.speak(600)
    assert tone_ms((await recital).in_format(MULAW), 500) >= 560
    assert not phone.played and call.usage.output_audio_tokens and not bridge.transcript()


async def test_a_session_that_drops_gives_nothing_and_harms_no_call(harness):
    bridge, _, call, recital = await reciting(harness, FakeOpenAI)
    (await bridge.provider.session(1)).drop()
    assert await recital is None and not call.ended


async def test_a_model_without_text_is_not_asked(harness):
    bridge, _, _, recital = await reciting(harness, FakeOmnia)
    assert await recital is None and len(bridge.provider.sessions) == 1


async def test_a_provider_that_cannot_open_another_session_gives_nothing(
    harness, logs, monkeypatch
):
    _, _, call, recital = await reciting(harness, FakeOpenAI)
    monkeypatch.setattr("bridge.models.openai.settings.OpenAISession", None)
    assert await recital is None and not call.ended
    (crash,) = [line for line in logs if line["event"] == "model session crashed"]
    logs.remove(crash)
