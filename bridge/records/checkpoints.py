"""A call's checkpoint as it is stored: encrypted, with a key that only its carrier's URLs give.

It holds what records mask or withhold, so the database alone must not be enough to read it.
"""

import json
import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bridge.call.past import Checkpoint
from bridge.legs.ticket import Ticket
from bridge.records.masking import Secrets

_NONCE_BYTES = 12

Kept = tuple[Checkpoint, Secrets]


def seal(kept: Kept, ticket: Ticket) -> bytes:
    nonce, text = os.urandom(_NONCE_BYTES), json.dumps(msgspec.to_builtins(kept))
    return nonce + _cipher(ticket).encrypt(nonce, text.encode(), None)


def unseal(sealed: bytes | None, ticket: Ticket) -> Kept | None:
    """None if there is none, or if the ticket is not that call's."""
    if not sealed:
        return None
    try:
        text = _cipher(ticket).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except InvalidTag:
        return None
    kept: Kept = msgspec.convert(json.loads(text), Kept)
    return kept


def _cipher(ticket: Ticket) -> AESGCM:
    return AESGCM(ticket.key_for("checkpoint"))
