"""Finds the addresses of a SIP server, by its NAPTR, SRV and address records (RFC 3263)."""

import asyncio
import contextlib
from ipaddress import ip_address
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.resolver

from bridge.sip.message import Peer
from bridge.sip.settings import DEFAULT_PORTS, Transport
from bridge.wire.resolver import family_of, is_literal, resolve

MAX_ADDRESSES = 8
_QUERY_DEADLINE_S = 2
_SRV_PREFIXES: dict[Transport, str] = {"udp": "_sip._udp", "tcp": "_sip._tcp", "tls": "_sips._tcp"}
# DNS can be forged, so it never decides whether a call is encrypted.
_NAPTR_SERVICES: dict[bytes, Transport] = {b"SIP+D2U": "udp", b"SIP+D2T": "tcp"}

_Server = tuple[Transport, str, int]


async def locate(
    local_host: str, host: str, port: int | None, transport: Transport | None
) -> list[Peer]:
    """The addresses of `local_host`'s IP version, best first. Raises `OSError` if there is none."""
    servers: list[_Server] = []
    if port is None and not is_literal(host) and "." in host:
        servers = await _advertised(host, transport)
    transport = transport or "udp"
    servers = servers or [(transport, host, port or DEFAULT_PORTS[transport])]
    found = await asyncio.gather(*(_addresses(name) for _, name, _ in servers))
    peers = [
        # A certificate must be for the name that we began with, whatever DNS says (RFC 5922).
        Peer(transport, str(ip_address(address)), port, host if transport == "tls" else "")
        for (transport, _, port), addresses in zip(servers, found, strict=True)
        for address in addresses
        if family_of(address) == family_of(local_host)
    ]
    if not peers:
        raise OSError("it has no address of the IP version of sip.host")
    return list(dict.fromkeys(peers))[:MAX_ADDRESSES]


async def _addresses(name: str) -> list[str]:
    try:
        return await resolve(name)
    except OSError:
        return []


async def _advertised(host: str, transport: Transport | None) -> list[_Server]:
    services = [] if transport else await _naptr_services(host)
    usual = [transport] if transport else _NAPTR_SERVICES.values()
    services = services or [(each, f"{_SRV_PREFIXES[each]}.{host}") for each in usual]
    found = await asyncio.gather(*(_records(name, "SRV") for _, name in services))
    for (transport, _), records in zip(services, found, strict=True):
        if records:
            return [
                (transport, record.target.to_text(omit_final_dot=True), record.port)
                for record in records
            ]
    return []


async def _naptr_services(host: str) -> list[tuple[Transport, str]]:
    return [
        (_NAPTR_SERVICES[record.service.upper()], record.replacement.to_text())
        for record in await _records(host, "NAPTR")
        if record.flags.lower() == b"s" and record.service.upper() in _NAPTR_SERVICES
    ]


async def _records(name: str, kind: str) -> list[Any]:
    """In the order in which to try them: by priority, and within one at random by weight."""
    with contextlib.suppress(dns.exception.DNSException):
        resolver = dns.asyncresolver.get_default_resolver()
        resolver.cache = resolver.cache or dns.resolver.LRUCache(1024)
        answer = await resolver.resolve(name, kind, lifetime=_QUERY_DEADLINE_S, search=False)
        if answer.rrset:
            return answer.rrset.processing_order()[:MAX_ADDRESSES]
    return []
