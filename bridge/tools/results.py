"""What a model is told of a tool's answer."""

from typing import Any

import msgspec

from bridge.wire.webhooks import MAX_ANSWER_BYTES

FAILED = "The tool failed."
UNREADABLE = "Done, but its result could not be read."
_TOO_LONG = f"Done. Its result is over {MAX_ANSWER_BYTES // 1024} KiB, so this is only the start."
_MAX_ERROR_CHARS = 500


def result_of(body: bytes) -> Any:
    """Work that was done is never reported as failed, or the model would do it again."""
    text = body[:MAX_ANSWER_BYTES].decode(errors="replace").removeprefix("\ufeff")
    if len(body) > MAX_ANSWER_BYTES:
        return {"note": _TOO_LONG, "result_begins": _without_last_number(text)}
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return text or "Done."


def brief(error: str) -> str:
    is_long = len(error) > _MAX_ERROR_CHARS
    return _without_last_number(error[:_MAX_ERROR_CHARS]) if is_long else error


def _without_last_number(text: str) -> str:
    """A number that was cut in two could be a private entry, which would not be recognised."""
    return text.rstrip("0123456789 .-")
