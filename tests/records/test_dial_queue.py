"""Dials from the request to the ending, in each database."""

import asyncio
import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from aiohttp import web

from bridge.call.events import CallStarted, OptedOut
from bridge.carriers.base import rest
from bridge.config.tables import Outbound
from bridge.legs.model import Fault
from bridge.records import database, deleting, dial_queue
from bridge.records.do_not_call import normal_form
from bridge.records.schema import dials, microseconds, queue_state, timestamp
from bridge.switchboard import dialler, models
from tests.fakes.twilio import FakeTwilio
from tests.records.relay import Relay
from tests.records.support import (
    OUTBOUND,
    ask,
    eventually,
    get,
    other_node,
    short_call,
    stored_bytes,
)
from tests.support import until

ADA, BEN = "+12025550123", "+12025550124"
ALWAYS = OUTBOUND | {"hours": {"mon-sun": "00:00-24:00"}, "time_zone": "UTC"}


@pytest.fixture(autouse=True)
def brisk_dialler(monkeypatch):
    monkeypatch.setattr(dialler, "POLL_EVERY_S", 0.05)


def from_now(**delta):
    return (datetime.now(UTC) + timedelta(**delta)).isoformat()


async def dial(bridge, to=ADA, **order):
    return (await ask(bridge, "POST", "/api/calls", 201, json={"to": to} | order))["id"]


def batch(bridge, orders, status=201, **options):
    return ask(bridge, "POST", "/api/dials", status, json={"dials": orders} | options)


def done(bridge, dial_id):
    return eventually(lambda: get(bridge, f"/api/dials/{dial_id}"), lambda x: x["state"] == "done")


async def phone(bridge, number=0):
    await until(lambda: len(bridge.carrier.phones) > number)
    return bridge.carrier.phones[number]


async def rung(bridge):
    """Who has been rung, once the dialler has had its chance."""
    await asyncio.sleep(4 * dialler.POLL_EVERY_S)
    return [each.fields["To"] for each in bridge.carrier.phones]


def change(bridge, statement):
    return bridge.service.records.database.write(lambda db: db.execute(statement).close())


async def test_a_crowd_of_dials_waits_and_leaves_room_for_callers(harness):
    bridge = await harness.bridge(outbound=OUTBOUND, server={"max_calls": 5})
    await asyncio.gather(*(dial(bridge) for _ in range(100)))
    await phone(bridge, 3)
    assert len(await rung(bridge)) == 4
    await bridge.call()
    counts = await get(bridge, "/api/dials/counts")
    assert (counts["queued"], counts["calling"]) == (96, 4)


async def test_a_place_at_the_model_is_held_while_it_rings(harness):
    bridge = await harness.bridge(outbound=OUTBOUND, model={"max_sessions": 1})
    await dial(bridge, ADA), await dial(bridge, BEN)
    first = await phone(bridge)
    assert await rung(bridge) == [ADA]
    await first.report("no-answer")
    await (await phone(bridge, 1)).answer()
    await bridge.provider.session()


async def test_nobody_is_rung_while_the_model_is_down(harness, monkeypatch):
    monkeypatch.setattr(models, "PROBE_EVERY_S", 60)
    bridge = await harness.bridge(outbound=OUTBOUND)
    pool = bridge.service.switchboard.models
    state = pool.state(bridge.service.config.agents["default"].model)
    for _ in range(models.FAULTS_UNTIL_DOWN):
        pool.on_fault(state, Fault.UNREACHABLE)
    await dial(bridge)
    assert await rung(bridge) == []
    pool.on_ready(state)
    await phone(bridge)


class Unanswering(FakeTwilio):
    """Places the call, but its answer to that request is lost."""

    async def on_rest(self, request):
        answer = await super().on_rest(request)
        return await self.lose() if request.path.endswith("/Calls.json") else answer


async def too_late():
    await asyncio.sleep(0.3)
    return web.json_response({})


async def gateway_timeout():
    return web.Response(status=504)


@pytest.mark.parametrize("lose", [too_late, gateway_timeout])
async def test_a_call_that_the_carrier_did_not_confirm_is_served(harness, monkeypatch, lose):
    monkeypatch.setattr(rest, "_CREATE_TIMEOUT_S", 0.1)
    bridge = await harness.bridge(carrier=Unanswering, outbound=OUTBOUND)
    bridge.carrier.lose = lose
    dial_id, callee = await dial(bridge), await phone(bridge)
    await asyncio.sleep(0.4)
    assert await callee.answer()
    call = await get(bridge, f"/api/calls/{dial_id}")
    assert (call["state"], call["carrier_call_id"]) == ("live", callee.sid)


async def test_an_unconfirmed_call_without_a_callback_is_not_retried(harness, monkeypatch):
    monkeypatch.setattr(dialler, "ANSWER_SLACK_S", -30)
    bridge = await harness.bridge(carrier=Unanswering, outbound=OUTBOUND)
    bridge.carrier.lose = gateway_timeout
    result = await done(bridge, await dial(bridge, retries=1, retry_after_s=0.01))
    assert (result["end_reason"], result["attempts"]) == ("dial_failed", 1)
    assert "may have rung" in result["end_detail"]


async def test_failures_in_a_row_show_until_a_dial_works(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    bridge.carrier.rest_errors += [401] * 3
    for _ in range(3):
        assert (await done(bridge, await dial(bridge)))["end_reason"] == "dial_failed"
    report = await get(bridge, "/health")
    assert (report["status"], report["dials"]) == ("degraded", "the last 3 dials have failed")
    assert b"callbridge_dial_failures_in_a_row 3" in await get(bridge, "/metrics")
    await dial(bridge)
    await (await phone(bridge)).answer()
    await eventually(lambda: get(bridge, "/health"), lambda x: x["status"] == "ok")


async def test_the_pace_is_the_fleets(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND | {"calls_per_s": 0.01})
    await dial(bridge, ADA), await phone(bridge)
    async with other_node(bridge):
        await dial(bridge, BEN)
        assert await rung(bridge) == [ADA]
        await change(bridge, queue_state.update().values(last_claim_us=0))
        await phone(bridge, 1)


async def test_a_waiting_dial_has_a_record_and_can_be_hung_up(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND)
    real = await short_call(bridge)
    dial_id = await dial(bridge, not_before=from_now(hours=1), params={"day": "Monday"})
    call = await get(bridge, f"/api/calls/{dial_id}")
    assert (call["state"], call["to"], call["params"]) == ("queued", ADA, {"day": "Monday"})
    assert (call.keys(), call["usage"].keys()) == (real.keys(), real["usage"].keys())
    await ask(bridge, "POST", f"/api/calls/{dial_id}/hangup", 204)
    call = await get(bridge, f"/api/calls/{dial_id}")
    assert (call["state"], call["end_reason"]) == ("ended", "cancelled")
    await ask(bridge, "POST", f"/api/calls/{dial_id}/hangup", 404)


async def test_a_dial_waits_for_its_time_or_expires(harness, records):
    outbound = OUTBOUND | {"expire_after_s": 1}
    bridge = await harness.bridge(records=records, outbound=outbound, server={"max_calls": 1})
    not_before = from_now(seconds=0.3)
    await dial(bridge, ADA, not_before=not_before, expires_at=from_now(hours=1))
    await phone(bridge)
    assert bridge.seen[0][0].facts.started_at >= datetime.fromisoformat(not_before)
    late = await done(bridge, await dial(bridge, BEN))
    assert (late["end_reason"], late["attempts"]) == ("expired", 0)


async def test_hours_are_read_in_each_callees_zone(harness, records):
    hour = datetime.now(UTC).hour
    hours = {"mon-sun": f"{hour:02}:00-{(hour + 2) % 24:02}:00"}
    bridge = await harness.bridge(records=records, outbound=ALWAYS | {"hours": hours})
    asleep = await dial(bridge, ADA, time_zone="Asia/Tokyo")
    await dial(bridge, BEN), await phone(bridge)
    assert await rung(bridge) == [BEN]
    due_at = (await get(bridge, f"/api/dials/{asleep}"))["due_at"]
    assert due_at[11:16] == f"{(hour - 9) % 24:02}:00"


@pytest.mark.parametrize(
    ("hours", "since", "first"),
    [
        ({"mon-fri": "09:00-17:00"}, "2027-01-08T16:59Z", "2027-01-08T16:59"),
        ({"mon-fri": "09:00-17:00"}, "2027-01-08T17:00Z", "2027-01-11T09:00"),
        ({"mon-fri": "09:00-17:00"}, "2027-03-27T12:00Z", "2027-03-29T08:00"),  # summer time
        ({"sun": "01:10-01:40"}, "2027-03-21T02:00Z", "2027-04-04T00:10"),  # an hour is skipped
        ({"sun": "22:00-02:00"}, "2027-01-11T01:00Z", "2027-01-11T01:00"),
    ],
)
def test_the_next_opening(hours, since, first):
    outbound = Outbound(hours=hours, time_zone="Europe/London")
    assert timestamp(outbound.opening_us(microseconds(datetime.fromisoformat(since))))[:16] == first


async def test_only_busy_and_unanswered_calls_are_retried_and_only_if_asked(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND | {"retry_after_s": 0.01})
    for retries, statuses, reason in [
        (None, ["busy"], "busy"),
        (2, ["busy", "no-answer", "busy"], "busy"),
        (2, ["no-answer", "failed"], "dial_failed"),
    ]:
        first = len(bridge.carrier.phones)
        dial_id = await dial(bridge, retries=retries, params={"n": 1})
        for number, status in enumerate(statuses, first):
            await (await phone(bridge, number)).report(status)
        result = await done(bridge, dial_id)
        assert (result["end_reason"], result["attempts"]) == (reason, len(statuses))
        last = await get(bridge, f"/api/calls/{result['calls'][-1]}")
        assert (result["calls"][0], last["end_reason"]) == (dial_id, reason)
        assert last["params"] == {"n": 1}


async def test_a_time_that_is_not_written_year_first_is_refused(harness, records):
    bridge = await harness.bridge(records=records, outbound=ALWAYS)
    times = ["01/02/2027", "46419", "0900", "20270201", 3600, True]
    dials = [{"to": ADA, key: at} for at in times for key in ("not_before", "expires_at")]
    problems = (await batch(bridge, dials, 400))["problems"]
    assert ["year first" in each["error"] for each in problems] == [True] * len(dials)
    await dial(bridge, not_before=from_now(days=1)[:16].replace("T", " "))


async def test_a_batch_is_queued_whole_or_not_at_all(harness, records, monkeypatch):
    bridge = await harness.bridge(records=records, outbound=ALWAYS)
    later = {"not_before": from_now(hours=1)}
    good = [{"key": "a", "to": ADA} | later, {"key": "b", "to": BEN} | later]
    bad = [{"to": "+19005550123"}, good[0], 7, {"to": ADA, "time_zone": "EST"}]
    bad += [{"to": ADA, "expires_at": "2020-01-01"}, {"to": ADA, "not_before": "9999-12-31"}]
    refusal = await batch(bridge, good + bad, 403)
    assert [each["index"] for each in refusal["problems"]] == [2, 3, 4, 5, 6, 7]
    checked = await batch(bridge, good, 200, dry_run=True)
    assert [each["id"] for each in checked["dials"]] == [None, None]
    assert (await get(bridge, "/api/dials"))["dials"] == []

    (first,) = (await batch(bridge, good[:1], list="may"))["dials"]
    again, second = (await batch(bridge, good, list="may"))["dials"]
    assert (again["id"], again["repeated"], second["repeated"]) == (first["id"], True, False)
    await batch(bridge, [good[0] | {"to": BEN}], 409)
    page = await get(bridge, "/api/dials", list="may", limit=1)
    rest_of_it = await get(bridge, "/api/dials", list="may", after=page["next"])
    assert [each["to"] for each in page["dials"] + rest_of_it["dials"]] == [ADA, BEN]

    monkeypatch.setattr(dial_queue, "MAX_DIALS", 2)
    async with bridge.request("POST", "/api/calls", json={"to": ADA}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "60")
    await ask(bridge, "DELETE", f"/api/calls/{first['id']}", 204)
    await dial(bridge)


async def test_a_list_needs_hours(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    assert "outbound.hours" in (await batch(bridge, [{"to": ADA}], 400, list="may"))["error"]


async def test_a_single_dial_overtakes_a_list_and_a_list_is_cancelled(harness, records):
    bridge = await harness.bridge(records=records, outbound=ALWAYS, server={"max_calls": 1})
    await batch(bridge, [{"to": ADA, "retries": 1, "retry_after_s": 0.01}] * 3, list="may")
    first = await phone(bridge)
    await dial(bridge, BEN)
    await first.report("failed")
    await (await phone(bridge, 1)).report("busy")
    third = await phone(bridge, 2)
    assert await ask(bridge, "POST", "/api/dials/cancel?list=may") == {"cancelled": 1, "calling": 1}
    await third.report("busy")
    assert await rung(bridge) == [ADA, BEN, ADA]
    counts = await get(bridge, "/api/dials/counts", list="may")
    assert counts["end_reasons"] == {"dial_failed": 1, "busy": 1, "cancelled": 1}


async def test_a_dial_that_a_reload_forbids_is_not_placed(harness):
    bridge = await harness.bridge(outbound=OUTBOUND, server={"max_calls": 1})
    await dial(bridge, ADA)
    first, waiting = await phone(bridge), await dial(bridge, BEN)
    await bridge.service.reload(bridge.config(outbound={"allow": ["+44"]}))
    await first.report("busy")
    result = await done(bridge, waiting)
    assert (result["end_reason"], result["attempts"]) == ("not_allowed", 0)


async def test_the_do_not_call_list(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND)
    waiting = await dial(bridge, ADA, not_before=from_now(hours=1))
    body = {"numbers": ["(202) 555-0123", "1 202 555 0123"]}
    assert await ask(bridge, "POST", "/api/do-not-call", json=body) == {"added": 1, "cancelled": 1}
    for dial_id in (waiting, await dial(bridge, ADA)):
        assert (await get(bridge, f"/api/dials/{dial_id}"))["end_reason"] == "do_not_call"
    (entry,) = (await get(bridge, "/api/do-not-call"))["numbers"]
    assert (entry["number"], entry["source"]) == (ADA, "api")
    for number in ("5550123", "me", "+1\0"):
        await ask(bridge, "POST", "/api/do-not-call", 400, json={"numbers": [number]})
    for status in (204, 404):
        await ask(bridge, "DELETE", "/api/do-not-call", status, params={"number": ADA})
    await dial(bridge, ADA), await phone(bridge)


@pytest.mark.parametrize(
    ("number", "normal"),
    [
        ("020 7946 0000", "+442079460000"),
        ("+44 020 7946 0000", "+442079460000"),
        ("00442079460000", "+442079460000"),
        ("12025550123", ADA),
        ("sip:+12025550123@pbx.example.com:5060", ADA),
        ("sip:Desk@PBX.example.com:5060", "sip:desk@pbx.example.com"),
        ("200", "200"),
    ],
)
def test_numbers_have_one_normal_form(number, normal):
    assert normal_form(number, "+442079460999") == normal_form(normal, None) == normal


async def test_a_person_who_opts_out_is_not_rung_again(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND)
    tomorrow = await dial(bridge, not_before=from_now(days=1))
    await dial(bridge)
    await (await phone(bridge)).answer()
    await until(lambda: bridge.seen[0][0].line)
    await (await bridge.provider.session()).call_tools(("a", "do_not_call", {}))
    assert (await done(bridge, tomorrow))["end_reason"] == "do_not_call"
    async with other_node(bridge):
        assert (await get(bridge, "/api/do-not-call", number=ADA))["numbers"][0]["source"] == "call"


async def test_an_opt_out_outlasts_a_database_that_is_down(harness, postgres):
    bridge = await harness.bridge(records={"url": postgres.new_database()}, outbound=OUTBOUND)
    dial_id, callee = await dial(bridge), await phone(bridge)
    await callee.answer()
    await until(lambda: bridge.seen[0][0].line)
    await asyncio.to_thread(postgres.stop)
    try:
        await (await bridge.provider.session()).call_tools(("a", "do_not_call", {}))
        await bridge.event(OptedOut)
        await callee.hang_up()
        await ask(bridge, "POST", "/api/calls", 503, json={"to": BEN})
        await eventually(lambda: get(bridge, "/health"), lambda x: "out of reach" in x["dials"])
    finally:
        await asyncio.to_thread(postgres.start)
    assert (await done(bridge, dial_id))["end_reason"] == "caller_hung_up"
    assert (await done(bridge, await dial(bridge)))["end_reason"] == "do_not_call"


async def test_a_retry_is_checked_against_the_do_not_call_list(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    dial_id, callee = await dial(bridge, retries=1, retry_after_s=0.01), await phone(bridge)
    await ask(bridge, "POST", "/api/do-not-call", json={"numbers": [ADA]})
    await callee.report("busy")
    result = await done(bridge, dial_id)
    assert (result["end_reason"], result["attempts"]) == ("do_not_call", 1)


async def test_deleting_and_retention_reach_dials(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    later = {"not_before": from_now(hours=1)}
    await dial(bridge, ADA, params={"name": "Rumpelstiltskin"}, **later)
    result = await ask(bridge, "DELETE", "/api/calls", params={"number": ADA})
    assert result == {"deleted": 1, "still_live": 0}
    assert not [x for x in (b"rumpelstiltskin", ADA[1:].encode()) if x in stored_bytes(bridge)]
    waiting, old = await dial(bridge, BEN, **later), await dial(bridge, BEN, **later)
    await ask(bridge, "POST", f"/api/dials/{old}/cancel")
    await change(bridge, dials.update().values(queued_us=1))
    await deleting.delete_older(bridge.service.records.database, 1)
    assert [each["id"] for each in (await get(bridge, "/api/dials"))["dials"]] == [waiting]


@pytest.mark.parametrize("settings", [{"transcripts": False}, {"enabled": False}])
async def test_what_records_withhold_goes_when_the_dial_is_done(harness, settings):
    bridge = await harness.bridge(outbound=OUTBOUND, records=settings)
    dial_id = await dial(bridge, params={"name": "Rumpelstiltskin"})
    await (await phone(bridge)).report("busy")
    assert bridge.seen[0][0].facts.params == {"name": "Rumpelstiltskin"}
    await done(bridge, dial_id)
    call = await get(bridge, f"/api/calls/{dial_id}")
    assert (call["end_reason"], call["params"]) == ("busy", {})
    await harness.stack.aclose()
    assert b"rumpelstiltskin" not in stored_bytes(bridge)
    assert (ADA[1:].encode() in stored_bytes(bridge)) == ("transcripts" in settings)


async def test_the_exports_have_the_params_and_who_answered(harness):
    bridge = await harness.bridge(outbound=OUTBOUND)
    await dial(bridge, params={"day": "Monday"}, detect_machine=True)
    await (await phone(bridge)).pick_up("human")
    (row,) = csv.DictReader(io.StringIO((await get(bridge, "/api/export")).decode()))
    assert (json.loads(row["params"]), row["answered_by"]) == ({"day": "Monday"}, "human")


async def test_a_node_that_was_taken_for_dead_corrects_the_ending(harness, records):
    bridge = await harness.bridge(records=records, outbound=OUTBOUND)
    dial_id, callee = await dial(bridge, retries=1), await phone(bridge)
    async with other_node(bridge):
        await change(bridge, dials.update().values(lease_us=1))
        assert (await done(bridge, dial_id))["end_reason"] == "interrupted"
    await callee.report("busy")
    assert (await done(bridge, dial_id))["end_reason"] == "busy"


@pytest.mark.parametrize("sent", [b"UPDATE dials SET state", b"SET last_claim_us"])
async def test_a_connection_that_goes_mute_in_a_claim(harness, postgres, monkeypatch, sent):
    monkeypatch.setattr(database, "WRITE_DEADLINE_S", 1)
    relay = await harness.stack.enter_async_context(Relay(postgres.socket_path).running())
    url = postgres.url_through(relay.port, postgres.new_database())
    bridge = await harness.bridge(records={"url": url}, outbound=OUTBOUND)
    relay.mute_at = sent
    dial_id = await dial(bridge)
    await (await phone(bridge)).report("busy")
    result = await done(bridge, dial_id)
    assert (result["attempts"], len(bridge.events(CallStarted)), relay.mute_at) == (1, 1, None)


async def test_a_claim_whose_answer_was_lost_goes_back_to_the_queue(harness, monkeypatch):
    claim, losses = dial_queue.claim, [TimeoutError()]

    def lossy_claim(db, *arguments):
        if not isinstance(result := claim(db, *arguments), float) and losses:
            db.commit()
            raise losses.pop()
        return result

    monkeypatch.setattr(dial_queue, "claim", lossy_claim)
    bridge = await harness.bridge(outbound=OUTBOUND)
    dial_id = await dial(bridge)
    await (await phone(bridge)).report("busy")
    assert ((await done(bridge, dial_id))["calls"], losses) == ([dial_id], [])


def queued_row(name, agent):
    texts = dict.fromkeys(("id", "carrier", "from_number", "callee", "list_name"), name)
    numbers = dict.fromkeys(("queued_us", "due_us", "retries", "retry_after_us"), 1)
    lane = {"lane": f"1 {agent} ", "state": "queued"}
    return texts | numbers | lane | {"expires_us": 2**62, "keeps_number": True}


def every_job(db):
    owner, new = dial_queue.Owner("token", "a"), queued_row("new", "up")
    dial_queue.add(db, [dial_queue.NewDial("key", "", new)], dry_run=False)
    assert dial_queue.claim(db, owner, 0, lambda lane: lane.agent == "up").id == "new"
    dial_queue.expire(db)
    dial_queue.interrupt_abandoned(db, owner, holds_name=True)
    dial_queue.report(db, owner, (), {"new": "busy"})
    dial_queue.end_queued(db, dials.c.callee.in_(["new"]), "do_not_call")
    dial_queue.cancel_calling(db, dials.c.list_name == "new")


def sqlite_steps(db):
    steps, connection = [], db.connection.driver_connection
    connection.set_progress_handler(lambda: steps.append(1), 1)
    every_job(db)
    connection.set_progress_handler(None, 1)
    return len(steps)


def postgres_rows_read(db):
    read = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
    before = db.scalar(sa.text(read))
    every_job(db)
    return db.scalar(sa.text(read)) - before


@pytest.mark.parametrize("has_old_statistics", [False, True])
async def test_no_job_reads_through_the_queue(harness, records, has_old_statistics):
    """The dials that wait are another agent's, so they are in the way."""
    bridge = await harness.bridge(records=records)

    def fill(db):
        if has_old_statistics:
            over = {"due_us": None, "state": "done"}
            db.execute(dials.insert(), [queued_row(f"old{n}", "up") | over for n in range(1000)])
            db.exec_driver_sql("ANALYZE dials")
        numbers = sa.select(sa.literal_column("1").label("n")).cte(recursive=True, nesting=True)
        numbers = numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < 100_000))
        row = {key: sa.literal(value) for key, value in queued_row("", "down").items()}
        row |= dict.fromkeys(("id", "callee"), sa.cast(numbers.c.n, sa.Text))
        db.execute(dials.insert().from_select(list(row), sa.select(*row.values())))

    maintain = bridge.service.records.database.maintain
    await maintain(fill)
    assert await maintain(postgres_rows_read if records else sqlite_steps) < 4000
