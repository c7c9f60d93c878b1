"""Who is on a call, and the ways in which it can end."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal

AnsweredBy = Literal["human", "machine", "screener", "fax", "unknown"]


@dataclass
class CallFacts:
    """What the bridge itself knows of a call. None of it comes from the model."""

    carrier: str
    carrier_call_id: str
    from_number: str  # caller ID, which can be forged
    to_number: str
    outbound: bool = False
    agent: str = ""  # empty until the call is routed
    params: dict[str, Any] = field(default_factory=dict)
    thread_id: str | None = None  # a stored conversation to continue, named by the user's own code
    answered_by: AnsweredBy | None = None
    listens_for_machine: bool = False  # set by a line that was asked who answered, and cannot tell
    is_greeting_over: bool = False  # set by a line whose verdict "machine" has waited for the beep
    asks_again: bool = False  # set by a carrier that asks what to do when a stream has broken
    query: str = ""  # the user's part of the webhook's URL, for the carrier to bring back then
    region_url: str = ""  # of the API, with a carrier whose calls are known in one region only
    retry_id: str = ""  # the same in each try at this call, where `carrier_call_id` is not
    bounces_in_drain: bool = False  # a balancer will then offer the call to another node
    forwarded_from: str | None = None  # the number first dialled, if it was forwarded to ours
    verification: str | None = None  # the carrier's STIR/SHAKEN verdict on the caller ID
    headers: dict[str, str] = field(default_factory=dict)  # those that the config has chosen
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:20])
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def as_json(self) -> dict[str, Any]:
        """The form in which the user's hooks and tools get them."""
        return {
            "id": self.id,
            "carrier": self.carrier,
            "carrier_call_id": self.carrier_call_id,
            "direction": "outbound" if self.outbound else "inbound",
            "from": self.from_number,
            "to": self.to_number,
            "forwarded_from": self.forwarded_from,
            "verification": self.verification,
            "headers": self.headers,
            "agent": self.agent,
            "params": self.params,
        }


class EndReason(StrEnum):
    CALLER_HUNG_UP = "caller_hung_up"
    AGENT_HUNG_UP = "agent_hung_up"
    OPERATOR_HUNG_UP = "operator_hung_up"
    TRANSFERRED = "transferred"
    SILENCE = "silence"
    TIME_LIMIT = "time_limit"
    COST_LIMIT = "cost_limit"
    SHUTDOWN = "shutdown"
    REFUSED = "refused"  # only in a record: the caller was turned away, and no call began
    # An outbound call that never became a conversation.
    BUSY = "busy"
    NO_ANSWER = "no_answer"
    MACHINE = "machine"
    LEFT_MESSAGE = "left_message"
    DIAL_FAILED = "dial_failed"
    # The line's fault.
    NO_STREAM = "no_stream"
    LINE_LOST = "line_lost"
    LINE_STALLED = "line_stalled"
    LINE_FLOODED = "line_flooded"
    LINE_MALFORMED = "line_malformed"
    # The model's fault, and ours.
    MODEL_FAILED = "model_failed"
    INTERNAL_ERROR = "internal_error"

    @property
    def leaves_phone_leg_up(self) -> bool:
        """Whether the bridge still has to hang up."""
        return self not in {self.CALLER_HUNG_UP, self.TRANSFERRED, self.BUSY}
