"""GPT-Live takes text by several routes. Tells which one a prompt of the bridge needs."""

from collections.abc import Iterator

from bridge.legs import prompts

MAX_NOTE_BYTES = 500  # the limit is 500 tokens, and no token is shorter than a byte
_GREETING = prompts.GREET.removesuffix(".]")
_FOR_BACKEND = tuple(
    example.partition("0")[0]
    for example in (
        prompts.keyed("0"),
        prompts.keyed_privately(0),
        prompts.tool_returned("0", None, None),
    )
)


def is_greeting(prompt: str) -> bool:
    return prompt.startswith(_GREETING)


def is_for_backend(prompt: str) -> bool:
    """Keys and tools' results must reach the backend word for word, and may call for a tool."""
    return not is_greeting(prompt) and any(opening in prompt for opening in _FOR_BACKEND)


def split_into_notes(text: str) -> Iterator[str]:
    at = 0
    while at < len(text):
        note = text[at : at + MAX_NOTE_BYTES].encode()[:MAX_NOTE_BYTES].decode(errors="ignore")
        yield note
        at += len(note)
