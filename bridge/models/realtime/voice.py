"""OpenAI's voices: a built-in one goes by its name, and a custom one by an object with its id."""

from typing import Annotated

from pydantic import PlainValidator

_CUSTOM_PREFIX = "voice_"


def _on_the_wire(voice: object) -> object:
    match voice:
        case str():
            return {"id": voice} if voice.startswith(_CUSTOM_PREFIX) else voice
        case {"id": str(voice_id), **others} if voice_id and not others:
            return voice
    raise ValueError('must be a voice\'s name, or { id = "voice_1234" } for a custom one')


Voice = Annotated[str | dict[str, str], PlainValidator(_on_the_wire)]
