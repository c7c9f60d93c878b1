"""Decides from the conversation what comes next: a fixed line, or a question for the chat model.

A small model takes the bridge's bracketed prompts for the caller's words, so it never sees one.
"""

import json
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Protocol, TypedDict

from bridge.echo.responder import Turn
from bridge.legs import prompts

_MANNER = "You are speaking on the phone. Answer in one or two short sentences, without lists."
_NOT_CAUGHT = "Sorry, I didn't catch that. Could you say it again?"
_BACK_AGAIN = "Sorry, I lost you for a moment. Please go on."
_NO_TRANSFER = "Sorry, I could not put you through. Can I help you with anything else?"
_TAKING_OVER = "Hello, I am taking over this call. How can I help?"
_NO_KEYS = "Sorry, I can't use the keypad. Please tell me what you need."
_LINES = {
    prompts.GREET: "Hello, how can I help you?",
    prompts.STILL_THERE: "Are you still there?",
    prompts.GOODBYE: "Thank you for calling. Goodbye.",
    prompts.GOODBYE_SILENT: "I can't hear you, so I will hang up now. Goodbye.",
    prompts.GOODBYE_FORCED: "Sorry, I have to end the call now. Please ring again. Goodbye.",
    prompts.ANNOUNCE_TRANSFER: "One moment, I am transferring you.",
    prompts.LOST_THREAD: "Sorry, the line dropped and I lost the thread. Where were we?",
    prompts.TAKE_UP_AGAIN: "I am back. How else can I help?",
    prompts.DIGITS_FAILED: "Sorry, I could not press the keys.",
}


def _pattern(prompt: str) -> re.Pattern[str]:
    """Matches that prompt with anything in the place of each @."""
    return re.compile(re.escape(prompt).replace("@", "(.*)"), re.DOTALL)


_GREET_WITH = _pattern(prompts.greet_with("@"))
_KEYED = _pattern(prompts.keyed("@"))
_RECITE = _pattern(prompts.recite("@"))
_LANGUAGE = re.compile(r" \[Speak [^\[\]]+\.\]$")  # as `prompts.in_language` adds it
_LINES_BY_PATTERN = {
    _pattern(prompts.transfer_failed("@", "@")): _NO_TRANSFER,
    _pattern(prompts.unreachable("@", "@")): _NO_TRANSFER,
    _pattern(prompts.handed_over("")): _TAKING_OVER,
    _pattern(prompts.handed_over("@")): _TAKING_OVER,
}


class Message(TypedDict):
    role: str
    content: str


class Chat(Protocol):
    """A text model that streams its reply. It gets at most `history_chars` of past turns."""

    history_chars: int
    understands_keys: bool

    def reply(self, messages: Sequence[Message]) -> AsyncGenerator[str]: ...


def next_step(instructions: str, turns: Sequence[Turn], chat: Chat) -> str | list[Message]:
    """The words to say, or the messages to put to the chat model."""
    turns = [replace(turn, text=_LANGUAGE.sub("", turn.text)) for turn in turns]
    left = list(turns)
    # Skip empty turns and cut replies, to answer the last turn that has no whole answer.
    while left and (left[-1].is_cut or not (_fixed_line(left[-1]) or _words(left[-1]))):
        left.pop()
    if left and left[-1].role == "user":
        if _KEYED.fullmatch(left[-1].text) and not chat.understands_keys:
            return _NO_KEYS
        system = Message(role="system", content=f"{instructions}\n\n{_MANNER}".strip())
        return _fixed_line(left[-1]) or [system, *_history(left, chat.history_chars)]
    if not turns:
        return _LINES[prompts.GREET]
    was_cut_off = turns[-1].text in (prompts.RECONNECTED, prompts.LINE_DROPPED)
    return _BACK_AGAIN if was_cut_off else _NOT_CAUGHT


def _fixed_line(turn: Turn) -> str | None:
    if given := _GREET_WITH.fullmatch(turn.text) or _RECITE.fullmatch(turn.text):
        return str(json.loads(f'"{given[1]}"'))
    lines = (line for pattern, line in _LINES_BY_PATTERN.items() if pattern.fullmatch(turn.text))
    return next(lines, _LINES.get(turn.text))


def _words(turn: Turn) -> str:
    if keys := _KEYED.fullmatch(turn.text):
        names = ({"*": "star", "#": "hash"}.get(key, key) for key in keys[1])
        return f"I pressed {' '.join(names)} on my phone."
    return "" if turn.text.startswith("[") else turn.text.strip()


def _history(turns: Sequence[Turn], room_chars: int) -> list[Message]:
    """The latest turns that fit. They alternate from the caller's on, as chat templates demand."""
    messages: list[Message] = []
    for turn in reversed(turns):
        words = _words(turn)
        if messages and len(words) > room_chars:
            break
        words, room_chars = words[-room_chars:], room_chars - len(words)
        if words and messages and messages[0]["role"] == turn.role:
            messages[0]["content"] = f"{words} {messages[0]['content']}"
        elif words:
            messages.insert(0, Message(role=turn.role, content=words))
    return messages[1:] if messages[0]["role"] == "assistant" else messages
