"""Lines with no buffer, which the bridge feeds a frame every 20 ms."""

import asyncio
import re
import socket
import struct
import uuid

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
    packets = 0
    earliest_s = float("inf")

    @staticmethod
    def tables(bridge):
        return {"sip": {"host": "127.0.0.1", "port": bridge.media_port, "allow": ["127.0.0.1/32"]}}

    async def dial(self, bridge):
        loop = asyncio.get_running_loop()
        signalling, self.rtp = (bridge.stack.enter_context(_udp()) for _ in range(2))
        signalling.connect(("127.0.0.1", bridge.media_port))
        here, call_id = f"127.0.0.1:{signalling.getsockname()[1]}", uuid.uuid4().hex
        target = f"sip:{DIALLED}@127.0.0.1:{bridge.media_port}"

        def request(method, to, body=""):
            lines = [
                f"{method} {target} SIP/2.0",
                f"Via: SIP/2.0/UDP {here};branch=z9hG4bK{method}{call_id}",
            ]
            lines += [f"From: <sip:caller@{here}>;tag=1", f"To: {to}", f"Call-ID: {call_id}"]
            lines += [f"CSeq: 1 {method}", f"Contact: <sip:caller@{here}>", "Max-Forwards: 70"]
            lines += ["Content-Type: application/sdp"] * bool(body) + [
                f"Content-Length: {len(body)}"
            ]
            signalling.send("\r\n".join([*lines, "", body]).encode())

        offer = "v=0\r\no=- 1 1 IN IP4 127.0.0.1\r\ns=-\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
        request(
            "INVITE", f"<{target}>", offer + f"m=audio {self.rtp.getsockname()[1]} RTP/AVP 0\r\n"
        )
        answer = "SIP/2.0 100"
        while answer.startswith("SIP/2.0 1"):
            answer = (await asyncio.wait_for(loop.sock_recv(signalling, 4096), 15)).decode()
        request("ACK", re.search(r"\nTo: (.*)\r", answer)[1])
        if not answer.startswith("SIP/2.0 200"):
            return False
        self.rtp.connect(("127.0.0.1", int(re.search(r"m=audio (\d+)", answer)[1])))
        self.rtp.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        loop.add_reader(self.rtp, self._receive)
        loop.add_reader(signalling, setattr, self, "open", False)  # it can only be a BYE
        for each in (self.rtp, signalling):
            bridge.stack.callback(loop.remove_reader, each)
        self.open = True
        return True

    def send_frame(self, frame):
        self.packets += 1
        self.rtp.send(
            struct.pack(">BBHII", 0x80, 0, self.packets & 0xFFFF, self.packets * 160, 1) + frame
        )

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
