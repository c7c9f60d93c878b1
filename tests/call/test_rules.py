"""Rules alone: a state, messages in and messages out, with no call, line or model."""

import contextlib

import pytest

from bridge.call.actions import Action, CloseSession, End, Say, StartTransfer
from bridge.call.dispatch import Dispatcher, on
from bridge.call.events import TransferFinished
from bridge.call.inputs import HangUpWanted, Input, TransferWanted
from bridge.call.media.agent_audio import AgentAudio
from bridge.call.role import Role
from bridge.call.rules.goodbye import Goodbye
from bridge.call.rules.recovery import Recovery
from bridge.call.rules.transfer import Transfers
from bridge.call.settings import Conversation
from bridge.call.state import Ending, Session, State
from bridge.call.transcript import Transcript
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.model import Failed, Fault, ResponseEnded, ResponseStarted
from bridge.legs.schedule import Schedule
from bridge.prices import Bill
from tests.call.story import VirtualLoop
from tests.call.test_closing import DESK


class Bench:
    """Stands where the performer would, and performs nothing."""

    def __init__(self, loop, rule, settings):
        self._dispatcher = dispatcher = Dispatcher()
        schedule, transcript = Schedule(loop, pytest.fail), Transcript(lambda entry: None)
        agent = AgentAudio(schedule, transcript, dispatcher.post)
        facts, settings = CallFacts("", "", "", ""), Conversation(**settings)
        self.state = State(
            facts, Role("", settings, None, None), Bill({}), loop.time, agent, transcript
        )
        dispatcher.connect([self.state, rule(self.state, schedule, dispatcher.post), self], print)

    @on(Say, End, StartTransfer, CloseSession, TransferWanted, HangUpWanted, *Action)
    def _note(self, message):
        self._out.append(message)

    def after(self, *messages):
        self._out = []
        self._dispatcher.post(*messages)
        return self._out


@pytest.fixture
def alone():
    with contextlib.closing(VirtualLoop()) as loop:
        yield lambda rule, **settings: Bench(loop, rule, settings)


def test_goodbye_waits_for_the_response_and_yields_to_the_caller(alone):
    bench = alone(Goodbye)
    wanted = HangUpWanted(EndReason.SILENCE, "[Bye.]", is_cancellable=True)
    assert bench.after(ResponseStarted(), wanted) == [wanted, Say("[Bye.]", "goodbye")]
    assert bench.after(Input.TURN_TAKEN, ResponseEnded()) == []
    assert bench.after(wanted)[-1] == End(EndReason.SILENCE)


def test_transfers_announces_and_brings_the_caller_back_with_news(alone):
    bench = alone(Transfers, **DESK)
    assert bench.after(TransferWanted("desk"))[-1].clip == "transferring"
    assert bench.state.ending is Ending.ANNOUNCING_TRANSFER
    (say,) = bench.after(TransferFinished("desk", TransferOutcome.BUSY))
    assert say.is_news and "busy" in say.prompt and bench.state.ending is Ending.NONE


def test_recovery_replaces_a_session_that_has_failed(alone):
    bench, failure = alone(Recovery), Failed(Fault.DROPPED)
    assert bench.after(failure) == [CloseSession(failure), Action.OPEN_SESSION]
    assert bench.state.session is Session.RECOVERING


def test_no_handler_is_entered_while_another_runs_and_consequences_come_first():
    dispatcher, steps = Dispatcher(), []

    class Receiver:
        @on(int)
        def _on_number(self, number):
            if number == 1:
                dispatcher.post(2)
                yield 3
            steps.append(number)

        def settle(self):
            steps.append("settled")

    dispatcher.connect([Receiver()], pytest.fail)
    dispatcher.post(1, 4)
    assert steps == [1, 2, 3, 4, "settled"]


def test_rules_that_never_settle_crash_their_call_and_not_the_process():
    dispatcher, errors = Dispatcher(), []

    class Restless:
        def settle(self):
            yield 1

    def on_crash(error):
        errors.append(error)
        dispatcher.connect((), None)

    dispatcher.connect([Restless()], on_crash)
    dispatcher.post()
    assert "do not settle" in str(*errors)
