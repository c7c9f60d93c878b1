"""Which proxy a URL goes through, by the environment variables that curl reads."""

import os
from ipaddress import ip_address, ip_network

import aiohttp
from yarl import URL

from bridge.wire.resolver import is_literal

_VARIABLES = {
    "https": "https_proxy",
    "wss": "https_proxy",
    "http": "http_proxy",
    "ws": "http_proxy",
}
_DEFAULT_PORTS = {"http": 1080, "https": 443}  # of the proxy itself, as in curl


class ProxySettingError(aiohttp.ClientError):
    """The text names the variable, and never its value, which may hold a password."""


def check_proxy_settings() -> None:
    """Raises `ProxySettingError`."""
    for variable in sorted(set(_VARIABLES.values())):
        _proxy_in(variable)


def proxy_for(url: URL) -> URL | None:
    """None for a direct connection. Raises `ProxySettingError`."""
    if url.scheme not in _VARIABLES or _is_exempt(url.raw_host or ""):
        return None
    return _proxy_in(_VARIABLES[url.scheme])


def _read(variable: str) -> tuple[str, str]:
    """The spelling that is set, and its value. Lower case wins."""
    name = variable if os.environ.get(variable) else variable.upper()
    return name, os.environ.get(name, "").strip()


def _proxy_in(variable: str) -> URL | None:
    name, text = _read(variable)
    if not text:
        return None
    try:
        proxy = URL(text if "://" in text else f"http://{text}")
        if proxy.host and proxy.scheme in _DEFAULT_PORTS:
            return proxy.with_port(proxy.explicit_port or _DEFAULT_PORTS[proxy.scheme]).with_path(
                ""
            )
    except ValueError:
        pass
    raise ProxySettingError(
        f"{name} must be the address of an HTTP proxy, such as http://proxy.example.com:3128"
    )


def _is_exempt(host: str) -> bool:
    entries = _read("no_proxy")[1].lower().replace(",", " ").split()
    return entries == ["*"] or any(_matches(entry, host) for entry in entries)


def _matches(entry: str, host: str) -> bool:
    """A name matches its domain and those above it; an address matches its networks."""
    if is_literal(host):
        try:
            return ip_address(host) in ip_network(entry, strict=False)
        except ValueError:
            return False
    return f".{host.rstrip('.')}".endswith(f".{entry.strip('.')}")
