"""Audio that a call resamples in pieces comes out as if it had been resampled whole."""

import numpy as np
import pytest

from bridge.audio.convert import Converter
from bridge.audio.formats import MULAW, PCM_24K
from bridge.legs.model import FormatsChanged, ResponseEnded
from tests.support import speech, tone

REPLY = tone(530, 2000, ("pcm", 24000))


def whole(audio, source, target):
    converter = Converter(source, target)
    return converter.feed(audio) + converter.flush()


def test_a_reply_with_gaps_between_its_pieces(begin):
    story = begin(reply_format=PCM_24K)
    reply_id = story.model.speaks(0, finish=False)
    for at in range(0, len(REPLY), 20_001):
        story.model.audio(reply_id, REPLY[at : at + 20_001])
        story.wait(1500)
    story.model.emit(ResponseEnded())
    story.wait(100)
    assert story.line.heard == whole(REPLY, PCM_24K, MULAW)


def test_a_reply_that_a_cough_pauses(begin):
    story = begin(reply_format=PCM_24K)
    reply_id = story.model.speaks(REPLY[:48_000], finish=False)
    story.wait(300)
    story.caller_says(200)
    story.model.audio(reply_id, REPLY[48_000:])
    story.model.emit(ResponseEnded())
    story.wait(3500)
    assert story.line.flushes == 1
    assert story.line.heard.endswith(whole(REPLY, PCM_24K, MULAW)[4000:])


def test_the_callers_turn_to_its_last_sample(begin):
    story = begin(turns={"ended_by": "key"})
    story.sends_frames = False
    story.model.emit(FormatsChanged(PCM_24K, MULAW))
    story.call.on_digit("*")
    said = speech()[:8000]
    for at in range(0, len(said), 160):
        story.wait(20)
        story.call.on_caller_audio(said[at : at + 160])
    story.call.on_digit("*")
    assert story.model.turn_steps == ["start", "commit"]
    heard = np.frombuffer(story.model.heard, "<i2").astype(int)
    assert heard == pytest.approx(np.frombuffer(whole(said, MULAW, PCM_24K), "<i2"), abs=1)
