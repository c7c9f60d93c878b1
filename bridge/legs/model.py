"""What a call needs of a model session. Adapters hide their provider's habits behind it.

A *response* is one run of the model: it may hold tool calls and any number of *replies*, each a
stretch of speech with an id. Adapters invent ids where the wire has none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import add
from typing import Any, Literal, Protocol

from bridge.audio.clips import Clip
from bridge.audio.formats import MULAW, AudioFormat
from bridge.legs.tools import ToolSpec

Speaker = Literal["caller", "agent"]


@dataclass(frozen=True)
class ModelTraits:
    takes_instructions: bool = True
    takes_tools: bool = True
    takes_text: bool = True  # `prompt` works, so it can also be asked to speak first
    acknowledges_prompts: bool = True  # else it may ignore one, and give no sign of that
    takes_manual_turns: bool = True
    reports_turns: bool = True  # both `SpeechStarted` and `SpeechStopped`, for every turn
    transcribes_caller: bool = True
    continues_after_tools: bool = False  # even when no reply is asked for
    full_duplex: bool = False
    turn_patience_s: float = 0.0  # how long it may wait in silence before it ends a turn
    least_silence_s: float = 0.0  # and how long it is sure to


@dataclass(frozen=True)
class PastTurn:
    speaker: Speaker
    text: str


@dataclass(frozen=True)
class SessionSpec:
    """What one call asks of one session."""

    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    line_inbound: AudioFormat = MULAW
    line_outbound: AudioFormat = MULAW
    manual_turns: bool = False
    history: Sequence[PastTurn] = ()  # what was really heard; to be loaded without a reply
    resume_handle: str | None = None  # from this model's last session; use it in place of history
    since_handle: Sequence[PastTurn] = ()  # the end of the history, which the handle may predate
    thread_id: str | None = None
    greeting_prompt: str = ""  # `prompt` will be given this as soon as the session is ready
    language: str | None = None  # a BCP 47 tag, for the transcriber; the config's own comes first


@dataclass(frozen=True)
class Ready:
    """It takes audio from now on. Comes once, before anything but `Failed` and `Skipped`."""

    input: AudioFormat
    output: AudioFormat


@dataclass(frozen=True)
class FormatsChanged:
    input: AudioFormat
    output: AudioFormat


@dataclass(frozen=True)
class SpeechStarted:
    """The model hears the caller, or says that it was interrupted. Repeats are harmless."""

    turn_id: str = ""


@dataclass(frozen=True)
class SpeechStopped:
    pass


@dataclass(frozen=True)
class ResponseStarted:
    """Precedes a response's audio. After a barge-in, audio is dropped until the next one."""


@dataclass(frozen=True)
class ReplyEnded:
    """That reply has no more audio. `ResponseEnded` says the same of all its replies."""

    reply_id: str


@dataclass(frozen=True)
class ResponseEnded:
    """It is "incomplete" if the provider broke it off, as at a token limit or a content filter."""

    outcome: Literal["completed", "cancelled", "incomplete", "failed"] = "completed"
    detail: str = ""  # the provider's reason; safe to log
    retry_after_s: float = 0.0  # if it says how long a rate limit lasts


@dataclass(frozen=True)
class Transcribed:
    """The whole text so far of one caller turn or one reply; it replaces earlier text."""

    speaker: Speaker
    id: str  # the `turn_id` or the `reply_id`
    text: str = field(repr=False)
    is_whole: bool = True  # false while the caller's text may still grow


@dataclass(frozen=True)
class ToolCalled:
    """Comes before its response's `ResponseEnded`, which must not wait for the result."""

    call_id: str
    name: str
    arguments: Any = field(repr=False)  # an object, or JSON text


@dataclass(frozen=True)
class ToolsCancelled:
    call_ids: Sequence[str]


@dataclass(frozen=True)
class Working:
    """The provider is busy with a tool of its own, so the model is not mute."""


@dataclass(frozen=True)
class Usage:
    """An increment, never a running total. Cached tokens are part of the input counts."""

    input_text_tokens: int = 0
    input_audio_tokens: int = 0
    cached_text_tokens: int = 0
    cached_audio_tokens: int = 0
    output_text_tokens: int = 0
    output_audio_tokens: int = 0
    transcription_tokens: int = 0
    transcription_seconds: float = 0.0
    billed_seconds: float = 0.0
    charged_usd: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(add, vars(self).values(), vars(other).values(), strict=True))


@dataclass(frozen=True)
class Resumable:
    handle: str = field(repr=False)


@dataclass(frozen=True)
class Expiring:
    """The provider will end this session after that long."""

    in_s: float


@dataclass(frozen=True)
class Notice:
    """Something for the operator that changes nothing in the call. `data` is never logged."""

    kind: str
    detail: str = ""
    data: Any = field(default=None, repr=False)
    routine: bool = field(default=False, repr=False)  # nothing has gone wrong


@dataclass(frozen=True)
class Skipped:
    """A message that could not be used."""

    why: Literal["malformed", "unknown", "out_of_order"]


class Fault(StrEnum):
    UNREACHABLE = "unreachable"
    DROPPED = "dropped"
    MUTE = "mute"
    BAD_RESPONSE = "bad_response"
    BUSY = "busy"
    BAD_KEY = "bad_key"
    NO_QUOTA = "no_quota"
    REJECTED = "rejected"  # it refused the settings, or chose a format that we did not ask for


@dataclass(frozen=True)
class Failed:
    """The session is over. Comes at most once, and never after `close`."""

    fault: Fault
    detail: str = ""  # safe to log
    retry_after_s: float = 0.0  # if the provider says when to come back


ModelEvent = (
    Ready
    | FormatsChanged
    | SpeechStarted
    | SpeechStopped
    | ResponseStarted
    | ReplyEnded
    | ResponseEnded
    | Transcribed
    | ToolCalled
    | ToolsCancelled
    | Working
    | Usage
    | Resumable
    | Expiring
    | Notice
    | Skipped
    | Failed
)


NEVER_READY = Failed(Fault.UNREACHABLE, "it reported neither Ready nor Failed")


class ModelListener(Protocol):
    def on_reply_audio(self, reply_id: str, audio: bytes) -> None: ...
    def on_model_event(self, event: ModelEvent) -> None: ...


class Model(Protocol):
    """One session. It starts to connect when made; only `close` is used before `Ready`."""

    @property
    def traits(self) -> ModelTraits: ...

    def send_audio(self, audio: bytes) -> None: ...

    def match_line(self, inbound: AudioFormat, outbound: AudioFormat) -> None:
        """The line's real formats. Switch to them if that is possible, and report it."""

    def prompt(self, text: str) -> None:
        """Add a text turn and get a response to it, as soon as the provider takes one."""

    def start_turn(self) -> None:
        """Manual turns: the audio that follows is one turn."""

    def commit_turn(self) -> None:
        """Manual turns: end the turn and get a response."""

    def clear_turn(self) -> None:
        """Manual turns: abandon the turn."""

    def decline_turn(self) -> None:
        """The last turn needs no answer. If one has yet to be asked for, do not ask."""

    def demand_speech(self) -> None:
        """The next response that is asked for may call no tool, if the provider can see to that."""

    def stop_response(self) -> None:
        """Cancel the running response, unless the provider does so by itself."""

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        """Make the model forget the rest of that reply, as far and as soon as it can."""

    def send_tool_result(self, call_id: str, name: str, output: Any, *, reply: bool) -> None:
        """With `reply`, one response follows once all the calls of its round are answered."""

    def close(self) -> None:
        """Transcripts, usage and notices may still arrive until `wait_closed` returns."""

    async def wait_closed(self) -> None:
        """Returns within a few seconds of `close`."""


class ModelSource(Protocol):
    """The models that one call may use, in order. It decides what to try after a fault."""

    @property
    def name(self) -> str:
        """The model that was opened last, for logs and records."""

    @property
    def has_fallback(self) -> bool:
        """Whether another model could take over from that one."""

    @property
    def ready_within_s(self) -> float:
        """How long to wait for a session of that model which reports nothing at all."""

    def open(self, spec: SessionSpec, listener: ModelListener) -> Model | None:
        """The best session that is left, or None. A handle goes only to the model that gave it."""

    async def recite(self, text: str, on_usage: Callable[[Usage], None]) -> Clip | None:
        """Have the latest model say the text, in a session of its own."""

    def opened(self) -> None:
        """The latest session is ready."""

    def succeeded(self) -> None:
        """The latest session has spoken."""

    def failed(self, failure: Failed) -> float:
        """The latest session has failed. Returns the seconds to wait before the next."""

    def release(self) -> None:
        """No further session is wanted. Until then the call keeps its place at its model."""
