"""A scripted SIP phone on loopback. It shares no code with the bridge or its libraries."""

import asyncio
import hashlib
import re
import secrets
import socket
import struct

from tests.support import tone, until

CALLER, DIALLED = "+12025550101", "+12025550102"


class Sip:
    def __init__(self, data, source):
        head, _, self.body = data.decode().partition("\r\n\r\n")
        self.start, *lines = head.split("\r\n")
        self.headers = [re.split(": *", line, maxsplit=1) for line in lines]
        self.source, self.taken = source, False
        assert int(self["Content-Length"]) == len(self.body.encode())
        first, second, _ = self.start.split(" ", 2)
        self.kind, self.uri = (int(second), "") if first == "SIP/2.0" else (first, second)
        self.method = self["CSeq"].split()[1]

    def all(self, name):
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def __getitem__(self, name):
        return next(iter(self.all(name)), None)


def digest(params, method, user, password):
    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    nonces = (params["nonce"], params["nc"], params["cnonce"], "auth")
    return md5(md5(user, params["realm"], password), *nonces, md5(method, params["uri"]))


def auth_params(header):
    return dict(re.findall(r'(\w+)="?([^",]*)', header))


class Peer:
    """`inbox` holds every SIP message that it got, and `packets` every RTP packet."""

    def __init__(self, host="127.0.0.1", port=0):
        self.host, self.loop, self._sockets = host, asyncio.get_running_loop(), []
        self.inbox, self.packets = [], []
        self.socket = self._listen(lambda data, source: self.inbox.append(Sip(data, source)), port)
        self.port = self.socket.getsockname()[1]
        self.media = self.new_media()
        self.bridge = self.bridge_media = self.via = None
        self.ssrc = 7
        self.call_id, self.cseq, self.sequence, self.timestamp = secrets.token_hex(8), 0, 0, 0
        self.me = f"<sip:{CALLER}@{host}>;tag={secrets.token_hex(4)}"
        self.them = f"<sip:{DIALLED}@127.0.0.1>"

    def new_media(self):
        return self._listen(self.on_packet)

    def on_packet(self, data, _):
        self.packets.append((*struct.unpack("!xBHI4x", data[:12]), data[12:]))

    def _listen(self, on_data, port=0):
        opened = socket.socket(type=socket.SOCK_DGRAM)
        opened.bind((self.host, port))
        self.loop.add_reader(opened.fileno(), lambda: on_data(*opened.recvfrom(65536)))
        self._sockets.append(opened)
        return opened

    def close(self):
        for opened in self._sockets:
            self.loop.remove_reader(opened.fileno())
            opened.close()

    def sdp(self, codecs="0 8 96", direction="sendrecv", proto="RTP/AVP", port=None):
        return (
            f"v=0\r\no=- 1 1 IN IP4 {self.host}\r\ns=-\r\nc=IN IP4 {self.host}\r\nt=0 0\r\n"
            f"m=audio {port or self.media.getsockname()[1]} {proto} {codecs}\r\n"
            f"a=rtpmap:96 telephone-event/8000\r\na={direction}\r\n"
        )

    def text(self, start, headers, body):
        kind = {"Content-Type": "application/sdp"} if body else {}
        contact = {"Contact": f"<sip:phone@{self.host}:{self.port}>"}
        headers = kind | contact | headers | {"Content-Length": len(body)}
        return "\r\n".join([start, *(f"{k}: {v}" for k, v in headers.items()), "", body]).encode()

    def request(self, method, body="", headers=(), to=DIALLED, same_branch=False):
        self.cseq += method not in ("ACK", "CANCEL")
        self.branch = self.branch if same_branch else f"z9hG4bK{secrets.token_hex(6)}"
        identity = {
            "Via": f"SIP/2.0/UDP {self.via or f'{self.host}:{self.port}'};branch={self.branch}",
            "From": self.me,
            "To": self.them,
            "Call-ID": self.call_id,
            "CSeq": f"{self.cseq} {method}",
        }
        return self.text(f"{method} sip:{to}@127.0.0.1 SIP/2.0", identity | dict(headers), body)

    def send(self, method, *parts, **options):
        self.last = self.request(method, *parts, **options)
        self.repeat()

    def repeat(self):
        self.socket.sendto(self.last, self.bridge)

    def got(self, kind):
        return [message for message in self.inbox if message.kind == kind]

    async def take(self, wanted):
        """The next message of that kind. Repeats of one that was taken are passed over."""

        def fresh():
            taken = [(m.kind, m["Via"]) for m in self.inbox if m.taken]
            return [m for m in self.inbox if wanted(m) and (m.kind, m["Via"]) not in taken]

        message = (await until(fresh))[0]
        message.taken = True
        if found := re.search(r"m=audio ([1-9]\d*)", message.body):
            self.bridge_media = ("127.0.0.1", int(found[1]))
        return message

    async def expect(self, kind):
        return await self.take(lambda message: message.kind == kind)

    async def ask(self, method, *parts, **options):
        self.send(method, *parts, **options)
        return await self.take(
            lambda m: not m.uri and m.kind >= 200 and self.branch in m["Via"] and m.method == method
        )

    async def invite(self, body=None, answer="", **options):
        response = await self.ask("INVITE", self.sdp() if body is None else body, **options)
        if response.kind == 200:
            self.them = response["To"]
        self.send("ACK", answer, {"To": response["To"]}, same_branch=response.kind != 200)
        return response

    def reply(self, request, status, body="", headers=(), tag="callee"):
        copied = {name: request[name] for name in ("Via", "From", "To", "Call-ID", "CSeq")}
        if "tag=" not in copied["To"]:
            copied["To"] += f";tag={tag}"
            self.me, self.them, self.call_id = copied["To"], copied["From"], copied["Call-ID"]
        data = self.text(f"SIP/2.0 {status} Whatever", copied | dict(headers), body)
        self.socket.sendto(data, request.source)

    async def notify(self, status):
        state = "active" if status < 200 else "terminated"
        headers = {"Event": "refer", "Subscription-State": state, "Content-Type": "message/sipfrag"}
        assert (await self.ask("NOTIFY", f"SIP/2.0 {status} Whatever\r\n", headers)).kind == 200

    def rtp(self, kind, payload, media=None):
        self.sequence += 1
        counts = (self.sequence % 2**16, self.timestamp % 2**32)
        header = struct.pack("!BBHII", 0x80, kind, *counts, self.ssrc)
        (media or self.media).sendto(header + payload, self.bridge_media)

    def say(self, audio, kind=0, media=None, size=160):
        for at in range(0, len(audio), size):
            self.rtp(kind, audio[at : at + size], media)
            self.timestamp += size

    async def say_until(self, is_heard):
        """A tone of 900 Hz, at about the pace of speech."""
        for _ in range(750):
            if is_heard():
                return
            self.say(tone(900, 20))
            await asyncio.sleep(0.02)
        raise AssertionError("it was never heard")

    def heard(self, kind=0):
        return b"".join(payload for each, _, _, payload in self.packets if each & 127 == kind)
