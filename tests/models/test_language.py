"""An agent's language reaches the transcriber, in a form that each fake's checks accept."""

import json

import pytest

from bridge.models.base.session import SocketSession
from tests.fakes.backboard import FakeBackboard
from tests.fakes.gemini import FakeGemini
from tests.fakes.openai import FakeOpenAI, FakePreview
from tests.fakes.xai import FakeXai


@pytest.mark.parametrize(
    ("provider", "model", "hint"),
    [
        (FakeOpenAI, {}, {"languages": ["es"]}),
        (FakeOpenAI, {"transcriber": "gpt-4o-transcribe"}, {"language": "es"}),
        (FakePreview, {}, {"language": "es"}),
        (FakeXai, {}, {"language_hint": "es-MX"}),
        (FakeGemini, {}, {"languageCodes": ["es-MX"]}),
        (FakeBackboard, {}, {"languages": ["es"]}),
    ],
)
async def test_the_transcriber_is_told(harness, monkeypatch, provider, model, hint):
    sent, send = [], SocketSession.send

    def noting(session, message):
        sent.append(json.dumps(message))
        send(session, message)

    monkeypatch.setattr(SocketSession, "send", noting)
    bridge = await harness.bridge(provider, agent={"language": "es-MX"}, model=model)
    await bridge.call()
    assert json.dumps(hint)[1:-1] in "".join(sent)
