"""What a carrier's URLs hold of a call, so that any process can tell which call they mean."""

import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Self

_CALLBACK_TOKEN = re.compile(r"([0-9]{1,4})-([0-9a-zA-Z]{1,64})-([0-9]{1,4})-([0-9a-f]{32})")


@dataclass(slots=True)
class Ticket:
    """Its secret lasts as long as the call, and is stored nowhere: only the carrier has a copy."""

    worker: int
    call_id: str
    stream: int = 0  # the number of the one that is open or awaited
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    @classmethod
    def parse(cls, callback_token: str) -> Self | None:
        found = _CALLBACK_TOKEN.fullmatch(callback_token)
        return cls(int(found[1]), found[2], int(found[3]), found[4]) if found else None

    @property
    def callback_token(self) -> str:
        return f"{self.worker}-{self.call_id}-{self.stream}-{self.secret}"

    @property
    def stream_token(self) -> str:
        """Good for this one stream, and no key to the callbacks."""
        return f"{self.worker}-{self.call_id}-{self.key_for(f'stream {self.stream}')[:16].hex()}"

    def key_for(self, purpose: str) -> bytes:
        return hmac.digest(self.secret.encode(), purpose.encode(), "sha256")

    def has_secret_of(self, other: Ticket) -> bool:
        return hmac.compare_digest(self.secret, other.secret)


def call_id_in(stream_token: str) -> str:
    return stream_token.partition("-")[2].partition("-")[0]
