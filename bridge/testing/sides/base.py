"""What the carriers that stream over a WebSocket have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlencode
from xml.etree import ElementTree

import aiohttp
from msgspec.json import encode
from pybase64 import b64decode, b64encode

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.codecs import configured_format
from bridge.testing.link import Earpiece, Target

Form = dict[str, str]


class Request(NamedTuple):
    url: str  # the public one
    headers: Mapping[str, str]
    body: bytes = b""


class Side(ABC):
    """One carrier's side of one call. It makes requests and messages, and its user sends them.

    Post the `webhook`, if there is one, open the `stream` that its answer names, and send `start`.
    When the bridge closes the stream, post `after_stream`, whose answer may name another.
    """

    has_binary_audio: ClassVar[bool] = True  # all other messages are text

    def __init__(self, target: Target, earpiece: Earpiece) -> None:
        self.target, self.earpiece = target, earpiece

    @cached_property
    def format(self) -> AudioFormat:
        return configured_format(self.target.settings)

    def webhook(self) -> Request | None:
        return None

    @abstractmethod
    def stream(self, answer: str) -> Request | None:
        """None if the answer has no stream."""

    def after_stream(self) -> Request | None:
        return None

    @abstractmethod
    def start(self) -> Sequence[bytes]: ...

    def audio(self, frame: bytes) -> bytes:
        return frame

    @abstractmethod
    def mark(self, name: str) -> bytes: ...

    @abstractmethod
    def key(self, key: str) -> bytes: ...

    def stop(self) -> Sequence[bytes]:
        """What precedes the closing of the socket, when the caller hangs up."""
        return ()

    @abstractmethod
    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        """Pass a text message of the bridge's on to the earpiece. Returns the replies."""

    def login(self) -> dict[str, str]:
        username, password = self.target.settings.username, self.target.settings.password
        return {"Authorization": aiohttp.encode_basic_auth(username, password.get_secret_value())}


class JsonSide(Side):
    """Twilio's events, which other carriers vary."""

    has_binary_audio = False
    stream_key: ClassVar[str]
    sequence_key: ClassVar[str]
    sequence_type: ClassVar[type[str | int]] = str
    media_template: ClassVar[bytes]  # since the benchmark sends 50,000 of these a second

    def begin(self, stream_id: str) -> None:
        self.stream_id, self._sequence, self._chunks = stream_id, 0, 0
        self._media = self.media_template.replace(b"STREAM", stream_id.encode())

    def event(self, kind: str, body: Mapping[str, Any]) -> bytes:
        self._sequence += 1
        head = {"event": kind, self.sequence_key: self.sequence_type(self._sequence)}
        return encode(head | {self.stream_key: self.stream_id, kind: body})

    def audio(self, frame: bytes) -> bytes:
        self._sequence += 1
        self._chunks += 1
        return self._media % (self._sequence, self._chunks, self._chunks * 20, b64encode(frame))

    def mark(self, name: str) -> bytes:
        return self.event("mark", {"name": name})

    def key(self, key: str) -> bytes:
        return self.event("dtmf", {"digit": key})

    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        match command.get("event"):
            case "media" | "playAudio":
                self.earpiece.play(b64decode(command["media"]["payload"]))
            case "mark":
                self.earpiece.mark(command["mark"]["name"])
            case "clear":
                return [self.mark(name) for name in self.earpiece.flush()]
        return ()


class MarkupSide(JsonSide):
    """A carrier that posts signed forms, and is answered with XML: a stream, then a redirect."""

    name: ClassVar[str]
    element = ElementTree.Element("Stream")  # that of the latest answer
    _redirect_url: str | None = None

    @abstractmethod
    def form(self, status: str) -> Form: ...

    @abstractmethod
    def signature(self, url: str, form: Form) -> dict[str, str]:
        """As headers."""

    def webhook(self) -> Request:
        return self._post(f"{self.target.public_url}/{self.name}/voice", "ringing")

    def stream(self, answer: str) -> Request | None:
        document = ElementTree.fromstring(answer.strip())
        self._redirect_url = document.findtext("Redirect")
        if (element := document.find(".//Stream")) is None:
            return None
        self.element, url = element, element.get("url") or element.text or ""
        return Request(url, self.signature(url, {}))

    def after_stream(self) -> Request | None:
        return self._post(self._redirect_url, "in-progress") if self._redirect_url else None

    def _post(self, url: str, status: str) -> Request:
        form, headers = self.form(status), {"Content-Type": "application/x-www-form-urlencoded"}
        return Request(url, headers | self.signature(url, form), urlencode(form).encode())
