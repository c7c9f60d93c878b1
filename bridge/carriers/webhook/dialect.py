"""What differs between the carriers that post a webhook and then open a stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, ClassVar
from urllib.parse import urlencode

from aiohttp import web

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.addresses import e164_in, is_sip
from bridge.carriers.base.carrier import Carrier, CarrierSettings
from bridge.carriers.base.codecs import configured_format
from bridge.carriers.base.socket_line import SocketLine
from bridge.carriers.base.transfer import PendingTransfer
from bridge.carriers.webhook import markup
from bridge.carriers.webhook.callbacks import ENDINGS, INSTRUCTION_KINDS, CallbackReport
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts
from bridge.legs.line import ControlError, Transfer
from bridge.settings import PhoneNumber, shaped

DETECTION_S = 4  # how long the greeting waits for a machine verdict that comes as its own callback

OwnNumber = Annotated[
    PhoneNumber, shaped(r"\+[0-9]+", "must be a number of yours, with + and the country code")
]


class WebhookSettings(CarrierSettings):
    caller_id: OwnNumber | None = None  # shown instead of the dialled number; see `own_number`


class Dialect[SettingsT: WebhookSettings](ABC):
    """One vendor's signature, fields, markup and REST requests.

    It only translates: `CallFlow` decides what happens when. The defaults follow Twilio.
    """

    signature_hint: ClassVar[str] = "server.public_url must be the address that the carrier calls"
    acknowledge_status: ClassVar[int] = 204
    instruction_kinds: ClassVar[tuple[str, ...]] = INSTRUCTION_KINDS  # these ask what to do
    needs_event_url: ClassVar[bool] = False  # one for the application, besides each call's own

    def __init__(self, carrier: Carrier[SettingsT]) -> None:
        self._carrier = carrier
        self.name, self.urls, self.http = carrier.name, carrier.urls, carrier.http

    @property
    def settings(self) -> SettingsT:
        return self._carrier.settings

    @property
    def expected_format(self) -> AudioFormat:
        """What we ask for. The model is opened before the stream says what it really is."""
        return configured_format(self.settings)

    @property
    def signs_streams(self) -> bool:
        """Whether a stream needs a signature besides its single-use token."""
        return getattr(self.settings, "signed_streams", False)

    def stream_url(self, call: Call) -> str:
        return self.urls.stream(self.name, call.ticket.stream_token)

    def require(self, action: str) -> None:
        if reason := self.settings.cannot(action):
            raise ControlError(f"carriers.{self.name} cannot {action}: {reason}")

    def routes(self) -> list[web.RouteDef]:
        """Addresses that only this vendor needs. They are not authenticated."""
        return []

    # Caller ID.

    def own_number(self, facts: CallFacts) -> str | None:
        """A number that the account may show."""
        if facts.outbound:
            return e164_in(facts.from_number) or self.settings.caller_id
        return self.settings.caller_id or e164_in(facts.to_number)

    def can_show_caller(self, facts: CallFacts, to: str) -> bool:
        caller = facts.from_number
        return is_sip(to) if is_sip(caller) else e164_in(caller) is not None

    def caller_id(self, facts: CallFacts, to: str, configured: str | None = None) -> str | None:
        """What a destination is to see. With None, the carrier passes the caller's on."""
        shows_caller = not facts.outbound and self.can_show_caller(facts, to)
        return configured or (None if shows_caller else self.own_number(facts))

    # Reading its requests.

    @abstractmethod
    def is_authentic(self, webhook: Webhook) -> bool: ...

    @abstractmethod
    def facts(self, webhook: Webhook) -> CallFacts:
        """The facts of a new call, taken only from what the signature covers."""

    def new_facts(self, webhook: Webhook) -> CallFacts:
        """`facts`, with what is the same for every vendor."""
        facts = self.facts(webhook)
        facts.asks_again, facts.query = True, urlencode(facts.params)
        return facts

    def reports_end(self, webhook: Webhook) -> bool:
        """Whether a request to the voice URL is about a call that is over, and not a new one."""
        return webhook.fields.get("CallStatus") in ENDINGS

    def reports_start(self, fields: Mapping[str, str]) -> bool:
        """Whether a `stream` callback only says that its stream has begun."""
        return fields.get("StreamEvent") == "stream-started"

    @abstractmethod
    def reports_stop(self, fields: Mapping[str, str]) -> bool:
        """Whether a `stream` callback says that its stream is over."""

    def is_inbound(self, webhook: Webhook) -> bool:
        """Whether a callback says that somebody who rang us is still on the line."""
        is_outbound = webhook.fields.get("Direction", "").startswith("outbound")
        return not (is_outbound or self.reports_end(webhook))

    def asks_what_to_do(self, kind: str, fields: Mapping[str, str]) -> bool:
        """Whether the caller has no stream, and waits for the answer to this callback."""
        return kind in self.instruction_kinds

    def note_fields(self, call: Call, fields: Mapping[str, str]) -> None:  # noqa: B027
        """Keep what its REST requests need from any of a call's webhooks."""

    @abstractmethod
    def read_callback(
        self, call: Call, kind: str, fields: Mapping[str, str], pending: PendingTransfer | None
    ) -> CallbackReport:
        """`pending` is the call's transfer, if one is in progress."""

    @abstractmethod
    def new_line(self, call: Call) -> SocketLine: ...

    # Answering them.

    @abstractmethod
    def connect(self, call: Call) -> web.Response:
        """The answer that opens a stream to `stream_url(call)`."""

    @abstractmethod
    def refuse(self, facts: CallFacts, refusal: Refused) -> web.Response:
        """The answer that gives a busy signal, or forwards to the overflow number."""

    @abstractmethod
    def forward(self, call: Call, transfer: Transfer) -> web.Response:
        """The answer that rings a transfer's destination."""

    @abstractmethod
    def brief(self, call: Call, transfer: Transfer) -> web.Response:
        """The answer that gives whoever picks up the summary, and asks for any key."""

    def skip_briefing(self) -> web.Response:
        """The answer that says nothing to whoever picks up."""
        return markup.answer()

    def put_through(self) -> web.Response:
        """The answer to the right key."""
        return self.skip_briefing()

    def turn_away(self, call: Call, pending: PendingTransfer) -> web.Response:
        """The answer to a wrong key or none, which ends the destination's leg."""
        return self.finish()

    def finish(self) -> web.Response:
        """The answer that hangs up."""
        return markup.answer(markup.verb("Hangup"))

    def wait_for_verdict(self, call: Call) -> web.Response | None:
        """The answer that waits `DETECTION_S` and then calls back "decided", if it has one."""
        return None

    def acknowledge(self) -> web.Response:
        return web.Response(status=self.acknowledge_status)

    def answer_unknown(self) -> web.Response:
        """The answer for a call whose process has gone, and which cannot be taken back."""
        return self.finish()

    def answer_duplicate(self) -> web.Response:
        """The answer to a repeated callback, which must not end what the first answer began."""
        return stream_conflict()

    # Its REST API.

    @abstractmethod
    async def redirect(self, call: Call, transfer: Transfer) -> bool:
        """Have the carrier begin a transfer. Returns whether the call was still there."""

    @abstractmethod
    async def end_leg(self, call: Call) -> None:
        """Hang up."""

    @abstractmethod
    async def place(self, call: Call, ring_s: float, detect_machine: bool) -> object:
        """Have the carrier ring a number. Returns what its answer gives as the call's id."""


def stream_conflict() -> web.Response:
    return web.Response(status=409, text="This call has its stream already.")
