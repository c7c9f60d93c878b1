"""Plivo's side of a call."""

import uuid
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

from msgspec.json import encode

from bridge.carriers.plivo.signature import sign
from bridge.testing.sides.base import Form, MarkupSide


class PlivoSide(MarkupSide):
    name, stream_key, sequence_key, sequence_type = "plivo", "streamId", "sequenceNumber", int
    media_template = (
        b'{"event":"media","sequenceNumber":%d,"media":{"track":"inbound","chunk":%d,'
        b'"timestamp":"%d","payload":"%b"},"extra_headers":"","streamId":"STREAM"}'
    )

    def form(self, status: str) -> Form:
        form = {"CallUUID": str(self.target.call_id), "CallStatus": status, "Direction": "inbound"}
        return form | {"From": self.target.from_number, "To": self.target.to_number}

    def signature(self, url: str, form: Form) -> dict[str, str]:
        token, nonce = self.target.settings.auth_token.get_secret_value(), uuid.uuid4().hex
        address, _, query = url.partition("?")
        signature = sign(token, address, parse_qsl(query), [*form.items()], nonce)
        return {"X-Plivo-Signature-V3": signature, "X-Plivo-Signature-V3-Nonce": nonce}

    def start(self) -> Sequence[bytes]:
        self.begin(str(uuid.uuid4()))
        encoding = self.element.attrib["contentType"].partition(";")[0]
        media_format = {"encoding": encoding, "sampleRate": self.format.rate_hz}
        start = {"callId": str(self.target.call_id), "streamId": self.stream_id}
        return [self.event("start", {**start, "mediaFormat": media_format})]

    def mark(self, name: str) -> bytes:
        return encode({"event": "playedStream", "streamId": self.stream_id, "name": name})

    def obey(self, command: dict[str, Any]) -> Sequence[bytes]:
        match command["event"]:
            case "checkpoint":
                self.earpiece.mark(command["name"])
                return ()
            case "clearAudio":
                self.earpiece.flush()
                return [encode({"event": "clearedAudio", "streamId": self.stream_id})]
        return super().obey(command)
