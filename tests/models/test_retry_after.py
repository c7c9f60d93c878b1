"""A provider that says when to come back is believed."""

import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.legs.model import Failed, Fault, ResponseEnded
from bridge.models.base.retry_after import MAX_WAIT_S, from_header, from_message
from tests.fakes.backboard import FakeBackboard
from tests.fakes.gemini import FakeGemini
from tests.fakes.openai import FakeOpenAI, RealtimeSession
from tests.fakes.openai_live import FakeLive
from tests.models.probe import Probe
from tests.models.test_conformance import providers
from tests.support import until

LIMITED = {"code": "rate_limit_exceeded", "message": "Limit reached. Please try again in 10m."}


def about(wait_s):
    """What is left of a long wait after the time that a test may take."""
    return pytest.approx(wait_s - 30, abs=30.001)


@pytest.mark.parametrize(
    ("message", "wait_s"),
    [
        ("Rate limit reached: Limit 40000, Used 39000. Please try again in 6s. Visit", 6),
        ("Please try again in 1.525s.", 1.525),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in 1m30.5s.", 90.5),
        ("Try again in 1h2m", 3720),
        ("Please retry after 7 seconds.", 7),
        ("Retry in 2 minutes 5 seconds", 125),
        ('{"retryDelay": "34s"}', 34),
        ("Retry in a moment, or try again in 1 second", 1),
        ("try again in 999999999h", MAX_WAIT_S),
        ("Try again in 5 months.", 0),
        ("Please try again later. Your limit is 60s of audio.", 0),
    ],
)
def test_a_wait_is_read_from_a_message(message, wait_s):
    assert from_message(message) == pytest.approx(wait_s)


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [
        ("7", 7),
        (" 1.5 ", 1.5),
        ("9" * 400, MAX_WAIT_S),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
        *((junk, 0) for junk in ("", "-3", "nan", "soon", "Wed, 99 Oct 2015 07:28:00 GMT")),
    ],
)
def test_a_wait_is_read_from_a_header(header, wait_s):
    assert from_header(header) == wait_s


def test_a_date_in_the_header_is_counted_from_now():
    assert from_header(formatdate(time.time() + 600, usegmt=True)) == about(600)


@given(st.text())
def test_any_text_gives_a_wait_within_bounds(text):
    assert 0 <= from_header(text) <= MAX_WAIT_S
    assert 0 <= from_message(f"retry in 1{text}") <= MAX_WAIT_S


@providers()
@pytest.mark.parametrize(
    ("status", "fault", "wait_s"),
    [(429, Fault.BUSY, 7), (503, Fault.UNREACHABLE, 7), (401, Fault.BAD_KEY, 0)],
)
async def test_a_refused_handshake_says_when(harness, provider, status, fault, wait_s):
    fake = await harness.fake(provider)
    fake.refusal, fake.refusal_headers = status, {"retry-after": "7"}
    assert (await Probe.open(harness, fake)).events == [Failed(fault, f"HTTP {status}", wait_s)]


class LimitedSession(RealtimeSession):
    async def on_session_update(self, event):
        await self.error(*LIMITED.values())


class LimitedLiveSession(FakeLive.session_class):
    async def on_session_start(self, event):
        await self.error(*LIMITED.values())


@pytest.mark.parametrize(
    ("provider", "habit"),
    [
        (FakeOpenAI, {"session_class": LimitedSession}),
        (FakeLive, {"session_class": LimitedLiveSession}),
        (FakeBackboard, {"setup_error": LIMITED}),
        (FakeGemini, {"close_at_setup": (1011, "Quota exceeded. Please retry in 600s.")}),
    ],
)
async def test_a_rate_limit_during_setup_says_when(harness, provider, habit):
    fake = await harness.fake(provider)
    vars(fake).update(habit)
    (failure,) = (await Probe.open(harness, fake)).of(Failed)
    assert (failure.fault, failure.retry_after_s) == (Fault.BUSY, 600)


async def test_a_failed_response_says_when(session):
    p = await session(FakeOpenAI)
    await p.server.begin_response()
    await p.server.end_response("failed", status_details={"error": LIMITED})
    assert await p.event(ResponseEnded) == ResponseEnded("failed", "rate_limit_exceeded", 600)


async def test_a_failed_backend_response_says_when(session, short_waits):
    p = await session(FakeLive)
    await p.server.begin_backend()
    await p.server.end_backend("failed", error=LIMITED)
    assert await p.event(ResponseEnded) == ResponseEnded("failed", "rate_limit_exceeded", 600)


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeBackboard])
async def test_a_refused_request_says_when(session, short_waits, provider):
    p = await session(provider)
    p.model.prompt("Greet.")
    await until(lambda: p.server.responses_due)
    if provider is FakeOpenAI:
        await p.server.refuse_request(*LIMITED.values())
    else:
        await p.server.emit("error", **LIMITED)
    assert await p.event(ResponseEnded) == ResponseEnded("failed", LIMITED["code"], about(600))


@pytest.mark.parametrize(
    ("code", "wait_s"), [("rate_limit_exceeded", about(600)), ("server_error", 0)]
)
async def test_a_rate_limit_that_names_no_wait_lasts_until_its_reset(session, code, wait_s):
    p = await session(FakeOpenAI)
    await p.server.begin_response()
    limits = [
        {"name": "requests", "limit": 1000, "remaining": 900, "reset_seconds": 5000},
        {"name": "tokens", "limit": 40_000, "remaining": 1200, "reset_seconds": 600},
    ]
    await p.server.emit("rate_limits.updated", rate_limits=limits)
    await p.server.end_response("failed", status_details={"error": {"code": code}})
    assert (await p.event(ResponseEnded)).retry_after_s == wait_s
