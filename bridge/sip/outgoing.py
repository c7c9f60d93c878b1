"""Ringing somebody: where the INVITE goes, whom it names, and which address is tried next."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bridge.carriers.base.addresses import is_sip
from bridge.legs.facts import EndReason
from bridge.legs.line import ControlError
from bridge.legs.schedule import timeout
from bridge.sip.dialog import Dialog
from bridge.sip.leg import Leg
from bridge.sip.locator import locate
from bridge.sip.message import Headers, Message, Peer, Rejected, host_of, transport_of, uri_for
from bridge.sip.network import Network
from bridge.sip.responses import UNANSWERED_STATUSES, describe_response
from bridge.sip.settings import SipSettings
from bridge.sip.transactions import Transactions
from bridge.sip.trunk import TrunkClient

NEXT_ADDRESS_AFTER_S = 4  # of silence; over UDP the INVITE has been sent four times by then
_LOCATE_DEADLINE_S = 10


class NoRoute(ControlError):
    """The config gives the bridge no way to call there."""


class NotAnswered(Exception):
    """The text says why, and is safe to log."""

    def __init__(self, reason: EndReason, detail: str = "", status: int = 0) -> None:
        super().__init__(detail)
        self.reason, self.status = reason, status


@dataclass(frozen=True)
class Route:
    to: str  # the callee's URI
    peers: list[Peer]  # best first
    trunk: TrunkClient | None  # None if it goes straight to a host in `sip.allow`

    @property
    def is_secure(self) -> bool:
        return self.peers[0].is_secure


async def find_route(
    to: str, settings: SipSettings, trunk: TrunkClient | None, network: Network
) -> Route:
    """By the trunk, or to an allowed address. Raises `NoRoute`, or `ControlError` if DNS fails."""
    is_number = not is_sip(to)
    transport = "tls" if settings.tls_only else transport_of(to)
    if trunk and (is_number or trunk.serves(to)):
        if transport == "tls" and trunk.settings.transport != "tls":
            raise NoRoute("the address asks for TLS, which the trunk does not use")
        uri = uri_for(to, trunk.settings.uri_host)
        return Route(uri, await _located(trunk.locate(), ControlError), trunk)
    if is_number:
        raise NoRoute("calling a number needs [sip.trunk]")
    if settings.allow:
        peers = await _located(locate(network.host, *host_of(to), transport), NoRoute)
        if allowed := [peer for peer in peers if settings.allows(peer.host)]:
            return Route(to, allowed, None)
    raise NoRoute("the host is neither the trunk nor in sip.allow")


async def _located(look_up: Awaitable[list[Peer]], failure: type[ControlError]) -> list[Peer]:
    try:
        async with timeout(_LOCATE_DEADLINE_S):
            return await look_up
    except OSError:
        raise failure("the host's name cannot be resolved") from None


class Ringer:
    """Rings one callee, with a new leg from `open_leg` for each address that it has to try."""

    def __init__(
        self,
        transactions: Transactions,
        route: Route,
        trusts: Callable[[str], bool],
        open_leg: Callable[[Dialog], Leg],
    ) -> None:
        self._transactions, self._network = transactions, transactions.network
        self.route, self._trusts, self._open_leg = route, trusts, open_leg

    async def ring(self, caller_id: str, ring_s: float, headers: Headers = ()) -> Leg:
        """The leg that was answered, which needs an owner at once.

        Raises `NotAnswered` or `ControlError`. Cancelling it withdraws the call.
        """
        peers, now = self.route.peers, self._network.loop.time
        ends_at = now() + ring_s
        for peer in peers:
            dialog, identity = self._dialog_with(peer, caller_id)
            leg = self._open_leg(dialog)
            try:
                outcome = leg.invite([*identity, *headers])
                if peer != peers[-1]:
                    await _wait(outcome, min(NEXT_ADDRESS_AFTER_S, ends_at - now()))
                if peer == peers[-1] or dialog.is_proceeding:
                    await _wait(outcome, ends_at - now())
                if not outcome.done() and dialog.is_proceeding:
                    raise NotAnswered(EndReason.NO_ANSWER)
                response = outcome.result() if outcome.done() else None
                if response and response.accepted:
                    _agree(leg, response)
                    return leg
            except BaseException:
                leg.hang_up()
                raise
            leg.hang_up()
            if (response and response.status != 503) or now() >= ends_at:
                break
        status = response.status if response else 0
        detail = describe_response(response, self._network.failures.get(peer, ""))
        raise NotAnswered(EndReason(UNANSWERED_STATUSES.get(status, "dial_failed")), detail, status)

    def _dialog_with(self, peer: Peer, caller_id: str) -> tuple[Dialog, Headers]:
        """A new dialog, and its INVITE's extra headers. Only the trunk gets our login."""
        to, trunk = self.route.to, self.route.trunk
        if trunk is None:
            sender = uri_for(caller_id, self._network.name_for(peer))
            return Dialog(self._transactions, peer, sender, to, None, self._trusts), []
        settings = trunk.settings
        sender = uri_for(caller_id, settings.uri_host)
        headers = [(name, value.get_secret_value()) for name, value in settings.headers.items()]
        if settings.account and settings.caller_id_header != "From":
            headers.append((settings.caller_id_header, f"<{sender}>"))
            sender = uri_for(settings.account, settings.uri_host)
        dialog = Dialog(self._transactions, peer, sender, to, trunk.login, self._trusts)
        dialog.contact_user = settings.account or dialog.contact_user
        return dialog, headers


async def _wait(outcome: asyncio.Future[Message | None], deadline_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with timeout(deadline_s):
            await asyncio.shield(outcome)


def _agree(leg: Leg, ok: Message) -> None:
    try:
        leg.agree(ok)
    except Rejected as rejection:
        detail = f"the peer's answer is of no use: {rejection}"
        raise NotAnswered(EndReason.DIAL_FAILED, detail) from None
