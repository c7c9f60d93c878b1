"""Who may use the operator's routes. A loopback address proves nothing behind a tunnel."""

import hmac
import time
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import SecretStr

from bridge.config.tables import Server

COOKIE = "callbridge_session"
SESSION_S = 12 * 3600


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


def require_admin(request: web.Request, server: Server) -> None:
    """The admin token, or the console's cookie in a request that the console itself made."""
    token, cookie = server.admin_token, request.cookies.get(COOKIE, "")
    if token is None or "Authorization" in request.headers or not _is_session(cookie, token):
        require_bearer(request, token)
    elif not _is_from_our_page(request, server.public_url):
        raise web.HTTPForbidden(text="The cookie only counts on the console's own page.")


def new_session(token: SecretStr) -> str:
    """It holds no token, is good on every node, and dies when the token changes."""
    return _session(str(int(time.time()) + SESSION_S), token)


def _session(expires_at: str, token: SecretStr) -> str:
    key = token.get_secret_value().encode()
    return f"{expires_at}.{hmac.digest(key, f'console {expires_at}'.encode(), 'sha256').hex()}"


def _is_session(cookie: str, token: SecretStr) -> bool:
    expires_at = cookie.partition(".")[0]
    is_ours = cookie.isascii() and hmac.compare_digest(cookie, _session(expires_at, token))
    return is_ours and int(expires_at) > time.time()


def _is_from_our_page(request: web.Request, public_url: str | None) -> bool:
    """SameSite is not enough: to a browser, other ports and subdomains are the same site."""
    only_reads = request.method in ("GET", "HEAD") and "Upgrade" not in request.headers
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin" or (only_reads and site == "none")
    if (origin := request.headers.get("Origin")) is None:
        return only_reads
    ours = (request.host, urlsplit(public_url).netloc if public_url else request.host)
    return origin.partition("://")[2] in ours
