"""Makes every outgoing HTTP and WebSocket connection: its look-up, proxy, TLS and User-Agent."""

import socket
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any

import aiohappyeyeballs
import aiohttp
import picows
import python_socks
from aiohttp.abc import AbstractResolver, ResolveResult
from picows.url import WSParsedURL
from yarl import URL

from bridge.wire.proxy import ProxySettingError, proxy_for
from bridge.wire.resolver import family_of, resolve

_USER_AGENT = {"User-Agent": "callbridge"}
_NEXT_ADDRESS_AFTER_S = 0.25  # RFC 8305
# Room for one TLS record each way. The default is sixteen, which doubles the memory of a call.
_TLS_BUFFERS: dict[str, Any] = {"ssl_incoming_bio_size": 16640, "ssl_outgoing_bio_size": 16640}


class ConnectFailed(Exception):
    def __init__(self, detail: str, http_status: int = 0, retry_after: str = "") -> None:
        super().__init__(detail)
        self.http_status = http_status  # the server's, never a proxy's
        self.retry_after = retry_after  # the answer's header of that name, if it had one


@cache
def tls_context() -> ssl.SSLContext:
    """Shared, because loading the trusted certificates takes tens of milliseconds."""
    return ssl.create_default_context()


def new_http_client(*, use_proxy: bool = True) -> aiohttp.ClientSession:
    """One for the process. It keeps no cookies, which would pass from one call to the next."""
    connector = aiohttp.TCPConnector(
        limit=0, resolver=_SharedResolver(), use_dns_cache=False, ssl=tls_context()
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_USER_AGENT,
        middlewares=[_through_proxy] if use_proxy else [],
    )


async def open_websocket(
    listener: picows.WSListener,
    url: str,
    headers: Mapping[str, str],
    *,
    use_proxy: bool,
    over: socket.socket | None = None,
    **options: Any,
) -> None:
    """Raises `ConnectFailed`; the caller sets the deadline."""
    if url.startswith("wss:"):
        options |= {"ssl_context": tls_context(), **_TLS_BUFFERS}
    proxy = None
    try:
        if use_proxy and (proxy := proxy_for(URL(url))):
            options["proxy"] = str(proxy)
            options["proxy_ssl_context"] = tls_context() if proxy.scheme == "https" else None
        await picows.ws_connect(
            lambda: listener,
            url,
            extra_headers={**_USER_AGENT, **headers},
            socket_factory=(lambda _: over) if over else _connect_socket,
            websocket_handshake_timeout=None,
            max_redirects=0,  # a redirect would carry our key to another host
            **options,
        )
    except picows.WSHandshakeError as error:
        status = int(error.response.status) if error.response else 0
        detail = f"HTTP {status}" if status else "the answer was not a WebSocket handshake"
        retry_after = error.response.headers.get("Retry-After", "") if error.response else ""
        raise ConnectFailed(detail, status, retry_after) from None
    except (OSError, picows.WSError, python_socks.ProxyError, ProxySettingError) as error:
        route = f" (through the proxy at {proxy.host}:{proxy.port})" if proxy else ""
        raise ConnectFailed((str(error) or type(error).__name__) + route) from None


async def _connect_socket(url: WSParsedURL) -> socket.socket:
    """To the server, or to its proxy if it has one."""
    return await connect_socket(url.host, url.port)


async def connect_socket(host: str, port: int) -> socket.socket:
    """Straight to that host. Raises `OSError`; the caller sets the deadline."""
    candidates: list[aiohappyeyeballs.AddrInfoType] = [
        (family_of(address), socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port))
        for address in await resolve(host)
    ]
    return await aiohappyeyeballs.start_connection(
        candidates, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S
    )


async def _through_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp's `trust_env` would also send logins from .netrc, and needs a thread each time."""
    request.update_proxy(proxy_for(request.url), None, _USER_AGENT)
    return await send(request)


class _SharedResolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=family_of(address),
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST,
            )
            for address in await resolve(host)
        ]

    async def close(self) -> None:
        """The cache belongs to the process."""
