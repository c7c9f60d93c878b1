"""Opt-in: one short call to each real model of your own config. It costs a few cents.

CALLBRIDGE_LIVE_CONFIG=callbridge.toml scripts/test tests/test_live.py
"""

import asyncio
import os
from pathlib import Path

import pytest

from bridge.audio.clips import shipped_clip
from bridge.call.events import BargedIn, ModelFailed, Said
from bridge.config import builtin_config, load_config
from bridge.server import Service
from bridge.testing import Phone

CONFIG = os.environ.get("CALLBRIDGE_LIVE_CONFIG")
AGENTS = load_config(Path(CONFIG)).agents.values() if CONFIG else ()
MODELS = {model.label: model for agent in AGENTS for model in agent.models}


@pytest.mark.skipif(not CONFIG, reason="set CALLBRIDGE_LIVE_CONFIG to call real providers")
@pytest.mark.parametrize("label", MODELS or ["none"])
async def test_it_answers_and_can_be_interrupted(label, tmp_path):
    config, model, events = builtin_config(port=0, data_dir=str(tmp_path)), MODELS[label], []
    changes = {"model": model, "speak_first": False}
    if model.traits.takes_instructions:
        changes["instructions"] = "Answer every question in five full sentences."
    config.agents["default"] = config.agents["default"].model_copy(update=changes)
    async with (
        Service(config, [lambda call, event: events.append(event)]) as service,
        Phone.ring(config, url=service.local_url) as phone,
    ):
        for speech in ("demo-question", "demo-interruption"):
            await phone.say(shipped_clip(speech))
            assert await phone.wait_for_agent(20), events
            await asyncio.sleep(0.5)
        await phone.wait_for_silence(timeout_s=30)
    speakers = {
        event.entry.speaker for event in events if isinstance(event, Said) and event.entry.text
    }
    assert not [event for event in events if isinstance(event, ModelFailed)]
    assert speakers == {"caller", "agent"}
    assert model.traits.full_duplex or any(isinstance(event, BargedIn) for event in events)
