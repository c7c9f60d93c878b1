"""A resumed session is told what its handle lacks, and is not asked to answer it."""

from bridge.legs import prompts
from bridge.legs.model import PastTurn, Resumable
from tests.fakes.backboard import FakeBackboard
from tests.fakes.gemini import FakeGemini
from tests.models.probe import Probe
from tests.support import until

NOTE = prompts.tool_returned("book", {"guests": 2}, "Booked.")
SINCE = [PastTurn("caller", "Book it."), PastTurn("caller", NOTE)]
HISTORY = [PastTurn("agent", "Hello."), *SINCE]


async def texts_loaded(harness, fake, **spec):
    p = await Probe.open(harness, fake, {"history": HISTORY} | spec)
    p.model.send_audio(bytes(320))
    await until(lambda: p.server.heard)
    assert p.server.responses_due == 0
    return p, [text for _, text in p.server.texts]


async def test_gemini_gets_all_that_followed_its_snapshot(harness):
    fake = await harness.fake(FakeGemini)
    fake.handles.add("old")
    p, texts = await texts_loaded(harness, fake, resume_handle="old", since_handle=SINCE)
    assert (p.server.handle, texts) == ("old", ["Book it.", NOTE])


async def test_gemini_is_not_left_waiting_for_history_when_its_handle_is_fresh(harness):
    fake = await harness.fake(FakeGemini)
    fake.handles.add("fresh")
    p, texts = await texts_loaded(harness, fake, resume_handle="fresh")
    assert texts == [] and "historyConfig" not in p.server.setup


async def test_without_a_handle_the_history_is_loaded_once(harness):
    _, texts = await texts_loaded(harness, await harness.fake(FakeGemini), since_handle=SINCE)
    assert texts == ["Hello.", "Book it.", NOTE]


async def test_backboards_thread_has_the_turns_and_gets_the_notes(harness):
    fake = await harness.fake(FakeBackboard)
    fake.threads["thread"] = [("assistant", "Hello."), ("user", "Book it.")]
    p, texts = await texts_loaded(harness, fake, resume_handle="thread", since_handle=HISTORY)
    assert texts == ["Hello.", "Book it.", NOTE]
    assert not p.of(Resumable)  # the thread may not keep the note, so the next session needs it too
