"""Carriers that open a stream unannounced, from a dialplan or call flow of the user's.

They have no call control. A transfer closes the stream; the dialplan then asks where the caller
is to go, rings it, and on failure opens a new stream under the same id.
"""

import hmac
import weakref
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import structlog
from aiohttp import encode_basic_auth, web
from cachetools import FIFOCache
from pydantic import Field

from bridge.audio.formats import AudioFormat
from bridge.carriers.base.carrier import Carrier, CarrierContext, CarrierSettings
from bridge.carriers.base.transfer import PendingTransfer
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts
from bridge.legs.line import Transfer, TransferOutcome
from bridge.settings import Secret
from bridge.wire.upgrade import is_upgrade

ASK_WITHIN_S = 5  # if the dialplan has not asked for the destination by then, presume success
RETURN_WITHIN_S = 10  # after the ringing
_REMEMBERED_TRANSFERS = 1000

Username = Annotated[str, Field(pattern=r"^[!-9;-~]+$")]  # Basic authentication allows no colon

log = structlog.get_logger()


@dataclass
class _DialplanTransfer:
    transfer: Transfer
    call: weakref.ref[Call]
    returning: bool  # the next stream with this id is the same caller


class DirectSettings(CarrierSettings):
    """The login that the peer must give. With no password, the routes that need it are absent."""

    has_national_numbers = True

    username: Username
    password: Secret | None = None


class DirectCarrier[SettingsT: DirectSettings](Carrier[SettingsT]):
    """Matches each stream to a new or a transferred call, by the id that the peer gives it."""

    # If the peer may reuse an id, a stream counts as a return only after a reported failure.
    ids_are_unique: ClassVar[bool] = False

    def __init__(self, name: str, settings: SettingsT, context: CarrierContext) -> None:
        super().__init__(name, settings, context)
        self._pending = weakref.WeakKeyDictionary[Call, PendingTransfer]()
        self._peer_ids = weakref.WeakKeyDictionary[Call, str]()
        self._by_peer_id: FIFOCache[str, _DialplanTransfer] = FIFOCache(_REMEMBERED_TRANSFERS)

    async def call_for(self, peer_id: str, facts: CallFacts, expected: AudioFormat) -> Call:
        """The call that a stream returns to or begins. Raises `Refused`."""
        entry = self._by_peer_id.pop(peer_id, None)
        if entry and entry.returning and (call := entry.call()):
            self._pending[call].settle(TransferOutcome.NO_ANSWER)
            if call.awaits_line:
                return call
        call = await self.admission.admit(facts, self, expected)
        if not call.awaits_line:
            raise Refused("duplicate")
        self._peer_ids[call] = peer_id
        if peer_id:
            self.admission.spawn(self.peers.claim(self.key_of(peer_id)))
        return call

    def key_of(self, peer_id: str) -> str:
        """The key that the process with the newest call of that id has claimed."""
        return f"{self.name}/{peer_id}"

    async def pass_question(self, request: web.Request, peer_id: str) -> web.StreamResponse | None:
        """None if this process is to answer what the dialplan asks or reports about that call."""
        return await self.peers.find(request, self.key_of(peer_id)) if peer_id else None

    async def pass_stream(self, request: web.Request, peer_id: str) -> web.StreamResponse | None:
        """A caller who returns goes to their call, and a new one to the least loaded worker."""
        if (answer := await self.pass_question(request, peer_id)) is not None:
            return answer
        entry = self._by_peer_id.get(peer_id)
        if entry and entry.returning and (call := entry.call()) and not call.ended:
            return None
        return await self.peers.place(request)

    async def hang_up(self, call: Call) -> None:
        """Closing the stream is all that can be done."""

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        if peer_id := self._peer_ids[call]:
            # Claim it again, as the first claim may have failed or expired.
            await self.peers.claim(self.key_of(peer_id))
        pending = self._pending[call] = PendingTransfer(call, transfer)
        if peer_id:
            # The entry outlives the call, and the caller's details in the summary must not.
            order = replace(transfer, summary="")
            entry = _DialplanTransfer(order, weakref.ref(call), self.ids_are_unique)
            self._by_peer_id[peer_id] = entry
        call.drop_line()
        pending.presume_connected(ASK_WITHIN_S if peer_id else 0)
        return await pending.outcome

    def destination(self, peer_id: str) -> Transfer | None:
        """Whom the dialplan is to ring, and how."""
        if (entry := self._by_peer_id.get(peer_id)) is None:
            return None
        if call := entry.call():
            self._pending[call].presume_connected(entry.transfer.ring_s + RETURN_WITHIN_S)
        return entry.transfer

    def report_outcome(self, peer_id: str, outcome: TransferOutcome) -> None:
        if (entry := self._by_peer_id.get(peer_id)) and (call := entry.call()):
            entry.returning = outcome is not TransferOutcome.CONNECTED
            self._pending[call].settle(outcome)

    def check_login(self, request: web.Request) -> None:
        """404 if no password is set. Errors have no body, because a dialplan would dial it."""
        username, password = self.settings.username, self.settings.password
        if password is None:
            raise web.HTTPNotFound(text="")
        expected = encode_basic_auth(username, password.get_secret_value()).partition(" ")[2]
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(expected.encode(), given.encode(errors="replace"))
        if not matches or scheme.lower() != "basic":
            log.warning("login refused", carrier=self.name, hint="check username and password")
            challenge = {"WWW-Authenticate": 'Basic realm="callbridge"'}
            raise web.HTTPUnauthorized(headers=challenge, text="")

    def check_upgrade(self, request: web.Request) -> None:
        self.check_login(request)
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
