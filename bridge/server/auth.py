"""Who may use the operator's routes. A loopback address proves nothing behind a tunnel."""

import hmac
import time
from urllib.parse import urlsplit

import structlog
from aiohttp import web
from pydantic import SecretStr

from bridge.config.tables import Server

COOKIE = "callbridge_session"
SESSION_S = 12 * 3600
COUNT_FOR_S = 600

log = structlog.get_logger()


class WrongTokenLog:
    """Logs the 1st, 10th, 100th… wrong token of every ten minutes, so that a flood shows its size.

    Peers are counted together: behind a proxy they are all one, and a flood may have many.
    """

    def __init__(self) -> None:
        self._count, self._next_logged = 0, 1
        self._counting_since = time.monotonic()

    def add(self, request: web.Request) -> None:
        if time.monotonic() - self._counting_since >= COUNT_FOR_S:
            self._count, self._next_logged = 0, 1
            self._counting_since = time.monotonic()
        self._count += 1
        if self._count == self._next_logged:
            self._next_logged *= 10
            resource = request.match_info.route.resource  # the path itself may hold anything
            route = resource.canonical if resource else None
            log.warning("wrong token", count=self._count, route=route, peer=request.remote)


_wrong_tokens = WrongTokenLog()


def matches(given: str, *tokens: SecretStr | None) -> bool:
    encoded = given.encode(errors="replace")
    return any(hmac.compare_digest(encoded, t.get_secret_value().encode()) for t in tokens if t)


def require_bearer(request: web.Request, *tokens: SecretStr | None) -> None:
    """With no token set, the route is absent."""
    if not any(tokens):
        raise web.HTTPNotFound
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not matches(given.strip(), *tokens):
        if scheme:
            _wrong_tokens.add(request)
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
