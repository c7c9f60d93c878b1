"""Sessions that carry no call, such as one that is opened to see whether a model works."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial

import structlog

from bridge.legs.model import (
    NEVER_READY,
    Failed,
    Fault,
    Model,
    ModelEvent,
    ModelListener,
    Ready,
    ResponseEnded,
    SessionSpec,
)
from bridge.legs.schedule import timeout
from bridge.models.base.settings import ModelSettings

ANSWER_WAIT_S = 30.0
_SPEECH_WAIT_S = 60.0  # a model on the CPU may be slow to begin

# Given an event, or a piece of audio: what is wrong, "" if the model works, or None to wait on.
Judge = Callable[[ModelEvent | bytes], str | None]

log = structlog.get_logger()


class _Listener:
    def __init__(self, judge: Judge) -> None:
        self._judge, loop = judge, asyncio.get_running_loop()
        self.opened: asyncio.Future[Ready | Failed] = loop.create_future()
        self.problem: asyncio.Future[str] = loop.create_future()

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        self._conclude(self._judge(audio))

    def on_model_event(self, event: ModelEvent) -> None:
        if isinstance(event, Ready | Failed) and not self.opened.done():
            self.opened.set_result(event)
        if isinstance(event, Failed):
            self._conclude(event.detail or event.fault)
        else:
            self._conclude(self._judge(event))

    def _conclude(self, problem: str | None) -> None:
        if problem is not None and not self.problem.done():
            self.problem.set_result(problem)


def try_to_open(
    settings: ModelSettings, spec: SessionSpec, listener: ModelListener
) -> Model | Failed:
    try:
        return settings.open(spec, listener)
    except Exception as error:  # the provider may be a user's own
        log.error("model session crashed", exc_info=error)
        return Failed(Fault.REJECTED, type(error).__name__)


@contextlib.asynccontextmanager
async def closing[M: Model](session: M) -> AsyncIterator[M]:
    try:
        yield session
    finally:
        session.close()
        await session.wait_closed()


async def try_session(settings: ModelSettings, spec: SessionSpec) -> Ready | Failed:
    """Returns within the model's `ready_within_s`, and the few seconds of its closing."""
    listener = _Listener(lambda event: None)
    if isinstance(session := try_to_open(settings, spec, listener), Failed):
        return session
    try:
        async with closing(session), timeout(settings.ready_within_s):
            return await listener.opened
    except TimeoutError:
        return NEVER_READY


async def find_problem[M: Model](
    open_session: Callable[[ModelListener], M],
    ask: Callable[[M], None],
    judge: Judge,
    wait_s: float | None = None,
) -> str:
    """Opens a session and asks it something. Returns what went wrong, or nothing."""
    listener, wait_s = _Listener(judge), wait_s or ANSWER_WAIT_S
    async with closing(open_session(listener)) as session:
        await listener.opened  # which the session's own deadline bounds
        if not listener.problem.done():
            ask(session)
        try:
            return await asyncio.wait_for(listener.problem, wait_s)
        except TimeoutError:
            return f"no answer within {wait_s:g} s"


async def try_question(settings: ModelSettings, spec: SessionSpec, question: str) -> str:
    """Why the model does not answer it, or nothing if it begins to."""
    open_session = partial(settings.open, spec)
    return await find_problem(
        open_session, lambda session: session.prompt(question), _judge_speech, _SPEECH_WAIT_S
    )


def _judge_speech(event: ModelEvent | bytes) -> str | None:
    if isinstance(event, ResponseEnded):
        return event.detail or "it said nothing"
    return "" if isinstance(event, bytes) else None
