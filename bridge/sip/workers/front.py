"""The supervisor's part of the SIP line."""

import asyncio
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import structlog
from cachetools import TTLCache

from bridge.carriers.base.front import Front, Loads, Worker
from bridge.legs.schedule import Schedule
from bridge.sip.dialog import Dialog, DialogState
from bridge.sip.dispatch import Dispatcher
from bridge.sip.message import Message, Rejected
from bridge.sip.network import SocketNetwork
from bridge.sip.settings import SipSettings
from bridge.sip.transactions import ServerTransaction
from bridge.sip.trunk import TrunkClient, is_trusted
from bridge.sip.workers import notes

_LINGER_S = 64  # a dialog's last transaction can set off one more, such as the BYE to a fork
_MAX_LINGERING = 50_000
_REPORT_SKIPPED_S = 1
_LAST_BYES_DEADLINE_S = 2

log = structlog.get_logger()


class _WorkerDialog(NamedTuple):
    worker: Worker
    state: DialogState


class SipFront(Front[SipSettings]):
    """Owns the sockets, the nonces and the registration, and passes each call's messages on.

    A worker gets only an INVITE that has been authenticated, what refers to that, and messages
    with one of its own tags. The front's own dispatcher deals with the rest, so strangers cost no
    worker anything. If a worker dies, the front ends its dialogs.
    """

    note_kinds = notes.ToFront

    def __init__(self, name: str, settings: SipSettings, loads: Loads, path: Path) -> None:
        super().__init__(name, settings, loads, path)
        self._skipped: Counter[str] = Counter()
        self.network = SocketNetwork(lambda: self.settings, self._skipped)
        self.network.on_message = self._on_message
        self._dispatcher = Dispatcher(
            self.network, lambda: self.settings, lambda: self.takes_calls, self._offer
        )
        self._transactions = self._dispatcher.transactions
        self._trunk = TrunkClient(settings.trunk, self._transactions) if settings.trunk else None
        self._offer_numbers = itertools.count()
        self._offers: dict[int, tuple[Worker, ServerTransaction]] = {}  # until they are answered
        self._offered_to: WeakKeyDictionary[ServerTransaction, Worker] = WeakKeyDictionary()
        self._dialogs: dict[str, dict[str, _WorkerDialog]] = {}  # by Call-ID, and then by our tag
        self._lingering: TTLCache[str, Worker] = TTLCache(_MAX_LINGERING, _LINGER_S)  # by our tag
        self._orphans = Schedule(self.schedule.loop, self.schedule.on_crash)

    async def open(self) -> None:
        await self.network.open()
        self.schedule.spawn(self._report_skipped())
        if self._trunk:
            self._trunk.on_report = self._report_registration

    async def close(self) -> None:
        await self._orphans.wait_closed(_LAST_BYES_DEADLINE_S)
        self._orphans.close()
        if self._trunk:
            await self._trunk.stop()
        self._transactions.close()
        await self.network.close()

    # From the network.

    def _on_message(self, message: Message) -> None:
        worker = self._owner_of(message)
        if worker and not worker.channel.closed:
            self._pass_on(worker, message)
        else:
            self._dispatcher.receive(message)

    def _owner_of(self, message: Message) -> Worker | None:
        tag = message.from_tag if message.status else message.to_tag
        if dialog := self._dialogs.get(message.call_id, {}).get(tag):
            return dialog.worker
        if worker := self._lingering.get(tag):
            return worker
        if message.status or message.method not in ("INVITE", "CANCEL", "ACK"):
            return None
        invite = self._transactions.find(message, "INVITE", to_tag="")
        is_its_own = invite and invite.request.via.branch == message.via.branch
        if invite and (is_its_own or message.method == "ACK"):
            return self._offered_to.get(invite)
        return None

    def _pass_on(self, worker: Worker, message: Message, offer: int | None = None) -> bool:
        local_port = self.network.local_port_for(message.peer)
        is_sent = worker.channel.send(notes.Received(message.data, message.peer, local_port, offer))
        if not is_sent:
            self._skipped["worker_behind"] += 1
        return is_sent

    def _offer(self, invite: ServerTransaction) -> None:
        # Only the worker that has a call can tell a late repeat of its INVITE from a new call.
        same_call_id = self._dialogs.get(invite.request.call_id, {}).values()
        worker = next((each.worker for each in same_call_id), None) or self.least_loaded()
        offer = next(self._offer_numbers)
        if not (worker and self._pass_on(worker, invite.request, offer)):
            raise Rejected(503)
        self._offers[offer], self._offered_to[invite] = (worker, invite), worker
        worker.offered[offer] = self.schedule.now()
        invite.timers.expire(lambda: self._withdraw(offer))

    def _withdraw(self, offer: int) -> None:
        """Its worker is dead or stuck. On 503 a trunk tries its next address."""
        worker, invite = self._offers.pop(offer)
        del worker.offered[offer], self._offered_to[invite]
        invite.respond(503)

    # From the workers.

    def on_joined(self, worker: Worker) -> None:
        if self._trunk:
            self._trunk.start()  # not before there is a worker for the calls that it brings
            self._report_registration()
        worker.channel.send(notes.Listening(self.network.port, self.network.tls_port))

    def on_note(self, worker: Worker, note: notes.ToFront) -> None:
        match note:
            case notes.Send(data, peer):
                self.network.send(data, peer)
            case notes.Answered(offer, status) if offer in self._offers:
                del worker.offered[offer]
                self._offers.pop(offer)[1].settle(status)
            case notes.DialogChanged(state):
                by_tag = self._dialogs.setdefault(state.call_id, {})
                by_tag[state.local_tag] = _WorkerDialog(worker, state)
            case notes.DialogEnded(call_id, local_tag):
                self._remove(call_id, local_tag)
                self._lingering[local_tag] = worker
            case notes.Reach():
                self.schedule.spawn(self._reach(worker, note))
            case notes.Authenticated(peer):
                self.network.mark_authenticated(peer)

    def on_lost(self, worker: Worker) -> None:
        for offer in [offer for offer, (owner, _) in self._offers.items() if owner is worker]:
            self._withdraw(offer)
        dialogs = [each for by_tag in self._dialogs.values() for each in by_tag.values()]
        if orphans := [each.state for each in dialogs if each.worker is worker]:
            log.warning("sip calls lost", worker=worker.number, calls=len(orphans))
        login = self._trunk.login if self._trunk else None
        for state in orphans:
            self._remove(state.call_id, state.local_tag)
            self._orphans.spawn(Dialog.end_orphan(self._transactions, state, login, self._trusts))

    def _trusts(self, host: str) -> bool:
        return is_trusted(host, self.settings, self._trunk)

    def _remove(self, call_id: str, local_tag: str) -> None:
        by_tag = self._dialogs.get(call_id, {})
        by_tag.pop(local_tag, None)
        if not by_tag:
            self._dialogs.pop(call_id, None)

    async def _reach(self, worker: Worker, asked: notes.Reach) -> None:
        if asked.may_connect:
            await self.network.connect(asked.peer)
        local_port = self.network.local_port_for(asked.peer)
        failure = self.network.failures.get(asked.peer, "")
        worker.channel.send(notes.Reached(asked.question, local_port, failure))

    # For /health and /metrics, which the workers serve.

    def _report_registration(self) -> None:
        assert self._trunk
        for worker in self.workers:
            worker.channel.send(notes.Registration(self._trunk.state, self._trunk.peers))

    async def _report_skipped(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SKIPPED_S)
            note = notes.Skipped(dict(self._skipped))
            if note.counts and any(worker.channel.send(note) for worker in self.workers):
                self._skipped.clear()
