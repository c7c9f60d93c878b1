"""Offers and answers (RFC 3264): one audio stream, with keypad events if the peer has them."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address

from aiosipua import ConnectionData, MediaDescription, Origin, SdpMessage, parse_sdp, serialize_sdp

from bridge.sip.codecs import CLOCK_HZ, Codec
from bridge.sip.message import Peer, Rejected
from bridge.sip.srtp import Crypto

_PLAIN, _SECURE = "RTP/AVP", "RTP/SAVP"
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
    codecs: dict[int, Codec]
    key_type: int | None
    key_types: frozenset[int]  # an answer may number keys differently from our offer
    peer_sends: bool
    peer_listens: bool
    peer_crypto: Crypto | None  # both are None for plain RTP
    our_crypto: Crypto | None = None

    @property
    def codec(self) -> Codec:
        return self.codecs[self.audio_type]


class Negotiation:
    """`answer` and `accept` raise `Rejected`, and then leave the terms as they were.

    Over TLS, or once there has been SRTP, plain RTP is refused unless `allows_plain_media`.
    """

    def __init__(
        self,
        address: str,
        port: int,
        peer: Peer,
        codecs: Sequence[Codec],
        *,
        allows_plain_media: bool = False,
    ) -> None:
        self._address, self._port, self._peer_host = address, port, peer.host
        self.terms: Terms | None = None
        self._usable = {codec.name: codec for codec in codecs}
        self._static_types = {codec.static_type: codec for codec in codecs}
        self._codecs: dict[int, Codec] = {}
        self._key_type: int | None = None
        self._allows_plain_media = allows_plain_media
        self._crypto = Crypto.generate() if peer.is_secure else None
        self._proto = _SECURE if peer.is_secure else _PLAIN
        self._streams: list[MediaDescription | None] = [None]  # None stands for the one we take
        self._session_id, self._version = str(secrets.randbits(31)), 0
        self._described: list[MediaDescription] = []

    def offer(self) -> bytes:
        """Offer every codec, the current one first, as a PBX may be connecting a new party."""
        self._codecs |= self._static_types
        if self._key_type is None and _USUAL_KEY_TYPE not in self._codecs:
            self._key_type = _USUAL_KEY_TYPE
        return self.unchanged_offer()

    def unchanged_offer(self) -> bytes:
        return self._describe("sendrecv")

    def give_up_srtp(self) -> bool:
        """Make the next offer plain. Returns False if it is so already, or may not be."""
        if not (self._crypto and self._allows_plain_media):
            return False
        self._crypto, self._proto = None, _PLAIN
        return True

    def answer(self, offer: str) -> bytes:
        session, stream, terms = self._read(offer, is_answer=False)
        self._crypto, self._proto = self._crypto_in_answer_to(terms), stream.proto.upper()
        self.terms, self._key_type = replace(terms, our_crypto=self._crypto), terms.key_type
        self._codecs = {terms.audio_type: terms.codec}
        self._streams = [
            None
            if each is stream
            else MediaDescription(each.media, 0, each.proto, each.formats[:1])
            for each in session.media
        ]
        return self._describe(_DIRECTION_NAMES[terms.peer_listens, terms.peer_sends])

    def accept(self, answer: str) -> None:
        terms = self._read(answer, is_answer=True)[2]
        if terms.peer_crypto is None:
            self.give_up_srtp()
        self.terms = replace(terms, our_crypto=self._crypto)

    def _crypto_in_answer_to(self, terms: Terms) -> Crypto | None:
        """Keep our key, unless the suite has changed or a new party has replaced the peer."""
        theirs, old = terms.peer_crypto, self.terms
        if theirs is None:
            return None
        is_new_party = old and old.peer_crypto != theirs and old.destination != terms.destination
        if self._crypto and self._crypto.suite == theirs.suite and not is_new_party:
            return self._crypto.tagged(theirs.tag)
        return Crypto.generate(theirs.tag, theirs.suite)

    def _read(self, text: str, *, is_answer: bool) -> tuple[SdpMessage, MediaDescription, Terms]:
        try:
            session = parse_sdp(text)
        except ValueError:
            raise Rejected(488, "the SDP cannot be read") from None
        audio = [each for each in session.media if each.media == "audio" and 0 < each.port < 65536]
        keyed = [(each, self._peer_crypto(each, is_answer)) for each in audio]
        usable = [pair for pair in keyed if pair[1]]
        may_be_plain = self._allows_plain_media or self._crypto is None
        if may_be_plain:
            usable += [(each, None) for each in audio if each.proto.upper() == _PLAIN]
        if audio and not usable:
            wanted = "SRTP with an SDES key of a known suite"
            if may_be_plain:
                wanted = f"plain RTP or {wanted}"
            raise Rejected(488, f"the audio must be {wanted}")
        for stream, crypto in usable:
            if terms := self._terms(session, stream, crypto, self._key_type if is_answer else None):
                return session, stream, terms
        raise Rejected(488, f"no {' or '.join(self._usable)} audio")

    def _peer_crypto(self, stream: MediaDescription, is_answer: bool) -> Crypto | None:
        """A key beside the plain profile is an offer of SRTP that may be declined."""
        if stream.proto.upper() in (_PLAIN, _SECURE):
            for crypto in map(Crypto.parse, stream.attributes.get("crypto", ())):
                was_offered = crypto and self._crypto and crypto.suite == self._crypto.suite
                if crypto and (was_offered or not is_answer):
                    return crypto
        return None

    def _terms(
        self,
        session: SdpMessage,
        stream: MediaDescription,
        crypto: Crypto | None,
        offered_key_type: int | None,
    ) -> Terms | None:
        names = {
            codec.payload_type: codec.encoding_name.upper()
            for codec in stream.codecs
            if codec.clock_rate == CLOCK_HZ and codec.channels in (None, 1)
            if 0 <= codec.payload_type < 128
        }
        codecs = {n: self._usable[name] for n, name in names.items() if name in self._usable}
        connection = stream.connection or session.connection
        if not codecs or connection is None:
            return None
        unchanged = (n for n, each in codecs.items() if self.terms and each == self.terms.codec)
        key_type = next((n for n, name in names.items() if name.lower() == _KEYS), None)
        stated = (name for name in (*stream.attributes, *session.attributes) if name in _DIRECTIONS)
        sends, listens = _DIRECTIONS[next(stated, "sendrecv")]
        host = _media_host(connection.address, self._peer_host)
        return Terms(
            destination=(host, stream.port),
            source_hosts=frozenset({host, self._peer_host}),
            audio_type=next(unchanged, next(iter(codecs))),
            codecs=self._static_types | codecs,
            key_type=key_type,
            key_types=frozenset(n for n in (key_type, offered_key_type) if n is not None),
            peer_sends=sends,
            peer_listens=listens and connection.address != "0.0.0.0",  # hold, as in RFC 2543
            peer_crypto=crypto,
        )

    def _describe(self, direction: str) -> bytes:
        names = {number: codec.name for number, codec in self._codecs.items()}
        attributes: dict[str, list[str]] = {"rtpmap": [], "ptime": ["20"], direction: []}
        if self._crypto:
            attributes["crypto"] = [self._crypto.attribute()]
        if self._key_type is not None:
            names[self._key_type] = _KEYS
            attributes["fmtp"] = [f"{self._key_type} 0-15"]
        attributes["rtpmap"] = [f"{number} {name}/{CLOCK_HZ}" for number, name in names.items()]
        ours = MediaDescription(
            "audio", self._port, self._proto, formats=[*map(str, names)], attributes=attributes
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
