"""What has happened on a call, beside the model's own events. Any rule may listen."""

from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct

from bridge.audio.clips import Clip
from bridge.audio.speech import Heard
from bridge.legs.facts import AnsweredBy, EndReason
from bridge.legs.model import ToolCalled
from bridge.legs.tools import PrivateEntry

Cause = Literal["model", "speech", "key", "bridge"]  # of an interruption


class Input(StrEnum):
    ANSWERED = auto()  # the phone leg is up
    TALK_BEGAN = auto()  # and not with a machine that is only to be left a message
    BEEP_ENDED = auto()
    LINE_LOST = auto()
    LINE_HELD = auto()
    LINE_RETRIEVED = auto()
    CALLER_BACK = auto()  # from a transfer that failed, or a stream that was lost

    TALK_KEY_PRESSED = auto()
    MANUAL_TURN_ENDED = auto()  # with speech in it
    SPEECH_RENEWED = auto()  # so an answer to earlier speech is out of date
    TURN_TAKEN = auto()  # it is certain that the caller has spoken
    TURN_UNTRANSCRIBED = auto()  # it is over, and no transcript has come yet
    TURN_DISMISSED = auto()  # the model took a sound for a turn that needs no answer
    FALSE_ALARM = auto()  # a sound or a key that the model never heard of needs no answer either
    SPEECH_ANSWERED = auto()

    PROMPTED = auto()  # the bridge has asked for a response, by a prompt or a tool's result
    ANSWER_OVERDUE = auto()
    ANSWER_CUT_OFF = auto()  # by the end of its session, so the next one owes it
    ANSWER_DROPPED = auto()
    END_HELD = auto()  # a response is over, and its `ResponseEnded` waits behind a tool call
    REPLY_BEGAN = auto()
    REPLY_SOUNDED = auto()  # for the first time; its audio may begin with silence


class WhoAnswered(Struct):
    who: AnsweredBy


class Recited(Struct):
    text: str
    clip: Clip | None


class CallerHeard(Struct):
    """The bridge's own detector has changed its mind."""

    before: Heard
    heard: Heard


class CallerSaid(Struct):
    """A transcript of the caller, emptied if it was of the agent's echo."""

    turn_id: str
    text: str
    has_words: bool
    is_whole: bool


class TurnClosed(Struct):
    """The model has ended the caller's turn."""

    was_answer_due: bool  # already, for an earlier turn or prompt


class KeyPressed(Struct):
    key: str


class Interrupted(Struct):
    """A reply or a running response has been cut off."""

    cause: Cause


class InstantPausesOff(Struct):
    until: float


class ResponseAnnounced(Struct):
    """The model has begun a response. If it is held, `ResponseStarted` comes later or never."""

    is_held: bool


class ReplyAudio(Struct):
    """Only a reply's first audio, and audio that was held, travel as messages."""

    reply_id: str
    audio: bytes


class SessionLost(Struct):
    """It is closed, and has given its last transcripts."""

    was_ready: bool


class ToolRefused(Struct):
    """Its response was talked over or dropped."""

    called: ToolCalled


class ToolsRunning(Struct):
    names: tuple[str, ...] = ()
    is_working: bool = False  # some tool is past waiting for the caller's keys


class EntryWanted(Struct):
    """A tool waits for a private entry or, with None, no longer does."""

    entry: PrivateEntry | None


class EntryKeyed(Struct):
    digits: str

    def __repr__(self) -> str:
        return "EntryKeyed()"


class TurnWanted(Struct):
    """The caller asks for the turn in a way that needs no evidence."""

    cause: Cause


class WrapUpWanted(Struct):
    """The call must end soon, whatever is being said."""

    reason: EndReason


class HangUpWanted(Struct):
    reason: EndReason
    prompt: str  # asks for the goodbye
    clip: str = "goodbye"
    detail: str = ""
    is_cancellable: bool = False  # by a caller who takes the turn
    by_agent: bool = False  # which may have said its goodbye already


class RecordedMessageWanted(Struct):
    detail: str  # why no model is left


class TransferWanted(Struct):
    destination: str
    summary: str = ""
    by_agent: bool = False
