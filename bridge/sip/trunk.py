"""Our side of a trunk: its address, our login, and the registration that brings its calls."""

import asyncio
import contextlib
from collections.abc import Callable

import structlog
from aiosipua import SipDigestAuth

from bridge.legs.schedule import timeout
from bridge.sip.dialog import Dialog
from bridge.sip.locator import locate
from bridge.sip.message import Message, Peer, host_of, number_in, split_address, uri_for
from bridge.sip.responses import describe_response
from bridge.sip.settings import SipSettings, Trunk
from bridge.sip.transactions import Transactions

RETRY_S = (2, 4, 8, 15, 30, 60)
KEEP_ALIVE_S = 20.0  # NATs forget a quiet UDP flow after 30 s or so
_REFUSED_RETRY_S = 300  # providers ban an address that keeps sending a wrong password
_MAX_EXPIRES_S = 86_400
_LEAVE_DEADLINE_S = 2

log = structlog.get_logger()


class TrunkClient:
    """Finds the trunk, and keeps us registered from `start` to `stop`. `state` is for /health."""

    def __init__(self, settings: Trunk, transactions: Transactions) -> None:
        self.settings, self._transactions = settings, transactions
        self._network = transactions.network
        self.state = "not registered yet"
        self.peers: list[Peer] = []  # as last found
        name, password = settings.auth_username or settings.username, settings.password
        self.login = SipDigestAuth(name, password.get_secret_value()) if name and password else None
        self._expires_s = settings.register_s
        self._dialog: Dialog | None = None
        self._task: asyncio.Task[None] | None = None
        self.on_report: Callable[[], None] | None = None  # after each attempt to register

    async def locate(self) -> list[Peer]:
        """Its addresses, best first; while DNS fails, the last ones. Raises `OSError`."""
        trunk = self.settings
        try:
            self.peers = await locate(self._network.host, trunk.host, trunk.port, trunk.transport)
        except OSError:
            if not self.peers:
                raise
        return self.peers

    def is_at(self, host: str) -> bool:
        return any(peer.host == host for peer in self.peers)

    def serves(self, uri: str) -> bool:
        (host, port), trunk = host_of(uri), self.settings
        trunk_port = trunk.port or trunk.default_port
        return host in (trunk.host, trunk.domain) and port in (None, trunk_port)

    def start(self) -> None:
        if self.settings.registers and not self._task:
            self._task = asyncio.create_task(self._stay_registered())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._dialog and self.state == "ok":
            with contextlib.suppress(TimeoutError):
                async with timeout(_LEAVE_DEADLINE_S):
                    await _send_register(self._dialog, 0)

    async def _stay_registered(self) -> None:
        failures = 0
        while True:
            response, why = await self._register_anywhere()
            if (dialog := self._dialog) and response and response.accepted:
                failures = 0
                self._report("ok")
                await self._keep_open(dialog.peer, self._granted_s(dialog, response) / 2)
                continue
            refused = response is not None and response.status in (401, 403, 407)
            advice = "; check username and password" if refused else ""
            self._report(f"not registered: {why}{advice}")
            wait_s = RETRY_S[min(failures, len(RETRY_S) - 1)]
            await asyncio.sleep(_REFUSED_RETRY_S if refused and failures > 1 else wait_s)
            failures += 1

    async def _register_anywhere(self) -> tuple[Message | None, str]:
        """The last response, and its description. An address that works is kept."""
        try:
            peers = await self.locate()
        except OSError:
            return None, "sip.trunk.host cannot be resolved"
        current = self._dialog.peer if self._dialog and self.state == "ok" else None
        for peer in sorted(peers, key=lambda peer: peer != current):
            response = await self._register(self._dialog_with(peer))
            if response and response.status != 503:
                break
        return response, describe_response(response, self._network.failures.get(peer, ""))

    def _dialog_with(self, peer: Peer) -> Dialog:
        """One Call-ID serves every renewal (RFC 3261, 10.2)."""
        if self._dialog is None:
            name, host = self.settings.username or "", self.settings.uri_host
            record = uri_for(name, host)
            self._dialog = Dialog(self._transactions, peer, record, record, self.login)
            self._dialog.target, self._dialog.contact_user = f"sip:{host}", name
        self._dialog.peer = self._dialog.listener = peer
        return self._dialog

    async def _register(self, dialog: Dialog) -> Message | None:
        response = await _send_register(dialog, self._expires_s)
        least_s = number_in(response.header("min-expires")) if response else None
        if response and response.status == 423 and least_s:
            self._expires_s = min(least_s, _MAX_EXPIRES_S)
            return await _send_register(dialog, self._expires_s)
        return response

    def _granted_s(self, dialog: Dialog, response: Message) -> int:
        """The answer lists everyone's bindings, and a NAT may have rewritten ours."""
        bindings = [split_address(contact) for contact in response.values("contact")]
        ours = [each for each in bindings if host_of(each[0]) == host_of(dialog.contact_uri)]
        stated = [number_in(params.get("expires")) for _, params in ours or bindings]
        granted = [each for each in stated if each] or [
            number_in(response.header("expires")) or _MAX_EXPIRES_S
        ]
        return min(self._expires_s, *granted)

    async def _keep_open(self, peer: Peer, duration_s: float) -> None:
        """Returns early if the connection on which calls would come is lost."""
        while duration_s > 0:
            await asyncio.sleep(min(duration_s, KEEP_ALIVE_S))
            duration_s -= KEEP_ALIVE_S
            if not await self._network.reaches(peer):
                return
            if duration_s > 0:
                self._network.send(b"\r\n\r\n", peer)

    def _report(self, state: str) -> None:
        if state != self.state:
            (log.info if state == "ok" else log.warning)("sip registration", state=state)
        self.state = state
        if self.on_report:
            self.on_report()


def is_trusted(host: str, settings: SipSettings, trunk: TrunkClient | None) -> bool:
    """Whether a dialog's requests may follow a header to that host."""
    return settings.allows(host) or bool(trunk and trunk.is_at(host))


async def _send_register(dialog: Dialog, expires_s: int) -> Message | None:
    return await dialog.send_request("REGISTER", [("Expires", str(expires_s))])
