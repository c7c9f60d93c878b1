"""Opens and closes a call's model sessions. `rules/recovery.py` says when."""

import asyncio
from collections.abc import Callable
from math import inf

from msgspec import Struct

from bridge.legs.model import (
    Failed,
    Model,
    ModelEvent,
    ModelListener,
    ModelSource,
    ModelTraits,
    Notice,
    SessionSpec,
    Transcribed,
    Usage,
)
from bridge.legs.schedule import Schedule


class SessionOpened(Struct):
    """It is connecting."""

    name: str
    traits: ModelTraits
    has_fallback: bool
    ready_within_s: float = inf


class _Listener:
    """Passes on what one session sends. After `close`, only what belongs in the record."""

    def __init__(self, call: ModelListener, on_crash: Callable[[BaseException], None]) -> None:
        self._call, self._on_crash = call, on_crash
        self.is_open = True
        self.early: list[ModelEvent] | None = []  # reported while the session was being made
        self.late_kinds: tuple[type, ...] = (Usage, Notice, Transcribed)

    def on_reply_audio(self, reply_id: str, audio: bytes) -> None:
        try:
            if self.is_open and audio:
                self._call.on_reply_audio(reply_id, audio)
        except Exception as error:
            self._on_crash(error)

    def on_model_event(self, event: ModelEvent) -> None:
        try:
            if self.early is not None:
                self.early.append(event)
            elif self.is_open or isinstance(event, self.late_kinds):
                self._call.on_model_event(event)
        except Exception as error:
            self._on_crash(error)


class SessionManager:
    """Holds at most one session at a time, and waits for the earlier ones to finish closing."""

    def __init__(self, source: ModelSource, schedule: Schedule) -> None:
        self.source, self._schedule = source, schedule
        self.model: Model | None = None  # ready or not
        self.opened_at = 0.0
        self.handle: str | None = None
        self._listener: _Listener | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._pause_s = 0.0

    @property
    def must_wait(self) -> bool:
        """A provider resumes only a session that has been closed."""
        return bool(self._pause_s or (self.handle and self._closing))

    def switch_to(self, source: ModelSource) -> None:
        """Call it with no session open."""
        self.source.release()
        self.source, self.handle, self._pause_s = source, None, 0

    async def wait(self) -> None:
        await asyncio.sleep(self._pause_s)
        self._pause_s = 0
        if self.handle:
            await self.wait_closed()

    def open(self, spec: SessionSpec, call: ModelListener) -> list[SessionOpened | ModelEvent]:
        """What the call is to be told, in order; or nothing if no model is left."""
        source, listener = self.source, _Listener(call, self._schedule.on_crash)
        self.model, self.opened_at = source.open(spec, listener), self._schedule.now()
        if self.model is None:
            return []
        self._listener, traits = listener, self.model.traits
        early, listener.early = listener.early or [], None
        opened = SessionOpened(source.name, traits, source.has_fallback, source.ready_within_s)
        return [opened, *early]

    def close(self, failure: Failed | None = None) -> None:
        model, listener, self.model, self._listener = self.model, self._listener, None, None
        if model is None or listener is None:
            return
        listener.is_open = False
        model.close()  # it reports its half-finished transcripts
        if not self._schedule.closed:  # later ones would be taken for the next session's
            listener.late_kinds = (Usage, Notice)
        closed = self._schedule.loop.create_task(model.wait_closed())
        self._closing.add(closed)
        closed.add_done_callback(self._closing.discard)
        if failure:
            self._pause_s = self.source.failed(failure)

    async def wait_closed(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)
