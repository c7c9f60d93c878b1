"""What lines and models share in reading a peer's messages."""

import msgspec

# What a message that is not the expected JSON makes msgspec raise.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
