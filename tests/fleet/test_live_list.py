"""With records off, a worker still shows the calls of its siblings."""

from tests.harness import PUBLIC_URL
from tests.records.support import ask, get
from tests.support import until


async def test_the_live_list_covers_the_node(harness, rig):
    transfers = {"sales": {"to": "+12025550150", "description": "Sales"}}
    bridge = await harness.bridge(records={"enabled": False}, agent={"transfers": transfers})
    assert (await get(bridge, "/api/agents"))["agents"][0]["transfers"] == ["sales"]
    workers = [await rig.service(bridge, name, workers=3) for name in ("b", "b.1")]  # b.2 is dead
    bridge.service = workers[0]
    bridge.carrier.point_at(workers[0], PUBLIC_URL)
    for _ in range(3):
        await bridge.carrier.ring()
    await until(lambda: all(each.switchboard.calls for each in workers))
    places = {key: ("b", n) for n, each in enumerate(workers) for key in each.switchboard.calls}
    page = await get(bridge, "/api/calls", state="live")
    assert {call["id"]: (call["node"], call["worker"]) for call in page["calls"]} == places
    assert (page["total"], page["records_enabled"]) == (3, False)
    short = await get(bridge, "/api/calls", state="live", limit=2)
    assert [x["id"] for x in short["calls"]] == [x["id"] for x in page["calls"][:2]]
    for call_id, (_, worker) in places.items():
        assert (await get(bridge, f"/api/calls/{call_id}"))["worker"] == worker
    await ask(bridge, "GET", "/api/calls/no%20such%0D%0Acall", 404)
