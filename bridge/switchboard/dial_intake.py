"""The way into the queue of outbound calls: requests are checked, and stored once each."""

import asyncio
import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from bridge.config import Config
from bridge.config.mistakes import explain
from bridge.config.tables import MAX_WAIT_S, Retries, Wait
from bridge.legs.schedule import timeout
from bridge.records import dial_queue, do_not_call
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.dial_queue import Added, Lane, NewDial
from bridge.records.schema import Row, microseconds, now_us, party_of, timestamp
from bridge.settings import PhoneNumber, Table, TimeZone, shaped, suggestion

NUMBER = re.compile(r"\+?[0-9]{2,20}|sip:[\w.+-]{1,64}@[\w.-]{1,253}(:[0-9]{1,5})?", re.ASCII)
KEY_RULE = "must be 1 to 255 ASCII characters"
KEY_PATTERN = r"[\x00-\x7f]{1,255}"
_STORING_DEADLINE_S = 30  # with the wait behind a crowd of other requests
_CHECKED_AT_ONCE = 4  # between two turns of the event loop


def _year_first(value: Any) -> Any:
    """Pydantic would take 0900, or a spreadsheet's serial number, for a time in 1970."""
    if not re.match(r"\d{4}-\d\d-\d\d", str(value)):
        raise ValueError("must be written year first, such as 2027-02-01T09:00")
    return value


Moment = Annotated[datetime, BeforeValidator(_year_first)]


class DialRequest(Table):
    """Its fields' names and defaults are in the hashes of stored keys, so they cannot change."""

    to: PhoneNumber
    from_number: PhoneNumber | None = Field(None, alias="from")
    agent: str | None = None
    carrier: str | None = None
    params: dict[str, Any] = {}
    thread_id: str | None = None
    detect_machine: bool | None = None
    not_before: Moment | None = None
    expires_at: Moment | None = None
    time_zone: TimeZone | None = None
    retries: Retries | None = None
    retry_after_s: Wait | None = None


class KeyedRequest(DialRequest):
    key: Annotated[str, shaped(KEY_PATTERN, KEY_RULE)] | None = None


_DEFAULTS = {name: field.default for name, field in DialRequest.model_fields.items()}


class DialRefused(Exception):
    """Nothing was queued. `why` is "invalid", "forbidden", "conflict" or "full"."""

    def __init__(self, why: str, message: str) -> None:
        super().__init__(message)
        self.why = why


class Intake:
    """Takes requests one at a time, so that a crowd of them cannot keep the dialler waiting."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._storing = asyncio.Lock()

    async def add(
        self,
        config: Config,
        requests: Sequence[Any],
        list_name: str | None = None,
        *,
        dry_run: bool = False,
    ) -> list[Row | DialRefused]:
        """An answer for each `KeyedRequest`, or its JSON. If any is a refusal, none is queued.

        After a `StoreError` they may have been queued all the same.
        """
        if list_name and not config.outbound.hours:
            raise DialRefused("invalid", "list: needs outbound.hours, so that nobody is woken")
        checked, keys = [], set[str]()
        for count, request in enumerate(requests, 1):
            checked.append(_check(config, request, list_name, keys))
            if count % _CHECKED_AT_ONCE == 0:
                await asyncio.sleep(0)
        wanted = [new for new, _ in checked]
        try:
            async with timeout(_STORING_DEADLINE_S), self._storing:
                results = await self._database.queue_in_bulk(
                    dial_queue.add, wanted, dry_run=dry_run
                )
        except TimeoutError:
            raise StoreError("the database does not answer") from None
        except dial_queue.QueueFull:
            message = f"The queue holds {dial_queue.MAX_DIALS:,} at most."
            raise DialRefused("full", message) from None
        return [
            _answer(result, verdict, dry_run)
            for result, (_, verdict) in zip(results, checked, strict=True)
        ]


def _answer(result: Added, verdict: str | DialRefused, dry_run: bool) -> Row | DialRefused:
    if result.is_conflict:
        return DialRefused("conflict", "This idempotency key was used for another request.")
    if isinstance(verdict, DialRefused) and not result.is_repeat:
        return verdict
    return {
        "id": None if dry_run and not result.is_repeat else result.id,
        "repeated": result.is_repeat,
        "do_not_call": result.is_barred,
        "due_at": None if result.is_repeat or result.is_barred else verdict,
    }


def _check(
    config: Config, given: Any, list_name: str | None, keys: set[str]
) -> tuple[NewDial, str | DialRefused]:
    """The dial, and either when it is due or what is wrong with it."""
    try:
        request = KeyedRequest.model_validate(given)
    except ValidationError as invalid:
        return NewDial(None, "", None), DialRefused("invalid", "; ".join(explain(invalid)))
    if request.key in keys:
        return NewDial(None, "", None), DialRefused("invalid", "key: an earlier dial has it too")
    if request.key:
        keys.add(request.key)
    values = vars(request)
    fields = {name: values[name] for name, default in _DEFAULTS.items() if values[name] != default}
    key_hash = request.key and _hash(request.key)
    request_hash = _hash(json.dumps(fields, sort_keys=True, default=str))
    try:
        row, first_us = _row(config, request, list_name)
    except DialRefused as refusal:  # a repeat is answered even if it could not be queued now
        return NewDial(key_hash, request_hash, None), refusal.with_traceback(None)
    return NewDial(key_hash, request_hash, row), timestamp(first_us)


def check_route(config: Config, to: str, carrier: str) -> None:
    """What must hold both when a dial is queued and when it is placed."""
    if not config.outbound.allows(to):
        raise DialRefused("forbidden", "to: begins with none of the prefixes in outbound.allow")
    if carrier not in config.lines:
        raise DialRefused("invalid", f"carrier: name one; {suggestion(carrier, config.lines)}")
    if lack := config.lines[carrier].cannot("dial"):
        raise DialRefused("invalid", f"carrier: {carrier} cannot place calls: {lack}")


def _row(config: Config, request: DialRequest, list_name: str | None) -> tuple[Row, int]:
    """Also returns the first moment at which it may be placed."""
    outbound, caller_id = config.outbound, request.from_number or config.outbound.from_number
    if not NUMBER.fullmatch(request.to):
        raise DialRefused("invalid", "to: must be a phone number, such as +12025550123")
    only = next(iter(config.lines)) if len(config.lines) == 1 else ""
    carrier = request.carrier or outbound.carrier or only
    check_route(config, request.to, carrier)
    if caller_id is None or not NUMBER.fullmatch(caller_id):
        raise DialRefused("invalid", "from: must be a number of yours; or set outbound.from")
    agent = request.agent or config.agent_for(caller_id) or ""
    if agent not in config.agents:
        raise DialRefused("invalid", f"agent: name one; {suggestion(agent, config.agents)}")
    lane = Lane(list_name is not None, agent, request.time_zone.key if request.time_zone else "")
    times, first_us = _times(config, request, lane)
    wishes = {name: getattr(request, name) for name in ("params", "thread_id", "detect_machine")}
    row = {
        "id": uuid.uuid4().hex[:20],
        "list_name": list_name,
        "lane": str(lane),
        "state": "queued",
        "carrier": carrier,
        "from_number": caller_id,
        "to_number": request.to,
        "party": party_of(request.to),
        "callee": do_not_call.normal_form(request.to, outbound.from_number or caller_id),
        "keeps_number": config.records.enabled,
        "request": json.dumps(wishes),
    }
    return row | times, first_us


def _times(config: Config, request: DialRequest, lane: Lane) -> tuple[Row, int]:
    outbound, now = config.outbound, now_us()

    def in_zone(moment: datetime) -> int:
        zone = moment.tzinfo or request.time_zone or outbound.time_zone
        return microseconds(moment.replace(tzinfo=zone))

    due_us = max(0, in_zone(request.not_before)) if request.not_before else 0
    if due_us > now + MAX_WAIT_S * 10**6:
        raise DialRefused("invalid", "not_before: is more than a year ahead")
    first_us = outbound.opening_us(max(now, due_us), lane.time_zone)
    retries = outbound.retries if request.retries is None else request.retries
    retry_after_us = int((request.retry_after_s or outbound.retry_after_s) * 1e6)
    expires_us = first_us + int(outbound.expire_after_s * 1e6) + retries * retry_after_us
    if request.expires_at:
        expires_us = in_zone(request.expires_at)
        if expires_us <= first_us:
            first = timestamp(first_us)
            raise DialRefused("invalid", f"expires_at: the dial cannot be placed before {first}")
        if expires_us > first_us + MAX_WAIT_S * 10**6:
            raise DialRefused("invalid", "expires_at: is more than a year after the dial is due")
    times = {"due_us": due_us, "expires_us": expires_us}
    return times | {"retries": retries, "retry_after_us": retry_after_us}, first_us


def _hash(text: str) -> str:
    """People put phone numbers in their keys, and a key outlives its call's record."""
    return hashlib.sha256(text.encode()).hexdigest()
