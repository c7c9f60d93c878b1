"""The addresses of a carrier that posts a webhook and then opens a stream, and who may use them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import structlog
from aiohttp import web

from bridge.audio.formats import AudioFormat
from bridge.carriers.carrier import Carrier, SettingsT
from bridge.carriers.codecs import format_asked_for
from bridge.carriers.socket_line import SocketLine
from bridge.carriers.webhook import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts
from bridge.wire.upgrade import is_upgrade

log = structlog.get_logger()


class WebhookRoutes(Carrier[SettingsT]):
    """Checks each request and finds its call. `WebhookCarrier` decides what becomes of that."""

    signature_hint: ClassVar[str] = "server.public_url must be the address that the carrier calls"

    @property
    def expected_format(self) -> AudioFormat:
        """What we ask for. The model is opened before the stream says what it really is."""
        return format_asked_for(self.settings)

    @property
    def signs_streams(self) -> bool:
        """Whether a stream needs a signature besides its single-use token."""
        return getattr(self.settings, "signed_streams", False)

    @abstractmethod
    def is_authentic(self, webhook: Webhook) -> bool: ...

    @abstractmethod
    def facts(self, webhook: Webhook) -> CallFacts:
        """Only from what the signature covers."""

    @abstractmethod
    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response: ...

    @abstractmethod
    def on_call(self, call: Call) -> web.Response: ...

    @abstractmethod
    def on_callback(self, call: Call, kind: str, fields: Mapping[str, str]) -> web.Response: ...

    @abstractmethod
    def on_late_callback(self, kind: str) -> web.Response: ...

    @abstractmethod
    def on_stream(self, call: Call) -> SocketLine: ...

    def routes(self) -> Sequence[web.RouteDef]:
        webhooks = {"voice": self._voice, "event/{node}/{token}/{kind}": self._event}
        return [
            web.get(f"/{self.name}/stream/{{node}}/{{token}}", self._stream, allow_head=False),
            *(
                web.route(method, f"/{self.name}/{path}", handler)
                for path, handler in webhooks.items()
                for method in ("GET", "POST")
            ),
        ]

    def stream_url(self, call: Call) -> str:
        return self.urls.stream(self.name, self.admission.stream_token(call))

    async def verified(self, request: web.Request, base: str = "") -> Webhook:
        base = base or self.urls.base
        body = await request.read()
        webhook = Webhook(request.method, base + request.raw_path, request.headers, body)
        if not self.is_authentic(webhook):
            token = request.match_info.get("token")
            path = request.rel_url.raw_path
            shown = base + (path.replace(token, "TOKEN") if token else path)
            log.warning(
                "signature refused",
                carrier=self.name,
                checked_url=shown + ("?..." if request.query_string else ""),  # it holds numbers
                hint=self.signature_hint,
            )
            raise web.HTTPForbidden(text=f"The signature does not match; {self.signature_hint}.")
        return webhook

    async def _voice(self, request: web.Request) -> web.Response:
        webhook = await self.verified(request)
        facts = self.facts(webhook)
        if not facts.carrier_call_id:
            raise web.HTTPBadRequest(text="The webhook names no call.")
        if webhook.method == "POST" and webhook.query and not facts.params:
            why = "this carrier does not sign the URL's query; use a call-start hook"
            log.warning("parameters ignored", carrier=self.name, why=why)
        try:
            return self.on_call(await self.admission.admit(facts, self, self.expected_format))
        except Refused as refusal:
            if refusal.why == "draining" and "Callbridge-Retries" in request.headers:
                raise web.HTTPServiceUnavailable from None  # the balancer will try another node
            return self.refuse(facts, refusal)

    async def _event(self, request: web.Request) -> web.Response:
        webhook, kind = await self.verified(request), request.match_info["kind"]
        if call := self.admission.find(self.name, request.match_info["token"]):
            return self.on_callback(call, kind, webhook.fields)
        return self.on_late_callback(kind)

    async def _stream(self, request: web.Request) -> web.Response:
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
        if self.signs_streams:
            await self.verified(request, self.urls.socket(""))
        call = self.admission.redeem(self.name, request.match_info["token"])
        if call is None:
            log.warning("stream refused", carrier=self.name, why="unknown, used or expired token")
            raise web.HTTPForbidden(text="The token is unknown, used or expired.")
        return await self.on_stream(call).accept(request)
