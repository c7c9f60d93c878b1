"""Agents that inherit, hand over and take messages, from the config to the record."""

import tomllib
from pathlib import Path

import pytest

from bridge.call.events import HandedOver, MessageTaken
from bridge.config import ConfigError
from bridge.config.loading import parse_config
from tests.fakes.gemini import FakeGemini
from tests.support import until

BASE = """
[carriers.twilio]
auth_token = "made-up"
[agents.default]
numbers = ["+12025550102"]
instructions = "Reception."
model = { provider = "openai", api_key = "first", voice = "marin" }
keypad.actions = { 1 = "transfer:billing", 9 = "hang_up" }
transfers.billing.agent = "billing"
silence = { prompts = 3, prompt_after_s = 20 }
[agents.billing]
"""


def billing(text):
    return parse_config(tomllib.loads(BASE + text), Path("my.toml"), {}).agents["billing"]


def test_an_agent_inherits_all_but_numbers_and_the_way_to_itself():
    agent = billing('like = "default"\nsilence.prompts = 1\nmodel.voice = "cedar"')
    assert (agent.instructions, agent.numbers, agent.transfers) == ("Reception.", [], {})
    assert (agent.silence.prompts, agent.silence.prompt_after_s) == (1, 20)
    assert (agent.model.voice, agent.model.key) == ("cedar", "first")
    assert agent.keypad.actions == {"9": "hang_up"}


def test_a_destination_may_be_named_provider():
    first = '[agents.default.transfers.provider]\nagent = "billing"\n'
    assert billing(f'like = "default"\n{first}').transfers == {}
    third = '[agents.north]\nlike = "default"\ntransfers.provider.agent = "default"'
    agents = parse_config(tomllib.loads(f'{BASE}like = "default"\n{third}'), Path(), {}).agents
    assert list(agents["north"].transfers) == ["billing", "provider"]


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({"speed": 2}, {"provider": {"type": "cartesia", "speed": 2}, "endpoint": {"url": "x"}}),
        ({"type": "open_ai"}, {"provider": {"type": "open_ai"}}),
    ],
)
def test_options_are_merged_unless_they_choose_another_vendor(own, kept):
    speak = {"provider": {"type": "cartesia"}, "endpoint": {"url": "x"}}
    first = {"provider": "deepgram", "api_key": "made-up", "options": {"agent": {"speak": speak}}}
    second = {"options": {"agent": {"speak": {"provider": own}}}}
    agents = {"default": {"model": first}, "north": {"like": "default", "model": second}}
    config = parse_config(tomllib.loads(BASE) | {"agents": agents}, Path(), {})
    assert config.agents["north"].model.options["agent"]["speak"] == kept


def test_it_can_drop_what_it_inherits():
    assert billing('like = "default"\ninstructions = "@null"').instructions == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('like = "defualt"', r"billing\.like: names no agent.*default"),
        ('like = "billing"', "circle: billing > billing"),
        ('like = "default"\nmodel.provider = "xai"', r"billing\.model\.api_key: is missing"),
        ('like = "default"\ntransfers.x.agent = "billing"', "must name another agent"),
        ('like = "default"\ntransfers.x = { agent = "default", to = "+1" }', "remove one"),
        ('like = "default"\ntransfers.x.description = "A desk"', r"x\.to: is missing"),
        ('like = "default"\ntransfers.x = { agent = "default", when = "open" }', "opening_hours"),
        ('like = "default"\nlanguage = "Spanish"', 'language: .*write "es"'),
        ('like = "default"\ntake_message = true\n[records]\nenabled = false', "needs records"),
        ('like = "default"\ngreeting.text = "Hello {{name}}"', "is not a placeholder"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        billing(text)


async def test_a_hand_over_to_another_provider_and_its_message_are_one_record(harness):
    second = await harness.fake(FakeGemini)
    colleague = {"like": "default", "model": second.table(), "take_message": True}
    bridge = await harness.bridge(
        agent={"transfers": {"billing": {"agent": "billing"}}},
        model={"max_sessions": 1},
        records={"transcripts": False},
        agents={"billing": colleague},
    )
    phone, first = await bridge.call()
    await first.speak(100)
    await first.call_tools(("a", "transfer_call", {"destination": "billing"}))
    await bridge.event(HandedOver)
    model = await second.session()
    await until(lambda: model.texts and first.closed)
    message = {"name": "Ann", "number": "202 555 0104", "message": "Card 4111 1111 1111 1111."}
    await model.call_tools(("b", "take_message", message))
    await bridge.event(MessageTaken)
    await bridge.call()  # the first model's place is free again
    await phone.hang_up()
    await bridge.ending()
    async with bridge.request("GET", "/api/calls?q=2025550104") as response:
        (record,) = (await response.json())["calls"]
    assert (record["agent"], record["agents"]) == ("default", ["default", "billing"])
    (stored,) = record["messages"]
    assert (stored["name"], stored["number"]) == ("Ann", "202 555 0104")
    assert stored["message"].startswith("Card ") and "4111" not in stored["message"]


@pytest.mark.parametrize(("port", "has_key"), [(1, True), (2, False)])
def test_a_reviews_key_is_not_inherited_for_another_server(port, has_key):
    own = f'like = "default"\nreview.url = "http://127.0.0.1:{port}"\n'
    first = '[agents.default.review]\nurl = "http://127.0.0.1:1"\napi_key = "made-up"\nname = "m"'
    review = billing(own + first).review
    assert (review.name, review.api_key is not None) == ("m", has_key)
