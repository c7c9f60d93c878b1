"""`/console`: static files that hold no data, and the cookie with which they use `/api`."""

import re
from collections.abc import Sequence
from pathlib import Path

from aiohttp import web

from bridge.server import auth
from bridge.server.answers import answer
from bridge.switchboard import Switchboard

_COOKIE_NAME = re.compile(f"{auth.COOKIE_PREFIX}[0-9a-f]+")
_MAX_OTHER_COOKIES = 10
_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "media", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # so no text can ever be parsed as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # "no-referrer" would blank the Origin that the cookie needs
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Console:
    def __init__(self, switchboard: Switchboard) -> None:
        self._switchboard = switchboard
        self._files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    def routes(self) -> Sequence[web.RouteDef]:
        return [
            web.get("/console", self._file),
            web.get("/console/{name:[^/]*}", self._file),
            web.get("/api/session", self._role),
            web.post("/api/session", self._sign_in),
            web.delete("/api/session", self._sign_out),
        ]

    async def _file(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info.get("name", "index.html")
        server = self._switchboard.config.server
        if not (server.admin_token or server.viewer_token):
            raise web.HTTPNotFound
        if not name:  # addresses are relative, so that a proxy may put the bridge under a path
            raise web.HTTPFound("../console")
        if (path := self._files.get(name)) is None:
            raise web.HTTPNotFound
        media_type = f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8"
        return web.FileResponse(path, headers=_HEADERS | {"Content-Type": media_type})

    async def _role(self, request: web.Request) -> web.Response:
        return answer({"role": auth.require_role(request, self._switchboard.config.server)})

    async def _sign_in(self, request: web.Request) -> web.Response:
        server = self._switchboard.config.server
        token = auth.require_bearer(request, server.admin_token, server.viewer_token)
        response, name = web.Response(status=204), auth.cookie_name(server)
        # Each new admin token leaves a cookie behind, and too many would not fit in a request.
        others = [key for key in request.cookies if _COOKIE_NAME.fullmatch(key) and key != name]
        for oldest in sorted(others, key=request.cookies.__getitem__)[:-_MAX_OTHER_COOKIES]:
            response.del_cookie(oldest)
        response.set_cookie(
            name,
            auth.new_session(token),
            max_age=auth.SESSION_S,
            httponly=True,
            samesite="Strict",
            secure=request.headers.get("Origin", "").startswith("https:"),  # TLS ends at a proxy
        )
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        server = self._switchboard.config.server
        auth.require_role(request, server)
        response = web.Response(status=204)
        response.del_cookie(auth.cookie_name(server))
        return response
