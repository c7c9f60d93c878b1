"""What a call hands on, so that another process can take it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from bridge.call.events import MessageTaken
from bridge.call.transcript import Entry
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.line import Transfer
from bridge.legs.model import Usage


class SideEffect(Struct):
    """All the calls of one tool with equal arguments."""

    digest: str  # of the tool and the arguments
    tool: str
    successes: int = 0
    last_success: dict[str, Any] | None = None  # as the model may see it
    number: int = 0  # of that success, among all of the call's
    is_in_doubt: bool = False  # it has begun, and its outcome is not known


class Checkpoint(Struct):
    """What a call's record lacks, or holds only masked."""

    facts: CallFacts
    notes: list[tuple[float, str]] | None = None  # with their times; None if nothing said is kept
    side_effects: list[SideEffect] = []
    hand_overs: int = 0
    time_limit_s: float | None = None  # from the start of the call; None until it is answered
    had_line: bool = False
    transfer: Transfer | None = None  # that was ringing
    goodbye: EndReason | None = None  # the call was already being ended
    messages: list[MessageTaken] = []
    stream: int = 0  # the number of the latest


@dataclass(frozen=True)
class Past:
    """All that is known of a call whose process has gone."""

    checkpoint: Checkpoint
    epoch: int  # higher than that of any process that had the call before
    elapsed_s: float = 0
    lines: Sequence[Entry] | None = None  # None if what was said has not been kept
    usage: Usage = field(default_factory=Usage)
    cost_usd: float | None = None
    unpriced: tuple[str, ...] = ()
    record: Mapping[str, Any] = field(default_factory=dict)  # for whoever keeps that going
