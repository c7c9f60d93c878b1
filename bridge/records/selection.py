"""The filters of a list, an export and the totals."""

from datetime import UTC, datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, ValidationInfo

from bridge.legs.facts import EndReason
from bridge.records.schema import microseconds
from bridge.records.times import parse_time
from bridge.settings import Table, TimeZone, shaped

MAX_PAGE = 500
_END_OF_TIME_US = 2**62


def _typed_time(text: object, info: ValidationInfo) -> object:
    if not isinstance(text, str):
        return text
    now = datetime.now(info.data.get("time_zone", UTC))
    return parse_time(text, now.replace(microsecond=now.microsecond // 1000 * 1000))


def _ending(text: object) -> object:
    if text not in (endings := [*EndReason, "interrupted"]):
        raise ValueError(f"must be one of {', '.join(endings)}")
    return text


Moment = Annotated[datetime, BeforeValidator(_typed_time)]
Label = Annotated[str, Field(max_length=255, pattern=r"^[^\x00-\x1f]*$")]
Outcome = Annotated[
    str, shaped(r"(?s)[^:]*:.*", "must be a field and a value, as in reason:billing")
]


class Selection(Table):
    """Which calls. `before` is the `next` or `previous` of another page."""

    q: str = Field("", max_length=200)
    number: str | None = Field(None, min_length=1, max_length=255)
    agent: Label | None = None
    state: Literal["live", "past", "ended", "interrupted"] | None = None
    end_reason: Annotated[str, BeforeValidator(_ending)] | None = None
    refusal: Label | None = None
    failed_tool: str | None = None
    outcome: Outcome | None = None
    having: Literal["barge_ins", "false_pauses", "failed_tools", "messages", "cost"] | None = None
    min_delay_ms: int | None = Field(None, ge=0, le=65_535)
    min_cost_usd: float | None = Field(None, ge=0)
    time_zone: TimeZone = ZoneInfo("UTC")
    since: Moment | None = None
    until: Moment | None = None
    before: str | None = Field(None, pattern=r"^[0-9]{1,18}-[0-9]{1,18}$")
    limit: int = Field(50, ge=1, le=MAX_PAGE)

    @property
    def period_us(self) -> range:
        until_us = microseconds(self.until) if self.until else _END_OF_TIME_US
        return range(microseconds(self.since) if self.since else 0, until_us)
