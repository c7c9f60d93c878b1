"""Bearer tokens for the operator's routes. A loopback address proves nothing behind a tunnel."""

import hmac

from aiohttp import web
from pydantic import SecretStr


def matches(given: str, *tokens: SecretStr | None) -> bool:
    encoded = given.encode(errors="replace")
    return any(hmac.compare_digest(encoded, t.get_secret_value().encode()) for t in tokens if t)


def require_bearer(request: web.Request, *tokens: SecretStr | None) -> None:
    """With no token set, the route is absent."""
    if not any(tokens):
        raise web.HTTPNotFound
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not matches(given.strip(), *tokens):
        raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
