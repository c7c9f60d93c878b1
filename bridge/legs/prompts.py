"""Everything that the bridge itself says to a model. Brackets set it apart from the caller."""

import json
from typing import Any

from bridge.legs.languages import name_of

GREET = "[The call is connected. Greet the caller.]"
PICK_UP = (
    "[A noise cut you off. If the caller said something, answer it. "
    "Otherwise go on from where you stopped.]"
)
UNANSWERED = (
    "[The caller may have spoken and has had no answer. "
    "If you heard them, answer. If not, ask them to say it again.]"
)
ANSWER_AFTER_ALL = "[The caller did not hear your answer to what they just said. Give it now.]"
TRY_AGAIN = "[Your last answer did not reach the caller. Give it now.]"
RECONNECTED = (
    "[The connection dropped for a moment. Do not greet again. Go on from where you were.]"
)
LINE_DROPPED = (
    "[The line dropped for a moment, so each of you may have missed the other's last words. "
    "Do not greet again. Say sorry in a few words, and go on from where you were.]"
)
LOST_THREAD = (
    "[The line dropped in the middle of this call, and you no longer know what was said. Do not "
    "greet again. Say that you are sorry to have lost the thread, and ask where you had got to.]"
)
TAKEN_OVER = "[A colleague took the call over here. You do not hear what they say.]"
TAKE_UP_AGAIN = "[You have the call again. Do not greet. Say that you are back, and go on helping.]"
STILL_THERE = "[The caller has been silent for a while. Ask briefly whether they are still there.]"
GOODBYE = "[The call is about to end. Say a short goodbye.]"
GOODBYE_SILENT = "[The caller is still silent, so the call will now end. Say a short goodbye.]"
GOODBYE_FORCED = "[The call has to end now. Apologise, invite the caller to ring again, and stop.]"
DIGITS_FAILED = "[The keys could not be pressed after all.]"
TOO_MANY_HAND_OVERS = "Not transferred: this call has been passed round enough. Help them yourself."
ANNOUNCE_TRANSFER = "[Tell the caller in one sentence that you are transferring them.]"


def _data(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def greet_with(text: str) -> str:
    return f"[The call is connected. Greet the caller with exactly these words: {_data(text)}]"


def in_language(text: str, language: str | None) -> str:
    """The prompt is in English, which a model would otherwise take up."""
    return f"{text} [Speak {name_of(language)}.]" if language else text


def handed_over(summary: str) -> str:
    noted = f" Their note: {_data(summary)}." if summary else ""
    return (
        "[A colleague has handed this call over to you, and all so far was said and done by them."
        f"{noted} Say who you are, and go on helping. Do not make the caller repeat anything.]"
    )


def from_operator(text: str) -> str:
    return f"[A supervisor, whom the caller cannot hear, tells you this. Act on it: {_data(text)}]"


def person_spoke(duration_s: int, note: str) -> str:
    noted = f" Their note: {_data(note)}" if note else ""
    return f"[A colleague spoke with the caller for {duration_s} s, which you did not hear.{noted}]"


def out_of_hours(when: str, hours: Any) -> str:
    if when == "closed":
        return "Not transferred: that line is only for when we are closed. Offer other help."
    return (
        "Not transferred: we are closed now, and nobody would answer. Tell the caller, and offer "
        f"other help. The usual opening hours: {_data(hours)}"
    )


def unreachable(destination: str, why: str) -> str:
    return f"[The caller asked for {_data(destination)} by a key. {why}]"


def recite(text: str) -> str:
    return f"[Read this out word for word, and say nothing else: {_data(text)}]"


def carry_on(last_words: str) -> str:
    where = f", which was at about {_data(last_words)}" if last_words else ""
    return (
        "[Your reply broke off, though the caller did not interrupt, and they have heard nothing "
        f"since. Go on from where it stopped{where}.]"
    )


def broke_off(reason: str) -> str:
    return (
        f"[Your reply was stopped before its end ({_data(reason)}). Do not repeat it. Round it off "
        "in one short sentence or, if you may not go on, say so and offer other help.]"
    )


def keyed(digits: str) -> str:
    return f"[The caller pressed these keys: {digits}]"


def keyed_privately(count: int) -> str:
    return f"[The caller keyed in {count} private digits. Call the tool that takes them.]"


def wrong_entry(count: int, least: int, most: int) -> str:
    return (
        f"The caller pressed {count} keys, but {least} to {most} digits are needed. "
        "Ask again, and call this tool again."
    )


def transfer_failed(destination: str, outcome: str) -> str:
    return (
        f"[The transfer to {_data(destination)} did not go through: {outcome.replace('_', ' ')}. "
        "The caller is back with you. Tell them, and offer other help.]"
    )


def tool_returned(name: str, arguments: Any, output: Any) -> str:
    return f"[You called {name} with {_data(arguments)}. It returned {_data(output)}]"


def tool_in_doubt(name: str) -> str:
    return (
        f"[You had just called {name} when the line dropped. It may or may not have taken effect. "
        "Check that before you call it again.]"
    )


def tool_done(name: str) -> str:
    return f"[Earlier in this call you called {name}, and it succeeded. Do not do that twice.]"


def tool_running(name: str) -> str:
    return f"[Your call of {name} is still running. Do not repeat it; its result will follow.]"
