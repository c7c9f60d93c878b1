"""Opens a session only to see whether it can be opened."""

import asyncio

from bridge.call.model import Failed, ModelEvent, Ready, SessionSpec
from bridge.models.settings import ModelSettings


class _Trial:
    def __init__(self) -> None:
        self.result: asyncio.Future[Ready | Failed] = asyncio.get_running_loop().create_future()

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        pass

    def on_model_event(self, event: ModelEvent) -> None:
        if isinstance(event, Ready | Failed) and not self.result.done():
            self.result.set_result(event)


async def try_session(settings: ModelSettings, spec: SessionSpec) -> Ready | Failed:
    """Returns within the model's `connect_timeout_s`, and the few seconds of its closing."""
    trial = _Trial()
    model = settings.open(spec, trial)
    try:
        return await trial.result
    finally:
        model.close()
        await model.wait_closed()
