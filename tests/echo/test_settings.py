"""Echo stands in for a real model when one line of a config is changed."""

import tomllib

import pytest

from bridge.config import ConfigError, parse_config
from bridge.server import Service
from bridge.testing import Phone
from tests.support import ROOT

EXAMPLES = ["openai", "azure", "xai", "gemini", "backboard", "omnia", "openai-live", "local"]


def config(agent, folder=ROOT / "configs"):
    tables = {
        "server": {"port": 0, "max_lag_ms": 60_000},
        "carriers": {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}},
        "agents": {"default": agent | {"model": agent["model"] | {"provider": "echo"}}},
    }
    keys = {"BACKBOARD_API_KEY": "made-up", "OMNIA_API_KEY": "made-up"}
    return parse_config(tables, folder / "callbridge.toml", keys)


@pytest.mark.parametrize("example", EXAMPLES)
def test_it_takes_any_providers_example_but_not_its_address_or_key(example):
    agent = tomllib.loads((ROOT / f"configs/{example}.toml").read_text())["agents"]["default"]
    model = config(agent).agents["default"].model
    assert not model.is_set("url") and not model.key and model.label == "echo"


async def test_it_answers_in_the_place_of_the_real_model_and_names_what_it_sets_aside(
    logs, tmp_path
):
    turns = {"silence_duration_ms": 700, "threshold": 0.6}
    model = {"url": "ws://127.0.0.1:9", "api_key": "k", "voice": "marin", "turn_detection": turns}
    tool = {"name": "find", "description": "Find.", "url": "http://127.0.0.1:9"}
    loaded = config({"instructions": "Take bookings.", "tools": [tool], "model": model}, tmp_path)
    async with Service(loaded) as service, Phone.ring(loaded, url=service.local_url) as phone:
        assert await phone.wait_for_agent(30)
    assert not [line for line in logs if "fault" in line]
    assert loaded.agents["default"].model.turn_detection.silence_duration_ms == 700
    named = [line["keys"] for line in logs if line["event"].startswith("echo has no use")]
    assert named == ["url, api_key, voice, turn_detection.threshold"]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"vioce": "marin"}, "vioce: is not a setting"),
        ({"turn_detection": {"silence_ms": 700}}, "silence_ms: is not a setting"),
        ({"audio": "opus"}, 'echo cannot do "opus"'),
    ],
)
def test_a_mistake_is_still_refused(model, complaint):
    with pytest.raises(ConfigError, match=complaint):
        config({"model": model})
