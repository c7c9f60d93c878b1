import json
from datetime import UTC, datetime

import pytest

from bridge.config import ConfigError
from bridge.records.times import parse_time
from bridge.server import StartError
from tests.fakes.carrier import CALLER
from tests.processes import run, write_config
from tests.records.support import listed, short_call


async def test_list_show_export_and_delete(harness):
    bridge, folder = await harness.bridge(), harness.folder
    write_config(folder / "callbridge.toml", bridge.tables)
    kept = await short_call(bridge, "Hello.", caller="+442079460001")
    record = await short_call(bridge, "A \x1b[2Jbicycle.")

    code, text = await run(folder, "calls", "--search", "2jbic")
    assert code == 0 and [line.split()[0] for line in text.splitlines()] == ["ID", record["id"]]
    _, text = await run(folder, "calls", "show", record["id"])
    assert "caller         A  [2Jbicycle." in text and "caller_hung_up" in text
    assert text.startswith(f"id              {record['id']}\n") and "agents" not in text
    _, text = await run(folder, "calls", "export", "--format", "jsonl")
    assert [json.loads(line) for line in text.splitlines()] == [record, kept]
    code, text = await run(folder, "calls", "delete", "--number", CALLER, "--until", "2020-01-01")
    assert code == 1 and "no other filter" in text
    assert await run(folder, "calls", "delete", "--number", CALLER) == (0, "Calls deleted: 1\n")
    assert await listed(bridge) == [kept["id"]]


async def test_reading_makes_no_data_folder(tmp_path):
    code, text = await run(tmp_path, "calls")
    assert code == 1 and "no records yet" in text
    assert list(tmp_path.iterdir()) == []


async def test_settings_that_could_not_work_are_refused(harness):
    bridge, off = await harness.bridge(), {"enabled": False}
    for tables, message in [
        ({"records": {"url": "mysql://db"}}, "records.url: must start with postgresql://"),
        ({"records": off | {"audio": True}}, "records.audio: needs records"),
        ({"records": off, "hooks": {"call_end": {"url": "http://127.0.0.1"}}}, "hooks.call_end: "),
        ({"records": {"max_cost_usd": 1}}, r'needs a table \[prices."openai/'),
        ({"records": {"keep_days": 0}}, "records.keep_days: "),
        ({"prices": {"opnai/x": {}}}, 'did you mean "openai"'),
    ]:
        with pytest.raises(ConfigError, match=message):
            bridge.config(**tables)
    with pytest.raises(StartError, match=r"records\.enabled"):
        await bridge.service.reload(bridge.config(records=off))
    await bridge.service.reload(bridge.config(records={"transcripts": False}))
    assert (await short_call(bridge))["transcript"][0]["text"] is None


async def test_a_time_that_is_not_understood_is_answered_with_the_forms_that_are(tmp_path):
    code, text = await run(tmp_path, "calls", "--since", "1/2/2027", "--end-reason", "bored")
    assert code == 1 and "--end-reason: must be" in text
    assert '--since: "1/2/2027" is not a time' in text and "2027-01-31 14:30" in text


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "Yesterday": "2027-01-03T00:00Z",
        "yesterday 14:30": "2027-01-03T14:30Z",
        "today": "2027-01-04T00:00Z",
        "tomorrow": "2027-01-05T00:00Z",
        "now": "2027-01-04T12:00Z",
        "2h": "2027-01-04T10:00Z",
        "90 minutes ago": "2027-01-04T10:30Z",
        "a week ago": "2026-12-28T12:00Z",
        "2027": "2027-01-01T00:00Z",
        "2027-02": "2027-02-01T00:00Z",
        "20270203": "2027-02-03T00:00Z",
        " 2027/2/3 9:05 ": "2027-02-03T09:05Z",
        "2027-02-03 09:05:07 UTC": "2027-02-03T09:05:07Z",
        "3 Feb 2027": "2027-02-03T00:00Z",
        "February 3rd, 2027 2:30 pm": "2027-02-03T14:30Z",
        "2027-02-03T09:05:00.5+01:00": "2027-02-03T08:05:00.5Z",
        "2027-02-03T09:05:00 01:00": "2027-02-03T08:05Z",  # a URL's + arrives as a space
    }.items(),
)
def test_times_as_people_type_them(typed, meant):
    now = datetime(2027, 1, 4, 12, tzinfo=UTC)
    assert parse_time(typed, now) == datetime.fromisoformat(meant)


@pytest.mark.parametrize(
    "typed",
    ["", "1/2/2027", "01.02.27", "2027-02-30", "1801011200123", "9" * 9 + "w", "2027-01-31 9 EST"],
)
def test_a_time_is_never_guessed(typed):
    with pytest.raises(ValueError, match="is not a time; write it like 2027-01-31"):
        parse_time(typed, datetime.now(UTC))
