"""SignalWire: cXML streams and the Compatibility API."""

import hmac
from typing import Any, Literal

from aiohttp import encode_basic_auth

from bridge.carriers.base.carrier import AccountId, Carrier, CarrierContext
from bridge.carriers.base.rest import RestApi
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.twiml.dialect import TwimlDialect
from bridge.carriers.twiml.line import TwimlLine
from bridge.carriers.twiml.signature import verify
from bridge.carriers.twiml.twilio import CALL_IS_GONE
from bridge.carriers.webhook.carrier import WebhookCarrier
from bridge.carriers.webhook.dialect import WebhookSettings
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call
from bridge.legs.line import Transfer
from bridge.settings import BaseUrl, Secret


class SignalWireSettings(WebhookSettings):
    signing_key: Secret
    project_id: AccountId | None = None
    api_token: Secret | None = None
    api_url: BaseUrl | None = None  # each space has its own
    codec: Literal["pcmu", "l16/16000", "l16/24000"] = "pcmu"

    def cannot(self, action: str) -> str | None:
        return self.needs("project_id", "api_token", "api_url")

    def build(self, name: str, context: CarrierContext) -> Carrier[Any]:
        return WebhookCarrier(name, self, context, SignalWireDialect)


class SignalWireDialect(TwimlDialect[SignalWireSettings]):
    def stream_attributes(self) -> dict[str, str]:
        audio = self.expected_format
        return {"codec": f"{'PCMU' if audio.is_g711 else 'L16'}@{audio.rate_hz}h"}

    def is_authentic(self, webhook: Webhook) -> bool:
        return is_authentic(self.settings, webhook)

    def new_line(self, call: Call) -> SocketLine:
        # Its docs do not promise that the stream's callSid is the webhook's. The token is enough.
        return TwimlLine(call, sends_digits=True, checks_call_sid=False)

    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        return await self.update(call, {"Url": self.urls.event(call, "forward"), "Method": "POST"})

    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        order = self.order(call, ring_s, detect_machine)
        return (await self._api().create([], data=order)).get("sid")

    async def update(self, call: Call, change: dict[str, str], *, hangs_up: bool = False) -> bool:
        path = [call.facts.carrier_call_id]
        return await self._api().change("POST", path, hangs_up=hangs_up, data=change)

    def _api(self) -> RestApi:
        self.require("control calls")
        project, token = self.settings.project_id, self.settings.api_token
        assert project and token
        url = f"{self.settings.api_url}/api/laml/2010-04-01/Accounts/{project}/Calls"
        login = encode_basic_auth(project, token.get_secret_value())
        return RestApi(self.http, url, login, CALL_IS_GONE)


def is_authentic(settings: SignalWireSettings, webhook: Webhook) -> bool:
    key, headers = settings.signing_key.get_secret_value(), webhook.headers
    signature = headers.get("X-SignalWire-Signature") or headers.get("X-Twilio-Signature", "")
    if not webhook.json:
        return verify(key, webhook, signature)
    sha256 = headers.get("X-SignalWire-Sha256-Signature")
    signed = webhook.url.encode(errors="replace") + webhook.body
    expected = hmac.digest(key.encode(), signed, "sha256" if sha256 else "sha1").hex()
    given = (sha256 or signature).encode(errors="replace")
    return hmac.compare_digest(expected.encode(), given) or verify(key, webhook, signature)
