"""Lines with no buffer, which the bridge feeds a frame every 20 ms."""

import asyncio
import re
import socket
import ssl
import struct
import uuid

from bridge.sip.network import take_message
from bridge.sip.srtp import Crypto, Decrypter, Encrypter
from bridge.testing.link import Target
from bridge.testing.sides.sip import SipMessage, SipSide

from .sound import MULAW, is_loud
from .twilio import DIALLED

SO_TIMESTAMPNS = 35


class Paced:
    open, caller = False, ""

    def __init__(self, phone):
        self.phone = phone

    def on_frame(self, frame):
        if is_loud(frame, self.format):  # the rest is the silence between replies
            self.phone.play(frame)


class AudioSocket(Paced, asyncio.Protocol):
    format = ("pcm", 8000)
    received = b""

    @staticmethod
    def tables(bridge):
        return {"carriers": {"audiosocket": {"allow": ["127.0.0.1"], "port": bridge.media_port}}}

    async def dial(self, bridge):
        loop = asyncio.get_running_loop()
        self.socket, _ = await loop.create_connection(lambda: self, "127.0.0.1", bridge.media_port)
        self.socket.write(b"\x01\x00\x10" + uuid.uuid4().bytes)
        self.open = True
        return True

    def send_frame(self, frame):
        self.socket.write(b"\x10\x01\x40" + frame)

    def data_received(self, data):
        self.received += data
        while len(self.received) >= 323:
            self.on_frame(self.received[3:323])
            self.received = self.received[323:]

    def connection_lost(self, error):
        self.open = False


class Sip(Paced, asyncio.DatagramProtocol):
    format = MULAW
    earliest_s = float("inf")

    @staticmethod
    def tables(bridge):
        return {"sip": {"host": "127.0.0.1", "port": bridge.media_port, "allow": ["127.0.0.1/32"]}}

    async def dial(self, bridge):
        self.answers = asyncio.Queue()
        self.signalling = await self.connect(bridge)
        bridge.stack.callback(self.signalling.abort)
        self.open_port(bridge, *map(self.signalling.get_extra_info, ("sockname", "peername")))
        self.signal(self.side.invite())
        answer = await asyncio.wait_for(self.answers.get(), 15)
        self.signal(self.side.ack(answer))
        if answer.status == 200:
            self.start_media(bridge, answer)
        return self.open

    async def connect(self, bridge):
        loop, there = asyncio.get_running_loop(), ("127.0.0.1", bridge.media_port)
        return (await loop.create_datagram_endpoint(lambda: self, remote_addr=there))[0]

    def signal(self, message):
        self.signalling.sendto(message)

    def datagram_received(self, data, source=None):
        if self.open:  # it can only be a BYE
            self.open = False
        elif (answer := SipMessage(data)).status >= 200:
            self.answers.put_nowait(answer)

    def open_port(self, bridge, here, there):
        self.rtp = bridge.stack.enter_context(_udp())
        target = Target("", "", None, "caller", DIALLED)
        self.side = SipSide(target, here, there, self.rtp.getsockname()[1])

    def start_media(self, bridge, theirs):
        loop = asyncio.get_running_loop()
        self.rtp.connect(("127.0.0.1", theirs.media_port))
        self.rtp.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        loop.add_reader(self.rtp, self._receive)
        bridge.stack.callback(loop.remove_reader, self.rtp)
        self.open = True

    def send_frame(self, frame):
        self.rtp.send(self.side.audio(frame))

    def _receive(self):
        packet, ((*_, stamp),), *_ = self.rtp.recvmsg(2048, 64)
        seconds, nanoseconds = struct.unpack("qq", stamp)
        self.on_packet(packet, seconds + nanoseconds / 1e9)

    def on_packet(self, packet, arrived_at):
        """Lateness is by the kernel's stamp, against the packet that was earliest for its time."""
        offset_s = arrived_at - int.from_bytes(packet[4:8]) / 8000
        self.earliest_s = min(self.earliest_s, offset_s)
        self.phone.score.delays["frame_late"].append((offset_s - self.earliest_s) * 1e3)
        self.on_frame(packet[12:])


class Sips(Sip, asyncio.Protocol):
    """Over TLS, with SRTP."""

    def __init__(self, phone):
        super().__init__(phone)
        self.crypto, self.received = Crypto.generate(), bytearray()

    @staticmethod
    def tables(bridge):
        tls = {"tls_port": bridge.media_port, "certificate": "cert.pem", "private_key": "cert.pem"}
        return {"sip": Sip.tables(bridge)["sip"] | {"port": 0} | tls}

    async def connect(self, bridge):
        loop, tls = (
            asyncio.get_running_loop(),
            ssl.create_default_context(cafile=bridge.folder / "ca.pem"),
        )
        return (
            await loop.create_connection(lambda: self, "127.0.0.1", bridge.media_port, ssl=tls)
        )[0]

    def signal(self, message):
        head, _, sdp = message.decode().replace("/UDP", "/TLS").rpartition("Content-Length: ")
        if sdp := sdp.partition("\r\n\r\n")[2]:
            sdp = f"{sdp.replace('RTP/AVP', 'RTP/SAVP')}a=crypto:{self.crypto.attribute()}\r\n"
        self.signalling.write(f"{head}Content-Length: {len(sdp)}\r\n\r\n{sdp}".encode())

    def data_received(self, data):
        self.received += data
        while message := take_message(self.received):
            self.datagram_received(message)

    def start_media(self, bridge, theirs):
        self.encrypter = Encrypter(self.crypto)
        self.decrypter = Decrypter(Crypto.parse(re.search("a=crypto:(.*)", theirs.body)[1]))
        super().start_media(bridge, theirs)

    def send_frame(self, frame):
        self.rtp.send(self.encrypter.encrypt(self.side.audio(frame)))

    def on_packet(self, packet, arrived_at):
        super().on_packet(self.decrypter.decrypt(packet), arrived_at)


def _udp():
    endpoint = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    endpoint.bind(("127.0.0.1", 0))
    return endpoint
