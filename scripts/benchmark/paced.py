"""Lines with no buffer, which the bridge feeds a frame every 20 ms."""

import asyncio
import socket
import struct
import uuid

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


class Sip(Paced):
    format = MULAW
    earliest_s = float("inf")

    @staticmethod
    def tables(bridge):
        return {"sip": {"host": "127.0.0.1", "port": bridge.media_port, "allow": ["127.0.0.1/32"]}}

    async def dial(self, bridge):
        loop = asyncio.get_running_loop()
        signalling, self.rtp = (bridge.stack.enter_context(_udp()) for _ in range(2))
        signalling.connect(("127.0.0.1", bridge.media_port))
        target = Target("", "", None, "caller", DIALLED)
        ends = signalling.getsockname(), signalling.getpeername()
        self.side = SipSide(target, *ends, self.rtp.getsockname()[1])
        signalling.send(self.side.invite())
        answer = None
        while not answer or answer.status < 200:
            answer = SipMessage(await asyncio.wait_for(loop.sock_recv(signalling, 4096), 15))
        signalling.send(self.side.ack(answer))
        if answer.status != 200:
            return False
        self.rtp.connect(("127.0.0.1", answer.media_port))
        self.rtp.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        loop.add_reader(self.rtp, self._receive)
        loop.add_reader(signalling, setattr, self, "open", False)  # it can only be a BYE
        for each in (self.rtp, signalling):
            bridge.stack.callback(loop.remove_reader, each)
        self.open = True
        return True

    def send_frame(self, frame):
        self.rtp.send(self.side.audio(frame))

    def _receive(self):
        """Lateness is by the kernel's stamp, against the packet that was earliest for its time."""
        packet, ((*_, stamp),), *_ = self.rtp.recvmsg(2048, 64)
        seconds, nanoseconds = struct.unpack("qq", stamp)
        offset_s = seconds + nanoseconds / 1e9 - int.from_bytes(packet[4:8]) / 8000
        self.earliest_s = min(self.earliest_s, offset_s)
        self.phone.score.delays["frame_late"].append((offset_s - self.earliest_s) * 1e3)
        self.on_frame(packet[12:])


def _udp():
    endpoint = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    endpoint.bind(("127.0.0.1", 0))
    return endpoint
