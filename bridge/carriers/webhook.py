"""The course of a call with any carrier that posts a webhook and then opens a stream."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar
from urllib.parse import parse_qsl, urlsplit

import structlog
from aiohttp import web

from bridge.audio.formats import MULAW, AudioFormat
from bridge.call.call import Call
from bridge.call.facts import CallFacts
from bridge.call.line import Refused
from bridge.carriers.carrier import Carrier, SettingsT
from bridge.carriers.socket_line import SocketLine
from bridge.wire.websocket import is_upgrade

_MAX_FIELDS = 500

log = structlog.get_logger()


@dataclass(frozen=True)
class Webhook:
    method: str
    url: str  # the public one, built from the config and never from Host
    headers: Mapping[str, str]
    body: bytes

    @cached_property
    def query(self) -> list[tuple[str, str]]:
        return _pairs(urlsplit(self.url).query)

    @cached_property
    def form(self) -> list[tuple[str, str]]:
        is_form = "x-www-form-urlencoded" in self.headers.get("Content-Type", "")
        return _pairs(self.body.decode(errors="replace")) if is_form else []

    @cached_property
    def fields(self) -> dict[str, str]:
        return dict(self.form if self.method == "POST" else self.query)

    @property
    def params(self) -> dict[str, str]:
        """What the user put in the webhook's URL. In a GET, the carrier's fields are there too."""
        return dict(self.query) if self.method == "POST" else {}


def _pairs(text: str) -> list[tuple[str, str]]:
    try:
        return parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise web.HTTPBadRequest(text=f"More than {_MAX_FIELDS} fields.") from None


class WebhookCarrier(Carrier[SettingsT]):
    expected_format: ClassVar[AudioFormat] = MULAW  # the model is opened before the stream says

    @abstractmethod
    def is_authentic(self, webhook: Webhook) -> bool: ...

    @abstractmethod
    def facts(self, webhook: Webhook) -> CallFacts: ...

    @abstractmethod
    def connect(self, call: Call) -> web.Response:
        """The answer that opens a stream to `stream_url(call)`."""

    @abstractmethod
    def refuse(self, refusal: Refused) -> web.Response: ...

    @abstractmethod
    def finish(self) -> web.Response:
        """The answer that hangs up."""

    @abstractmethod
    def on_event(self, call: Call, kind: str, webhook: Webhook) -> web.Response: ...

    @abstractmethod
    def new_line(self, call: Call) -> SocketLine: ...

    def on_late_event(self, kind: str) -> web.Response:
        """The call is over, or was another process's."""
        return self.finish()

    def stream_url(self, call: Call) -> str:
        return self.urls.stream(self.name, self.exchange.stream_token(call))

    def routes(self) -> Sequence[web.RouteDef]:
        webhooks = {"voice": self._on_voice, "event/{node}/{token}/{kind}": self._on_event}
        return [
            web.get(f"/{self.name}/stream/{{node}}/{{token}}", self._on_stream, allow_head=False),
            *(
                web.route(method, f"/{self.name}/{path}", handler)
                for path, handler in webhooks.items()
                for method in ("GET", "POST")
            ),
        ]

    async def _verified(self, request: web.Request) -> Webhook:
        url = self.urls.base + request.raw_path
        webhook = Webhook(request.method, url, request.headers, await request.read())
        if not self.is_authentic(webhook):
            token = request.match_info.get("token")
            path = request.rel_url.raw_path
            shown = self.urls.base + (path.replace(token, "TOKEN") if token else path)
            log.warning(
                "signature refused",
                carrier=self.name,
                checked_url=shown + ("?..." if request.query_string else ""),  # it holds numbers
                hint="this must be the URL that the carrier calls; see server.public_url",
            )
            raise web.HTTPForbidden(text="The signature does not match.")
        return webhook

    async def _on_voice(self, request: web.Request) -> web.Response:
        facts = self.facts(await self._verified(request))
        if not facts.carrier_call_id:
            raise web.HTTPBadRequest(text="The webhook names no call.")
        try:
            call = await self.exchange.admit(facts, self, self.expected_format)
        except Refused as refusal:
            if refusal.why == "draining" and "Callbridge-Retries" in request.headers:
                raise web.HTTPServiceUnavailable from None  # the balancer will try another node
            return self.refuse(refusal)
        if not call.awaits_line:  # a replay must not win a second stream, nor end the first
            raise web.HTTPConflict(text="This call has its stream already.")
        return self.connect(call)

    async def _on_event(self, request: web.Request) -> web.Response:
        webhook, kind = await self._verified(request), request.match_info["kind"]
        call = self.exchange.find(self.name, request.match_info["token"])
        return self.on_event(call, kind, webhook) if call else self.on_late_event(kind)

    async def _on_stream(self, request: web.Request) -> web.Response:
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
        call = self.exchange.redeem(self.name, request.match_info["token"])
        if call is None:
            log.warning("stream refused", carrier=self.name, why="unknown, used or expired token")
            raise web.HTTPForbidden(text="The token is unknown, used or expired.")
        return await self.new_line(call).accept(request)
