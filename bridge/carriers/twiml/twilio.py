"""Twilio: Programmable Voice with Media Streams."""

from collections.abc import Mapping
from typing import Any

from aiohttp import encode_basic_auth
from pydantic import Field

from bridge.carriers.base.carrier import Carrier, CarrierContext
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.twiml.dialect import TwimlDialect
from bridge.carriers.twiml.line import TwimlLine
from bridge.carriers.twiml.signature import verify
from bridge.carriers.webhook import markup
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import WebhookSettings
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call
from bridge.legs.line import Transfer
from bridge.settings import BaseUrl, Secret

CALL_IS_GONE = ("21220",)
_SHARED_KEY_DIGESTS = {"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"}


class TwilioSettings(WebhookSettings):
    auth_token: Secret
    account_sid: str | None = Field(None, pattern=r"^AC\w+$")
    shared_key: Secret | None = None
    signed_streams: bool = False
    api_url: BaseUrl = "https://api.twilio.com"

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return WebhookCarrier(name, self, context, TwilioDialect)

    def cannot(self, action: str) -> str | None:
        return self.needs("account_sid")


class TwilioDialect(TwimlDialect[TwilioSettings]):
    def is_authentic(self, webhook: Webhook) -> bool:
        return is_authentic(self.settings, webhook)

    def new_line(self, call: Call) -> SocketLine:
        return TwimlLine(call)

    def ended_apart(self, fields: Mapping[str, str], pending: PendingTransfer | None) -> bool:
        if bridged := fields.get("DialBridged"):
            return bridged == "false"
        return bool(pending and pending.transfer.confirm_key)  # the key would have settled it

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        return await self.update(call, {"Twiml": markup.document(self.dial_verb(call, transfer))})

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order = self.order(call, ring_s, detect_machine)
        return (await self._api().create(["Calls.json"], data=order)).get("sid")

    async def update(self, call: Call, change: dict[str, str], *, hangs_up: bool = False) -> bool:
        path = ["Calls", f"{call.facts.carrier_call_id}.json"]
        return await self._api().change("POST", path, hangs_up=hangs_up, data=change)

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
    return verify(key.get_secret_value(), webhook, signature, digest)
