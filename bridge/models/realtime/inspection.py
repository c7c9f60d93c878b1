"""Tries, for `callbridge check`, a part of a model that opening a session leaves untried."""

import asyncio
from collections.abc import Callable

from bridge.legs.model import Failed, Model, ModelEvent, ModelListener, Ready

ANSWER_WAIT_S = 30.0

Judge = Callable[[ModelEvent], str | None]  # what is wrong, "" if it works, or None to wait


class _Listener:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.opened = asyncio.Event()
        self.problem: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None: ...

    def on_model_event(self, event: ModelEvent) -> None:
        problem = (event.detail or event.fault) if isinstance(event, Failed) else self._judge(event)
        if problem is not None and not self.problem.done():
            self.problem.set_result(problem)
        if isinstance(event, Ready | Failed):
            self.opened.set()


async def find_problem[M: Model](
    open_session: Callable[[ModelListener], M], ask: Callable[[M], None], judge: Judge
) -> str:
    """Opens a session and asks it something. Returns what went wrong, or nothing."""
    listener = _Listener(judge)
    session = open_session(listener)
    try:
        await listener.opened.wait()  # which the session's own deadline bounds
        if not listener.problem.done():
            ask(session)
        return await asyncio.wait_for(listener.problem, ANSWER_WAIT_S)
    except TimeoutError:
        return f"no answer within {ANSWER_WAIT_S:g} s"
    finally:
        session.close()
        await session.wait_closed()
