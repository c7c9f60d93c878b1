"""Opens a session only to see whether it works."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from bridge.legs.model import Failed, Model, ModelEvent, Ready, ResponseEnded, SessionSpec
from bridge.models.base.settings import ModelSettings

_ANSWER_WAIT_S = 60


class _TrialListener:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[Ready | Failed] = loop.create_future()
        self.problem: asyncio.Future[str] = loop.create_future()  # empty once it has spoken

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        self._conclude("")

    def on_model_event(self, event: ModelEvent) -> None:
        if isinstance(event, Ready | Failed) and not self.opened.done():
            self.opened.set_result(event)
        if isinstance(event, Failed | ResponseEnded):
            self._conclude(event.detail or "it said nothing")

    def _conclude(self, problem: str) -> None:
        if not self.problem.done():
            self.problem.set_result(problem)


@contextlib.asynccontextmanager
async def _trying(
    settings: ModelSettings, spec: SessionSpec
) -> AsyncIterator[tuple[Model, _TrialListener]]:
    trial = _TrialListener()
    model = settings.open(spec, trial)
    try:
        yield model, trial
    finally:
        model.close()
        await model.wait_closed()


async def try_session(settings: ModelSettings, spec: SessionSpec) -> Ready | Failed:
    """Returns within the model's `connect_timeout_s`, and the few seconds of its closing."""
    async with _trying(settings, spec) as (_, trial):
        return await trial.opened


async def try_question(settings: ModelSettings, spec: SessionSpec, question: str) -> str:
    """Why the model does not answer it, or nothing if it begins to."""
    async with _trying(settings, spec) as (model, trial):
        if isinstance(await trial.opened, Ready):
            model.prompt(question)
        try:
            return await asyncio.wait_for(trial.problem, _ANSWER_WAIT_S)
        except TimeoutError:
            return f"it gave no answer within {_ANSWER_WAIT_S} s"
