"""One `[agents.NAME]` table: a conversation, the models that hold it, and its tools."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import PlainValidator, ValidationInfo, model_validator

from bridge.audio.clips import Clip
from bridge.call.settings import Conversation
from bridge.config.providers import read_model
from bridge.legs.languages import base_of
from bridge.legs.model import ModelTraits
from bridge.legs.tools import TAKE_MESSAGE
from bridge.models.base.settings import ModelSettings
from bridge.records.settings import ReviewSettings
from bridge.settings import PhoneNumber, Table, WrongKey, beside_config, blaming, read_text, shaped
from bridge.tools.mcp.settings import McpServerSettings
from bridge.tools.settings import ToolSettings


def _clips_in(table: Table) -> Iterator[tuple[str, Clip]]:
    for key, value in table:
        if isinstance(value, Clip):
            yield key, value
        elif isinstance(value, Table):
            yield from ((f"{key}.{below}", clip) for below, clip in _clips_in(value))


ModelTable = Annotated[ModelSettings, PlainValidator(read_model)]
Dialled = Annotated[  # a PBX may name an extension, such as "sales"
    PhoneNumber,
    shaped(r"\+[0-9]+|sips?:\S+|[\w.*#:@-]+", 'must be one number, such as "+12025550123"'),
]


class Agent(Conversation):
    like: None = None  # a config resolves it before this table is read
    instructions_file: str | None = None
    numbers: list[Dialled] = []
    model: ModelTable
    fallbacks: list[ModelTable] = []
    tools: list[ToolSettings] = []
    mcp_servers: list[McpServerSettings] = []
    review: ReviewSettings | None = None

    @property
    def models(self) -> list[ModelSettings]:
        return [self.model, *self.fallbacks]

    @model_validator(mode="before")
    @classmethod
    def _instructions_from_file(cls, table: Any, info: ValidationInfo) -> Any:
        match table:
            case {"instructions": _, "instructions_file": _}:
                raise WrongKey("instructions_file", "is set, and so is instructions; remove one")
            case {"instructions": str(text)} if re.fullmatch(r"\S+\.(md|txt)", text):
                raise WrongKey("instructions", "is a file's name; use instructions_file for that")
            case {"instructions_file": str(name)}:
                with blaming("instructions_file"):
                    text = read_text(beside_config(name, info))
                if not text.strip():
                    raise WrongKey("instructions_file", f"{name} is empty; was it saved?")
                return table | {"instructions": text}
        return table

    @model_validator(mode="after")
    def _recordings_can_be_heard(self) -> Self:
        for key, clip in _clips_in(self):
            if key != "hold_sound" and clip.is_silent:  # a silent one is how to have none
                raise WrongKey(key, "names a file that holds only silence; record it again")
        return self

    @model_validator(mode="after")
    def _tool_names_differ(self) -> Self:
        names = {f"tools[{at}].name": tool.name for at, tool in enumerate(self.tools)}
        for number, server in enumerate(self.mcp_servers):
            for at, tool in enumerate(server.tools):
                names[f"mcp_servers[{number}].tools[{at}]"] = tool.name_for_model
        seen = set()
        for key, name in names.items():
            fix = "rename it" if key.startswith("tools") else "give it an alias"
            if name in seen:
                raise WrongKey(key, f'"{name}" is used twice; {fix}')
            if name == TAKE_MESSAGE and self.take_message:
                raise WrongKey(key, f"is taken by take_message = true; {fix}")
            seen.add(name)
        return self

    @model_validator(mode="after")
    def _models_can_honour_it(self) -> Self:
        for model in self.models:
            if model.is_english_only and base_of(self.language) != "en":
                raise WrongKey(
                    "language", f"cannot be honoured: {model.provider} knows only English"
                )
            for key, lack in self._keys_beyond(model.traits):
                raise WrongKey(key, f"cannot be honoured: {model.provider} {lack}; remove it")
            if self.turns.ended_by != "model" and model.is_set("turn_detection"):
                raise WrongKey("turns.ended_by", "switches off the turn_detection; remove one")
        return self

    def _keys_beyond(self, traits: ModelTraits) -> Iterator[tuple[str, str]]:
        """Each key that such a model cannot honour, and why. A default is never one of them."""

        def in_use(lack: str, values: dict[str, object]) -> Iterator[tuple[str, str]]:
            return ((key, lack) for key, value in values.items() if value)

        if not traits.takes_instructions and self.instructions:
            yield "instructions", "takes no instructions"
        if not traits.takes_tools:
            without_tool = {self.recovery.transfer_to, *self.keypad.actions.values()}
            need_tools: dict[str, object] = {
                "tools": self.tools,
                "mcp_servers": self.mcp_servers,
                "end_call": self.is_set("end_call") and self.end_call,
                "take_message": self.take_message,
                "keypad.send": self.keypad.send,
                "transfers": any(
                    without_tool.isdisjoint({name, f"transfer:{name}"}) for name in self.transfers
                ),
            }
            yield from in_use("takes no tools", need_tools)
        if not traits.takes_text:
            need_text: dict[str, object] = {
                "speak_first": self.is_set("speak_first") and self.speak_first,
                "greeting.text": self.greeting.text,
                "voicemail.text": self.voicemail.text,
                "keypad.to_model": self.keypad.to_model,
            }
            yield from in_use("takes no text (a greeting.file works)", need_text)
        if not traits.takes_manual_turns and self.turns.ended_by != "model":
            yield "turns.ended_by", "has no manual turns"
        if traits.full_duplex:
            barge_in = self.barge_in
            need_turns: dict[str, object] = {
                "barge_in.mode": barge_in.is_set("mode") and barge_in.mode == "instant",
                "barge_in.min_speech_ms": barge_in.min_speech_ms,
                "barge_in.backchannels": barge_in.is_set("backchannels"),
            }
            yield from in_use("listens while it speaks", need_turns)
