"""Stands in for the name servers, so that no test's look-up leaves loopback."""

import asyncio
import socket
from ipaddress import ip_address

import dns.asyncresolver
import dns.message
import dns.rrset

from bridge.wire import resolver


class Names:
    """`addresses` is by host, and `records` by name and type, as in a zone file."""

    def __init__(self, opened, monkeypatch):
        self.addresses, self.records, self.is_down = {"localhost": ["127.0.0.1"]}, {}, False
        self._socket, self._getaddrinfo = opened, socket.getaddrinfo
        opened.bind(("127.0.0.1", 0))
        asyncio.get_running_loop().add_reader(opened.fileno(), self._answer)
        ours = dns.asyncresolver.Resolver(configure=False)
        ours.port, ours.nameservers = opened.getsockname()[1], ["127.0.0.1"]
        monkeypatch.setattr(dns.asyncresolver, "default_resolver", ours)
        monkeypatch.setattr(socket, "getaddrinfo", self._look_up)
        monkeypatch.setattr(resolver, "_hosts", {})

    def close(self):
        asyncio.get_running_loop().remove_reader(self._socket.fileno())

    def _look_up(self, host, *rest, **options):
        try:
            found = [str(ip_address(host))]
        except ValueError:
            found = self.addresses.get(host)
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [each for one in found for each in self._getaddrinfo(one, *rest, **options)]

    def _answer(self):
        data, source = self._socket.recvfrom(2048)
        response = dns.message.make_response(dns.message.from_wire(data))
        name, kind = response.question[0].name, response.question[0].rdtype.name
        if self.is_down:
            response.set_rcode(dns.rcode.SERVFAIL)
        elif texts := self.records.get((name.to_text(omit_final_dot=True), kind)):
            response.answer.append(dns.rrset.from_text(name, 0, "IN", kind, *texts))
        self._socket.sendto(response.to_wire(), source)
