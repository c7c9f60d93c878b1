"""The routes of `/api` that queue, read and cancel dials, and keep the do-not-call list."""

import re
from typing import Annotated, Any

import sqlalchemy as sa
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from bridge.records import dial_queue, dial_reading, do_not_call
from bridge.records.database import Database
from bridge.records.dial_queue import DialEnd
from bridge.records.dial_reading import DialSelection, ListName
from bridge.records.schema import dials, now_us
from bridge.records.selection import MAX_PAGE
from bridge.records.worker import throttled
from bridge.server.answers import answer, error, filled_in
from bridge.settings import PhoneNumber, Table, shaped
from bridge.switchboard import Switchboard
from bridge.switchboard.dial_intake import (
    KEY_PATTERN,
    KEY_RULE,
    NUMBER,
    DialRefused,
    DialRequest,
    Intake,
    KeyedRequest,
)
from bridge.switchboard.dialler import Dialler

_STATUS = {"invalid": 400, "forbidden": 403, "conflict": 409, "full": 429}
_RETRY_AFTER_S = 60
_NO_SUCH_DIAL = "There is no such dial."

Number = Annotated[
    PhoneNumber, shaped(f"(?a:{NUMBER.pattern})", "must be a phone number, such as +12025550123")
]


class _Batch(Table):
    dials: list[Any] = Field(min_length=1, max_length=MAX_PAGE)
    list_name: ListName | None = Field(None, alias="list")
    dry_run: bool = False


class _OfList(Table):
    list_name: ListName | None = Field(None, alias="list")


class _Numbers(Table):
    numbers: list[Number] = Field(min_length=1, max_length=MAX_PAGE)


class _OneNumber(Table):
    number: Number


class _NumberSelection(Table):
    number: Number | None = None
    after: str = Field("", pattern=r"^[ -~]{0,400}$")
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)


def refusal_answer(refusal: DialRefused, prefix: str = "", **more: Any) -> web.Response:
    response = error(_STATUS[refusal.why], f"{prefix}{refusal}", code=refusal.why, **more)
    if refusal.why == "full":
        response.headers["Retry-After"] = str(_RETRY_AFTER_S)
    return response


async def cancel_dials(
    dialler: Dialler, database: Database, which: sa.ColumnElement[bool]
) -> dict[str, int]:
    await dialler.catch_up()
    queue, cancelled = database.queue_in_bulk, 0
    # Twice, as a call that ends between the first two steps may queue its retry.
    for _ in range(2):
        while count := await queue(dial_queue.end_queued, which, DialEnd.CANCELLED):
            cancelled += count
        calling = await queue(dial_queue.cancel_calling, which)
    return {"cancelled": cancelled, "calling": calling}


class DialApi:
    """`Api` guards these routes, and answers for what they raise."""

    def __init__(self, switchboard: Switchboard, dialler: Dialler, database: Database) -> None:
        self._switchboard, self._dialler, self._database = switchboard, dialler, database
        self._intake = Intake(database)

    def routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", "/api/calls", self._add_one),
            ("POST", "/api/dials", self._add_many),
            ("GET", "/api/dials", self._list),
            ("GET", "/api/dials/counts", self._count),
            ("GET", "/api/dials/lists", self._lists),
            ("POST", "/api/dials/cancel", self._cancel_list),
            ("GET", "/api/dials/{id}", self._show),
            ("POST", "/api/dials/{id}/cancel", self._cancel_one),
            ("GET", "/api/do-not-call", self._list_numbers),
            ("POST", "/api/do-not-call", self._add_numbers),
            ("DELETE", "/api/do-not-call", self._remove_number),
        ]

    async def _cancel(self, which: sa.ColumnElement[bool]) -> web.Response:
        return answer(await cancel_dials(self._dialler, self._database, which))

    async def _add_one(self, request: web.Request) -> web.Response:
        key = request.headers.get("Idempotency-Key")
        if key is not None and not re.fullmatch(KEY_PATTERN, key):
            return error(400, f"Idempotency-Key {KEY_RULE}.")
        wanted = DialRequest.model_validate_json(await request.read())
        keyed = KeyedRequest.model_construct(**dict(wanted), key=key)
        (result,) = await self._intake.add(self._switchboard.config, [keyed])
        if isinstance(result, DialRefused):
            return refusal_answer(result)
        self._dialler.wake()
        return answer({"id": result["id"]}, 200 if result["repeated"] else 201)

    async def _add_many(self, request: web.Request) -> web.Response:
        batch = _Batch.model_validate_json(await request.read())
        results = await self._intake.add(
            self._switchboard.config, batch.dials, batch.list_name, dry_run=batch.dry_run
        )
        if faulty := [(at, x) for at, x in enumerate(results) if isinstance(x, DialRefused)]:
            problems = [{"index": at, "code": x.why, "error": str(x)} for at, x in faulty]
            return refusal_answer(faulty[0][1], f"dials.{faulty[0][0]}: ", problems=problems)
        self._dialler.wake()
        is_any_new = any(isinstance(x, dict) and not x["repeated"] for x in results)
        return answer({"dials": results}, 201 if is_any_new and not batch.dry_run else 200)

    def _opening_us(self, due_us: int, time_zone: str) -> int:
        now = now_us()
        opening_us = self._switchboard.config.outbound.opening_us(max(due_us, now), time_zone)
        return due_us if opening_us == now else opening_us

    async def _list(self, request: web.Request) -> web.Response:
        wanted = DialSelection.model_validate(filled_in(request.query))
        await self._dialler.catch_up()
        return answer(await self._database.read(dial_reading.page, wanted, self._opening_us))

    async def _lists(self, request: web.Request) -> web.Response:
        await self._dialler.catch_up()
        return answer({"lists": await self._database.read(dial_reading.lists)})

    async def _count(self, request: web.Request) -> web.Response:
        wanted = _OfList.model_validate(filled_in(request.query))
        await self._dialler.catch_up()
        return answer(await self._database.read(dial_reading.counts, wanted.list_name))

    async def _show(self, request: web.Request) -> web.Response:
        await self._dialler.catch_up()
        dial = await self._database.read(
            dial_reading.one, request.match_info["id"], self._opening_us
        )
        return answer(dial) if dial else error(404, _NO_SUCH_DIAL)

    async def _cancel_one(self, request: web.Request) -> web.Response:
        if not await self._database.read(dial_reading.stored, request.match_info["id"]):
            return error(404, _NO_SUCH_DIAL)
        return await self._cancel(dial_reading.has_id(request.match_info["id"]))

    async def _cancel_list(self, request: web.Request) -> web.Response:
        if not (name := _OfList.model_validate(filled_in(request.query)).list_name):
            return error(400, "Say which list to cancel with ?list=.")
        return await self._cancel(dials.c.list_name == name)

    def _normal_form(self, number: str) -> str:
        return do_not_call.normal_form(number, self._switchboard.config.outbound.from_number)

    async def _list_numbers(self, request: web.Request) -> web.Response:
        wanted = _NumberSelection.model_validate(filled_in(request.query))
        number = wanted.number and self._normal_form(wanted.number)
        await self._dialler.catch_up()
        page = await self._database.read(do_not_call.page, number, wanted.after, wanted.limit)
        return answer(page)

    async def _add_numbers(self, request: web.Request) -> web.Response:
        given = _Numbers.model_validate_json(await request.read()).numbers
        numbers = await self._database.read(lambda _: [*map(self._normal_form, throttled(given))])
        for at, number in enumerate(numbers):
            # Listing it would bar nobody, though it would seem to.
            if number.isdecimal() and not self._switchboard.config.outbound.allows(number):
                return error(400, f"numbers[{at}]: begin it with + and its country code")
        added, cancelled = await self._database.queue(do_not_call.add, numbers, "api")
        return answer({"added": added, "cancelled": cancelled})

    async def _remove_number(self, request: web.Request) -> web.Response:
        number = self._normal_form(_OneNumber.model_validate(dict(request.query)).number)
        await self._dialler.catch_up()
        if await self._database.queue(do_not_call.remove, number):
            return web.Response(status=204)
        return error(404, "This number is not on the list.")
