"""Plivo's request signature, version 3."""

import base64
import hmac
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from bridge.carriers.webhook.request import Webhook

_Pairs = Sequence[tuple[str, str]]


def sign(token: str, url: str, query: _Pairs, form: _Pairs, nonce: str) -> str:
    """`url` is without its query."""
    parts = [
        "&".join(f"{name}={value}" for name, value in sorted(query)),
        "".join(name + value for name, value in sorted(form)),
    ]
    text = f"{url}?{'.'.join(filter(None, parts))}" if any(parts) else url
    signature = hmac.digest(token.encode(), f"{text}.{nonce}".encode(errors="replace"), "sha256")
    return base64.b64encode(signature).decode()


def verify(token: str, webhook: Webhook) -> bool:
    parts, headers = urlsplit(webhook.url), webhook.headers
    place = f"://{parts.netloc}{parts.path}"
    signed: list[tuple[str, _Pairs]] = [(parts.scheme + place, webhook.query)]
    if parts.scheme.startswith("ws"):  # an upgrade, in the present form and in the older one
        signed = [(parts.scheme + unquote(place), webhook.query), (f"http{place}", [])]
    form = webhook.form if webhook.method == "POST" else []
    if webhook.method == "POST" and webhook.body and not form:  # such a body would be unsigned
        return False
    # The second header is made with the main account's token, for a subaccount's number.
    given = f"{headers.get('X-Plivo-Signature-V3')},{headers.get('X-Plivo-Signature-Ma-V3')}"
    nonce = headers.get("X-Plivo-Signature-V3-Nonce", "")
    expected = [sign(token, url, query, form, nonce).encode() for url, query in signed]
    return any(
        hmac.compare_digest(signature, each.strip())
        for signature in expected
        for each in given.encode(errors="replace").split(b",")
    )
