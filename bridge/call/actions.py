"""What a rule can have the `Performer` do."""

from collections.abc import Awaitable
from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct

from bridge.audio.clips import Clip
from bridge.audio.speech import Sound
from bridge.call.inputs import Cause
from bridge.legs.facts import EndReason
from bridge.legs.line import Transfer, TransferOutcome
from bridge.legs.model import Failed, ToolCalled


class Action(StrEnum):
    PAUSE = auto()
    RESUME = auto()
    START_HOLDING_SOUND = auto()
    STOP_HOLDING_SOUND = auto()
    STOP_RESPONSE = auto()
    DROP_ANSWER = auto()  # to the latest turn, whether that has begun or not
    DEMAND_SPEECH = auto()
    COMMIT_TURN = auto()
    CLEAR_TURN = auto()
    OPEN_SESSION = auto()
    GIVE_UP_SESSIONS = auto()


class Say(Struct):
    """Prompt the model. If there is none that takes text, play the clip of that name."""

    prompt: str = ""
    clip: str = ""
    is_protected: bool = False  # from barge-in
    is_news: bool = False  # every later session must know it too
    sound: Clip | None = None  # in place of the recording; `clip` then holds its words


class Recite(Struct):
    """Have the model say it in a session of its own, for `Recited`."""

    text: str


class Note(Struct):
    """Keep something that this session knows for every later one."""

    text: str


class Interrupt(Struct):
    """Silence the agent for good, and stop its response."""

    cause: Cause
    delay_ms: int | None = None  # from the caller's first sound until the line was silenced


class Truncate(Struct):
    reply_id: str
    heard_ms: int


class Calibrate(Struct):
    """Tell the speech detector what has turned out. `SpeechDetector` explains each lesson."""

    lesson: Literal["strain", "trust", "confirm", "dismiss", "forget_caller"]
    sound: Sound | None = None


class StartTurn(Struct):
    """Send the model a manual turn, beginning that much earlier, or with all that was kept."""

    pre_roll_ms: int | None = None


class SendResult(Struct):
    called: ToolCalled
    output: Any
    wants_reply: bool


class SendDigits(Struct):
    digits: str


class StartTransfer(Struct):
    """Pass `pending` when the carrier starts one that had timed out, to wait for that instead."""

    transfer: Transfer
    pending: Awaitable[TransferOutcome] | None = None


class HandOver(Struct):
    destination: str
    agent: str
    summary: str


class CloseSession(Struct):
    failure: Failed | None = None  # without one, it is merely renewed


class End(Struct):
    reason: EndReason
    detail: str = ""
