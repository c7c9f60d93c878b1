"""Twilio: Programmable Voice with Media Streams."""

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from aiohttp import encode_basic_auth
from pydantic import Field

from bridge.carriers import markup, twilio_signature
from bridge.carriers.carrier import Carrier, CarrierSettings, Surroundings
from bridge.carriers.rest import RestApi
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.twiml import TwimlCarrier, TwimlLine
from bridge.carriers.webhook import Webhook
from bridge.legs.call import Call
from bridge.legs.line import Transfer
from bridge.settings import BaseUrl, Secret

CALL_IS_GONE = ("20404", "21220")
_SHARED_KEY_DIGESTS = {"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"}


class TwilioSettings(CarrierSettings):
    auth_token: Secret
    account_sid: str | None = Field(None, pattern=r"^AC\w+$")
    shared_key: Secret | None = None
    signed_streams: bool = False
    api_url: BaseUrl = "https://api.twilio.com"

    def build(self, name: str, surroundings: Surroundings) -> Carrier[Any]:
        return Twilio(name, self, surroundings)

    def cannot(self, action: str) -> str | None:
        return self.needs("account_sid")


class Twilio(TwimlCarrier[TwilioSettings]):
    def is_authentic(self, webhook: Webhook) -> bool:
        return is_authentic(self.settings, webhook)

    def new_line(self, call: Call) -> SocketLine:
        return TwimlLine(call)

    def after_stream(self, call: Call) -> Element:
        # A transfer replaces the whole document, so this cannot end a transferred call.
        return markup.verb("Hangup")

    def hung_up_in_summary(self, call: Call, fields: Mapping[str, str]) -> bool:
        return fields.get("DialBridged") == "false"

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        return await self.update(call, {"Twiml": markup.document(self.dial_verb(call, transfer))})

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order = self.order(call, ring_s, detect_machine)
        return (await self._api().create(["Calls.json"], data=order)).get("sid")

    async def update(self, call: Call, change: dict[str, str], *, repeatable: bool = False) -> bool:
        path = ["Calls", f"{call.facts.carrier_call_id}.json"]
        return await self._api().change("POST", path, repeatable=repeatable, data=change)

    def _api(self) -> RestApi:
        self.require("control calls")
        account, token = str(self.settings.account_sid), self.settings.auth_token.get_secret_value()
        url = f"{self.settings.api_url}/2010-04-01/Accounts/{account}"
        return RestApi(self.http, url, encode_basic_auth(account, token), CALL_IS_GONE)


def is_authentic(settings: TwilioSettings, webhook: Webhook) -> bool:
    key, digest = settings.auth_token, "sha1"
    if shared := webhook.headers.get("X-Twilio-Webhooks-Signature-Settings"):
        algorithm = dict(part.strip().partition("=")[::2] for part in shared.split(","))
        if settings.shared_key is None or algorithm.get("algorithm") not in _SHARED_KEY_DIGESTS:
            return False
        key, digest = settings.shared_key, _SHARED_KEY_DIGESTS[algorithm["algorithm"]]
    signature = webhook.headers.get("X-Twilio-Signature", "")
    return twilio_signature.verify(key.get_secret_value(), webhook, signature, digest)
