"""A SIP phone's side of a call: µ-law and keys over RTP, and just the signalling that it takes."""

import hashlib
import re
import secrets
import struct
from email import message_from_string
from urllib.parse import quote

from bridge.sip.settings import bracketed
from bridge.testing.link import CallFailed, Target

RTP_HEADER = struct.Struct(">BBHII")
PCMU = 0
_TELEPHONE_EVENT, _MARKER = 101, 0x80
_EVENTS = "0123456789*#ABCD"  # RFC 4733, 3.2
_KEY_SAMPLES, _END_OF_KEY = 640, 0x80

Address = tuple[str, int]


class SipMessage:
    def __init__(self, datagram: bytes) -> None:
        self.first_line, _, rest = datagram.decode(errors="replace").partition("\r\n")
        self.headers, self.body = message_from_string(rest), rest.partition("\r\n\r\n")[2]
        status = re.match(r"SIP/2\.0 (\d{3})", self.first_line)
        self.status = int(status[1]) if status else 0  # 0 for a request

    @property
    def media_port(self) -> int:
        if not (found := re.search(r"m=audio (\d+)", self.body)):
            raise CallFailed("the answer offers no audio; is that the bridge's SIP port?")
        return int(found[1])


class SipSide:
    """Makes the datagrams of one call. `here` is the phone's address, and `there` the bridge's."""

    def __init__(self, target: Target, here: Address, there: Address, media_port: int) -> None:
        self._target, self._host, self._media_port = target, here[0], media_port
        self._here, there_text = (f"{bracketed(host)}:{port}" for host, port in (here, there))
        self._uri = f"sip:{quote(target.to_number, '+*')}@{there_text}"
        self._contact = f"<sip:{quote(target.from_number, '+*')}@{self._here}>"
        self._to, self._branch = f"<{self._uri}>", ""
        self.sequence = self._packets = self._timestamp = 0  # the first is the CSeq

    def invite(self, challenge: SipMessage | None = None) -> bytes:
        address = f"IN {'IP6' if ':' in self._host else 'IP4'} {self._host}"
        offer = ["v=0", f"o=- 1 1 {address}", "s=-", f"c={address}", "t=0 0"]
        offer += [f"m=audio {self._media_port} RTP/AVP {PCMU} {_TELEPHONE_EVENT}"]
        offer += [f"a=rtpmap:{_TELEPHONE_EVENT} telephone-event/8000", ""]
        headers = [
            "Content-Type: application/sdp",
            *([self._login(challenge)] if challenge else []),
        ]
        self.sequence, self._branch = self.sequence + 1, secrets.token_hex(8)
        return self._request("INVITE", self._to, headers, "\r\n".join(offer))

    def ack(self, response: SipMessage) -> bytes:
        if response.status < 300:  # a transaction of its own (RFC 3261, 17.1.1.3)
            self._to, self._branch = response.headers["To"], secrets.token_hex(8)
        return self._request("ACK", response.headers["To"])

    def bye(self) -> bytes:
        self.sequence, self._branch = self.sequence + 1, secrets.token_hex(8)
        return self._request("BYE", self._to)

    def response_to(self, request: SipMessage) -> bytes:
        """It cannot be transferred, nor change its media."""
        is_taken = request.first_line.startswith(("BYE", "OPTIONS"))
        names = ("Via", "From", "To", "Call-ID", "CSeq")
        headers = [
            f"{name}: {text}" for name in names for text in request.headers.get_all(name, ())
        ]
        return _message(f"SIP/2.0 {'200 OK' if is_taken else '501 Not Implemented'}", headers)

    def audio(self, frame: bytes) -> bytes:
        self._timestamp += len(frame)
        return self._packet(PCMU, frame)

    def key(self, key: str) -> list[bytes]:
        """Its start, and its end three times."""
        start, end = (
            struct.pack(">BBH", _EVENTS.index(key), flags, samples)
            for flags, samples in ((0, 160), (_END_OF_KEY, _KEY_SAMPLES))
        )
        first = self._packet(_MARKER | _TELEPHONE_EVENT, start)
        return [first, *(self._packet(_TELEPHONE_EVENT, end) for _ in range(3))]

    def _packet(self, kind: int, payload: bytes) -> bytes:
        self._packets += 1
        return RTP_HEADER.pack(0x80, kind, self._packets & 0xFFFF, self._timestamp, 1) + payload

    def _request(
        self, method: str, to: str, more: list[str] | None = None, body: str = ""
    ) -> bytes:
        headers = [
            f"Via: SIP/2.0/UDP {self._here};rport;branch=z9hG4bK{self._branch}",
            f"From: {self._contact};tag=1",
            f"To: {to}",
            f"Call-ID: {self._target.call_id.hex}",
            f"CSeq: {self.sequence} {method}",
            f"Contact: {self._contact}",
            "Max-Forwards: 70",
        ]
        return _message(f"{method} {self._uri} SIP/2.0", headers + (more or []), body)

    def _login(self, challenge: SipMessage) -> str:
        """As the first of `sip.users`, by RFC 2617."""
        if not self._target.settings.users:
            raise CallFailed("the bridge asks for a login; use the config that it runs")
        user, password = next(iter(self._target.settings.users.items()))
        asked = dict(re.findall(r'(\w+)="(.*?)"', challenge.headers.get("WWW-Authenticate", "")))
        realm, nonce, cnonce = asked.get("realm", ""), asked.get("nonce", ""), secrets.token_hex(8)
        secret, request = _md5(user, realm, password.get_secret_value()), _md5("INVITE", self._uri)
        response = _md5(secret, nonce, "00000001", cnonce, "auth", request)
        return (
            f'Authorization: Digest username="{user}", realm="{realm}", nonce="{nonce}", '
            f'uri="{self._uri}", response="{response}", cnonce="{cnonce}", nc=00000001, qop=auth'
        )


def _md5(*parts: str) -> str:
    return hashlib.md5(":".join(parts).encode()).hexdigest()


def _message(first_line: str, headers: list[str], body: str = "") -> bytes:
    return "\r\n".join([first_line, *headers, f"Content-Length: {len(body)}", "", body]).encode()
