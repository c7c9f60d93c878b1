"""SIP messages: checked once on the way in, and built on the way out."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from email import message_from_bytes
from typing import NamedTuple
from urllib.parse import quote, unquote

from aiosipua import SipMessage, SipRequest, SipResponse, Via, parse_params, stringify_via

from bridge.settings import plain_number
from bridge.sip.settings import DEFAULT_PORTS, Transport, bracketed

MAX_MESSAGE_BYTES = 16_384
SDP = "application/sdp"
METHODS = (
    "INVITE",
    "ACK",
    "CANCEL",
    "BYE",
    "OPTIONS",
    "UPDATE",
    "INFO",
    "NOTIFY",
    "PRACK",
    "REGISTER",
)
EXTENSIONS = ("timer", "100rel")

Headers = Iterable[tuple[str, str]]

CAPABILITIES = (("Allow", ", ".join(METHODS)), ("Supported", ", ".join(EXTENSIONS)))

_MAX_HOPS = 70
_REASONS = {
    100: "Trying",
    200: "OK",
    302: "Moved Temporarily",
    401: "Unauthorized",
    403: "Forbidden",
    404: "Not Found",
    405: "Method Not Allowed",
    415: "Unsupported Media Type",
    416: "Unsupported URI Scheme",
    420: "Bad Extension",
    422: "Session Interval Too Small",
    481: "Call/Transaction Does Not Exist",
    482: "Loop Detected",
    487: "Request Terminated",
    488: "Not Acceptable Here",
    491: "Request Pending",
    500: "Server Internal Error",
    503: "Service Unavailable",
    603: "Decline",
}
_COMPACT_NAMES = {"session-expires": "x", "event": "o"}  # those that the library does not expand
_DISPLAY_NAME = re.compile(r'\s*"(?:[^"\\]|\\.)*"')
_LIST_ENTRY = re.compile(r'(?:"(?:[^"\\]|\\.)*+"?|<[^>]*+>?|[^,"<])++')
_URI = re.compile(r"(?:sips?|tel):[!#-;=?-~]{1,1024}", re.IGNORECASE | re.ASCII)
_USER = re.compile(r"sips?:([^@;:]*+)[^@]*+@|tel:([^;]*)", re.IGNORECASE)
_HOST = re.compile(r"sips?:(?:[^@]*@)?(?:\[([^\]]+)\]|([^:;?]+))(?::([0-9]{1,5}))?", re.IGNORECASE)

logging.getLogger("aiosipua").setLevel(logging.ERROR)  # or any sender could fill the log


class Malformed(Exception):
    pass


class Peer(NamedTuple):
    transport: Transport
    host: str  # an IP address
    port: int
    name: str = ""  # that its certificate must have, if we open a TLS connection to it

    @property
    def uri_host(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"

    def listening_at(self, via: Via) -> Peer:
        port = via.port if via.port and 0 < via.port <= 65535 else DEFAULT_PORTS[self.transport]
        return self._replace(port=port, name=via.host.strip("[]") if self.is_secure else "")

    @property
    def is_secure(self) -> bool:
        return self.transport == "tls"


@dataclass(frozen=True)
class Message:
    """A request or a response that has all that is needed to match it and to answer it."""

    data: bytes
    raw: SipMessage
    peer: Peer
    method: str  # of a response: that of its request
    uri: str
    status: int  # 0 in a request
    via: Via
    call_id: str
    from_tag: str
    to_tag: str
    cseq: int

    def header(self, name: str) -> str:
        return (
            self.raw.get_header(name) or self.raw.get_header(_COMPACT_NAMES.get(name, name)) or ""
        )

    def values(self, name: str) -> list[str]:
        return self.raw.get_header_values(name)

    def user(self, name: str) -> str:
        """The number or name in a header such as From."""
        return user_of(split_address(self.header(name))[0])

    def addresses(self, name: str) -> list[str]:
        """The URIs in a header that may list several."""
        entries = (entry for value in self.values(name) for entry in _LIST_ENTRY.findall(value))
        return [split_address(entry)[0] for entry in entries]

    def with_params(self, name: str) -> tuple[str, dict[str, str | None]]:
        """A header such as `1800;refresher=uac`, in lower case."""
        value, _, params = self.header(name).lower().partition(";")
        return value.strip(), parse_params(params)

    @property
    def accepted(self) -> bool:
        return 200 <= self.status < 300

    @property
    def sdp(self) -> str:
        """Empty if the message carries none."""
        kind, body = self.with_params("content-type")[0], self.raw.body
        if kind.startswith("multipart/"):
            head = f"Content-Type: {self.header('content-type')}\r\n\r\n".encode()
            parts = message_from_bytes(head + body).walk()
            return next((str(p.get_payload()) for p in parts if p.get_content_type() == SDP), "")
        return self.raw.text.strip() if kind == SDP else ""


def parse(data: bytes, peer: Peer) -> Message:
    """Raises `Malformed`, and nothing else."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise Malformed
    try:
        raw = SipMessage.parse(data.lstrip(b"\r\n"))
        vias, cseq, whole = raw.via, raw.cseq, 0 <= raw.content_length <= len(raw.body)
    except ValueError:
        raise Malformed from None
    call_id, sender, receiver = (raw.get_header(name) or "" for name in ("call-id", "from", "to"))
    if not (whole and vias and cseq and sender and receiver and 0 <= cseq.seq < 1 << 32):
        raise Malformed
    if isinstance(raw, SipRequest):
        uri, status, is_valid = raw.uri, 0, raw.method == cseq.method
    else:
        uri, status, is_valid = "", raw.status_code, 100 <= raw.status_code < 700
    if not is_valid or len(vias) > _MAX_HOPS or not re.fullmatch(r"[!-~]{1,256}", call_id):
        raise Malformed
    via = vias[0]
    # Some gateways send from any port (RFC 3261, 18.2.2). Behind NAT, Via names another host.
    names_its_port = via.host.strip("[]") == peer.host and "rport" not in via.params
    if names_its_port and peer.transport == "udp" and not status:
        peer = peer.listening_at(via)
    tags = (split_address(each)[1].get("tag") or "" for each in (sender, receiver))
    return Message(
        data, raw, peer, cseq.method, uri, status, via, call_id, next(tags), next(tags), cseq.seq
    )


def split_address(value: str) -> tuple[str, dict[str, str | None]]:
    """The URI, if it is one, and the parameters of a From, To, Contact or Route.

    The library takes URIs apart, and loses `tel:` and users with parameters in doing so.
    """
    if name := _DISPLAY_NAME.match(value):
        value = value[name.end() :]
    uri, _, params = (
        value.partition("<")[2].partition(">") if "<" in value else value.partition(";")
    )
    return uri.strip() if _URI.fullmatch(uri.strip()) else "", parse_params(params)


def user_of(uri: str) -> str:
    """The number or name in a URI. It may reach the model, so it cannot hold a sentence."""
    found = _USER.match(uri)
    user = plain_number(unquote(found[1] or found[2] or "")) if found else ""
    return user if re.fullmatch(r"[\w+*#.-]{1,64}", user, re.ASCII) else ""


def host_of(uri: str) -> tuple[str, int | None]:
    if found := _HOST.match(uri):
        port = int(found[3] or 0)
        return (found[1] or found[2]).lower(), port if 0 < port <= 65535 else None
    return "", None


def transport_of(uri: str) -> Transport | None:
    """The one that the URI asks for, if any."""
    if uri.lower().startswith("sips:"):
        return "tls"
    asked = parse_params(uri.lower().rpartition("@")[2].partition(";")[2]).get("transport")
    return next((each for each in DEFAULT_PORTS if each == asked), None)


def header_text(text: str, max_bytes: int) -> str:
    """Anybody's text, made fit for a header or a log."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return printable.encode()[:max_bytes].decode(errors="ignore").strip()


def uri_for(party: str, host: str | None) -> str:
    """A URI as it is, or a number as a user at that host; without a host, as `tel:`."""
    if _URI.fullmatch(party):
        return party
    user = quote(party, safe="+*")
    return f"sip:{user}@{host}" if host else f"tel:{user}"


def number_in(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,10}", text) else None


def build_request(method: str, uri: str, headers: Headers, sdp: bytes = b"") -> SipRequest:
    built = SipRequest(method=method, uri=uri)
    _fill(built, [*headers, ("Max-Forwards", str(_MAX_HOPS)), ("User-Agent", "callbridge")], sdp)
    return built


def build_response(
    to: Message, status: int, tag: str, headers: Headers = (), sdp: bytes = b""
) -> bytes:
    """`tag` is ours, for a request that does not name one yet."""
    seen: dict[str, str | None] = {"received": to.peer.host}  # RFC 3581
    if "rport" in to.via.params:
        seen["rport"] = str(to.peer.port)
    top = Via(to.via.protocol, to.via.transport, to.via.host, to.via.port, to.via.params | seen)
    copied = [
        *(("Via", via) for via in (stringify_via(top), *to.values("via")[1:])),
        *(("Record-Route", route) for route in to.values("record-route") if status == 200),
        ("From", to.header("from")),
        ("To", to.header("to") + ("" if to.to_tag or status == 100 else f";tag={tag}")),
        ("Call-ID", to.call_id),
        ("CSeq", f"{to.cseq} {to.method}"),
    ]
    built = SipResponse(status_code=status, reason_phrase=_REASONS[status])
    _fill(built, [*copied, *headers], sdp)
    return bytes(built)


def _fill(message: SipMessage, headers: Headers, sdp: bytes) -> None:
    for name, value in headers:
        message.add_header(name, value)  # it refuses line breaks
    if sdp:
        message.content_type, message.body = SDP, sdp


class Rejected(Exception):
    """A request gets this final answer. The text says why, and is safe to log."""

    def __init__(self, status: int, why: str = "", headers: Headers = ()) -> None:
        super().__init__(why)
        warning = [("Warning", f'399 callbridge "{why}"')] if why else []
        self.status, self.headers = status, [*headers, *warning]
