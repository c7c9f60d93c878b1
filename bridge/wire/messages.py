"""What lines and models share in reading a peer's messages."""

import msgspec
import pybase64

# What a message that is not the expected JSON makes msgspec raise.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_audio(text: str) -> bytes:
    """Like a `bytes` field, but far faster on all that is longer than a frame or two."""
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise msgspec.ValidationError("the audio is not base64") from None
