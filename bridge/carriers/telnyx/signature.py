"""Telnyx's webhook signature: Ed25519 over the time and the body."""

import base64
import hashlib
import time
from collections.abc import Iterable

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import SecretStr

from bridge.carriers.webhook.request import Webhook

_MAX_AGE_S = 300


def read_public_key(text: object) -> Ed25519PublicKey:
    try:
        raw = base64.b64decode(str(text).strip(), validate=True)
        return Ed25519PublicKey.from_public_bytes(raw)
    except ValueError:
        raise ValueError("must be the account's public key: 44 characters, ending in =") from None


def test_call_key(secret: SecretStr) -> Ed25519PrivateKey:
    """Only Telnyx has the account's private key, so the simulated phone signs with this one."""
    seed = hashlib.sha256(secret.get_secret_value().encode()).digest()
    return Ed25519PrivateKey.from_private_bytes(seed)


def sign(key: Ed25519PrivateKey, body: bytes) -> dict[str, str]:
    sent_at = str(int(time.time()))
    signature = base64.b64encode(key.sign(f"{sent_at}|".encode() + body)).decode()
    return {"Telnyx-Timestamp": sent_at, "Telnyx-Signature-Ed25519": signature}


def verify(keys: Iterable[Ed25519PublicKey], webhook: Webhook) -> bool:
    if webhook.method != "POST":  # a GET has its fields in the URL, which is not signed
        return False
    sent_at = webhook.headers.get("Telnyx-Timestamp", "")
    for key in keys:
        try:
            signature = base64.b64decode(webhook.headers.get("Telnyx-Signature-Ed25519", ""))
            key.verify(signature, f"{sent_at}|".encode() + webhook.body)
            return abs(int(time.time()) - int(sent_at)) <= _MAX_AGE_S
        except InvalidSignature, ValueError:
            continue
    return False
