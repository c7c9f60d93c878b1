"""How the simulated phone reaches a bridge."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp

from bridge.audio.formats import AudioFormat

TURNED_AWAY = "the bridge turned the call away; its log says why"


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

    @property
    def host_of_own_port(self) -> str:
        """For a line that listens on a port of its own."""
        if self.settings.host in ("0.0.0.0", "::", "127.0.0.1"):  # wherever the HTTP port is
            return urlsplit(self.local_url).hostname or ""
        return str(self.settings.host)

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

    format: AudioFormat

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
