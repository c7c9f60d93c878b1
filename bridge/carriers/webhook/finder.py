"""Gets a callback to its call: in this process, in another, or by taking the call back."""

import contextlib
from typing import Any

from aiohttp import web

from bridge.carriers.base.carrier import Carrier
from bridge.carriers.base.peers import Unreachable, owner_in
from bridge.carriers.webhook.callbacks import TRANSFER_KINDS
from bridge.carriers.webhook.dialect import Dialect
from bridge.carriers.webhook.flow import CallFlow
from bridge.carriers.webhook.request import Webhook
from bridge.legs.call import Refused, TakeBacks, Whereabouts
from bridge.legs.facts import CallFacts
from bridge.legs.ticket import Ticket

_TRIES = 2


def key_of(facts: CallFacts) -> str:
    """The key that the process with this call has claimed."""
    return f"{facts.carrier}/{facts.carrier_call_id}"


class CallFinder:
    """Looks here, in the process that made the URL, and in the one that the record names.

    If none of them has the call, and the carrier waits for a decision, the call is taken back.
    """

    def __init__(
        self, carrier: Carrier[Any], dialect: Dialect[Any], flow: CallFlow, take_backs: TakeBacks
    ) -> None:
        self._carrier, self._dialect, self._flow = carrier, dialect, flow
        self._admission, self._peers = carrier.admission, carrier.peers
        self._take_backs = take_backs

    async def answer(self, request: web.Request, webhook: Webhook) -> web.StreamResponse:
        """`request` has been authenticated."""
        ticket, kind = Ticket.parse(request.match_info["token"]), request.match_info["kind"]
        if kind == "stream" and self._dialect.reports_start(webhook.fields):
            return self._dialect.acknowledge()  # the call's process has seen the stream itself
        if ticket is None:
            return self._flow.on_late_callback(None, kind)
        admission, is_own_url = self._admission, owner_in(request) == self._peers.name
        for _ in range(_TRIES):
            # While this process was frozen or cut off, another may have taken the call.
            if is_own_url or admission.has_outlived(ticket):
                if call := admission.find(self._carrier.name, ticket):
                    return self._flow.on_callback(call, ticket, kind, webhook.fields)
                if admission.has_ended(ticket):
                    break
            if (answer := await self._find_elsewhere(request, webhook, ticket)) is not None:
                return answer
        return self._flow.on_late_callback(ticket, kind)

    async def _find_elsewhere(
        self, request: web.Request, webhook: Webhook, ticket: Ticket
    ) -> web.StreamResponse | None:
        """None if another process was taking the call back at the same moment."""
        kind, owner, peers = request.match_info["kind"], owner_in(request), self._peers
        try:
            return await peers.pass_on(request, owner)
        except Unreachable as failure:
            is_owner_gone = failure.is_known
        record = await self._take_backs.locate(ticket)
        if record and not record.is_over and record.process not in (owner, peers.name):
            with contextlib.suppress(Unreachable):
                return await peers.pass_on(request, record.process)
        may_route = is_owner_gone and kind == "forward" and self._dialect.is_inbound(webhook)
        takes_back = self._needs_call(record, kind, webhook) if record else may_route
        if takes_back:
            return await self._take_back(request, webhook, ticket, record, may_route)
        if record and self._has_last_stream_stopped(record, ticket, kind, webhook):
            expected = self._dialect.expected_format
            ending = self._take_backs.end_unless_taken(ticket, record, self._carrier, expected)
            self._admission.spawn(ending)
        if record is None and is_owner_gone and kind == "forward":
            return self._dialect.answer_unknown()
        return self._flow.on_late_callback(ticket, kind)

    def _needs_call(self, record: Whereabouts, kind: str, webhook: Webhook) -> bool:
        """Other callbacks take no call back, as its process may be cut off but still serving."""
        return not record.is_over and (
            self._dialect.asks_what_to_do(kind, webhook.fields)
            or (kind == "status" and self._dialect.reports_end(webhook))
            or (kind in TRANSFER_KINDS and record.is_transferring)
        )

    def _has_last_stream_stopped(
        self, record: Whereabouts, ticket: Ticket, kind: str, webhook: Webhook
    ) -> bool:
        is_last = ticket.stream >= record.stream and not (record.is_over or record.is_transferring)
        return is_last and kind == "stream" and self._dialect.reports_stop(webhook.fields)

    async def _take_back(
        self,
        request: web.Request,
        webhook: Webhook,
        ticket: Ticket,
        record: Whereabouts | None,
        may_route: bool,
    ) -> web.StreamResponse | None:
        # With no record to choose a process, the key brings a repeat to the one that was first.
        key = "" if record else f"{ticket.call_id}/{ticket.stream}"
        if (answer := await self._peers.place(request, key)) is not None:
            return answer
        facts, expected = self._dialect.new_facts(webhook), self._dialect.expected_format
        try:
            call = await self._take_backs.take(
                ticket, record, facts if may_route else None, self._carrier, expected
            )
        except Refused as refusal:
            return self._flow.on_refused(facts, refusal)
        if call is None:
            return None
        self._admission.spawn(self._peers.claim(key_of(call.facts)))
        return self._flow.on_taken_back(call, ticket, request.match_info["kind"], webhook.fields)
