"""The addresses of a carrier that posts a webhook and then opens a stream, and who may use them."""

import contextlib
from collections.abc import Sequence

import structlog
from aiohttp import web

from bridge.carriers.base.carrier import Carrier, CarrierContext
from bridge.carriers.base.peers import Unreachable, owner_in
from bridge.carriers.webhook.dialect import Dialect, WebhookSettings
from bridge.carriers.webhook.finder import CallFinder, key_of
from bridge.carriers.webhook.flow import CallFlow
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.line import Transfer, TransferOutcome
from bridge.wire.upgrade import is_upgrade

log = structlog.get_logger()


class WebhookCarrier[SettingsT: WebhookSettings](Carrier[SettingsT]):
    """Authenticates each request, and passes it with its call to the `CallFlow`.

    Every such carrier is this class with its vendor's `Dialect`.
    """

    def __init__(
        self,
        name: str,
        settings: SettingsT,
        context: CarrierContext,
        dialect: type[Dialect[SettingsT]],
    ) -> None:
        super().__init__(name, settings, context)
        self._dialect = dialect(self)
        self._flow = CallFlow(self._dialect, context.admission, context.take_backs)
        self._finder = CallFinder(self, self._dialect, self._flow, context.take_backs)

    def routes(self) -> Sequence[web.RouteDef]:
        webhooks = {"voice": self._voice, "event/{node}/{token}/{kind}": self._event}
        routes = [
            web.get(f"/{self.name}/stream/{{node}}/{{token}}", self._stream, allow_head=False),
            *(
                web.route(method, f"/{self.name}/{path}", handler)
                for path, handler in webhooks.items()
                for method in ("GET", "POST")
            ),
        ]
        if self._dialect.needs_event_url:
            routes.append(web.route("*", f"/{self.name}/event", self._application_event))
        return routes + self._dialect.routes()

    async def dial(self, call: Call, ring_s: float, detect_machine: bool) -> None:
        await self._flow.dial(call, ring_s, detect_machine)

    async def hang_up(self, call: Call) -> None:
        await self._flow.hang_up(call)

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        return await self._flow.transfer(call, transfer)

    async def _verified(self, request: web.Request, base: str = "") -> Webhook:
        base = base or self.urls.base
        body = await request.read()
        webhook = Webhook(request.method, base + request.raw_path, request.headers, body)
        if not self._dialect.is_authentic(webhook):
            hint = self._dialect.signature_hint
            token = request.match_info.get("token")
            path = request.rel_url.raw_path
            shown = base + (path.replace(token, "TOKEN") if token else path)
            log.warning(
                "signature refused",
                carrier=self.name,
                checked_url=shown + ("?..." if request.query_string else ""),  # it holds numbers
                hint=hint,
            )
            raise web.HTTPForbidden(text=f"The signature does not match; {hint}.")
        return webhook

    async def _voice(self, request: web.Request) -> web.StreamResponse:
        webhook = await self._verified(request)
        facts = self._dialect.new_facts(webhook)
        if not facts.carrier_call_id:
            raise web.HTTPBadRequest(text="The webhook names no call.")
        is_over = self._dialect.reports_end(webhook)
        if not self.admission.knows(self.name, facts.carrier_call_id):
            send = self.peers.find if is_over else self.peers.place
            if (answer := await send(request, key_of(facts))) is not None:
                return answer
        if is_over:
            return self._flow.on_call_over(facts.carrier_call_id)
        if webhook.method == "POST" and webhook.query and not facts.params:
            why = "this carrier does not sign the URL's query; use a call-start hook"
            log.warning("parameters ignored", carrier=self.name, why=why)
        facts.bounces_in_drain = "Callbridge-Retries" in request.headers
        try:
            call = await self.admission.admit(facts, self, self._dialect.expected_format)
        except Refused as refusal:
            if refusal.why == "draining" and facts.bounces_in_drain:
                raise web.HTTPServiceUnavailable from None  # the balancer will try another node
            return self._dialect.refuse(facts, refusal)
        return self._flow.on_call(call, webhook.fields)

    async def _event(self, request: web.Request) -> web.StreamResponse:
        return await self._finder.answer(request, await self._verified(request))

    async def _application_event(self, request: web.Request) -> web.Response:
        """There is nothing to read here: each call reports to a URL of its own."""
        await self._verified(request)
        return self._dialect.acknowledge()

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
        if self._dialect.signs_streams:
            await self._verified(request, self.urls.socket(""))
        if (owner := owner_in(request)) != self.peers.name:
            with contextlib.suppress(Unreachable):  # the carrier will ask again
                return await self.peers.pass_on(request, owner)
        call = self.admission.redeem(self.name, request.match_info["token"])
        if call is None:
            log.warning("stream refused", carrier=self.name, why="unknown, used or expired token")
            raise web.HTTPForbidden(text="The token is unknown, used or expired.")
        return await self._flow.on_stream(call).accept(request)
