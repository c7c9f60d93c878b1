"""Keeps one server connected, in a thread with an event loop of its own."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import structlog

from bridge.legs.schedule import timeout
from bridge.legs.tools import ToolError
from bridge.tools.mcp.errors import NotRun, SessionForgotten
from bridge.tools.mcp.offers import Listed, Offer, Unusable, offer_of
from bridge.tools.mcp.settings import Address, McpToolSettings

if TYPE_CHECKING:
    from bridge.tools.mcp.client import Session

CONNECT_DEADLINE_S = 60  # npx or uvx may first download the server
LIST_DEADLINE_S = 10
LIST_EVERY_S = 10.0
FIRST_PAUSE_S = 0.25
MAX_PAUSE_S = 10.0
_RENEWAL_WAIT_S = 3
UNAVAILABLE = "The tool is unavailable just now, and was not run."
_UNCERTAIN = "The tool failed. It may or may not have taken effect."

log = structlog.get_logger()


class Connection:
    """Lists the server's tools now and then, and starts afresh when that fails.

    The public methods are for the audio's loop, and the rest run in the thread. `problem` and
    `offers` are written only there, and replaced whole. `offers` outlasts an outage, so that a
    call which begins during one still has the tools.
    """

    def __init__(self, name: str, address: Address, shows_stderr: bool) -> None:
        self.problem: str | None = "it is still connecting"
        self.offers: Mapping[McpToolSettings, Offer | Unusable] = {}
        self._name, self._address, self._shows_stderr = name, address, shows_stderr
        self._wanted: frozenset[McpToolSettings] = frozenset()
        self._listing: Mapping[str, Listed] = {}
        self._session: Session | None = None  # while it takes requests
        self._requests: set[asyncio.Task[Any]] = set()
        self._wake_up, self._has_tried = asyncio.Event(), asyncio.Event()
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve())
        threading.Thread(target=self._run, name=f"mcp {name}", daemon=True).start()

    async def look_for(self, choices: Iterable[McpToolSettings]) -> None:
        """Returns once they are in `offers`, or the server has failed."""
        if new := set(choices) - self._wanted:
            self._wanted |= new
            await self._in_thread(self._wait_for_offers())

    async def call_tool(self, name: str, arguments: Mapping[str, Any], meta: Any) -> Any:
        """Raises `ToolError`, at once if there is no session. Cancelling it tells the server."""
        output, error = await self._in_thread(self._request(name, arguments, meta))
        # It comes as text, since an exception that both threads hold would keep the call alive.
        if error is not None:
            raise ToolError(error)
        return output

    def close(self) -> asyncio.Future[None]:
        """The result comes once the thread, and any process, have ended."""
        self._loop.call_soon_threadsafe(self._task.cancel)
        return asyncio.wrap_future(self._closed)

    def _in_thread[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_until_complete(asyncio.wait([self._task]))
        self._closed.set_result(None)

    async def _serve(self) -> None:
        try:
            await self._stay_connected()
        except Exception as error:  # such as an SDK that cannot be imported
            log.error("mcp client crashed", server=self._name, exc_info=error)
            self._report(f"its client crashed ({type(error).__name__})")
            await asyncio.Future()  # the loop must run until it is closed

    async def _stay_connected(self) -> None:
        from bridge.tools.mcp.client import Session  # the SDK takes a second to import

        pause_s = FIRST_PAUSE_S
        while True:
            session = Session(self._address, self._wake_up.set, self._shows_stderr)
            began_at = self._loop.time()
            try:
                async with contextlib.AsyncExitStack() as stack:
                    async with timeout(CONNECT_DEADLINE_S):
                        await session.open(stack)
                    await self._watch(session)
            except Exception as error:
                self._report(session.explain(error))
            finally:
                self._session = None
            if self._task.cancelling():  # an error on the way out can hide the cancellation
                return
            if self._loop.time() - began_at > MAX_PAUSE_S:
                pause_s = FIRST_PAUSE_S
            self._wake_up.clear()
            await self._pause(pause_s)
            pause_s = min(pause_s * 2, MAX_PAUSE_S)

    async def _watch(self, session: Session) -> None:
        """List the tools until that fails with no request open: a busy server may be slow."""
        while True:
            self._wake_up.clear()
            try:
                async with timeout(LIST_DEADLINE_S):
                    listing = await session.list_tools()
            except Exception as error:
                self._session = None
                self._report(session.explain(error))
                if not self._requests:
                    return
                await asyncio.wait(self._requests, timeout=1)
            else:
                self._update_offers(listing)
                self._session = session
                self._report(None)
                await self._pause(LIST_EVERY_S)

    async def _pause(self, delay_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wake_up.wait(), delay_s)

    def _update_offers(self, listing: Mapping[str, Listed]) -> None:
        offers = dict(self.offers) if listing == self._listing else {}
        for choice in self._wanted - offers.keys():
            offers[choice] = offer = offer_of(choice, listing)
            if isinstance(offer, Unusable):
                log.error("mcp tool is unusable", server=self._name, why=offer.why)
        self._listing, self.offers = listing, offers

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            if problem:
                log.error("mcp server is down", server=self._name, why=problem)
            else:
                log.info("mcp server is up", server=self._name)
        self.problem = problem
        self._has_tried.set()

    async def _wait_for_offers(self) -> None:
        while True:
            self._has_tried.clear()
            if not self.problem:
                self._wake_up.set()
            await self._has_tried.wait()
            if self.problem or self._wanted <= self.offers.keys():
                return

    async def _request(
        self, name: str, arguments: Mapping[str, Any], meta: Any
    ) -> tuple[Any, str | None]:
        """The output, or else what to tell the model."""
        try:
            try:
                return await self._send(name, arguments, meta), None
            except SessionForgotten:
                await self._wait_for_new_session()
                return await self._send(name, arguments, meta), None
        except ToolError as error:
            return None, str(error)
        except Exception as error:
            self._wake_up.set()
            return None, UNAVAILABLE if isinstance(error, NotRun) else _UNCERTAIN

    async def _send(self, name: str, arguments: Mapping[str, Any], meta: Any) -> Any:
        if not self._session:
            raise NotRun
        request = asyncio.create_task(self._session.call_tool(name, arguments, meta))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return await request

    async def _wait_for_new_session(self) -> None:
        forgotten = self._session
        self._wake_up.set()
        with contextlib.suppress(TimeoutError):
            async with timeout(_RENEWAL_WAIT_S):
                while self._session in (forgotten, None):
                    self._has_tried.clear()
                    await self._has_tried.wait()
