"""The conversation of GPT-Live. A voice model talks; a backend model calls the tools for it."""

import re
from collections.abc import Mapping
from math import inf
from typing import Any

import msgspec
from pybase64 import b64encode

from bridge.audio.formats import AudioFormat
from bridge.legs import model
from bridge.legs.model import Fault, ModelListener, Notice, ResponseEnded
from bridge.models.base.error_watch import ErrorWatch
from bridge.models.base.implicit import ImplicitResponses
from bridge.models.base.session import RunningTotal, SocketSession, decode_type
from bridge.models.base.settings import ModelSettings, value_at
from bridge.models.base.tool_ban import ToolBan
from bridge.models.base.tool_rounds import MAX_OPEN_CALLS, ToolRounds
from bridge.models.openai_live import prompting, wire
from bridge.models.openai_live.stream import LiveResponses, SteadyInput
from bridge.models.realtime import wire as realtime
from bridge.models.realtime.wire import Error, message_item
from bridge.wire.messages import decode_audio

_MORE_CALLS_WAIT_S = 0.3
_NEW_TURN_AFTER_MS = 1500
_NEW_TURN_AFTER_REPLY_MS = 300
_TEXT_LAG_S = 1.5
_STOP = "[You were cut off. Leave the rest of what you were saying just now unsaid.]"
_RESPOND = "[Respond now to the note that you have just been given.]"
_SPEAK_FIRST = " [Do not wait for the caller. Do this now and only once, then listen.]"
_ACKNOWLEDGED = ("instructions", "thinking", "commentary")


def _with_space(before: str, fragment: str) -> str:
    """A fragment that begins a sentence may lack its space."""
    return (
        f" {fragment}" if before.endswith((".", "!", "?")) and fragment[:1].isupper() else fragment
    )


class LiveSession(SocketSession):
    """Relays audio both ways at once, steers the voice by notes, and runs the backend's tools.

    The wire has no turns, cancel or truncate. `LiveResponses` finds responses in the sound, and
    the caller's turns are told apart by the gaps in their transcript.
    """

    decode = wire.decode_event
    setup_events = ("session.started", "error")
    close_wait_s = 2.0

    def __init__(
        self,
        settings: ModelSettings,
        listener: ModelListener,
        session: Mapping[str, Any],
        audio_format: AudioFormat,
    ) -> None:
        super().__init__(settings, listener, settings.url, settings.bearer_header)
        self._session, self._format = session, audio_format
        self._texts = ImplicitResponses(self.emit, listener.on_reply_audio)
        self._responses = LiveResponses(self.schedule, self._texts, audio_format)
        self._input = SteadyInput(self.schedule, self._append_audio, audio_format)
        self._rounds = ToolRounds(self.on_too_many_tool_calls)
        self._new_calls: list[str] = []  # of the backend's running response
        self._continuation_due = False  # we have continued the backend, and it has yet to end
        self._continues_silently = False  # no result of that round wanted a reply
        self._text_waits = False  # the backend has been given text, and not yet been run
        self._was_told_to_greet = False
        self._backend_events = 0
        self._error_watch = ErrorWatch(
            self.schedule, lambda: self._backend_events, self._on_backend_ended
        )
        configured = session["delegation"]["responses"].get("tool_choice")
        self._tool_ban = ToolBan(self._set_tool_choice, configured)
        self._billed_s = RunningTotal()
        self._backend_announced = False  # its running response began with an event of its own
        self._more_calls = self.schedule.timer(lambda: self._on_backend_ended(ResponseEnded()))
        self._caller_fragment = self._agent_fragment = ""
        self._caller_ended_ms = -inf  # on the session's timeline
        self._reply_before_turn = ""  # the latest reply when the caller's turn began
        self.handlers = {
            "session.started": self._on_started,
            "session.output_audio.delta": self._on_audio,
            "session.input_transcript.delta": self._on_caller_text,
            "session.output_transcript.delta": self._on_agent_text,
            "session.delegation.created": lambda _: self.emit(model.Working()),
            "response.event": self._on_backend_event,
            "session.usage.updated": self._on_usage,
            "session.closed": self._on_session_closed,
            "error": self._on_error,
            "session.updated": None,
            "info": None,
        } | {f"session.{kind}.appended": None for kind in _ACKNOWLEDGED}

    # From the call.

    def send_audio(self, audio: bytes) -> None:
        self._input.send(audio)

    def prompt(self, text: str) -> None:
        if prompting.is_for_backend(text):
            self.ask_backend(text)
        elif prompting.is_greeting(text) and not self._was_told_to_greet:
            self._was_told_to_greet = True  # if it stays silent, commentary is the other way
            self._ask_voice("instructions", text, _SPEAK_FIRST)
        else:
            self._ask_voice("commentary", text)
        self._responses.on_prompted()

    def ask_backend(self, text: str) -> None:
        """The voice is told too, since it may leave an answer unsaid whose question it lacks."""
        self._inform_voice(text)
        self.send({"type": "response.item.create", "item": message_item("user", text)})
        self._text_waits = True
        self._run_backend()

    def _ask_voice(self, kind: str, text: str, ending: str = "") -> None:
        if len((text + ending).encode()) > prompting.MAX_NOTE_BYTES:
            self._inform_voice(text)
            text = _RESPOND
        self._append(kind, text + ending)

    def _inform_voice(self, text: str) -> None:
        for note in prompting.split_into_notes(text):
            self._append("thinking", note)

    def demand_speech(self) -> None:
        self._tool_ban.impose()

    def _set_tool_choice(self, choice: Any) -> None:
        delegation = {"type": "responses", "responses": {"tool_choice": choice}}
        self.send({"type": "session.update", "session": {"delegation": delegation}})

    def stop_response(self) -> None:
        """It has no cancel, so it is asked to stop, and the call drops what still comes."""
        if self._responses.speaking and not self._responses.stopped:
            self._append("instructions", _STOP)
        self._responses.on_stopped()

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        if not self._rounds.answer(call_id, reply=reply):
            return
        self.send({"type": "response.item.create", "item": realtime.output_item(call_id, output)})
        if reply:
            self._responses.on_prompted()
        self._run_backend()

    def _run_backend(self) -> None:
        """Results are run even if no reply is wanted, as until then it takes no other work."""
        is_free = not (self._rounds.has_open_calls or self._responses.backend_running)
        if is_free and (self._rounds.is_answered or self._text_waits):
            self._continues_silently = not (self._rounds.close_answered() or self._text_waits)
            self._continuation_due, self._text_waits = True, False
            self.send({"type": "response.create"})

    def _append_audio(self, audio: bytes) -> None:
        encoded = b64encode(audio)
        self.socket.send_text(b'{"type":"session.input_audio.append","audio":"%b"}' % encoded)

    def _append(self, kind: str, text: str) -> None:
        self.send({"type": f"session.{kind}.append", "content": text, "delegation_id": None})

    def send_close_request(self) -> None:
        self.send({"type": "session.close"})

    def before_end(self) -> None:
        self._texts.flush()

    # From the server.

    def on_open(self) -> None:
        self.send({"type": "session.start", "session": self._session})

    def _on_started(self, event: wire.Event) -> None:
        stated = value_at(event.session, "audio.format")
        if not self._is_our_format(stated):
            self.fail(Fault.REJECTED, f"it chose the audio format {stated}")
            return
        self._input.start()
        self.ready(self._format, self._format)
        if left_s := realtime.seconds_left(event.session):
            self.emit(model.Expiring(left_s))

    def _is_our_format(self, stated: Any) -> bool:
        try:
            return realtime.read_format(stated) in (None, self._format)
        except realtime.UnknownFormat:
            return False

    def _on_audio(self, event: wire.Event) -> None:
        self._responses.on_audio(decode_audio(event.delta))

    def _on_caller_text(self, event: wire.Event) -> None:
        """It never says that a turn has ended, so turns are told apart by the gaps between them."""
        fragment = event.delta
        answered = self._texts.reply_id != self._reply_before_turn
        longest_gap_ms = _NEW_TURN_AFTER_REPLY_MS if answered else _NEW_TURN_AFTER_MS
        gap_ms = (event.start_ms or 0) - self._caller_ended_ms
        if gap_ms > longest_gap_ms and re.search(r"\w", fragment):
            self._reply_before_turn = self._texts.reply_id
            self._texts.end_caller_turn()
            self._tool_ban.lift()
            self.emit(model.SpeechStarted())
        self._texts.on_caller_text(_with_space(self._caller_fragment, fragment))
        self._caller_fragment, self._caller_ended_ms = fragment, event.end_ms or 0

    def _on_agent_text(self, event: wire.Event) -> None:
        fragment = event.delta
        just_spoke = self._loop.time() - self._responses.spoke_at < _TEXT_LAG_S
        late = just_spoke and self._texts.reply_id != self._reply_before_turn
        self._texts.on_unordered_agent_text(_with_space(self._agent_fragment, fragment), late=late)
        self._agent_fragment = fragment

    def _on_backend_event(self, wrapper: wire.Event) -> None:
        event = wrapper.event or wire.BackendEvent("")
        self._backend_events += 1
        if event.type == "response.created":
            self._new_calls = []
            self._backend_announced = True
            self._more_calls.stop()
            self._error_watch.stop()
            self._tool_ban.lift()
            self._responses.on_backend_started()
        elif ended := event.ending():
            if error := event.error:
                self._report(error)
            if event.response and event.response.usage:
                self.emit(event.response.usage.of_response())
            self._on_backend_ended(ended)
            return
        elif event.type == "response.output_item.done":
            self._on_backend_item(event.item)
        self.emit(model.Working())

    def _on_backend_item(self, raw: msgspec.Raw) -> None:
        if decode_type(raw).type != "function_call":
            return
        item = wire.decode_item(raw)
        if not (item.call_id and item.name) or item.status not in (None, "completed"):
            return
        if len(self._new_calls) >= MAX_OPEN_CALLS:
            self.on_too_many_tool_calls()
        elif item.call_id not in self._new_calls and self._rounds.add(item.call_id):
            self._new_calls.append(item.call_id)
            self._responses.on_tool_called(
                model.ToolCalled(item.call_id, item.name, item.arguments)
            )
            if not self._backend_announced:  # then its end may not be announced either
                self._more_calls.start(_MORE_CALLS_WAIT_S)

    def _on_backend_ended(self, ended: ResponseEnded) -> None:
        calls, self._new_calls = self._new_calls, []
        to_be_spoken = not (calls or self._continues_silently)
        self._continues_silently = self._continuation_due = False
        self._responses.backend_running = self._backend_announced = False
        self._more_calls.stop()
        self._error_watch.stop()
        if calls and ended.outcome != "completed":  # it has dropped them, and refuses their results
            self._rounds.cancel(calls)
            self._rounds.close_answered()
            self.emit(model.ToolsCancelled(calls))
        self._run_backend()
        self._responses.on_backend_ended(ended, to_be_spoken=to_be_spoken)

    def _on_usage(self, event: wire.Event) -> None:
        if event.usage and (more_s := self._billed_s.increase_to(event.usage.seconds)):
            self.emit(model.Usage(billed_seconds=more_s))

    def _on_session_closed(self, event: wire.Event) -> None:
        self._on_usage(event)
        self._texts.flush()
        fault = Fault.REJECTED if event.reason == "content" else Fault.DROPPED
        self.fail(fault, f"it closed the session: {event.reason}")
        self.socket.close()

    def _on_error(self, event: wire.Event) -> None:
        error = event.error or Error()
        self._report(error)
        # Some failures of the backend come only like this, with no end to their response.
        running = self._responses.backend_running
        if running and "handoff" in (error.message or ""):
            self._on_backend_ended(error.as_ending())
        elif error.may_end_response and (running or self._continuation_due):
            self._error_watch.start(error.as_ending())

    def _report(self, error: Error) -> None:
        backend = self._session["delegation"]["responses"]["model"]
        no_backend = f"`{backend}` does not exist" in (error.message or "")
        if error.fatal_fault:
            self.fail(error.fatal_fault, error.kind)
        elif not self.is_ready:
            self.fail(error.setup_fault, f"{error.kind}: {error.message}", error.retry_after_s)
        elif error.kind == "responses_validation_failed":  # the session would go on with no tools
            self.fail(Fault.REJECTED, f"it refused the backend {backend}: {error.message}")
        elif no_backend or error.kind == "model_not_found":
            self.fail(Fault.REJECTED, f"the backend model {backend} is not available")
        else:
            self.emit(Notice("model_error", self.loggable(error.summary), error.message))
