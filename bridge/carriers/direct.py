"""Carriers that open a stream unannounced, from a dialplan or call flow of the user's.

They have no call control. A transfer closes the stream; the dialplan then asks where the caller
is to go, rings it, and on failure opens a new stream under the same id.
"""

import hmac
import weakref
from dataclasses import dataclass
from typing import Annotated, ClassVar

import structlog
from aiohttp import encode_basic_auth, web
from pydantic import Field, SecretStr

from bridge.audio.formats import AudioFormat
from bridge.carriers.carrier import Carrier, SettingsT, Surroundings
from bridge.carriers.handover import Handover
from bridge.legs.call import Call, Refused
from bridge.legs.facts import CallFacts
from bridge.legs.line import Transfer, TransferOutcome
from bridge.wire.upgrade import is_upgrade

ASK_WITHIN_S = 5  # a dialplan that does not ask for the destination has kept the caller
RETURN_WITHIN_S = 10  # after the ringing
_REMEMBERED_TRANSFERS = 1000

Username = Annotated[str, Field(pattern=r"^[!-9;-~]+$")]  # Basic authentication allows no colon

log = structlog.get_logger()


@dataclass
class _HandBack:
    to: str
    ring_s: float
    call: weakref.ref[Call]
    returning: bool


class DirectCarrier(Carrier[SettingsT]):
    # Whether an id can only ever mean one caller. If not, a return must be announced first.
    ids_are_unique: ClassVar[bool] = False

    def __init__(self, name: str, settings: SettingsT, surroundings: Surroundings) -> None:
        super().__init__(name, settings, surroundings)
        self._handovers: weakref.WeakKeyDictionary[Call, Handover] = weakref.WeakKeyDictionary()
        self._peer_ids: weakref.WeakKeyDictionary[Call, str] = weakref.WeakKeyDictionary()
        self._handed_back: dict[str, _HandBack] = {}

    async def call_for(self, peer_id: str, facts: CallFacts, expected: AudioFormat) -> Call:
        """The call that a stream returns to or begins. Raises `Refused`."""
        back = self._handed_back.pop(peer_id, None)
        if back and back.returning and (call := back.call()):
            self._handovers[call].settle(TransferOutcome.NO_ANSWER)
            if call.awaits_line:
                return call
        call = await self.admission.admit(facts, self, expected)
        if not call.awaits_line:
            raise Refused("duplicate")
        self._peer_ids[call] = peer_id
        return call

    async def hang_up(self, call: Call) -> None:
        """Closing the stream is all that can be done."""

    async def transfer(self, call: Call, transfer: Transfer) -> TransferOutcome:
        handover = self._handovers[call] = Handover(call, transfer)
        if peer_id := self._peer_ids[call]:
            back = _HandBack(transfer.to, transfer.ring_s, weakref.ref(call), self.ids_are_unique)
            self._handed_back[peer_id] = back
            if len(self._handed_back) > _REMEMBERED_TRANSFERS:
                del self._handed_back[next(iter(self._handed_back))]
        call.drop_line()
        handover.presume_connected(ASK_WITHIN_S if peer_id else 0)
        return await handover.outcome

    def destination(self, peer_id: str) -> tuple[str, int] | None:
        """Whom the dialplan is to ring, and for how many seconds."""
        if (back := self._handed_back.get(peer_id)) is None:
            return None
        if call := back.call():
            self._handovers[call].presume_connected(back.ring_s + RETURN_WITHIN_S)
        return back.to, round(back.ring_s)

    def report(self, peer_id: str, outcome: TransferOutcome) -> None:
        if (back := self._handed_back.get(peer_id)) and (call := back.call()):
            back.returning = outcome is not TransferOutcome.CONNECTED
            self._handovers[call].settle(outcome)

    def check_login(self, request: web.Request, username: str, password: SecretStr | None) -> None:
        """With no password set, the route is absent. A dialplan would dial an error's text."""
        if password is None:
            raise web.HTTPNotFound(text="")
        expected = encode_basic_auth(username, password.get_secret_value()).partition(" ")[2]
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(expected.encode(), given.encode(errors="replace"))
        if not matches or scheme.lower() != "basic":
            log.warning("login refused", carrier=self.name, hint="check username and password")
            challenge = {"WWW-Authenticate": 'Basic realm="callbridge"'}
            raise web.HTTPUnauthorized(headers=challenge, text="")

    def check_upgrade(self, request: web.Request, username: str, password: SecretStr) -> None:
        self.check_login(request, username, password)
        if not is_upgrade(request):
            raise web.HTTPBadRequest(text="This address takes a WebSocket.")
