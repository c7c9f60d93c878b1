"""A bare session against a fake, for tests of exactly what an adapter sends and reports."""

from bridge import models
from bridge.legs import model
from bridge.legs.model import SessionSpec
from tests.support import until


class Probe:
    """Stands in for the call: `model` is the adapter, and `server` the fake's end of it."""

    def __init__(self, settings, spec):
        self.events, self.audio = [], {}
        self.model = settings.open(spec, self)

    @classmethod
    async def open(cls, harness, fake, spec=(), **table):
        """Returns once the session is ready or has failed."""
        table = fake.table() | table
        settings = models.settings_class(table["provider"]).model_validate(table)
        probe = cls(settings, SessionSpec(**dict(spec)))
        harness.stack.push_async_callback(probe.model.wait_closed)
        harness.stack.callback(probe.model.close)
        await until(lambda: probe.of(model.Ready, model.Failed))
        probe.server = fake.sessions[-1] if fake.sessions else None
        return probe

    def on_reply_audio(self, reply_id, audio):
        self.audio[reply_id] = self.audio.get(reply_id, b"") + audio

    def on_model_event(self, event):
        self.events.append(event)

    def of(self, *kinds):
        return [event for event in self.events if isinstance(event, kinds)]

    async def event(self, kind, number=0):
        await until(lambda: len(self.of(kind)) > number)
        return self.of(kind)[number]

    def responses(self):
        events = self.of(model.ResponseStarted, model.ResponseEnded)
        return [getattr(event, "outcome", "started") for event in events]

    async def caught_up(self):
        """Returns once the adapter has read all that the server has sent so far."""
        skipped = len(self.of(model.Skipped))
        await self.server.socket.send_str("not JSON")
        await self.event(model.Skipped, skipped)
