"""How an agent conducts a call. docs/configuration.md describes each key."""

from datetime import date, datetime
from functools import cached_property
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bridge.audio.clips import Clip, read_clip, shipped_clip
from bridge.audio.formats import MULAW
from bridge.audio.tones import beep
from bridge.call.hours import Hours, is_open, week_spans
from bridge.call.placeholders import PLACEHOLDER, placeholders
from bridge.legs import languages
from bridge.legs.words import words_of
from bridge.settings import (
    Name,
    PhoneNumber,
    Seconds,
    Table,
    TimeZone,
    WrongKey,
    beside_config,
    shaped,
)


def _clip(path: object, info: ValidationInfo) -> Clip:
    if isinstance(path, Clip):
        return path
    if not isinstance(path, str):
        raise ValueError("must be the name of a sound file, in quotes")
    clips: dict[str, Clip] = (info.context or {}).get("clips", {})  # agents share a file's sound
    if path not in clips:
        clips[path] = read_clip(beside_config(path, info))
        clips[path].in_format(MULAW)  # converted now, so that no call waits for it
    return clips[path]


def _speakable(text: str) -> str:
    if unspeakable := placeholders(text) & {"open", "verification"}:
        raise ValueError(f"cannot say {{{{{min(unspeakable)}}}}}; use it in the instructions")
    if "{{" in PLACEHOLDER.sub("", text):
        raise ValueError("has a {{ that begins no placeholder")
    return text


SpokenText = Annotated[str, AfterValidator(_speakable)]
SoundFile = Annotated[Clip, PlainValidator(_clip)]
Key = Annotated[str, shaped(r"[0-9*#A-D]", "must be one key: 0-9, *, # or A-D")]
Action = Annotated[str, shaped(r"hang_up|transfer:.+", 'must be "hang_up" or "transfer:NAME"')]


class Greeting(Table):
    text: SpokenText = ""
    file: SoundFile | None = None
    protected: bool | None = None
    outbound_wait_s: float = Field(2.0, ge=0)

    @property
    def is_protected(self) -> bool:
        """A recording is often a notice that has to be heard."""
        return self.file is not None if self.protected is None else self.protected


class Voicemail(Table):
    text: SpokenText = ""
    file: SoundFile | None = None


class BargeIn(Table):
    mode: Literal["instant", "model", "off"] = "instant"
    min_speech_ms: int = Field(0, ge=0, le=3000)
    max_false_pauses: int = Field(3, ge=0)
    backchannels: tuple[str, ...] = Field((), max_length=500, strict=False)

    @field_validator("backchannels")
    @classmethod
    def _one_each(cls, backchannels: tuple[str, ...]) -> tuple[str, ...]:
        for each in backchannels:
            if "," in each or not words_of(each):
                raise ValueError('must list one word or phrase at a time, like ["sí", "vale"]')
        return backchannels


class Turns(Table):
    ended_by: Literal["model", "silence", "key"] = "model"
    silence_ms: int = Field(700, ge=250, le=10_000)
    key: Key = "*"


class Keypad(Table):
    gather_s: Seconds = 1.5
    actions: dict[Key, Action] = {}
    to_model: bool | None = None
    send: bool = False


TransferTarget = Annotated[
    PhoneNumber,
    shaped(r"(tel:)?\+?[0-9*#]+|sips?:\S+", "must be a phone number or a sip: address"),
]


class Destination(Table):
    to: TransferTarget | None = None
    agent: Name | None = None
    when: Literal["always", "open", "closed"] = "always"
    description: str = ""
    ring_s: float = Field(25, ge=5, le=120)
    summary: bool = True
    caller_id: PhoneNumber | None = None
    confirm_key: Annotated[str, shaped(r"[0-9]", "must be one digit, in quotes")] | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.agent is None and self.to is None:
            raise WrongKey("to", "is missing; set it to a number, or agent to an agent's name")
        for key in ("to", "ring_s", "caller_id", "confirm_key"):
            if self.agent and self.is_set(key):
                raise WrongKey(key, "is for ringing a person, and agent is set; remove one")
        return self


class Clips(Table):
    """Recordings in place of the shipped ones, each under the name of its file."""

    apology: SoundFile | None = None
    caller_waiting: SoundFile | None = None
    goodbye: SoundFile | None = None
    leave_message: SoundFile | None = None
    say_again: SoundFile | None = None
    still_there: SoundFile | None = None
    transfer_failed: SoundFile | None = None
    transferring: SoundFile | None = None


class Silence(Table):
    prompt_after_s: float = Field(15, ge=0)
    prompts: int = Field(1, ge=0)


class Recovery(Table):
    reconnect: bool = True
    mute_s: Seconds = 8
    retry_s: float = Field(20, ge=0, le=600)
    transfer_to: str | None = None
    apology: SoundFile | None = None


class Conversation(Table):
    instructions: str = ""
    language: Annotated[str, AfterValidator(languages.normalised)] | None = None
    speak_first: bool = True
    greeting: Greeting = Greeting()
    time_zone: TimeZone = ZoneInfo("UTC")
    opening_hours: dict[str, str | list[str]] = {}
    closed_on: list[date] = []
    barge_in: BargeIn = BargeIn()
    turns: Turns = Turns()
    keypad: Keypad = Keypad()
    end_call: bool = True
    transfers: dict[Name, Destination] = {}
    take_message: bool = False
    clips: Clips = Clips()
    hold_sound: SoundFile | None = None
    hold_after_s: Seconds = 1.5
    silence: Silence = Silence()
    on_machine: Literal["hang_up", "continue", "message"] = "hang_up"
    voicemail: Voicemail = Voicemail()
    max_call_s: Seconds = 3600
    recovery: Recovery = Recovery()

    @property
    def model_greets(self) -> bool:
        """A greeting file takes the model's place, unless the config asks for both."""
        asked = self.is_set("speak_first") or bool(self.greeting.text)
        return self.speak_first and (asked or self.greeting.file is None)

    @property
    def asks_who_answered(self) -> bool:
        """Whether `on_machine` is written, and calls for detection."""
        return self.is_set("on_machine") and self.on_machine != "continue"

    @cached_property
    def backchannels(self) -> tuple[str, ...]:
        own = self.barge_in
        return (
            own.backchannels
            if own.is_set("backchannels")
            else languages.backchannels_of(self.language)
        )

    def clip(self, name: str) -> Clip:
        """The agent's own, or else the shipped one. Those are English, so others get a tone."""
        elsewhere = {
            "greeting": self.greeting.file,
            "apology": self.recovery.apology,
            "voicemail": self.voicemail.file,
            "beep": beep(),
        }
        if own := elsewhere.get(name) or getattr(self.clips, name.replace("-", "_"), None):
            return own
        return shipped_clip(name) if languages.base_of(self.language) == "en" else beep(700, 425)

    def is_open(self, at: datetime) -> bool:
        local_time = at.astimezone(self.time_zone)
        is_holiday = local_time.date() in self.closed_on
        return is_open(week_spans(self.opening_hours), local_time) and not is_holiday

    @field_validator("instructions")
    @classmethod
    def _known_placeholders(cls, template: str) -> str:
        placeholders(template)
        return template

    @field_validator("opening_hours")
    @classmethod
    def _readable_hours(cls, hours: Hours) -> Hours:
        week_spans(hours)
        return hours

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        used = placeholders(self.instructions) | placeholders(
            self.greeting.text + self.voicemail.text
        )
        messages = [key for key in ("text", "file") if getattr(self.voicemail, key)]
        if self.on_machine == "message" and len(messages) != 1:
            raise WrongKey("voicemail", 'needs either text or file, since on_machine is "message"')
        if messages and self.on_machine != "message":
            raise WrongKey("voicemail", 'is never left; set on_machine = "message"')
        for place, destination in self.transfers.items():
            if destination.when != "always" and not self.opening_hours:
                raise WrongKey("opening_hours", f"is needed, since transfers.{place}.when is set")
        if self.clips.apology and self.recovery.apology:
            raise WrongKey("clips.apology", "is the same setting as recovery.apology; remove one")
        if "open" in used and not self.opening_hours:
            raise WrongKey("opening_hours", "is needed, since the instructions use {{open}}")
        if (self.opening_hours or "time" in used) and not self.is_set("time_zone"):
            raise WrongKey("time_zone", 'is needed to tell the time; add one like "Europe/London"')
        if self.greeting.text and not self.speak_first:
            raise WrongKey("greeting.text", "is never said while speak_first is false")
        wanted = {"recovery.transfer_to": self.recovery.transfer_to}
        for key, action in self.keypad.actions.items():
            wanted[f"keypad.actions.{key}"] = action.partition(":")[2]
            if self.turns.ended_by == "key" and key == self.turns.key:
                raise WrongKey(f"keypad.actions.{key}", "is also turns.key; choose another key")
        for key, name in wanted.items():
            if name and name not in self.transfers:
                raise WrongKey(key, f'names "{name}"; add a table transfers.{name} to this agent')
        return self
