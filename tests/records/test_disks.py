"""Folders that vanish, fill up or cannot be written, and deletions that fail."""

import contextlib
import json
import resource
import shutil
import sqlite3

import pytest
import sqlalchemy as sa

from bridge.records import service as record_service
from tests.harness import PUBLIC_URL, merged
from tests.processes import Node, run, write_config
from tests.records.scripted import ScriptedCall
from tests.records.support import ask, eventually, get, health, listed, other_node, short_call
from tests.support import until


async def test_a_removed_data_folder_shows_and_later_calls_are_stored(harness, monkeypatch):
    monkeypatch.setattr(record_service, "CHECK_EVERY_S", 0.05)
    bridge = await harness.bridge()
    await short_call(bridge)
    live = ScriptedCall(bridge.service.records.observe)
    await bridge.service.records.flush()
    (harness.folder / "data").rename(harness.folder / "gone")
    shutil.rmtree(harness.folder / "gone")
    assert (await health(bridge, lambda text: "calls.db was removed" in text))[0] == "degraded"
    later = await short_call(bridge)
    async with other_node(bridge):  # which sees only what is on the disk
        await eventually(lambda: listed(bridge), lambda ids: ids == [later["id"], live.facts.id])


async def test_a_recording_that_is_removed_while_it_is_written_shows(harness):
    bridge = await harness.bridge(records={"audio": True})
    ScriptedCall(bridge.service.records.observe)
    await bridge.service.records.flush()
    shutil.rmtree(harness.folder / "data/recordings")
    await health(bridge, lambda text: "a recording cannot be written" in text)


@pytest.mark.parametrize("bytes_left", [None, 0, 44])
async def test_a_missing_or_empty_file_is_no_recording(harness, bytes_left):
    bridge = await harness.bridge(records={"audio": True})
    record = await short_call(bridge)
    assert record["has_recording"]
    (path,) = harness.folder.rglob("*.wav")
    if bytes_left is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:bytes_left])
    views = [
        await get(bridge, f"/api/calls/{record['id']}"),
        (await get(bridge, "/api/calls"))["calls"][0],
        json.loads(await get(bridge, "/api/export", format="jsonl")),
    ]
    assert [view["has_recording"] for view in views] == [False] * 3
    refusal = await ask(bridge, "GET", f"/api/calls/{record['id']}/recording", 404)
    assert refusal == {"error": "This call has no recording."}


async def test_the_webhook_of_a_brief_call_knows_of_its_recording(harness, receiver):
    bridge = await harness.bridge(records={"audio": True}, hooks=receiver.hooks)
    for _ in range(30):
        call = ScriptedCall(bridge.service.records.observe)
        call.pass_second()
        call.end()
    await until(lambda: len(receiver.got) == 30)
    assert {body["call"]["has_recording"] for _, _, body in receiver.got} == {True}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_a_disk_that_takes_no_byte_shows_before_a_call_needs_it(harness, postgres, receiver):
    bridge = await harness.bridge(records={"url": postgres.new_database(), "audio": True})
    tables = merged(bridge.tables, {"server": {"node": "b"}, "hooks": receiver.hooks})
    async with Node.serving(write_config(harness.folder / "b.toml", tables)) as node:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (0, 0))

        async def report():
            async with bridge.http.get(f"{node.local_url}/health") as response:
                return (await response.json())["records"]

        await eventually(report, lambda text: "the audio folder cannot be written" in text)
        bridge.carrier.point_at(node, PUBLIC_URL)
        await (await bridge.carrier.ring()).hang_up()
        assert (await until(lambda: receiver.got))[0][2]["call"]["has_recording"] is False


@contextlib.contextmanager
def locked(bridge):
    with contextlib.closing(sqlite3.connect(bridge.folder / "data/calls.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def failing_commit(bridge):
    def fail(db):
        raise sa.exc.OperationalError("COMMIT", (), sqlite3.OperationalError("disk is full"))

    sa.event.listen(sa.Engine, "commit", fail)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "commit", fail)


@pytest.mark.parametrize("hindrance", [locked, failing_commit])
async def test_a_delete_that_fails_keeps_the_recording(harness, monkeypatch, hindrance):
    monkeypatch.setattr("bridge.records.sqlite.LOCK_WAIT_S", 0.2)
    bridge = await harness.bridge(records={"audio": True})
    path = f"/api/calls/{(await short_call(bridge))['id']}"
    wav = await get(bridge, f"{path}/recording")
    with hindrance(bridge):
        await ask(bridge, "DELETE", path, 503)
    assert await get(bridge, f"{path}/recording") == wav


async def test_a_recording_that_cannot_be_deleted_is_reported_and_deleted_later(harness):
    bridge = await harness.bridge(records={"audio": True})
    stuck, other = [(await short_call(bridge))["id"] for _ in range(2)]
    (path,) = harness.folder.rglob(f"{stuck}.wav")
    path.unlink()
    path.mkdir()  # which even root cannot unlink
    refusal = await ask(bridge, "DELETE", f"/api/calls/{stuck}", 503)
    assert "its recording cannot be deleted yet" in refusal["error"]
    await ask(bridge, "DELETE", f"/api/calls/{other}", 204)
    path.rmdir()
    path.touch()
    async with other_node(bridge):
        await until(lambda: not path.exists())


@pytest.mark.parametrize(
    ("tables", "key"),
    [
        ({"server": {"data_dir": "callbridge.toml/data"}}, "server.data_dir"),
        ({"server": {"data_dir": "dangling"}}, "server.data_dir"),
        ({"server": {"data_dir": "odd"}}, "server.data_dir"),
        ({"records": {"audio": True, "audio_dir": "callbridge.toml"}}, "records.audio_dir"),
    ],
)
async def test_check_refuses_a_folder_that_cannot_be_written(tmp_path, tables, key):
    (tmp_path / "dangling").symlink_to("not-mounted/data")
    (tmp_path / "odd/calls.db").mkdir(parents=True)
    agents = {"default": {"model": {"provider": "echo"}}}
    carriers = {"twilio": {"auth_token": "t", "api_url": "http://127.0.0.1"}}
    write_config(tmp_path / "callbridge.toml", tables | {"agents": agents, "carriers": carriers})
    code, text = await run(tmp_path, "check", "--offline")
    assert code == 1 and f"{key}: " in text and "is valid" not in text
    assert not (tmp_path / "data").exists()
