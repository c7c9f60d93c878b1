"""A login whose token renews itself, for a provider that is reached without an API key."""

import asyncio
import secrets
import threading
import time
import weakref
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from bridge.legs.model import Fault
from bridge.legs.schedule import timeout

FETCH_TIMEOUT_S = 20.0
MIN_PAUSE_S = 2.0  # between two fetches that no session waits for
_MAX_RETRY_PAUSE_S = 60.0
_HANDSHAKE_S = 10.0  # a token with less time left could expire on its way
_MAX_THREADS = 4  # of one login, since a fetch that is given up on cannot be stopped
_MAX_DETAIL_CHARS = 300

log = structlog.get_logger()


@dataclass(frozen=True)
class Token:
    value: str = field(repr=False)
    expires_at: float  # Unix time
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.value}", **self.extra_headers}

    @property
    def usable_s(self) -> float:
        return self.expires_at - _HANDSHAKE_S - time.time()


class LoginFailed(Exception):
    """`BAD_KEY` if a person must mend it, and `UNREACHABLE` if it may pass. `detail` is logged."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(fault, detail)
        self.fault, self.detail = fault, detail[:_MAX_DETAIL_CHARS]


class TokenSource(Hashable, Protocol):
    """Says who logs in, so equal sources share one login. A frozen dataclass or `Table` will do."""

    def fetch(self) -> Token:
        """Runs in a thread, so it may block. Raises `LoginFailed`."""


class Login:
    """One token for all the sessions of a source. Get it with `Login.of`.

    From `start` or the first `token`, and for as long as some settings refer to it, it renews the
    token when half of its time is gone. If that fails, the old one serves while it tries again.
    """

    def __init__(self, source: TokenSource) -> None:
        self.id = secrets.token_hex(8)
        self._source = source
        self._token = Token("", 0)
        self._failure = (Fault.UNREACHABLE, "it was cancelled")
        self._retry_pause_s = 0.0
        self._renewal: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._free_threads = threading.Semaphore(_MAX_THREADS)

    @classmethod
    def of(cls, source: TokenSource) -> Login:
        return _logins.setdefault(source, cls(source))

    def start(self) -> None:
        """Fetch the first token now, so that the first caller does not wait for it."""
        if self._token.usable_s <= 0:
            self.renew()

    async def token(self) -> Token:
        """Waits only if there is no usable one, and then may raise `LoginFailed`."""
        if self._token.usable_s <= 0:
            await asyncio.wait([self.renew()])  # which goes on if this waiter is cancelled
            if self._token.usable_s <= 0:
                fault, detail = self._failure
                raise LoginFailed(fault, f"login failed: {detail}")
        return self._token

    def renew(self) -> asyncio.Task[None]:
        """Join the renewal that is running, or start one."""
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        return self._renewal

    async def _renew(self) -> None:
        try:
            self._token = await self._fetch()
        except LoginFailed as error:
            self._failure = (error.fault, error.detail)
            log.warning("login failed", fault=error.fault, detail=error.detail)
            pause_s = min(max(MIN_PAUSE_S, 2 * self._retry_pause_s), _MAX_RETRY_PAUSE_S)
            self._retry_pause_s = pause_s
        else:
            pause_s, self._retry_pause_s = max(MIN_PAUSE_S, self._token.usable_s / 2), 0
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(pause_s, _renew, weakref.ref(self))

    async def _fetch(self) -> Token:
        """In a thread of its own, as a pool may be full, and its threads delay the exit."""
        if not self._free_threads.acquire(blocking=False):
            raise LoginFailed(Fault.UNREACHABLE, f"{_MAX_THREADS} requests are unanswered already")
        result: Future[Token | LoginFailed] = Future()
        result.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[result], name="login", daemon=True).start()
        try:
            async with timeout(FETCH_TIMEOUT_S):
                outcome = await asyncio.wrap_future(result)
        except TimeoutError:
            raise LoginFailed(Fault.UNREACHABLE, f"no token within {FETCH_TIMEOUT_S:g} s") from None
        if isinstance(outcome, LoginFailed):
            raise LoginFailed(*outcome.args)  # a copy, whose traceback makes no cycle
        if outcome.usable_s <= 0:
            raise LoginFailed(Fault.UNREACHABLE, "the new token has expired; check the clock")
        return outcome

    def _run(self, result: Future[Token | LoginFailed]) -> None:
        outcome: Token | LoginFailed
        try:
            outcome = self._source.fetch()
        except LoginFailed as error:
            outcome = LoginFailed(error.fault, error.detail)
        except Exception as error:  # its text could quote a secret
            outcome = LoginFailed(Fault.UNREACHABLE, type(error).__name__)
        self._free_threads.release()
        result.set_result(outcome)


_logins: weakref.WeakValueDictionary[TokenSource, Login] = weakref.WeakValueDictionary()


def _renew(reference: weakref.ref[Login]) -> None:
    """The timer must not keep a login alive that a reload has dropped."""
    if login := reference():
        login.renew()
