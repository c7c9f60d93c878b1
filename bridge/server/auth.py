"""Who may use the operator's routes. A loopback address proves nothing behind a tunnel."""

import hmac
import json
import time
from typing import Literal
from urllib.parse import urlsplit

import structlog
from aiohttp import web
from pydantic import SecretStr

from bridge.config.tables import Server

Role = Literal["admin", "viewer"]

COOKIE_PREFIX = "callbridge_session_"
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


def require_bearer(request: web.Request, *tokens: SecretStr | None) -> SecretStr:
    """Returns the token that was given. With no token set, the route is absent."""
    if not any(tokens):
        raise web.HTTPNotFound
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    encoded = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    for token in filter(None, tokens):
        if hmac.compare_digest(encoded, token.get_secret_value().encode()):
            return token
    if scheme:
        _wrong_tokens.add(request)
    raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})


def require_role(request: web.Request, server: Server) -> Role:
    """By a token, or by the console's cookie in a request that the console itself made."""
    tokens = server.admin_token, server.viewer_token
    cookie = "" if "Authorization" in request.headers else request.cookies.get(cookie_name(server))
    token = next((each for each in tokens if each and cookie and _is_session(cookie, each)), None)
    if token is None:
        token = require_bearer(request, *tokens)
    elif not _is_from_our_page(request, server.public_url):
        raise web.HTTPForbidden(text="The cookie only counts on the console's own page.")
    return "admin" if token is server.admin_token else "viewer"


def require_admin(request: web.Request, server: Server) -> None:
    if require_role(request, server) != "admin":
        raise _only_a_viewer()


def require_scraper(request: web.Request, server: Server) -> None:
    """For `/metrics`, where no cookie counts."""
    token = require_bearer(request, server.metrics_token, server.admin_token, server.viewer_token)
    if token is server.viewer_token:
        raise _only_a_viewer()


def _only_a_viewer() -> web.HTTPForbidden:
    body = json.dumps({"error": "The viewer token only reads records."})
    return web.HTTPForbidden(text=body, content_type="application/json")


def cookie_name(server: Server) -> str:
    """A browser shares cookies among a host's ports, so each bridge or fleet needs its own name."""
    token = server.admin_token or server.viewer_token
    return COOKIE_PREFIX + (_signature("cookie name", token)[:12] if token else "")


def new_session(token: SecretStr) -> str:
    """It has its token's role and not the token, is good on every node, and dies with the token."""
    return _session(str(int(time.time()) + SESSION_S), token)


def _session(expires_at: str, token: SecretStr) -> str:
    return f"{expires_at}.{_signature(f'console {expires_at}', token)}"


def _signature(text: str, token: SecretStr) -> str:
    return hmac.digest(token.get_secret_value().encode(), text.encode(), "sha256").hex()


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
