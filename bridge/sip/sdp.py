"""Offers and answers (RFC 3264): one G.711 stream, with keys if the peer has them."""

import secrets
from dataclasses import dataclass
from ipaddress import ip_address

from aiosipua import ConnectionData, MediaDescription, Origin, SdpMessage, parse_sdp, serialize_sdp

from bridge.audio.formats import ALAW, MULAW, AudioFormat
from bridge.sip.message import Rejected

_CODECS = {"PCMU": MULAW, "PCMA": ALAW}
_NAMES = {audio_format: name for name, audio_format in _CODECS.items()}
_STATIC_TYPES: dict[int, AudioFormat] = {0: MULAW, 8: ALAW}
_KEYS, _USUAL_KEY_TYPE = "telephone-event", 101
_DIRECTIONS = {  # whether its writer sends, and receives
    "sendrecv": (True, True),
    "sendonly": (True, False),
    "recvonly": (False, True),
    "inactive": (False, False),
}
_DIRECTION_NAMES = {flows: name for name, flows in _DIRECTIONS.items()}


@dataclass(frozen=True)
class Terms:
    """What has been agreed."""

    destination: tuple[str, int]
    source_hosts: frozenset[str]  # from which the peer's media may come
    audio_type: int  # the payload type that we send
    formats: dict[int, AudioFormat]
    key_type: int | None
    key_types: frozenset[int]  # an answer may number keys differently from our offer
    peer_sends: bool
    peer_listens: bool

    @property
    def format(self) -> AudioFormat:
        return self.formats[self.audio_type]


class Negotiation:
    """`answer` and `accept` raise `Rejected`, and then leave the terms as they were."""

    def __init__(self, address: str, port: int, peer_host: str) -> None:
        self._address, self._port, self._peer_host = address, port, peer_host
        self.terms: Terms | None = None
        self._formats: dict[int, AudioFormat] = {}
        self._key_type: int | None = None
        self._streams: list[MediaDescription | None] = [None]  # None stands for the one we take
        self._session_id, self._version = str(secrets.randbits(31)), 0
        self._described: list[MediaDescription] = []

    def offer(self) -> bytes:
        """All that we can do, the present codec first: a PBX may be putting a new party on."""
        self._formats |= _STATIC_TYPES
        if self._key_type is None and _USUAL_KEY_TYPE not in self._formats:
            self._key_type = _USUAL_KEY_TYPE
        return self.unchanged_offer()

    def unchanged_offer(self) -> bytes:
        return self._describe("sendrecv")

    def answer(self, offer: str) -> bytes:
        session, stream, terms = self._read(offer, None)
        self.terms, self._key_type = terms, terms.key_type
        self._formats = {terms.audio_type: terms.format}
        self._streams = [
            None
            if each is stream
            else MediaDescription(each.media, 0, each.proto, each.formats[:1])
            for each in session.media
        ]
        return self._describe(_DIRECTION_NAMES[terms.peer_listens, terms.peer_sends])

    def accept(self, answer: str) -> None:
        self.terms = self._read(answer, self._key_type)[2]

    def _read(
        self, text: str, offered_key_type: int | None
    ) -> tuple[SdpMessage, MediaDescription, Terms]:
        try:
            session = parse_sdp(text)
        except ValueError:
            raise Rejected(488, "the SDP cannot be read") from None
        audio = [each for each in session.media if each.media == "audio" and 0 < each.port < 65536]
        plain = [each for each in audio if each.proto.upper() == "RTP/AVP"]
        if audio and not plain:
            raise Rejected(488, "only plain RTP is supported, not SRTP")
        for stream in plain:
            if terms := self._terms(session, stream, offered_key_type):
                return session, stream, terms
        raise Rejected(488, "no PCMU or PCMA audio")

    def _terms(
        self, session: SdpMessage, stream: MediaDescription, offered_key_type: int | None
    ) -> Terms | None:
        names = {
            codec.payload_type: codec.encoding_name
            for codec in stream.codecs
            if codec.clock_rate == 8000 and codec.channels in (None, 1)
            if 0 <= codec.payload_type < 128
        }
        formats = {n: _CODECS[name.upper()] for n, name in names.items() if name.upper() in _CODECS}
        connection = stream.connection or session.connection
        if not formats or connection is None:
            return None
        unchanged = (n for n, each in formats.items() if self.terms and each == self.terms.format)
        key_type = next((n for n, name in names.items() if name.lower() == _KEYS), None)
        stated = (name for name in (*stream.attributes, *session.attributes) if name in _DIRECTIONS)
        sends, listens = _DIRECTIONS[next(stated, "sendrecv")]
        host = _media_host(connection.address, self._peer_host)
        return Terms(
            destination=(host, stream.port),
            source_hosts=frozenset({host, self._peer_host}),
            audio_type=next(unchanged, next(iter(formats))),
            formats=_STATIC_TYPES | formats,
            key_type=key_type,
            key_types=frozenset(n for n in (key_type, offered_key_type) if n is not None),
            peer_sends=sends,
            peer_listens=listens and connection.address != "0.0.0.0",  # hold, as in RFC 2543
        )

    def _describe(self, direction: str) -> bytes:
        names = {number: _NAMES[each] for number, each in self._formats.items()}
        attributes: dict[str, list[str]] = {"rtpmap": [], "ptime": ["20"], direction: []}
        if self._key_type is not None:
            names[self._key_type] = _KEYS
            attributes["fmtp"] = [f"{self._key_type} 0-15"]
        attributes["rtpmap"] = [f"{number} {name}/8000" for number, name in names.items()]
        ours = MediaDescription(
            "audio", self._port, formats=[*map(str, names)], attributes=attributes
        )
        media = [stream or ours for stream in self._streams]
        if media != self._described:
            self._version, self._described = self._version + 1, media
        family = "IP6" if ":" in self._address else "IP4"
        session = SdpMessage(
            origin=Origin("-", self._session_id, str(self._version), "IN", family, self._address),
            session_name="-",
            connection=ConnectionData("IN", family, self._address),
            media=media,
        )
        return serialize_sdp(session).encode()


def _media_host(stated: str, peer_host: str) -> str:
    """Where to send media: as stated, unless that cannot be the peer's, as behind NAT."""
    peer = ip_address(peer_host)
    try:
        address = ip_address(stated)
    except ValueError:
        return peer_host
    nearer_than_peer = (
        (address.is_loopback and not peer.is_loopback)
        or (peer.is_global and not address.is_global)
        or address.is_link_local
    )
    unusable = address.is_unspecified or address.is_multicast or address.version != peer.version
    return peer_host if nearer_than_peer or unusable else str(address)
