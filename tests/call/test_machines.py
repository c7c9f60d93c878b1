"""Who has answered a call of ours, and the message for a machine."""

import asyncio
import os
from pathlib import Path

import pytest

from bridge.audio.beep import BeepDetector
from bridge.audio.clips import Clip, read_clip
from bridge.audio.formats import MULAW
from bridge.call.events import CallEnded, OptedOut
from bridge.legs.facts import EndReason
from bridge.legs.model import ToolCalled
from tests.call.story import Story
from tests.call.test_closing import wait_for_end
from tests.support import speech, tone

PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
MESSAGE = Clip(tone(500, 2000), MULAW)
LEAVES = {"on_machine": "message", "voicemail": {"file": MESSAGE}}
ON_SIP = {"outbound": True, "listens_for_machine": True}


def prompt(*names):
    if not PROMPTS.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Asterisk's prompts are missing")
    return b"".join(read_clip(PROMPTS / f"{name}.wav").in_format(MULAW) for name in names)


@pytest.mark.parametrize("facts", [ON_SIP, {"outbound": True, "answered_by": "machine"}])
@pytest.mark.parametrize(("ending", "waits_ms"), [(["beep"], 100), ([], 4100)])
def test_the_message_follows_a_real_greetings_beep_or_pause(begin, facts, ending, waits_ms):
    story = begin(facts=facts, speak_first=True, **LEAVES)
    story.caller_says(prompt("vm-theperson", "vm-isunavail", "vm-intro"))
    assert story.line.sent == []
    story.caller_says(prompt(*ending))
    story.wait(waits_ms)
    assert story.line.sounding
    assert wait_for_end(story, 2200) is EndReason.LEFT_MESSAGE
    assert story.line.heard == MESSAGE.audio and story.models == []


@pytest.mark.parametrize(("hello", "verdict"), [(["hello"], "human"), ([], "unknown")])
def test_a_person_gets_the_agent_who_hears_their_hello(begin, hello, verdict):
    story = begin(facts=ON_SIP, **LEAVES)
    story.caller_says(audio := prompt(*hello))
    assert story.models == []
    story.wait(900 if hello else 2600)
    assert story.call.facts.answered_by == verdict and story.line.sent == []
    assert audio[2000:4000] in story.model.heard


def test_a_long_greeting_is_hung_up_on_by_default(begin):
    story = begin(facts=ON_SIP)
    story.caller_says(prompt("vm-intro"))
    assert story.call.end_reason is EndReason.MACHINE and story.models == []


@pytest.mark.parametrize("is_said", [True, False])
def test_the_model_says_the_text_once_the_carrier_has_heard_the_beep(begin, monkeypatch, is_said):
    texts = []

    async def recite(story, text, on_usage):
        texts.append(text)
        await asyncio.sleep(1)
        return MESSAGE if is_said else None

    monkeypatch.setattr(Story, "recite", recite, raising=False)
    facts = {"answered_by": "machine", "is_greeting_over": True, "params": {"name": "Ann"}}
    story = begin(
        facts={"outbound": True} | facts,
        on_machine="message",
        voicemail={"text": "Hello {{params.name}}."},
    )
    assert wait_for_end(story, 3200) == ("left_message" if is_said else "machine")
    assert texts == ["Hello Ann."] and story.line.heard == MESSAGE.audio * is_said


def test_a_machine_that_hangs_up_half_way_was_left_no_message(begin):
    facts = {"outbound": True, "answered_by": "machine", "is_greeting_over": True}
    story = begin(facts=facts, **LEAVES)
    story.wait(1000)
    story.call.on_line_closed(EndReason.CALLER_HUNG_UP)
    (ended,) = story.seen(CallEnded)
    assert ended.reason is EndReason.MACHINE and "before the message" in ended.detail


def test_no_prompt_of_a_real_voice_holds_a_beep():
    sounds = [prompt(path.stem) for path in sorted(PROMPTS.glob("vm-*.wav"))]
    assert len(prompt("hello")) and not any(map(BeepDetector(MULAW).hear, [*sounds, speech()]))


@pytest.mark.parametrize("outbound", [True, False])
def test_whoever_we_rang_can_opt_out_even_as_they_interrupt(begin, outbound):
    story = begin(facts={"outbound": outbound})
    story.model.speaks(3000, finish=False)
    story.wait(500)
    story.model.hears_words("Never again")
    story.model.emit(ToolCalled("a", "do_not_call", {}))
    assert story.seen(OptedOut) == [OptedOut()] * outbound
