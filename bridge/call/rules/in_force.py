"""Which rules a call has, in the order in which they hear a message and settle."""

from bridge.call.rules.answer_watchdog import AnswerWatchdog
from bridge.call.rules.answering_machine import AnsweringMachine
from bridge.call.rules.barge_in import BargeIn
from bridge.call.rules.goodbye import Goodbye
from bridge.call.rules.greeting import Greeting
from bridge.call.rules.holding import Holding
from bridge.call.rules.keypad import Keypad
from bridge.call.rules.limits import Limits
from bridge.call.rules.manual_turns import ManualTurns
from bridge.call.rules.operator import Operator
from bridge.call.rules.recorded_message import RecordedMessage
from bridge.call.rules.recovery import Recovery
from bridge.call.rules.response_gate import ResponseGate
from bridge.call.rules.resumption import Resumption
from bridge.call.rules.retries import Retries
from bridge.call.rules.rule import Rule
from bridge.call.rules.silence import Silence
from bridge.call.rules.transfer import Transfers
from bridge.call.state import State

# Those that decide come first, and those that fill a silence last.
_RULES = (
    BargeIn, ResponseGate, ManualTurns, Keypad, AnsweringMachine, AnswerWatchdog, Greeting, Limits,
    Operator, Retries, Recovery, Resumption, Goodbye, Transfers, RecordedMessage, Holding, Silence,
)  # fmt: skip


def rules_for(state: State) -> list[type[Rule]]:
    is_needed = {ManualTurns: state.has_manual_turns, RecordedMessage: state.settings.take_message}
    return [rule for rule in _RULES if is_needed.get(rule, True)]
