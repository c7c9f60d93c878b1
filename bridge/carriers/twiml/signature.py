"""Twilio's request signature."""

import base64
import hashlib
import hmac
from collections.abc import Iterable
from urllib.parse import urlsplit

from bridge.carriers.webhook.request import Webhook


def sign(key: str, url: str, form: Iterable[tuple[str, str]], digest: str = "sha1") -> str:
    text = url + "".join(name + value for name, value in sorted(set(form)))
    signature = hmac.digest(key.encode(), text.encode(errors="replace"), digest)
    return base64.b64encode(signature).decode()


def verify(key: str, webhook: Webhook, signature: str, digest: str = "sha1") -> bool:
    body_hash = dict(webhook.query).get("bodySHA256")
    hash_needed = body_hash is not None or webhook.json  # else only the URL would be signed
    if hash_needed and body_hash != hashlib.sha256(webhook.body).hexdigest():
        return False
    given = signature.encode(errors="replace")
    urls = _with_and_without_port(webhook.url)
    if webhook.url.startswith("ws"):  # an upgrade may be signed with a slash at its end
        urls += [f"{url}/" for url in urls]
    return any(
        hmac.compare_digest(sign(key, url, webhook.form, digest).encode(), given) for url in urls
    )


def _with_and_without_port(url: str) -> list[str]:
    """Twilio signs some requests with the port and some without, whichever the URL has."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    bare = host.removesuffix(f":{parts.port}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return [url.replace(parts.netloc, each, 1) for each in (bare, f"{bare}:{port}")]
