"""Calls to the user's own HTTP endpoints, signed in the Standard Webhooks form."""

import base64
import binascii
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
from pydantic import SecretStr, field_validator, model_validator

from bridge.settings import HttpUrl, Remote, Secret, WrongKey

MAX_ANSWER_BYTES = 64 * 1024
_OUR_HEADERS = r"(?i)webhook-.*|idempotency-key|content-(type|length)|transfer-encoding"


class WebhookError(Exception):
    """The text names no address and holds nothing of the answer."""

    def __init__(self, problem: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(problem)
        self.status, self.body = status, body


def _signing_key(secret: SecretStr) -> bytes:
    text = secret.get_secret_value()
    if not text.startswith("whsec_"):
        return text.encode()
    encoded = text.removeprefix("whsec_").rstrip("=")
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


async def read_bounded(answer: aiohttp.ClientResponse, max_bytes: int = MAX_ANSWER_BYTES) -> bytes:
    content = bytearray()
    async for chunk in answer.content.iter_chunked(max_bytes):
        content += chunk
        if len(content) > max_bytes:
            raise WebhookError(f"its answer is over the limit of {max_bytes // 1024} KiB")
    return bytes(content)


class Signed(Remote):
    """How requests to an endpoint prove that they come from this bridge."""

    secret: Secret | None = None
    headers: dict[str, Secret] = {}

    @field_validator("secret")
    @classmethod
    def _usable_secret(cls, secret: SecretStr) -> SecretStr:
        try:
            if _signing_key(secret):
                return secret
        except binascii.Error:
            pass
        raise ValueError("must be base64 after whsec_; copy it again")

    @field_validator("headers")
    @classmethod
    def _plain_names(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name in headers:
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or re.fullmatch(_OUR_HEADERS, name):
                raise ValueError(f'"{name}" is no header name, or one that the bridge sets')
        return headers

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        has_login = urlsplit(getattr(self, "url", None) or "").username is not None
        if has_login and "authorization" in map(str.lower, self.headers):
            raise WrongKey("url", "has a login, as does the Authorization header; remove one")
        return self

    async def post(
        self,
        http: aiohttp.ClientSession,
        url: str,
        key: str,
        payload: Any,
        read: Callable[[aiohttp.ClientResponse], Awaitable[bytes]] = read_bounded,
    ) -> bytes:
        """Send once and return the answer's body. The caller sets the deadline."""
        body, sent_at = msgspec.json.encode(payload), str(int(time.time()))
        headers = {name: value.get_secret_value() for name, value in self.headers.items()}
        headers |= {"Content-Type": "application/json", "Idempotency-Key": key}
        headers |= {"webhook-id": key, "webhook-timestamp": sent_at}
        if self.secret:
            signed = f"{key}.{sent_at}.".encode() + body
            digest = hmac.digest(_signing_key(self.secret), signed, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        try:
            async with http.post(url, data=body, headers=headers, allow_redirects=False) as answer:
                content = await read(answer)
        except (aiohttp.ClientError, ValueError) as error:  # a login that it cannot encode, say
            raise WebhookError(f"it could not be reached ({type(error).__name__})") from None
        if not 200 <= answer.status < 300:
            raise WebhookError(f"it answered HTTP {answer.status}", answer.status, content)
        return content


class Endpoint(Signed):
    url: HttpUrl
