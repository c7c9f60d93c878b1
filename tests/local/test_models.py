"""The real models. They are downloaded on the first run."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
import soundfile

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW, PCM_8K
from bridge.echo.responder import ResponderError
from bridge.local.options import install_hint
from scripts import measure_word_errors as measure

needs_extra = pytest.mark.usefixtures("extra")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def extra():
    if install_hint():
        unavailable("the local extra is not installed")


def recogniser(source):
    try:
        from bridge.local.recogniser import Recogniser
    except ImportError as error:
        unavailable(str(error))
    return Recogniser(source)


@pytest.fixture(scope="module")
def recognise():
    try:
        return recogniser("onnx-community/moonshine-tiny-ONNX")
    except ResponderError as error:
        unavailable(str(error))


def test_word_errors_are_counted():
    assert measure.word_errors("Mr. A pressed ten keys", "mister a, pressed 10 keys!") == 0
    assert measure.word_errors("one two three four", "two tree four five") == 3


def test_silence_has_no_words(recognise):
    assert recognise(Clip(b"", MULAW)) == recognise(Clip(b"\xff" * 8000, MULAW)) == ""


def test_a_folder_that_lacks_a_file_says_which(tmp_path):
    with pytest.raises(ResponderError, match=r"has no config\.json"):
        recogniser(str(tmp_path))


async def test_the_bridge_adds_no_word_errors(recognise):
    """A few short recordings, chosen because the recogniser is sure of them."""
    if not measure.SPHINX.exists():
        unavailable("pocketsphinx-testdata is not installed")
    starts = ("he might even", "seven of clubs", "five five")
    chosen = [each for each in measure.sphinx_recordings() if each[0].strip().startswith(starts)]
    texts, clips = zip(*chosen, strict=True)

    def errors(recognised):
        return sum(measure.word_errors(*pair) for pair in zip(texts, recognised, strict=True))

    direct = errors(map(recognise, clips))
    assert len(texts) == 3 and direct <= 1
    paths = [measure.through_bridge(recognise, clips, audio) for audio in ("auto", "pcm16")]
    for results in await asyncio.gather(*paths):
        assert errors(text for text, _ in results) <= direct


@needs_extra
@pytest.mark.timeout(900)
async def test_the_demo_answers_its_question_aloud(recognise, tmp_path):
    command = (sys.executable, "-m", "bridge", "demo", "--local")
    demo = await asyncio.create_subprocess_exec(*command, stdout=-1, cwd=tmp_path)
    printed = (await demo.communicate())[0].decode()
    assert demo.returncode == 0
    assert "caller What is the capital of France?" in printed and "Paris" in printed
    agent = soundfile.read(Path(tmp_path, "demo.wav"), dtype="int16")[0][:, 1]
    assert "capital" in recognise(Clip(agent.tobytes(), PCM_8K)).lower()


@needs_extra
@pytest.mark.timeout(900)
async def test_the_chat_model_stops_when_unwanted_and_bounds_its_cache(monkeypatch):
    from bridge.local import chat

    monkeypatch.setattr(chat, "_MAX_CACHED_TOKENS", 12)
    monkeypatch.setattr(chat, "_ENOUGH_TOKENS", 999)
    model, steps = chat.BuiltInChat("HuggingFaceTB/SmolLM2-135M-Instruct"), []
    generate = model._generate
    model._generate = lambda messages, ends_with: generate(
        messages, lambda step: steps.append(step) or ends_with(step)
    )

    def reply(instructions, question):
        roles = {"system": instructions, "user": question}
        return model.reply([{"role": role, "content": text} for role, text in roles.items()])

    story = reply("Be thorough.", "Tell me a very long story.")
    await anext(story)
    await story.aclose()
    await asyncio.wrap_future(model._worker.submit(int))
    assert len(steps) < 40
    answer = [piece async for piece in reply("Be brief.", "What is the capital of France?")]
    assert "Paris" in "".join(answer) and len(model._cached) == 1
    with pytest.raises(ResponderError, match="400 words"):
        await anext(reply("word " * 700, "Hi"))
