"""Telnyx's settings, TeXML and REST API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal
from xml.etree.ElementTree import Element

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import PlainValidator, SecretStr, field_validator

from bridge.carriers.base.carrier import AccountId, Carrier, CarrierContext, PublicUrls
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.telnyx import signature
from bridge.carriers.telnyx.line import TelnyxLine
from bridge.carriers.twiml.dialect import TwimlDialect
from bridge.carriers.webhook import markup
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import WebhookSettings
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call
from bridge.legs.facts import CallFacts
from bridge.legs.line import Transfer
from bridge.settings import BaseUrl, Secret

_CALL_IS_GONE = ("90018",)


class TelnyxSettings(WebhookSettings):
    public_key: Annotated[Ed25519PublicKey, PlainValidator(signature.read_public_key)]
    api_key: Secret | None = None
    account_sid: AccountId | None = None
    application_sid: AccountId | None = None
    test_call_secret: Secret | None = None
    codec: Literal["pcmu", "pcma", "l16/16000"] = "pcmu"
    l16_byte_order: Literal["big", "little"] = "big"  # RTP's; Telnyx does not say
    api_url: BaseUrl = "https://api.telnyx.com"

    @field_validator("test_call_secret")
    @classmethod
    def _long_enough(cls, secret: SecretStr) -> SecretStr:
        if len(secret) < 16:
            raise ValueError("lets its holder ring the bridge; use 16 or more random characters")
        return secret

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return WebhookCarrier(name, self, context, TelnyxDialect)

    def how_to_connect(self, name: str, urls: PublicUrls) -> str:
        return f"point a TeXML application's voice webhook (POST, not GET) at {urls.voice(name)}"

    def cannot(self, action: str) -> str | None:
        if action == "dial":
            return self.needs("api_key", "account_sid", "application_sid")
        return self.needs("api_key")


class TelnyxDialect(TwimlDialect[TelnyxSettings]):
    signature_hint = "check public_key and the clock, and set the application's method to POST"
    detection_timeout_units_per_s = 1000
    _webhooks_account = ""  # the public key is one account's, so all its webhooks name the same

    def is_authentic(self, webhook: Webhook) -> bool:
        keys = [self.settings.public_key]
        if secret := self.settings.test_call_secret:
            keys.append(signature.test_call_key(secret).public_key())
        return signature.verify(keys, webhook)

    def facts(self, webhook: Webhook) -> CallFacts:
        return replace(super().facts(webhook), params={})  # the URL is not signed

    def note_fields(self, call: Call, fields: Mapping[str, str]) -> None:
        self._webhooks_account = fields.get("AccountSid") or self._webhooks_account

    def verification(self, fields: Mapping[str, str]) -> str | None:
        if not (validated := fields.get("ShakenStirValidated")):
            return None
        if (level := fields.get("ShakenStirAttestation")) not in ("A", "B", "C"):
            return "No-TN-Validation"
        return f"TN-Validation-{'Passed' if validated.lower() == 'true' else 'Failed'}-{level}"

    def say_verb(self, text: str, language: str | None) -> Element:
        # Its default voice ignores the language.
        return markup.verb("Say", text, language=language, voice=language and "alice")

    def summary_verb(self, say: Element) -> Element:
        # Its reference allows only Gather and Hangup in this document, and Say inside Gather.
        return markup.verb("Gather", say, numDigits="1", timeout="1")

    def stream_attributes(self) -> dict[str, str]:
        codec = self.settings.codec.partition("/")[0].upper()
        return {
            "bidirectionalMode": "rtp",
            "codec": codec,
            "bidirectionalCodec": codec,
            "bidirectionalSamplingRate": str(self.expected_format.rate_hz),
            "enableReconnect": "false",  # or closing the socket would not end the stream
        }

    def new_line(self, call: Call) -> SocketLine:
        api = self._api() if self.settings.api_key else None
        return TelnyxLine(call, self.expected_format, self.settings.l16_byte_order == "big", api)

    async def end_leg(self, call: Call) -> None:
        if self._account:
            await super().end_leg(call)

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        return await self.update(call, {"Texml": markup.document(self.dial_verb(call, transfer))})

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order = self.order(call, ring_s, detect_machine) | {
            "ApplicationSid": self.settings.application_sid,
            "UrlMethod": "POST",
            "StatusCallbackMethod": "POST",
            # The call's id and the machine verdict come with these.
            "StatusCallbackEvent": "initiated answered completed",
        }
        answer = await self._api().create(self._calls, json=order)
        return answer.get("sid") or answer.get("call_sid")

    @property
    def _account(self) -> str:
        return self.settings.account_sid or self._webhooks_account

    @property
    def _calls(self) -> list[str]:
        return ["texml", "Accounts", self._account, "Calls"]

    async def update(self, call: Call, change: dict[str, str], *, hangs_up: bool = False) -> bool:
        path = [*self._calls, call.facts.carrier_call_id]
        return await self._api().change("POST", path, hangs_up=hangs_up, json=change)

    def _api(self) -> RestApi:
        self.require("control calls")
        assert self.settings.api_key
        login = f"Bearer {self.settings.api_key.get_secret_value()}"
        return RestApi(self.http, f"{self.settings.api_url}/v2", login, _CALL_IS_GONE)
