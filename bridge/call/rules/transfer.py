"""A transfer or a hand-over, from its announcement until the caller is through, or is back."""

from bridge.call.actions import End, HandOver, Say, StartTransfer
from bridge.call.dispatch import Messages, on
from bridge.call.events import TransferFinished
from bridge.call.inputs import Input, TransferWanted
from bridge.call.rules.last_words import LastWords
from bridge.call.settings import Destination
from bridge.call.state import Ending, Session
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import Transfer, TransferOutcome

_MAX_SUMMARY_CHARS = 300


class Transfers(LastWords):
    @on(TransferWanted)
    def _on_wanted(self, wanted: TransferWanted) -> Messages:
        state, name = self._state, wanted.destination
        if state.is_caller_leaving:
            return
        if why := state.why_unreachable(name):
            yield Say(prompts.unreachable(name, why), "transfer-failed", is_news=True)
            return
        destination = state.settings.transfers[name]
        summary = " ".join(wanted.summary.split()) if destination.summary else ""
        self._step = _step_to(
            name, destination, summary[:_MAX_SUMMARY_CHARS], state.settings.language
        )
        if wanted.by_agent:
            self._allow_continuation()
        # Asked for the announcement, a model may call the tool again, even for another destination.
        if not (wanted.by_agent and state.ending is Ending.ANNOUNCING_TRANSFER):
            is_last_resort = state.session is Session.EXHAUSTED
            say = Say(prompts.ANNOUNCE_TRANSFER, "transferring", is_protected=is_last_resort)
            yield self._await_words(Ending.ANNOUNCING_TRANSFER, say, by_agent=wanted.by_agent)

    def _leave(self) -> Messages:
        yield self._step

    @on(TransferFinished)
    def _on_finished(self, finished: TransferFinished) -> Messages:
        if finished.outcome is TransferOutcome.CONNECTED:
            yield End(EndReason.TRANSFERRED, finished.destination)
            return
        yield from (Input.CALLER_BACK, Ending.NONE)
        if self._state.session is not Session.EXHAUSTED:
            told = prompts.transfer_failed(finished.destination, finished.outcome)
            yield Say(told, "transfer-failed", is_news=True)


def _step_to(
    name: str, destination: Destination, summary: str, language: str | None
) -> HandOver | StartTransfer:
    if destination.to is None:
        return HandOver(name, str(destination.agent), summary)
    to = destination.to.removeprefix("tel:")
    how = (destination.caller_id, destination.confirm_key, language, to != destination.to)
    return StartTransfer(Transfer(name, to, destination.ring_s, summary, *how))
