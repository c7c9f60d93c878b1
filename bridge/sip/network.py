"""SIP's sockets: one port for UDP and TCP, and one for TLS."""

import asyncio
import contextlib
import re
import socket
import ssl
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from ipaddress import ip_address
from typing import cast

import structlog
from cachetools import LRUCache

from bridge.legs.schedule import Schedule, Timer, timeout
from bridge.sip.message import MAX_MESSAGE_BYTES, Malformed, Message, Peer, parse
from bridge.sip.settings import SipSettings, Transport, bracketed
from bridge.wire.accepting import accept
from bridge.wire.resolver import family_of

MAX_CONNECTIONS = 1000
MAX_UNAUTHENTICATED = 100  # connections on which no request has been admitted yet
UNAUTHENTICATED_DEADLINE_S = 32
CONNECT_DEADLINE_S = 5
_HANDSHAKE_DEADLINE_S = 10
_MAX_UNSENT_BYTES = 256 << 10
_RECEIVE_BUFFER_BYTES = 1 << 20
_CONTENT_LENGTH = re.compile(rb"\r\n(?:content-length|l)[ \t]*:\s*([0-9]{1,9})\s*\r\n", re.I)

log = structlog.get_logger()


def udp_socket(host: str, port: int) -> socket.socket:
    opened = socket.socket(family_of(host), socket.SOCK_DGRAM)
    try:
        if opened.family == socket.AF_INET6:
            opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        opened.setblocking(False)
        opened.bind((host, port))
    except OSError:
        opened.close()
        raise
    return opened


def take_message(stream: bytearray) -> bytes | None:
    """Cut the first message, or keep-alive, off a TCP stream. Raises `Malformed`."""
    if stream.startswith(b"\r\n") and not b"\r\n\r\n".startswith(stream[:4]):
        del stream[:2]
    head_end = stream.find(b"\r\n\r\n") + 4
    if head_end < 4:
        size = len(stream) + 1
    else:
        length = _CONTENT_LENGTH.search(stream, 0, head_end)
        size = head_end + (int(length[1]) if length else 0)
    if size > MAX_MESSAGE_BYTES:
        raise Malformed
    if size > len(stream):
        return None
    message = bytes(stream[:size])
    del stream[:size]
    return message


class Network(ABC):
    """How SIP messages come and go: on this process's sockets, or on its supervisor's."""

    on_message: Callable[[Message], None]  # to be set before `open`

    def __init__(self, settings: SipSettings, skipped: Counter[str]) -> None:
        self.host, self.port, self.tls_port, self.skipped = settings.host, 0, 0, skipped
        self._public_address = settings.public_address
        self.loop = asyncio.get_running_loop()
        self.schedule = Schedule(self.loop)  # for work that belongs to no leg
        self.failures: LRUCache[Peer, str] = LRUCache(64)  # why the last connection to it failed

    def address_for(self, peer: Peer) -> str:
        """Our IP address, as that peer reaches it."""
        if self._public_address or not ip_address(self.host).is_unspecified:
            return self._public_address or self.host
        with contextlib.suppress(OSError), udp_socket(self.host, 0) as probe:
            probe.connect((peer.host, peer.port))  # sends nothing; the system picks a route
            return str(probe.getsockname()[0])
        return self.host

    def name_for(self, peer: Peer) -> str:
        port = self.port
        if peer.is_secure:  # without `tls_port`, the peer has to reuse the connection
            port = self.tls_port or self.local_port_for(peer) or port
        return f"{bracketed(self.address_for(peer))}:{port}"

    @abstractmethod
    async def open(self) -> None:
        """Raises `OSError`."""

    async def close(self) -> None:
        self.schedule.close()
        await self.schedule.wait_closed(CONNECT_DEADLINE_S)

    @abstractmethod
    def local_port_for(self, peer: Peer) -> int | None:
        """Of our end of the connection with that peer."""

    @abstractmethod
    async def reaches(self, peer: Peer) -> bool:
        """Whether `send` can reach the peer without a new connection."""

    @abstractmethod
    async def connect(self, peer: Peer) -> bool:
        """Returns whether `send` can now reach the peer."""

    @abstractmethod
    def send(self, data: bytes, peer: Peer) -> None:
        """A message that cannot be sent is as good as lost, and transactions deal with loss."""

    @abstractmethod
    def mark_authenticated(self, peer: Peer) -> None:
        """Let this peer's connection stay open."""


class SocketNetwork(Network):
    """Frames and parses what arrives, for `on_message`, and bounds the TCP connections."""

    def __init__(self, settings: Callable[[], SipSettings], skipped: Counter[str]) -> None:
        super().__init__(settings(), skipped)
        self._settings = settings
        self.connections: dict[Peer, _Connection] = {}
        self._unauthenticated: dict[_Connection, Timer] = {}
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._connecting: dict[Peer, asyncio.Task[None]] = {}
        self._tls_listener: socket.socket | None = None

    async def open(self) -> None:
        settings = self._settings()
        await self._open_plain(settings.port)
        if settings.tls_port is not None:
            address = (self.host, settings.tls_port)
            try:
                self._tls_listener = socket.create_server(address, family=family_of(self.host))
            except OSError:
                await self.close()
                raise
            self._tls_listener.setblocking(False)
            self.tls_port = self._tls_listener.getsockname()[1]
            self.schedule.spawn(self._accept_tls(self._tls_listener))

    async def _open_plain(self, port: int) -> None:
        for attempts_left in reversed(range(1 if port else 10)):  # a free UDP port may be taken
            self._udp = udp_socket(self.host, port)
            self.port = self._udp.getsockname()[1]
            try:
                self._listener = await self.loop.create_server(
                    lambda: _Connection(self, "tcp"), self.host, self.port
                )
                break
            except OSError:
                self._udp.close()
                if not attempts_left:
                    raise
        self._udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        self.loop.add_reader(self._udp.fileno(), self._read_datagram)

    async def _accept_tls(self, listener: socket.socket) -> None:
        """The loop's own server would keep one certificate, and any number of handshakes."""
        while True:
            accepted = await accept(listener)
            if len(self._handshakes) >= MAX_UNAUTHENTICATED:
                self.skipped["too_many_connections"] += 1
                with contextlib.suppress(OSError):
                    self._handshakes.pop(next(iter(self._handshakes))).shutdown(socket.SHUT_RDWR)
            handshake = self.schedule.spawn(self._shake_hands(accepted))
            self._handshakes[handshake] = accepted
            handshake.add_done_callback(lambda task: self._handshakes.pop(task, None))

    async def _shake_hands(self, accepted: socket.socket) -> None:
        try:
            async with timeout(_HANDSHAKE_DEADLINE_S):
                await self.loop.connect_accepted_socket(
                    lambda: _Connection(self, "tls"), accepted, ssl=self._settings().tls_server
                )
        except OSError:
            self.skipped["tls_handshake"] += 1

    async def close(self) -> None:
        await super().close()
        if self._tls_listener:
            self._tls_listener.close()
        self.loop.remove_reader(self._udp.fileno())
        self._udp.close()
        self._listener.close()
        for connection in list(self.connections.values()):
            connection.close()

    def local_port_for(self, peer: Peer) -> int | None:
        connection = self.connections.get(peer)
        return connection.local_port if connection else None

    async def reaches(self, peer: Peer) -> bool:
        return peer.transport == "udp" or peer in self.connections

    async def connect(self, peer: Peer) -> bool:
        if await self.reaches(peer):
            return True
        if peer.is_secure and not self._settings().uses_tls:
            self.failures[peer] = "TLS needs sip.tls_port, or a trunk that uses it"
            return False
        if peer not in self._connecting:  # requests at the same moment share one connection
            self._connecting[peer] = self.schedule.spawn(self._connect(peer))
            self._connecting[peer].add_done_callback(lambda _: self._connecting.pop(peer))
        await asyncio.wait([self._connecting[peer]])
        return await self.reaches(peer)

    async def _connect(self, peer: Peer) -> None:
        try:
            async with timeout(CONNECT_DEADLINE_S):
                await self.loop.create_connection(
                    lambda: _Connection(self, peer.transport, peer.name),
                    peer.host,
                    peer.port,
                    local_addr=(self.host, 0),
                    ssl=self._settings().tls_client if peer.is_secure else None,
                    server_hostname=peer.name.rstrip(".") or peer.host if peer.is_secure else None,
                )
        except ssl.SSLCertVerificationError as error:
            self.failures[peer] = f"its certificate is not valid: {error.verify_message}"
        except (OSError, ValueError) as error:
            self.failures[peer] = getattr(error, "strerror", None) or "no connection was made"
        else:
            self.failures.pop(peer, None)
            self.mark_authenticated(peer)

    def send(self, data: bytes, peer: Peer) -> None:
        if peer.transport == "udp":
            with contextlib.suppress(OSError):
                self._udp.sendto(data, (peer.host, peer.port))
        elif connection := self.connections.get(peer):
            connection.write(data)

    def mark_authenticated(self, peer: Peer) -> None:
        if (connection := self.connections.get(peer)) and connection in self._unauthenticated:
            self._unauthenticated.pop(connection).dispose()

    def add(self, connection: _Connection) -> None:
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            # The oldest goes, so that idle connections cannot lock real peers out.
            self.skipped["too_many_connections"] += 1
            next(iter(self._unauthenticated)).close()
        if len(self.connections) >= MAX_CONNECTIONS:
            self.skipped["too_many_connections"] += 1
            connection.close()
            return
        self.connections[connection.peer] = connection
        deadline = self._unauthenticated[connection] = Timer(self.loop, connection.close)
        deadline.start(UNAUTHENTICATED_DEADLINE_S)

    def remove(self, connection: _Connection) -> None:
        if deadline := self._unauthenticated.pop(connection, None):
            deadline.dispose()
        if self.connections.get(connection.peer) is connection:
            del self.connections[connection.peer]

    def receive(self, data: bytes, peer: Peer) -> None:
        try:
            self.on_message(parse(data, peer))
        except Malformed:
            self.skipped["malformed"] += 1
        except Exception:
            log.exception("sip message crashed")

    def _read_datagram(self) -> None:
        try:
            data, source = self._udp.recvfrom(MAX_MESSAGE_BYTES + 1)
        except OSError:
            return
        if data.strip(b"\r\n\0 "):  # else it only keeps a NAT open
            self.receive(data, Peer("udp", *source[:2]))


class _Connection(asyncio.Protocol):
    def __init__(self, network: SocketNetwork, kind: Transport, name: str = "") -> None:
        self._network, self._stream = network, bytearray()
        self.peer = Peer(kind, "", 0, name)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        source = transport.get_extra_info("peername") or ("", 0)  # none if it is reset already
        self.peer = self.peer._replace(host=source[0], port=source[1])
        self.local_port: int = (transport.get_extra_info("sockname") or ("", 0))[1]
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self.peer.host:
            self._network.add(self)
        else:
            self.close()

    def data_received(self, data: bytes) -> None:
        self._stream += data
        try:
            while not self._transport.is_closing() and (message := take_message(self._stream)):
                if message.strip():
                    self._network.receive(message, self.peer)
                else:
                    self.write(b"\r\n")  # RFC 5626, 3.5.1
        except Malformed:  # where the next message begins is unknown
            self._network.skipped["malformed"] += 1
            self.close()

    def write(self, data: bytes) -> None:
        if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.close()
        elif not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._network.remove(self)
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._network.remove(self)
