import contextlib
import random
import socket

import pytest

from bridge.sip import transactions
from tests.harness import is_up
from tests.sip.names import Names
from tests.sip.peer import Peer
from tests.support import until

PORT_BLOCKS = range(20_000, 32_000, 600)  # between the bridge's default range and ephemeral ports


class Ports:
    """Ports that no other test has, in any process: holding a block's first port reserves it."""

    def __init__(self, lock):
        for first in random.sample(PORT_BLOCKS, len(PORT_BLOCKS)):
            with contextlib.suppress(OSError):
                lock.bind(("127.0.0.1", first))
                break
        else:
            pytest.fail("every block of ports is taken")
        self.peer_sip, self.peer_control = first + 2, first + 4  # baresip takes one more, for TLS
        self.peer_media, self.bridge_media = (first + 10, first + 99), (first + 100, first + 599)


class Rig:
    """A bridge with a SIP line alone, and its peers. Every address is on loopback."""

    def __init__(self, harness, stack):
        self.harness, self.stack, self.peers, self.sip = harness, stack, [], None
        self.ports = Ports(stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)))

    async def start(self, sip=(), **tables):
        loopback = {"host": "127.0.0.1", "port": 0, "allow": ["127.0.0.1"]}
        sip = loopback | {"media_ports": list(self.ports.bridge_media)} | dict(sip)
        self.bridge = await self.harness.bridge(sip=sip, carriers=None, **tables)
        self.sip, self.calls = self.bridge.service.carriers["sip"], self.board.calls
        self.address = ("127.0.0.1", self.sip.network.port)
        for peer in self.peers:
            peer.bridge = self.address
        return self.bridge

    @property
    def board(self):
        return self.bridge.service.switchboard

    def peer(self, host="127.0.0.1", port=0, kind=Peer):
        self.peers.append(peer := self.stack.enter_context(contextlib.closing(kind(host, port))))
        peer.bridge = self.sip and self.address
        return peer

    async def call(self, sender=None, **options):
        """Ring, and return the phone and the model's session once audio can flow."""
        peer = self.peer()
        peer.me = f"<sip:{sender}>;tag=1" if sender else peer.me
        assert (await peer.invite(**options)).kind == 200
        return peer, await self.session()

    async def session(self):
        await until(lambda: self.calls and all(map(is_up, self.calls.values())))
        return self.bridge.provider.sessions[-1]

    async def hang_up(self):
        await self.bridge.request("POST", f"/api/calls/{next(iter(self.calls))}/hangup")

    async def cleared(self):
        await until(lambda: not self.calls and not self.sip.legs)


@pytest.fixture
async def rig(harness, monkeypatch):
    with contextlib.ExitStack() as stack:
        rig = Rig(harness, stack)
        rig.names = Names(stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)), monkeypatch)
        stack.callback(rig.names.close)
        yield rig
        for leg in list(rig.sip.legs.values() if rig.sip else ()):
            leg.abandon()  # or the bridge would wait for an answer to its BYE


@pytest.fixture
def quick_timers(monkeypatch):
    monkeypatch.setattr(transactions, "T1_S", 0.02)
