"""The simulated phone rings over SIP."""

import pytest

from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_8K
from bridge.testing import CallFailed, Phone
from tests.support import tone, tone_ms, until


def ring(rig, **sip):
    config = rig.bridge.config(sip={"port": rig.address[1], **sip})
    return Phone.ring(config, url=rig.bridge.service.local_url)


@pytest.mark.parametrize("sip", [{}, {"allow": [], "users": {"ann": "made-up-password"}}])
async def test_a_call_with_sound_and_keys(rig, sip):
    bridge = await rig.start(sip)
    async with ring(rig) as phone:
        model = await rig.session()
        await phone.say(Clip(tone(700, 400, ("pcm", 8000)), PCM_8K))
        await until(lambda: tone_ms(model.heard, 700, model.input_format) >= 200)
        assert not phone.heard.audio
        await phone.press("110#")
        await until(lambda: model.texts)
        await model.speak(500)
        await until(lambda: tone_ms(phone.heard.in_format(PCM_8K), 500, ("pcm", 8000)) >= 60)
        record = await phone.record()
    assert "110" in model.texts[0][1].replace(" ", "")
    assert (record["from"], record["end_reason"]) == ("+12025550100", "caller_hung_up")
    assert bridge.skipped("line") == 0


async def test_it_answers_the_bridges_bye(rig):
    await rig.start()
    async with ring(rig) as phone:
        await rig.session()
        await rig.hang_up()
        assert await phone.wait_for_hang_up()
    await rig.cleared()


@pytest.mark.parametrize(
    ("sip", "why"),
    [({"allow": ["127.0.0.2"]}, "add 127.0.0.1 to sip.allow"), ({"codecs": ["PCMA"]}, "PCMU")],
)
async def test_a_refusal_is_explained(rig, sip, why):
    await rig.start(sip)
    with pytest.raises(CallFailed, match=why):
        async with ring(rig):
            pass


async def test_a_port_where_nothing_listens_is_named(rig):
    await rig.start()
    with pytest.raises(CallFailed, match=f"nothing answers SIP at 127.0.0.1:{rig.ports.peer_sip}"):
        async with ring(rig, port=rig.ports.peer_sip):
            pass
