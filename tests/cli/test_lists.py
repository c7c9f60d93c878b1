"""`callbridge dial` against a real bridge and its queue."""

import asyncio
import csv
from datetime import UTC, datetime, timedelta

import pytest

from bridge.cli import CommandError, dial
from bridge.cli.arguments import parse
from tests.fakes.chat import FakeChat
from tests.harness import merged
from tests.processes import write_config
from tests.support import until

NUMBERS = ["+12025550123", "+12025550124", "+12025550125"]
PEOPLE = "Name,Phone\nAda,202-555-0123\nBo,+1 202 555 0124\nCy,2025550125\n"
OUTBOUND = {"allow": ["+1"], "from": "+12025550102", "calls_per_s": 100}
OUTBOUND |= {"hours": {"mon-sun": "00:00-24:00"}, "time_zone": "UTC"}
TOMORROW = (datetime.now(UTC) + timedelta(days=1)).isoformat(timespec="minutes")


@pytest.fixture
async def bridge(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.cli.lists.queue.POLL_S", 0.02)
    monkeypatch.chdir(tmp_path)
    bridge = await harness.bridge(outbound=OUTBOUND)
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    (tmp_path / "people.csv").write_text(PEOPLE)
    return bridge


def run(bridge, *words):
    return asyncio.create_task(dial.run(parse(["dial", "--url", bridge.service.local_url, *words])))


async def phone_of(bridge, number, attempt=0):
    def phones():
        return [phone for phone in bridge.carrier.phones if phone.order["To"] == number]

    await until(lambda: len(phones()) > attempt)
    return phones()[attempt]


def results(bridge, *columns):
    lines = (bridge.folder / "people-results.csv").read_text("utf-8-sig").splitlines()
    return [tuple(row[column] for column in columns) for row in csv.DictReader(lines)]


async def dials(bridge):
    async with bridge.request("GET", "/api/dials") as response:
        return (await response.json())["dials"]


async def test_a_list_that_is_interrupted_goes_on_and_rings_nobody_twice(bridge, capsys):
    command = run(bridge, "--list", "people.csv")
    ada, bo, cy = [await phone_of(bridge, number) for number in NUMBERS]
    await ada.pick_up()
    model = await bridge.provider.session()
    await model.speak(60, "Goodbye.")
    await model.call_tools(("a", "end_call", {}))
    assert await bridge.ending() == "agent_hung_up"
    assert bridge.seen[0][0].facts.params == {"name": "Ada"}
    command.cancel()
    with pytest.raises(asyncio.CancelledError):
        await command
    assert results(bridge, "Name", "dial_state")[1:] == [("Bo", "calling"), ("Cy", "calling")]
    assert "goes on without this command" in capsys.readouterr().err

    edited = "Phone;Name\n2025550125;Cy\n2025550126;Di\n2025550124;Bo\n2025550123;Ada\n"
    (bridge.folder / "people.csv").write_text(edited)
    command = run(bridge, "--list", "people.csv")
    await (await phone_of(bridge, "+12025550126")).report("busy")
    await bo.report("no-answer")
    await cy.report("failed")
    await command
    endings = {"Cy": "dial_failed", "Di": "busy", "Bo": "no_answer", "Ada": "agent_hung_up"}
    assert results(bridge, "Name", "end_reason") == list(endings.items())
    assert results(bridge, "attempts") == [("1",)] * 4 and len(bridge.carrier.phones) == 4
    assert "4 rows: 1 to ring, 3 queued before" in capsys.readouterr().err


async def test_a_fault_in_a_late_batch_stops_the_first_from_being_queued(bridge, capsys):
    rows = "".join(f"{'é' * 100},+1303555{number:04},\n" for number in range(600))
    faults = "A,1.2E+10,\nB,+442079460000,\nC,2025550123,Mars\nD,2025550124,,46419\n"
    headings = "Name,Phone,Time zone,Not before"
    (bridge.folder / "people.csv").write_text(f"{headings}\n{rows}{faults}", "utf-8")
    with pytest.raises(CommandError, match="Nothing was queued: 4 faulty rows"):
        await run(bridge, "--list", "people.csv")
    rounded, abroad, zone, serial = capsys.readouterr().err.splitlines()[-4:]
    assert "row 605" in serial and "year first" in serial
    assert 'row 602 ("1.2E+10"): a spreadsheet has rounded' in rounded
    assert "row 603" in abroad and "outbound.allow" in abroad
    assert "row 604" in zone and "time_zone" in zone
    assert await dials(bridge) == []


async def test_a_dry_run_shows_each_row_and_queues_nothing(bridge, capsys):
    await bridge.request("POST", "/api/do-not-call", json={"numbers": [NUMBERS[1]]})
    await run(bridge, "--list", "people.csv", "--dry-run", "--param", "site=A")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("row")] == [
        'row 2: +12025550123 ring now {"site": "A", "name": "Ada"}',
        'row 3: +12025550124 on the do-not-call list {"site": "A", "name": "Bo"}',
        'row 4: +12025550125 ring now {"site": "A", "name": "Cy"}',
    ]
    assert await dials(bridge) == [] and not (bridge.folder / "people-results.csv").exists()


async def test_a_long_list_is_judged_as_if_each_row_were_asked_about(bridge, capsys, monkeypatch):
    await bridge.request("POST", "/api/do-not-call", json={"numbers": ["+13035550500"]})
    rows = "".join(f"+1303555{number:04},,\n" for number in range(505))
    for last in range(2):
        rows += f"+44207946000{last},,\n+1202555010{last},Mars,\n+1202555011{last},,{TOMORROW}\n"
    rows += f"+12025550120,,,{'x' * 60_000}\n"
    (bridge.folder / "people.csv").write_text(f"Phone,Time zone,Not before,Note\n{rows}")
    plans = []
    for long_list_rows in (5000, 10):
        monkeypatch.setattr("bridge.cli.lists.queue.LONG_LIST_ROWS", long_list_rows)
        await run(bridge, "--list", "people.csv", "--dry-run", "--skip-faulty")
        plans.append([line for line in capsys.readouterr().out.split("\n") if line[:3] == "row"])
    assert plans[0] == plans[1]
    counts = {"ring now": 504, "ring from": 2, "do-not-call": 1, "faulty": 5}
    assert {kind: sum(kind in line for line in plans[1]) for kind in counts} == counts


async def test_faulty_rows_can_be_skipped_and_a_busy_one_retried(bridge):
    (bridge.folder / "people.csv").write_text("Name,Phone\nA,2025550123\nB,\nA,2025550123\n")
    options = "--skip-faulty", "--retries", "1", "--retry-after-s", "0.01"
    command = run(bridge, "--list", "people.csv", *options)
    for attempt in range(2):
        await (await phone_of(bridge, NUMBERS[0], attempt)).report("busy")
    await command
    rung = ("done", "busy", "2")
    assert results(bridge, "dial_state", "end_reason", "attempts") == [
        *(rung, ("skipped", "", ""), rung)
    ]


async def test_a_list_can_be_cancelled_and_not_changed_under_its_name(bridge, capsys):
    command = run(bridge, "--list", "people.csv", "--not-before", TOMORROW)
    await until(lambda: "0 of 3 done" in capsys.readouterr().err)
    with pytest.raises(CommandError, match='no list "other"'):
        await run(bridge, "--list", "people.csv", "--cancel", "--name", "other")
    await run(bridge, "--list", "people.csv", "--cancel")
    await command
    assert results(bridge, "end_reason") == [("cancelled",)] * 3 and not bridge.carrier.phones
    with pytest.raises(CommandError, match="3 faulty rows"):
        await run(bridge, "--list", "people.csv")
    assert "give a new --name" in capsys.readouterr().err
    await run(bridge, "--list", "people.csv", "--name", "again", "--dry-run")


async def test_a_list_that_would_expire_half_rung_is_pointed_out(bridge, capsys):
    await run(bridge, "--list", "people.csv", "--dry-run")
    assert "expire" not in capsys.readouterr().err
    slow = {"outbound": {"calls_per_s": 0.025, "expire_after_s": 100}}
    write_config(bridge.folder / "callbridge.toml", merged(bridge.tables, slow))
    await run(bridge, "--list", "people.csv", "--dry-run")
    assert "Only about 2 can be rung before they expire" in capsys.readouterr().err


async def test_the_results_wait_for_a_calls_summary(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.cli.lists.queue.POLL_S", 0.02)
    monkeypatch.chdir(tmp_path)
    chat = await harness.fake(FakeChat)
    chat.answer = {"summary": "Will come.", "outcome": {"comes": True}}
    review = chat.table() | {"fields": {"properties": {"comes": {"type": "boolean"}}}}
    bridge = await harness.bridge(outbound=OUTBOUND, agent={"review": review})
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    (tmp_path / "people.csv").write_text("Phone\n2025550123\n")
    command = run(bridge, "--list", "people.csv")
    await (await phone_of(bridge, NUMBERS[0])).pick_up()
    model = await bridge.provider.session()
    await model.speak(60, "See you then.")
    await model.call_tools(("a", "end_call", {}))
    await command
    assert results(bridge, "summary", "outcome") == [("Will come.", '{"comes": true}')]


async def test_a_list_needs_hours(harness, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bridge = await harness.bridge(outbound={"allow": ["+1"], "from": "+12025550102"})
    write_config(tmp_path / "callbridge.toml", bridge.tables)
    (tmp_path / "people.csv").write_text(PEOPLE)
    with pytest.raises(CommandError, match=r"outbound\.hours"):
        await run(bridge, "--list", "people.csv")


async def test_the_results_never_replace_the_list(bridge):
    with pytest.raises(CommandError, match="would overwrite the list"):
        await run(bridge, "--list", "people.csv", "--out", "./people.csv")


async def test_one_call_can_wait_and_be_cancelled(bridge, capsys):
    await run(bridge, NUMBERS[0], "--not-before", TOMORROW, "--retries", "2")
    assert "It waits until" in capsys.readouterr().err
    (queued,) = await dials(bridge)
    await run(bridge, "--cancel", queued["id"])
    assert "Cancelled 1 dial." in capsys.readouterr().out
    assert (await dials(bridge))[0]["end_reason"] == "cancelled" and not bridge.carrier.phones


async def test_one_call_to_someone_who_opted_out_fails(bridge):
    await bridge.request("POST", "/api/do-not-call", json={"numbers": [NUMBERS[0]]})
    with pytest.raises(CommandError, match="do-not-call"):
        await run(bridge, NUMBERS[0])
