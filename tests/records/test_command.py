import json

import pytest

from bridge.config import ConfigError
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
