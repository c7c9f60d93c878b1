"""How the simulated phone reaches a bridge: each subclass plays one carrier's part."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Protocol

import aiohttp

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.codecs import configured_format

LINKS = {
    "twilio": "bridge.testing.twiml:TwilioLink",
    "signalwire": "bridge.testing.twiml:SignalWireLink",
    "telnyx": "bridge.testing.telnyx:TelnyxLink",
    "plivo": "bridge.testing.plivo:PlivoLink",
    "vonage": "bridge.testing.vonage:VonageLink",
    "exotel": "bridge.testing.exotel:ExotelLink",
    "asterisk": "bridge.testing.asterisk:AsteriskLink",
    "audiosocket": "bridge.testing.audiosocket:AudioSocketLink",
}


class CallFailed(Exception):
    pass


@dataclass(frozen=True)
class Target:
    """The bridge to ring. Requests are signed for `public_url` and sent to `local_url`."""

    local_url: str
    public_url: str
    settings: Any  # the carrier's table in the bridge's config
    from_number: str
    to_number: str
    call_id: uuid.UUID = field(default_factory=uuid.uuid4)  # within the carrier's id for the call

    def local(self, url: str) -> str:
        """One of the bridge's public addresses, as it is reached from here."""
        return self.local_url + url.partition(":")[2].removeprefix(
            self.public_url.partition(":")[2]
        )


class Earpiece(Protocol):
    def play(self, audio: bytes) -> None: ...
    def mark(self, name: str) -> None: ...
    def flush(self) -> list[str]:
        """Returns the marks that were still waiting."""


class Connection(ABC):
    """One call, from the phone's side: `connect` once, then `listen` while the phone sends."""

    @property
    @abstractmethod
    def format(self) -> AudioFormat: ...

    @abstractmethod
    async def connect(self) -> None:
        """Raises `CallFailed` if the bridge does not take the call."""

    @abstractmethod
    async def listen(self) -> None:
        """Pass on what the bridge sends, until it closes the stream."""

    @abstractmethod
    async def send_audio(self, frame: bytes) -> None: ...

    @abstractmethod
    async def send_mark(self, name: str) -> None: ...

    @abstractmethod
    async def send_key(self, key: str) -> None: ...

    @abstractmethod
    async def hang_up(self) -> None: ...


class Link(Connection):
    """A connection to a running bridge, as one carrier makes it."""

    def __init__(self, target: Target, http: aiohttp.ClientSession, earpiece: Earpiece) -> None:
        self.target, self.http, self.earpiece = target, http, earpiece

    @cached_property
    def format(self) -> AudioFormat:
        return configured_format(self.target.settings)


def link_class(carrier: str) -> type[Link]:
    if carrier == "sip":
        raise CallFailed("the simulated phone does not speak SIP; use a softphone (docs/sip.md)")
    if carrier not in LINKS:
        raise CallFailed(f"the simulated phone can ring as {', '.join(LINKS)}, not as {carrier}")
    found: type[Link] = resolve_name(LINKS[carrier])
    return found
