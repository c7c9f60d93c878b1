"""Vonage's two JWTs: the one that signs its webhooks, and the one that signs our requests."""

import hashlib
import time
import uuid

import jwt
import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import ValidationInfo

from bridge.carriers.webhook.request import Webhook
from bridge.settings import beside_config

_MAX_AGE_S = 300


def read_private_key(value: object, info: ValidationInfo) -> RSAPrivateKey:
    """The key itself, or the name of its file. No message quotes it, as it could be either."""
    text = str(value).strip()
    try:
        if "-----BEGIN" in text:
            pem = text.replace("\\n", "\n").encode()
        else:
            pem = beside_config(text, info).read_bytes()
        key = load_pem_private_key(pem, None)
    except OSError as error:
        raise ValueError(f"names a file that cannot be read ({error.strerror})") from None
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise ValueError("must be the application's private.key, or that file's name")
    return key


def for_request(application_id: str, key: RSAPrivateKey) -> str:
    claims = _claims(application_id=application_id, exp=int(time.time()) + _MAX_AGE_S)
    return jwt.encode(claims, jwt.Key.load(key, "RS256"))


def for_webhook(secret: str, body: bytes) -> str:
    claims = _claims(iss="Vonage", payload_hash=hashlib.sha256(body).hexdigest())
    return jwt.encode(claims, jwt.Key.from_secret(secret))


def verify(secret: str, webhook: Webhook) -> bool:
    """The signature alone would let one token serve for any request, for ever."""
    token = webhook.headers.get("Authorization", "").partition(" ")[2].encode(errors="replace")
    try:
        key = jwt.Key.from_secret(secret)
        claims = jwt.decode(token, key, options={"require": ["iat"]}, leeway=_MAX_AGE_S)
    except jwt.PyJWTError:
        return False
    now = time.time()
    if now - int(claims["iat"]) > _MAX_AGE_S or int(claims.get("exp", now + 1)) <= now:
        return False
    if webhook.method == "POST":
        payloads = [webhook.body, *([msgspec.json.encode(webhook.json)] if webhook.json else [])]
    elif webhook.query:
        payloads = [msgspec.json.encode(dict(webhook.query))]
    else:
        return True  # there is nothing to hash
    return any(hashlib.sha256(each).hexdigest() == claims.get("payload_hash") for each in payloads)


def _claims(**more: str | int) -> dict[str, str | int]:
    return {"iat": int(time.time()), "jti": str(uuid.uuid4()), **more}
