"""The scripted phone over TLS, with SRTP."""

import asyncio
import base64
import re
import secrets
import ssl
import struct

import trustme
from pylibsrtp import Policy, Session

from tests.sip.peer import Peer, Sip

SUITES = {
    "AES_CM_128_HMAC_SHA1_80": (Policy.SRTP_PROFILE_AES128_CM_SHA1_80, 30),
    "AES_CM_128_HMAC_SHA1_32": (Policy.SRTP_PROFILE_AES128_CM_SHA1_32, 30),
    "AEAD_AES_128_GCM": (Policy.SRTP_PROFILE_AEAD_AES_128_GCM, 28),
    "AEAD_AES_256_GCM": (Policy.SRTP_PROFILE_AEAD_AES_256_GCM, 44),
}


class Authority(trustme.CA):
    def table(self, folder):
        """Writes the bridge's files, and returns its settings."""
        issued = self.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        issued.private_key_pem.write_to_path(folder / "key.pem")
        self.cert_pem.write_to_path(folder / "ca.pem")
        files = {"certificate": "cert.pem", "private_key": "key.pem", "ca_certificates": "ca.pem"}
        return {"tls_port": 0} | files

    def client(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.configure_trust(context)
        return context

    def server(self, name):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.issue_cert(name).configure_cert(context)
        return context


class SecurePeer(Peer, asyncio.Protocol):
    """`wire` holds the RTP packets as they came, and `packets` holds them decrypted."""

    def __init__(self, host="127.0.0.1", port=0):
        super().__init__(host, port)
        self.socket, self.wire, self._stream = self, [], b""
        self.transport = self._server = self._bridge_key = self._inbound = None
        self.new_key()

    async def connect(self, port, context):
        await self.loop.create_connection(lambda: self, "127.0.0.1", port, ssl=context)

    async def serve(self, context):
        self._server = await self.loop.create_server(lambda: self, self.host, ssl=context)
        self.port = self._server.sockets[0].getsockname()[1]

    def close(self):
        super().close()
        for each in filter(None, (self.transport, self._server)):
            each.close()

    def connection_made(self, transport):
        self.transport = transport

    def sendto(self, data, _):
        self.transport.write(data.replace(b"SIP/2.0/UDP", b"SIP/2.0/TLS"))

    def data_received(self, data):
        self._stream += data
        while found := re.match(
            rb"(?s).*?Content-Length: (\d+)\r\n(?:[^\r]+\r\n)*\r\n", self._stream
        ):
            if (size := found.end() + int(found[1])) > len(self._stream):
                return
            self.inbox.append(message := Sip(self._stream[:size], None))
            self._stream = self._stream[size:]
            crypto = re.search(r"a=crypto:\d+ (\w+) inline:(\S+)", message.body)
            if crypto and crypto[2] != self._bridge_key:
                self._bridge_key, profile = crypto[2], SUITES[crypto[1]][0]
                key = base64.b64decode(crypto[2])
                self._inbound = Session(Policy(key, Policy.SSRC_ANY_INBOUND, 0, profile))

    def new_key(self, suite="AES_CM_128_HMAC_SHA1_80"):
        profile, size = SUITES[suite]
        key = secrets.token_bytes(size)
        self.crypto = f"a=crypto:1 {suite} inline:{base64.b64encode(key).decode()}|2^31\r\n"
        self.protect = Session(Policy(key, Policy.SSRC_ANY_OUTBOUND, 0, profile)).protect

    def sdp(self, *parts, proto="RTP/SAVP", **options):
        return super().sdp(*parts, proto=proto, **options) + self.crypto

    def plain_sdp(self):
        return super().sdp()

    def on_packet(self, data, source):
        self.wire.append(data)
        super().on_packet(self._inbound.unprotect(data) if self._inbound else data, source)

    def rtp(self, kind, payload, media=None):
        self.sequence += 1
        counts = (self.sequence % 2**16, self.timestamp % 2**32)
        self.sent = self.protect(struct.pack("!BBHII", 0x80, kind, *counts, self.ssrc) + payload)
        self.media.sendto(self.sent, self.bridge_media)
