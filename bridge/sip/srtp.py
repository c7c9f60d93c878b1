"""SRTP (RFC 3711), with keys that travel in the SDP (RFC 4568)."""

import re
import secrets
from base64 import b64decode, b64encode
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pylibsrtp import SRTP_MAX_TRAILER_LEN, Policy, Session
from pylibsrtp._binding import ffi, lib

_SUITES = {  # the library's profile, and the bytes of key and salt
    "AES_CM_128_HMAC_SHA1_80": (Policy.SRTP_PROFILE_AES128_CM_SHA1_80, 30),
    "AES_CM_128_HMAC_SHA1_32": (Policy.SRTP_PROFILE_AES128_CM_SHA1_32, 30),
    "AEAD_AES_128_GCM": (Policy.SRTP_PROFILE_AEAD_AES_128_GCM, 28),
    "AEAD_AES_256_GCM": (Policy.SRTP_PROFILE_AEAD_AES_256_GCM, 44),
}
_MANDATORY_SUITE = "AES_CM_128_HMAC_SHA1_80"
# One key, with no MKI, and no parameter that turns encryption or authentication off.
_ATTRIBUTE = re.compile(
    r"([0-9]{1,9}) +(\w+) +inline:([A-Za-z0-9+/]+)=*(?:\|(?:2\^)?[0-9]+)?(?: +(?:WSH=|-)\S+)*"
)
_MAX_STREAMS = 64
_MAX_PACKET_BYTES = 1500


@dataclass(frozen=True)
class Crypto:
    """One `a=crypto` line: the key with which its writer encrypts."""

    tag: str
    suite: str
    key: bytes = field(repr=False)

    @classmethod
    def generate(cls, tag: str = "1", suite: str = _MANDATORY_SUITE) -> Self:
        return cls(tag, suite, secrets.token_bytes(_SUITES[suite][1]))

    @classmethod
    def parse(cls, attribute: str) -> Self | None:
        """None if we cannot use it."""
        found = _ATTRIBUTE.fullmatch(attribute.strip())
        if not found or found[2] not in _SUITES or len(found[3]) % 4 == 1:
            return None
        key = b64decode(found[3] + "==")
        return cls(found[1], found[2], key) if len(key) == _SUITES[found[2]][1] else None

    def tagged(self, tag: str) -> Self:
        return replace(self, tag=tag)

    def attribute(self) -> str:
        return f"{self.tag} {self.suite} inline:{b64encode(self.key).decode()}"


class _Cipher:
    """One direction of one key.

    It calls libsrtp itself: the lock and allocations of `Session.protect` add half to its cost.
    """

    __slots__ = ("_buffer", "_context", "_session", "_size", "_view", "key")

    def __init__(self, crypto: Crypto, ssrc_type: int) -> None:
        self.key = crypto.key
        self._session = Session(Policy(self.key, ssrc_type, srtp_profile=_SUITES[crypto.suite][0]))
        self._context = self._session._srtp[0]
        self._buffer: Any = ffi.new("char[]", _MAX_PACKET_BYTES + SRTP_MAX_TRAILER_LEN)
        self._view = memoryview(ffi.buffer(self._buffer))
        self._size: Any = ffi.new("int *")


class Encrypter(_Cipher):
    __slots__ = ()

    def __init__(self, crypto: Crypto) -> None:
        super().__init__(crypto, Policy.SSRC_ANY_OUTBOUND)

    def encrypt(self, packet: bytes) -> bytes:
        view, size = self._view, self._size
        size[0] = length = len(packet)
        view[:length] = packet
        if length > _MAX_PACKET_BYTES or lib.srtp_protect(self._context, self._buffer, size):
            raise ValueError("the packet cannot be encrypted")
        return view[: size[0]].tobytes()


class Decrypter(_Cipher):
    __slots__ = ("_ssrcs",)

    def __init__(self, crypto: Crypto) -> None:
        super().__init__(crypto, Policy.SSRC_ANY_INBOUND)
        self._ssrcs: deque[bytes] = deque()  # the library keeps state for each, without a bound

    def decrypt(self, packet: bytes) -> bytes | None:
        """None for a packet that is forged, damaged or repeated."""
        view, size = self._view, self._size
        size[0] = length = len(packet)
        if length > _MAX_PACKET_BYTES:
            return None
        view[:length] = packet
        if lib.srtp_unprotect(self._context, self._buffer, size):
            return None
        if packet[8:12] not in self._ssrcs:
            self._ssrcs.appendleft(packet[8:12])
            if len(self._ssrcs) > _MAX_STREAMS:
                self._session.remove_stream(int.from_bytes(self._ssrcs.pop()))
        return view[: size[0]].tobytes()
