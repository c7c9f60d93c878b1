"""Requests of the API that another process answers."""

from tests.fleet.test_calls import counts, send_to, start
from tests.harness import ADMIN_TOKEN
from tests.records.support import ask, caller_says, finish, get
from tests.support import until


async def test_the_consoles_phone_spreads(harness, rig):
    services = await start(rig, await harness.bridge(), ["b", "b.1"])
    for _ in range(2):
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        socket = await rig.http.ws_connect(f"{services[0].local_url}/api/phone", headers=headers)
        rig.stack.push_async_callback(socket.close)
        assert (await socket.receive_json())["type"] == "call"
    assert counts(services) == [1, 1]


async def test_a_recording_on_another_disk_is_served_and_deleted(harness, rig, records):
    bridge = await harness.bridge(records=records | {"audio": True})
    other = await rig.service(bridge, "b", records={"audio_dir": "other-disk"})
    phone, model = await bridge.call()
    await caller_says(bridge, model, "Hello.")
    path = f"/api/calls/{(await finish(bridge, phone))['id']}"
    (file,) = harness.folder.rglob("*.wav")
    send_to(bridge, other)
    assert (await get(bridge, path))["has_recording"]
    part = await ask(bridge, "GET", f"{path}/recording", 206, headers={"Range": "bytes=4-"})
    assert part == file.read_bytes()[4:]
    await ask(bridge, "DELETE", path, 204)
    assert not file.exists()


async def test_a_node_that_was_off_deletes_its_recording_when_it_starts(harness, rig):
    bridge = await harness.bridge(records={"audio": True})
    first, own_disk = bridge.service, {"audio_dir": "other-disk"}
    send_to(bridge, other := await rig.service(bridge, "b", records=own_disk))
    phone, model = await bridge.call()
    await caller_says(bridge, model, "Hello.")
    path = f"/api/calls/{(await finish(bridge, phone))['id']}"
    await other.__aexit__()
    send_to(bridge, first)
    assert not (await get(bridge, path))["has_recording"]
    await ask(bridge, "DELETE", path, 204)
    (file,) = harness.folder.rglob("*.wav")
    await rig.service(bridge, "b", records=own_disk)
    await until(lambda: not file.exists())
