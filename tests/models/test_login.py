"""The login whose token renews itself, with a scripted source."""

import asyncio
import threading
import time
import weakref

import pytest
from structlog.testing import capture_logs

from bridge.legs.model import Failed, Fault, Ready, SessionSpec
from bridge.models.base import login as module
from bridge.models.base.login import Login, LoginFailed, Token
from bridge.models.base.trial import try_session
from bridge.models.openai.settings import OpenAISettings
from tests.fakes.openai import FakeOpenAI
from tests.fakes.provider import KEY
from tests.support import until

HOUR_S = 3600
DUE_AT_ONCE_S = module._HANDSHAKE_S + 0.1


class Source:
    """Gives its outcomes in order, and then the last again. An event among them is waited for."""

    def __init__(self, *outcomes):
        self.outcomes, self.fetches = list(outcomes), 0

    def fetch(self):
        self.fetches += 1
        outcome = self._next()
        if isinstance(outcome, threading.Event):
            outcome.wait(10)
            outcome = self._next()
        if isinstance(outcome, Exception):
            raise outcome
        value, lifetime_s = outcome
        return Token(value, time.time() + lifetime_s)

    def _next(self):
        return self.outcomes.pop(0) if len(self.outcomes) > 1 else self.outcomes[0]


def settings_for(fake, source, **table):
    class WithLogin(OpenAISettings):
        @property
        def token_source(self):
            return source

    return WithLogin.model_validate({"provider": "openai", "url": fake.table()["url"]} | table)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(module, "MIN_PAUSE_S", 0.01)


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


async def test_waiters_share_one_fetch_and_one_that_leaves_does_not_end_it(gate):
    source = Source(gate, ("first", HOUR_S))
    login = Login.of(source)
    leaver, *waiters = (asyncio.create_task(login.token()) for _ in range(5))
    await until(lambda: source.fetches)
    leaver.cancel()
    gate.set()
    assert {token.value for token in await asyncio.gather(*waiters)} == {"first"}
    assert (await Login.of(source).token()).value == "first"
    assert source.fetches == 1


async def test_a_token_is_renewed_unasked_and_after_a_failure():
    down = LoginFailed(Fault.UNREACHABLE, "down")
    source = Source(("first", DUE_AT_ONCE_S), down, down, ("second", HOUR_S))
    login = Login.of(source)
    login.start()
    await until(lambda: source.fetches == 4)
    await login.renew()
    assert (await login.token()).value == "second"


async def test_the_old_token_serves_while_its_renewal_hangs_and_after_it_fails(gate):
    source = Source(("first", HOUR_S), gate, LoginFailed(Fault.BAD_KEY, "no"))
    login = Login.of(source)
    await login.token()
    renewal = login.renew()
    assert (await login.token()).value == "first"
    assert not renewal.done()
    gate.set()
    await renewal
    assert (await login.token()).value == "first"


async def test_fetches_that_hang_are_given_up_and_their_threads_are_bounded(monkeypatch, gate):
    monkeypatch.setattr(module, "FETCH_TIMEOUT_S", 0.01)
    source = Source(gate)
    login = Login.of(source)
    with pytest.raises(LoginFailed, match="no token within"):
        await login.token()
    for _ in range(5):
        await login.renew()
    with pytest.raises(LoginFailed, match="4 requests are unanswered"):
        await login.token()


async def test_a_login_that_nothing_uses_is_freed():
    login = Login.of(Source(("first", HOUR_S)))
    await login.token()
    reference = weakref.ref(login)
    del login
    await until(lambda: reference() is None)


async def test_sessions_send_the_token_and_keep_one_key_for_each_login(harness):
    fake, source = await harness.fake(FakeOpenAI), Source((KEY, HOUR_S))
    one, same = settings_for(fake, source), settings_for(fake, source)
    key = one.key
    for settings in (one, same):
        assert isinstance(await try_session(settings, SessionSpec()), Ready)
    assert source.fetches == 1
    assert key == one.key == same.key != settings_for(fake, Source()).key


@pytest.mark.parametrize(
    ("outcome", "fault", "detail"),
    [
        (LoginFailed(Fault.BAD_KEY, "invalid_grant"), Fault.BAD_KEY, "invalid_grant"),
        (KeyError("a-secret"), Fault.UNREACHABLE, "KeyError"),
        (("a-secret", -1), Fault.UNREACHABLE, "the new token has expired; check the clock"),
    ],
)
async def test_a_failed_login_fails_the_session(harness, outcome, fault, detail):
    fake = await harness.fake(FakeOpenAI)
    with capture_logs() as logged:
        result = await try_session(settings_for(fake, Source(outcome)), SessionSpec())
    assert result == Failed(fault, f"login failed: {detail}")
    assert "a-secret" not in str(logged)
    assert not fake.sessions


async def test_a_session_that_runs_out_of_time_blames_the_login(harness, gate):
    settings = settings_for(await harness.fake(FakeOpenAI), Source(gate), connect_timeout_s=0.05)
    result = await try_session(settings, SessionSpec())
    assert result == Failed(Fault.UNREACHABLE, "login failed: no token within 0.05 s")


async def test_a_token_that_the_provider_refuses_is_replaced(harness):
    fake, source = await harness.fake(FakeOpenAI), Source(("revoked", HOUR_S), (KEY, HOUR_S))
    settings, fake.refusal = settings_for(fake, source), 401
    assert (await try_session(settings, SessionSpec())).fault is Fault.BAD_KEY
    await until(lambda: source.fetches == 2)
    await settings.login.renew()
    fake.refusal = None
    assert isinstance(await try_session(settings, SessionSpec()), Ready)
