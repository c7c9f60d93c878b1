"""A worker's end of its channel to the SIP front."""

import asyncio
import itertools
import socket
from collections import Counter
from pathlib import Path

from cachetools import LRUCache

from bridge.carriers.base.front import JOIN_DEADLINE_S, join
from bridge.legs.machine import Machine
from bridge.legs.schedule import timeout
from bridge.sip.dialog import Dialog, DialogState
from bridge.sip.dispatch import Dispatcher
from bridge.sip.message import Message, Peer, parse
from bridge.sip.network import CONNECT_DEADLINE_S, MAX_CONNECTIONS, Network
from bridge.sip.settings import SipSettings
from bridge.sip.trunk import TrunkClient
from bridge.sip.workers import notes

_REACH_DEADLINE_S = CONNECT_DEADLINE_S + 2


class FrontLink(Network):
    """The supervisor's sockets, as a worker's network. It needs `attach` before `open`.

    The front passes on a dialog's messages from `share` until a while after `forget`.
    """

    def __init__(
        self, settings: SipSettings, skipped: Counter[str], path: Path, machine: Machine
    ) -> None:
        super().__init__(settings, skipped)
        self._path, self._worker = path, machine.worker
        self._is_listening = asyncio.Event()
        self._local_ports: LRUCache[Peer, int] = LRUCache(MAX_CONNECTIONS)
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[notes.Reached]] = {}

    def attach(self, dispatcher: Dispatcher, trunk: TrunkClient | None) -> None:
        self._dispatcher, self._trunk = dispatcher, trunk

    async def open(self) -> None:
        self._channel = await join(self._path, self._worker, notes.ToWorker, self._on_note)
        async with timeout(JOIN_DEADLINE_S):
            await self._is_listening.wait()

    async def close(self) -> None:
        await super().close()
        self._channel.close()

    def share(self, dialog: Dialog) -> None:
        dialog.on_change = self._on_dialog_change
        self._on_dialog_change(dialog.state)

    def forget(self, dialog: Dialog) -> None:
        if dialog.on_change:
            dialog.on_change = None
            self._channel.send(notes.DialogEnded(dialog.call_id, dialog.local_tag))

    def local_port_for(self, peer: Peer) -> int | None:
        return self._local_ports.get(peer)

    async def reaches(self, peer: Peer) -> bool:
        return await self._reach(peer, may_connect=False)

    async def connect(self, peer: Peer) -> bool:
        return await self._reach(peer, may_connect=True)

    def send(self, data: bytes, peer: Peer) -> None:
        self._channel.send(notes.Send(data, peer))

    def mark_authenticated(self, peer: Peer) -> None:
        if peer.transport != "udp":
            self._channel.send(notes.Authenticated(peer))

    async def _reach(self, peer: Peer, *, may_connect: bool) -> bool:
        if peer.transport == "udp":
            return True
        question = next(self._numbers)
        answer = self._questions[question] = self.loop.create_future()
        try:
            if not self._channel.send(notes.Reach(question, peer, may_connect)):
                return False
            async with timeout(_REACH_DEADLINE_S):
                reached = await answer
        except TimeoutError:
            return False
        finally:
            self._questions.pop(question, None)
        self.failures[peer] = reached.failure
        if reached.local_port is not None:
            self._local_ports[peer] = reached.local_port
        return reached.local_port is not None

    def _on_dialog_change(self, state: DialogState) -> None:
        self._channel.send(notes.DialogChanged(state))

    def _on_note(self, note: notes.ToWorker, _: socket.socket | None) -> None:
        match note:
            case notes.Received(data, peer, local_port, offer):
                if local_port:
                    self._local_ports[peer] = local_port
                if offer is None:
                    self.on_message(parse(data, peer))
                else:
                    self._on_offer(offer, parse(data, peer))
            case notes.Reached(question):
                if (answer := self._questions.pop(question, None)) and not answer.done():
                    answer.set_result(note)
            case notes.Listening(port, tls_port):
                self.port, self.tls_port = port, tls_port
                self._is_listening.set()
            case notes.Registration(state, trunk_peers) if self._trunk:
                self._trunk.state, self._trunk.peers = state, trunk_peers
            case notes.Skipped(counts):
                self.skipped.update(counts)

    def _on_offer(self, offer: int, request: Message) -> None:
        def report(status: int) -> None:
            self._channel.send(notes.Answered(offer, status))

        self._dispatcher.receive(request, is_admitted=True)
        if (invite := self._dispatcher.transactions.find(request)) is None:
            report(503)  # it was refused without a transaction
        elif invite.answered:
            report(invite.status)
        else:
            invite.on_answered = report
