"""The tools that act on the call itself."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.call.actions import SendDigits
from bridge.call.dispatch import Message
from bridge.call.events import MessageTaken, OptedOut
from bridge.call.inputs import HangUpWanted, TransferWanted
from bridge.call.settings import Conversation
from bridge.call.state import State
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.tools import (
    DO_NOT_CALL,
    END_CALL,
    SEND_DIGITS,
    TAKE_MESSAGE,
    TRANSFER_CALL,
    ToolError,
    ToolSpec,
)

_WHEN = {"always": "", "open": " (only while we are open)", "closed": " (only while we are closed)"}
_MESSAGE_CHARS = {"name": 200, "number": 64, "message": 2000}
_MAX_MESSAGES = 10


def _object(required: list[str], **properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def specs(settings: Conversation, *, is_outbound: bool = False) -> list[ToolSpec]:
    tools = []
    if settings.end_call:
        description = "Hang up, once the caller has nothing more to say. Say goodbye as you do."
        tools.append(ToolSpec(END_CALL, description, _object([])))
    if settings.transfers:
        places = "; ".join(
            f"{name}: {to.description}{_WHEN[to.when]}" for name, to in settings.transfers.items()
        )
        parameters = _object(
            ["destination"],
            destination={"type": "string", "enum": [*settings.transfers], "description": places},
            summary={"type": "string", "description": "One sentence for whoever picks up."},
        )
        description = "Transfer the caller. Tell the caller as you do."
        tools.append(ToolSpec(TRANSFER_CALL, description, parameters))
    if settings.take_message:
        parameters = _object(
            [*_MESSAGE_CHARS],
            name={"type": "string", "description": "The caller's name."},
            number={"type": "string", "description": "Where to ring them back."},
            message={"type": "string", "description": "All that they want passed on."},
        )
        description = "Store a message for the staff. Read the number back to the caller first."
        tools.append(ToolSpec(TAKE_MESSAGE, description, parameters))
    if is_outbound:
        description = "Put this person on the do-not-call list, if they ask not to be rung again."
        tools.append(ToolSpec(DO_NOT_CALL, description, _object([])))
    if settings.keypad.send:
        parameters = _object(["digits"], digits={"type": "string", "description": "0-9, * and #"})
        tools.append(ToolSpec(SEND_DIGITS, "Press keys, to work a phone menu.", parameters))
    return tools


def run(state: State, name: str, arguments: Mapping[str, Any]) -> tuple[Message, str]:
    """Returns what is to happen, and what the model is told."""
    if name == END_CALL:
        hang_up = HangUpWanted(
            EndReason.AGENT_HUNG_UP, prompts.GOODBYE, is_cancellable=True, by_agent=True
        )
        return hang_up, (
            "The call ends once you have been heard. If the caller speaks first it stays open; "
            "then call end_call again when you are done."
        )
    if name == TRANSFER_CALL:
        destination, summary = arguments.get("destination"), arguments.get("summary")
        if not isinstance(destination, str) or destination not in state.settings.transfers:
            raise ToolError(f"destination must be one of: {', '.join(state.settings.transfers)}")
        if why := state.why_unreachable(destination):
            raise ToolError(why)
        summary = summary if isinstance(summary, str) else ""
        wanted = TransferWanted(destination, summary, by_agent=True)
        return wanted, "The transfer starts once you have been heard. You will be told if it fails."
    if name == DO_NOT_CALL:
        return OptedOut(), "They will not be rung again. Tell them."
    if name == TAKE_MESSAGE:
        return _message(state, arguments), "The message is stored. Tell the caller."
    digits = arguments.get("digits")
    if not isinstance(digits, str) or not re.fullmatch(r"[0-9*#]{1,32}", digits):
        raise ToolError("digits must be 1 to 32 of 0-9, * and #")
    if state.caller is None or not state.caller.line.sends_digits:
        raise ToolError("This line cannot send keys.")
    return SendDigits(digits), "The keys were pressed."


def _message(state: State, arguments: Mapping[str, Any]) -> MessageTaken:
    parts = {}
    for key, most_chars in _MESSAGE_CHARS.items():
        value = arguments.get(key)
        parts[key] = text = str(value).strip() if type(value) in (str, int) else ""
        if len(text) > most_chars:
            raise ToolError(f"Not stored: {key} may have {most_chars} characters at most.")
    if not parts["message"]:
        raise ToolError("Not stored: message is empty.")
    taken = MessageTaken(parts["name"], parts["number"], parts["message"])
    if taken in state.messages:
        raise ToolError("That very message is stored already.")
    if len(state.messages) >= _MAX_MESSAGES:
        raise ToolError(f"Not stored: a call may leave {_MAX_MESSAGES} messages at most.")
    return taken
