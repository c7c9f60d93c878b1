"""A response that breaks off is ended, with its reason, and never as "completed"."""

import pytest

from bridge.legs.model import Failed, Notice, ResponseEnded, ToolsCancelled
from bridge.legs.schedule import Schedule
from bridge.models.base.error_watch import STALL_S, ErrorWatch
from tests.fakes.backboard import FakeBackboard, FakeBackboardGoogle
from tests.fakes.gemini import FakeGemini
from tests.fakes.omnia import FakeOmnia
from tests.fakes.openai import FakeOpenAI, FakePreview
from tests.fakes.openai_live import FakeLive
from tests.fakes.provider import KEY
from tests.fakes.xai import FakeXai
from tests.support import until

realtime = pytest.mark.parametrize("provider", [FakeOpenAI, FakePreview, FakeXai])
SERVER_ERRORS = [
    (FakeOpenAI, "server_error"),
    (FakePreview, "server_error"),
    (FakeXai, "internal_error"),
    (FakeBackboard, "upstream_error"),
    (FakeOmnia, "INTERNAL_ERROR"),
]


async def in_mid_sentence(session, provider):
    probe = await session(provider)
    await probe.server.begin_reply()
    await probe.server.send_tone(100)
    return probe


async def send_error(server, code):
    if isinstance(server.provider, FakeBackboard):
        await server.emit("error", code=code, message="It went wrong.")
    else:
        await server.error(code, "It went wrong.")


@realtime
@pytest.mark.parametrize("reason", ["max_output_tokens", "content_filter"])
async def test_a_limit_or_a_filter_makes_it_incomplete(session, provider, reason):
    p = await in_mid_sentence(session, provider)
    await p.server.end_response("incomplete", status_details={"reason": reason})
    assert await p.event(ResponseEnded) == ResponseEnded("incomplete", reason)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"status": "incomplete"}, ("incomplete", "")),
        ({"status": "incomplete", "status_details": "unimplemented"}, ("incomplete", "")),
        ({"status": "aborted"}, ("incomplete", "aborted")),
        ({"status_details": {"reason": "content_filter"}}, ("incomplete", "content_filter")),
        ({"status_details": {"error": {"code": "overloaded"}}}, ("failed", "overloaded")),
        ({"status": "failed", "status_details": {"reason": f"no {KEY}"}}, ("failed", "no [key]")),
        (
            {"status": "failed", "status_details": {"error": {"code": "content_filter"}}},
            ("incomplete", "content_filter"),
        ),
        (
            {"status": "cancelled", "status_details": {"reason": "content_filter"}},
            ("incomplete", "content_filter"),
        ),
        (
            {"status": "cancelled", "status_details": {"reason": "turn_detected"}},
            ("cancelled", "turn_detected"),
        ),
        ({}, ("completed", "")),
    ],
)
async def test_a_compatible_server_may_word_the_end_in_its_own_way(session, response, expected):
    p = await in_mid_sentence(session, FakeOpenAI)
    await p.server.send({"type": "response.done", "response": response})
    assert await p.event(ResponseEnded) == ResponseEnded(*expected)


@pytest.mark.parametrize(("provider", "code"), SERVER_ERRORS)
async def test_an_error_with_no_closing_event_ends_it(session, short_waits, provider, code):
    p = await in_mid_sentence(session, provider)
    await send_error(p.server, code)
    assert await p.event(ResponseEnded) == ResponseEnded("failed", code)
    assert p.responses() == ["started", "failed"] and not p.of(Failed)


@pytest.mark.parametrize(("provider", "code"), SERVER_ERRORS)
async def test_an_error_that_it_speaks_on_after_ends_nothing(session, provider, code):
    p = await in_mid_sentence(session, provider)
    await send_error(p.server, code)
    await p.server.send_tone(100)
    await p.server.end_reply("All of it.")
    assert await p.event(ResponseEnded) == ResponseEnded("completed")


@pytest.mark.parametrize(("provider", "code"), SERVER_ERRORS[3:])
async def test_an_end_with_no_status_straight_after_an_error_is_a_failure(session, provider, code):
    p = await in_mid_sentence(session, provider)
    await send_error(p.server, code)
    await p.server.end_reply("Half of")
    assert await p.event(ResponseEnded) == ResponseEnded("failed", code)


async def test_a_response_that_was_given_up_is_cancelled_and_the_next_is_asked_for(
    session, short_waits
):
    p = await in_mid_sentence(session, FakeOpenAI)
    await p.server.error("server_error")
    await p.event(ResponseEnded)
    await until(lambda: p.server.count("response.cancel"))
    await p.server.end_response("cancelled")
    p.model.prompt("Go on.")
    await until(lambda: p.server.responses_due == 1)
    await p.server.speak(100)
    await p.event(ResponseEnded, 1)
    assert p.responses() == ["started", "failed", "started", "completed"]


@pytest.mark.parametrize("asked_by", ["a prompt", "the caller"])
async def test_an_error_in_place_of_a_response_is_a_failed_one(session, short_waits, asked_by):
    p = await session(FakeOpenAI)
    if asked_by == "a prompt":
        p.model.prompt("Greet.")
        await until(lambda: p.server.responses_due)
    else:
        await p.server.hear_speech()
        await p.server.end_turn("Hello.")
    await p.server.refuse_request("server_error")
    assert await p.event(ResponseEnded) == ResponseEnded("failed", "server_error")
    assert p.responses() == ["started", "failed"]


async def test_the_refusal_of_another_event_does_not_fail_the_response(session):
    p = await in_mid_sentence(session, FakeOpenAI)
    await p.server.error("item_truncate_invalid_item_id")
    await p.server.send({"type": "response.done"})
    assert await p.event(ResponseEnded) == ResponseEnded("completed") and p.of(Notice)


class Clock:
    """Just enough of a loop for a timer."""

    def __init__(self):
        self.now = 0.0

    def time(self):
        return self.now

    def call_later(self, delay_s, callback, *arguments):
        self.due = (self.now + delay_s, lambda: callback(*arguments))
        return self

    def cancel(self):
        self.due = None

    def fire(self):
        self.now, callback = self.due
        callback()


def test_a_response_is_given_up_only_once_it_stands_still():
    clock, pieces, given_up = Clock(), [], []
    watch = ErrorWatch(Schedule(clock, pytest.fail), lambda: len(pieces), given_up.append)
    watch.start(ResponseEnded("failed", "rate_limit_exceeded", 10))
    pieces.append("audio that was on its way")
    clock.fire()
    assert not given_up
    clock.fire()
    (failure,) = given_up
    assert failure.retry_after_s == pytest.approx(10 - 2 * STALL_S, abs=0.01)


# Gemini.

FILTERED = ResponseEnded("incomplete", "GENERATED_AUDIO_SAFETY")


@pytest.mark.parametrize("with_it", [{}, {"generationComplete": True}])
async def test_gemini_breaks_off_a_turn(session, with_it):
    p = await in_mid_sentence(session, FakeGemini)
    await p.server.complete_turn(turnCompleteReason=FILTERED.detail, **with_it)
    await p.caught_up()
    assert p.of(ResponseEnded) == [FILTERED]


async def test_gemini_gives_its_reason_after_the_end_of_generation(session):
    p = await in_mid_sentence(session, FakeGemini)
    await p.server.content(generationComplete=True)
    await p.server.complete_turn(turnCompleteReason=FILTERED.detail)
    assert await p.event(ResponseEnded, 1) == FILTERED
    assert p.responses() == ["started", "completed", "started", "incomplete"]


async def test_a_turn_of_geminis_that_never_began_has_failed(session):
    p = await session(FakeGemini)
    await p.server.complete_turn(turnCompleteReason="MALFORMED_FUNCTION_CALL")
    assert await p.event(ResponseEnded) == ResponseEnded("failed", "MALFORMED_FUNCTION_CALL")


# GPT-Live.

TOO_LONG = {"incomplete_details": {"reason": "max_output_tokens"}}
BROKEN = {"error": {"code": "server_error", "message": "It went wrong."}}


@pytest.mark.parametrize("voice_speaks", ["never", "meanwhile", "afterwards"])
@pytest.mark.parametrize(
    ("kind", "fields", "detail"),
    [("incomplete", TOO_LONG, "max_output_tokens"), ("failed", BROKEN, "server_error")],
)
async def test_a_backend_that_breaks_off_is_reported_whatever_the_voice_does(
    session, monkeypatch, voice_speaks, kind, fields, detail
):
    if voice_speaks == "never":
        monkeypatch.setattr("bridge.models.openai_live.stream._SPEECH_WAIT_S", 0.05)
    p = await session(FakeLive)
    await p.server.begin_backend()
    if voice_speaks == "meanwhile":
        await p.server.send_tone(100)
    await p.server.end_backend(kind, **fields)
    if voice_speaks != "never":
        await p.server.speak(100)
    assert await p.event(ResponseEnded) == ResponseEnded(kind, detail)


@pytest.mark.parametrize("sender", ["the backend", "the session"])
async def test_an_error_ends_a_backend_response_and_its_calls(session, short_waits, sender):
    p = await session(FakeLive)
    await p.server.call_tools(("a", "find", {}), ends=False)
    if sender == "the backend":
        await p.server.backend("error", code="server_error", message="It went wrong.")
    else:
        await p.server.error("server_error")
    assert await p.event(ResponseEnded) == ResponseEnded("failed", "server_error")
    assert p.of(ToolsCancelled) == [ToolsCancelled(["a"])]


# Backboard.


@pytest.mark.parametrize("has_begun", [True, False])
@pytest.mark.parametrize("status", ["incomplete", "failed"])
async def test_backboard_states_the_status(session, short_waits, status, has_begun):
    p = await (in_mid_sentence(session, FakeBackboard) if has_begun else session(FakeBackboard))
    await p.server.end_response(status=status)
    await p.event(ResponseEnded)
    assert p.responses() == ["started", status]


OPENAI_FILTERED = {
    "type": "response.done",
    "response": {"status": "incomplete", "status_details": {"reason": "content_filter"}},
}
GOOGLE_FILTERED = {"serverContent": {"turnComplete": True, "turnCompleteReason": "BLOCKLIST"}}


@pytest.mark.parametrize("order", ["native done", "done native", "native"])
@pytest.mark.parametrize(
    ("provider", "native", "detail"),
    [
        (FakeBackboard, OPENAI_FILTERED, "content_filter"),
        (FakeBackboardGoogle, GOOGLE_FILTERED, "BLOCKLIST"),
    ],
)
async def test_only_the_provider_behind_backboard_says_so(
    session, short_waits, provider, native, detail, order
):
    p = await in_mid_sentence(session, provider)
    for step in order.split():
        if step == "native":
            await p.server.emit("provider.event", event=native)
        else:
            await p.server.end_response()
    number = 1 if order == "done native" else 0
    assert await p.event(ResponseEnded, number) == ResponseEnded("incomplete", detail)
