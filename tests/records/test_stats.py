"""Totals and filters, held against a plain count over the whole records."""

import json
import math
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from bridge.call import events
from bridge.legs.facts import EndReason
from bridge.records import blocks, deleting, indexing, periods, stats, stored_calls, writing
from bridge.records.journal import Journal
from bridge.records.schema import calls, microseconds
from bridge.records.settings import RecordSettings
from tests.processes import run, write_config
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, get, listed, stored_bytes


class Day:
    """Made-up calls of the last ten days, stored as those of another node."""

    def __init__(self, bridge):
        self.database, self.chance = bridge.service.records.database, random.Random(1)
        self.journals = {}

    def begin(self):
        chance, noted = self.chance, []
        call = ScriptedCall(
            lambda _, event: noted.append(event), caller=f"+120255501{chance.randrange(3):02}"
        )
        call.facts.agent = chance.choice(["sales", "support", "night"])
        call.facts.started_at -= timedelta(days=chance.random() * 10)
        call.settings = SimpleNamespace(**vars(call.settings) | {"max_call_s": 10**7})
        self.journals[call] = journal = Journal(call, "b.2", RecordSettings())
        call._observe = lambda _, event: journal.note(event)
        call.elapsed_s = chance.randrange(5, 99)
        call.bill = SimpleNamespace(usd=chance.choice([None, 0.25, 0.0125]), unpriced=[])
        call.says("caller", chance.choice(["A refund.", "A table."]))
        for _ in range(chance.randrange(8)):
            call.emit(events.Answered(chance.randrange(200, 3000)))
            tool = chance.choice(["book", "look_up"]), chance.choice(["ok", "error", "timeout"])
            call.emit(
                chance.choice(
                    [
                        events.ToolFinished(*tool, 5, {}, {}),
                        events.Resumed(chance.choice(["noise", "backchannel"])),
                        events.BargedIn("speech", 100, 50),
                    ]
                )
            )
        return call

    async def store(self, *some):
        changes = [self.journals[call].take_change() for call in some]
        await self.database.write(writing.store, changes, with_hook=False)

    async def end(self, *some):
        for call in some:
            call.end()
            call.end_reason = self.chance.choice([EndReason.TRANSFERRED, EndReason.SILENCE])
        await self.store(*some)

    async def review(self, call, outcome):
        review = json.dumps({"summary": "", "outcome": outcome, "review_error": None})
        change = calls.update().filter_by(id=call.facts.id).values(review=review)
        await self.database.write(lambda db: db.execute(change).close())


def events_of(record, kind):
    return [event for event in record["events"] if event["type"] == kind]


def failed_tools(record):
    return {tool["name"] for tool in events_of(record, "tool") if tool["outcome"] != "ok"}


def ending(record):
    return "interrupted" if record["state"] == "interrupted" else record["end_reason"]


def counted(records):
    delays = sorted(x["delay_ms"] for each in records for x in events_of(each, "reply"))
    costs = [each["cost_usd"] for each in records if each["cost_usd"] is not None]
    outcomes = {}
    for each in records:
        for field, value in (each["outcome"] or {}).items():
            outcomes.setdefault(field, Counter())[json.dumps(value).strip('"')] += 1
    return {
        "calls": len(records),
        "live": sum(each["state"] == "live" for each in records),
        "duration_s": sum(each["duration_s"] for each in records),
        "end_reasons": Counter(filter(None, map(ending, records))),
        "refusals": {},
        "replies": len(delays),
        **{
            f"p{x}_ms": delays[math.ceil(len(delays) * x / 100) - 1] if delays else None
            for x in (50, 95)
        },
        "barge_ins": sum(each["barge_ins"] for each in records),
        "false_pauses": sum(len(events_of(each, "false_pause")) for each in records),
        "messages": 0,
        "cost_usd": pytest.approx(sum(costs)) if costs else None,
        "failed_tools": Counter(name for each in records for name in failed_tools(each)),
        "outcomes": outcomes,
    }


FILTERS = [
    ({}, lambda x: True),
    ({"state": "past", "agent": "sales"}, lambda x: x["state"] != "live" and x["agent"] == "sales"),
    ({"state": "live"}, lambda x: x["state"] == "live"),
    ({"end_reason": "interrupted"}, lambda x: x["state"] == "interrupted"),
    (
        {"end_reason": "silence", "q": "refund"},
        lambda x: ending(x) == "silence" and "refund" in str(x),
    ),
    ({"number": "+1 202 555 0101"}, lambda x: x["from"] == "+12025550101"),
    ({"failed_tool": "book"}, lambda x: "book" in failed_tools(x)),
    ({"having": "failed_tools"}, failed_tools),
    ({"having": "false_pauses"}, lambda x: events_of(x, "false_pause")),
    (
        {"having": "barge_ins", "min_cost_usd": "0.1"},
        lambda x: x["barge_ins"] and x["cost_usd"] == 0.25,
    ),
    ({"outcome": "urgent:true"}, lambda x: x["outcome"] and x["outcome"]["urgent"]),
    ({"min_delay_ms": 2700}, lambda x: any(y["delay_ms"] >= 2700 for y in events_of(x, "reply"))),
]


async def check(bridge, ids, filters=FILTERS):
    exported = [
        json.loads(x) for x in (await get(bridge, "/api/export", format="jsonl")).splitlines()
    ]
    assert sorted(each["id"] for each in exported) == sorted(ids)
    exported.sort(key=lambda each: each["started_at"], reverse=True)
    for query, is_wanted in filters:
        records = list(filter(is_wanted, exported))
        totals = await get(bridge, "/api/stats", **query)
        assert {key: totals[key] for key in counted([])} == counted(records), query
        assert totals["agents"] == {
            agent: counted([x for x in records if x["agent"] == agent])
            for agent in {each["agent"] for each in records}
        }
        assert sum(period["calls"] for period in totals["periods"]) == len(records)
        for period in totals["periods"]:
            since, until = period.pop("since"), period.pop("until")
            assert period == counted([x for x in records if since <= x["started_at"] < until])
        page = await get(bridge, "/api/calls", limit=500, **query)
        assert [each["id"] for each in page["calls"]] == [each["id"] for each in records]
        assert (page["total"], page["pending"], totals["pending"]) == (len(records), 0, 0)


async def test_totals_stay_exact_through_all_that_can_happen_to_a_call(
    harness, records, monkeypatch
):
    monkeypatch.setattr(blocks, "CALLS_IN_A_BLOCK", 8)
    bridge = await harness.bridge(records=records)
    day, database = Day(bridge), bridge.service.records.database
    made = [day.begin() for _ in range(60)]
    ids, late = {call.facts.id for call in made}, made[::7]
    await day.store(*made)
    await day.end(*(call for call in made if call not in late))
    await check(bridge, ids, FILTERS[:1])
    await indexing.catch_up(database)
    assert len(await database.read(blocks.extents)) > 4
    for number, call in enumerate(made[1:40:7] + made[2:40:7]):
        await day.review(call, {"reason": ["billing", "other"][number % 2], "urgent": number < 5})
    await database.write(writing._interrupt, [call.facts.id for call in late[:6]], False)
    await check(bridge, ids, FILTERS[:5])
    await indexing.catch_up(database)
    late[0].emit(events.Answered(2999))
    await day.store(*late[:2])  # live after all
    await day.end(*late[1:3])
    await check(bridge, ids, FILTERS[:5])
    await indexing.catch_up(database)
    await ask(bridge, "DELETE", f"/api/calls/{made[1].facts.id}", 204)
    await deleting.delete_older(database, 8)
    oldest = datetime.now(UTC) - timedelta(days=8)
    is_live = [late[0], *late[6:]].__contains__
    kept = [x for x in made if x is not made[1] and (x.facts.started_at > oldest or is_live(x))]
    gone = calls.delete().filter_by(id=next(x for x in kept if x not in late).facts.id)
    gone_id = await database.write(lambda db: db.scalar(gone.returning(calls.c.id)))  # by hand
    await check(bridge, ids := {x.facts.id for x in kept} - {gone_id})
    await indexing.catch_up(database)
    await check(bridge, ids, FILTERS[:1])


async def test_a_call_that_changes_while_it_is_indexed_is_indexed_again(
    harness, records, monkeypatch
):
    bridge = await harness.bridge(records=records, server={"node": "c"})
    day, read_entries = Day(bridge), stored_calls.read_entries
    change = calls.update().values(end_reason="busy")

    def read_then_change(*arguments, **options):
        monkeypatch.undo()
        read_entries(*arguments, **options)
        with day.database.backend.transaction(5) as db:
            db.execute(change)

    await day.end(day.begin())
    monkeypatch.setattr(stored_calls, "read_entries", read_then_change)
    await indexing.catch_up(day.database)
    assert (await get(bridge, "/api/stats"))["end_reasons"] == {"busy": 1}


async def test_outcomes_of_every_shape(harness, monkeypatch):
    monkeypatch.setattr(stats, "MAX_OUTCOME_VALUES", 2)
    bridge = await harness.bridge()
    day = Day(bridge)
    await day.end(*(made := [day.begin() for _ in range(3)]))
    for call, name in zip(made, ["Quill", "Ada", "Ben"], strict=True):
        outcome = {"tags": ["a:b", "c", "c"], "at": {"day": 2}, "none": None, "note": "long " * 20}
        await day.review(call, outcome | {"name": name})
    await indexing.catch_up(day.database)
    outcomes = (await get(bridge, "/api/stats"))["outcomes"]
    assert outcomes == {"at.day": {"2": 3}, "tags": {"a:b": 3, "c": 3}}
    assert len(await listed(bridge, outcome="tags:a:b")) == 3
    assert await listed(bridge, outcome="name:Quill") == [made[0].facts.id]
    await ask(bridge, "DELETE", f"/api/calls/{made[0].facts.id}", 204)
    assert b"quill" not in stored_bytes(bridge)


async def test_pages_lead_both_ways(harness):
    bridge = await harness.bridge()
    day = Day(bridge)
    await day.end(*(day.begin() for _ in range(7)))
    same_time = calls.update().values(started_us=calls.c.serial // 3 + 10**15)
    await day.database.write(lambda db: db.execute(same_time).close())
    cursors, pages = [""], []
    while cursors[-1] is not None:
        pages.append(await get(bridge, "/api/calls", limit=3, before=cursors[-1]))
        cursors.append(pages[-1]["next"])
    assert [(x["offset"], x["total"]) for x in pages] == [(0, 7), (3, 7), (6, 7)]
    assert [page["previous"] for page in pages] == [None, *cursors[:2]]
    assert [call["id"] for page in pages for call in page["calls"]] == await listed(bridge)
    (last,) = pages[2]["calls"]
    assert (last["node"], last["worker"]) == ("b", 2)
    await ask(bridge, "DELETE", f"/api/calls/{last['id']}", 204)
    empty = await get(bridge, "/api/calls", limit=3, before=cursors[2])
    assert (empty["calls"], empty["total"], empty["previous"]) == ([], 6, cursors[1])


@pytest.mark.parametrize(
    ("zone", "since", "until", "bucket", "first", "hours"),
    [
        (
            "Asia/Kathmandu",
            "2027-01-05T09:20",
            "2027-01-05T17:00",
            "hour",
            "2027-01-05T09:00",
            [1] * 8,
        ),
        (
            "UTC",
            "2027-01-05T09:22",
            "2027-01-05T09:26",
            "5 minutes",
            "2027-01-05T09:20",
            [1 / 12] * 2,
        ),
        ("Europe/London", "2026-10-25", "2026-10-26", "hour", "2026-10-25", [1] * 25),
        (
            "Europe/London",
            "2027-03-26T12:00",
            "2027-03-31",
            "day",
            "2027-03-26",
            [24, 24, 23, 24, 24],
        ),
        ("Asia/Tokyo", "2027-01-06", "2027-05-01", "week", "2027-01-04", [168] * 17),
        ("UTC", "2025-01-31", "2027-03-01", "month", "2025-01-01", [744, 672, 744, 720]),
        ("UTC", "2000-06-01", "2027-03-01", "year", "2000-01-01", [8784, 8760]),
    ],
)
def test_periods_follow_the_reader_s_clock(zone, since, until, bucket, first, hours):
    since_us, until_us, first_us = (
        microseconds(datetime.fromisoformat(x).replace(tzinfo=ZoneInfo(zone)))
        for x in (since, until, first)
    )
    name, edges_us = periods.divide(range(since_us, until_us), ZoneInfo(zone))
    assert (name, edges_us[0]) == (bucket, first_us)
    assert edges_us[-2] < until_us <= edges_us[-1]
    assert [(b - a) / 3.6e9 for a, b in pairwise(edges_us)][: len(hours)] == hours


async def test_odd_questions_get_an_answer_or_a_reason(harness):
    bridge = await harness.bridge()
    assert (await get(bridge, "/api/stats"))["calls"] == 0
    day = Day(bridge)
    await day.end(day.begin())
    for query, count in [("since=1970&until=9999", 1), ("since=2100", 0), ("since=2h&until=3h", 0)]:
        assert (await ask(bridge, "GET", f"/api/stats?{query}"))["calls"] == count
    today = await get(bridge, "/api/stats", since="today", time_zone="Asia/Kolkata")
    assert today["periods"][0]["since"].endswith("T18:30:00.000Z")
    for query in ("time_zone=Mars", "outcome=x", "having=x", "min_delay_ms=-1", "end_reason=x"):
        refusal = await ask(bridge, "GET", f"/api/stats?{query}&since=today", 400)
        assert refusal["error"].startswith(query.partition("=")[0])


async def test_the_command_prints_what_the_api_gives(harness):
    bridge = await harness.bridge()
    write_config(harness.folder / "callbridge.toml", bridge.tables)
    day = Day(bridge)
    await day.end(*(day.begin() for _ in range(9)))
    totals = await get(bridge, "/api/stats", agent="sales")
    del totals["records_enabled"]
    _, text = await run(harness.folder, "calls", "stats", "--agent", "sales", "--format", "jsonl")
    assert (
        json.loads(text)["agents"] == totals["agents"] and json.loads(text).keys() == totals.keys()
    )
    _, text = await run(harness.folder, "calls", "stats", "--agent", "sales")
    rows = [line.split() for line in text.splitlines()]
    shown = {key: totals[key] for key in ("calls", "p95_ms")} | totals["end_reasons"]
    assert [x for x in shown.items() if [x[0], str(x[1])] not in rows] == []
