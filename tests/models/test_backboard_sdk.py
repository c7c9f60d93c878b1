"""The vendor's own client checks the fake, and shows what the bridge should send."""

import base64

import pytest
from backboard import BackboardAPIError, BackboardClient

from tests.fakes.backboard import FakeBackboard
from tests.fakes.provider import KEY
from tests.support import until

NAMES = {"provider": "openai", "model": "gpt-realtime-2.1-mini"}


async def client_of(harness, fake):
    client = BackboardClient(api_key=KEY, base_url=f"http://{fake.address}/api")
    return await harness.stack.enter_async_context(client)


async def test_the_sdk_holds_a_conversation_with_the_fake(harness):
    fake = await harness.fake(FakeBackboard)
    client = await client_of(harness, fake)
    listed = await client.list_models(model_type="realtime")
    assert [f"{model.provider}/{model.name}" for model in listed.models] == fake.catalogue
    manual = {"audio": {"input": {"turn_detection": None}}}
    async with await client.connect_realtime(**NAMES, provider_options=manual) as sdk:
        model = await fake.session()
        assert sdk.thread_id == model.thread_id and sdk.input_format["sample_rate"] == 24000
        await sdk.send_audio(bytes(4800))
        await sdk.commit()
        await sdk.cancel()
        await until(lambda: model.count("cancel"))
        await model.send_audio(b"\1\2")
        await model.call_tools(("a", "find", {}))
        await sdk.submit_tool_outputs([{"tool_call_id": "a", "name": "find", "output": [4]}])
        await sdk.send_text("Hello.")
        await sdk.send_json({"type": "stop"})
        events = [await sdk.receive(15) for _ in range(5)]
    kinds = ["provider.event", "audio.delta", "tool.call", "response.done", "session.ended"]
    assert [event["type"] for event in events] == kinds
    assert base64.b64decode(events[1]["data"]) == b"\1\2"
    assert model.committed_ms == [100] and model.tool_results == [("a", [4])]
    assert model.texts == [("user", "Hello.")]
    fake.setup_error = {"code": "insufficient_credits", "message": "Add credits."}
    with pytest.raises(BackboardAPIError, match="Add credits"):
        await client.connect_realtime(**NAMES)


async def test_the_bridge_sends_the_setup_that_the_sdk_sends(harness):
    tool = {"name": "find", "description": "Find.", "parameters": {"type": "object"}}
    agent = {"instructions": "Take bookings.", "end_call": False}
    agent["tools"] = [tool | {"url": "http://127.0.0.1/never-called", "side_effects": False}]
    same = {"assistant_id": "a-1", "memory_pro": "Readonly", "web_search": "Auto"}
    model = same | {"voice": "cedar", "options": {"image_generation": "auto"}}
    bridge = await harness.bridge(FakeBackboard, agent=agent, model=model)
    _, ours = await bridge.call()
    client = await client_of(harness, bridge.provider)
    sdk = await client.connect_realtime(
        **NAMES | same,
        system_prompt="Take bookings.",
        tools=[{"type": "function", "function": tool}],
        provider_options={
            "audio": {
                "input": {"transcription": {"model": "gpt-transcribe"}},
                "output": {"voice": "cedar"},
            }
        },
        image_generation="auto",
    )
    await sdk.close()
    assert ours.setup == bridge.provider.sessions[1].setup
