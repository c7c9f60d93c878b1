from tests.records.support import get
from tests.sip.peer import CALLER


async def test_each_caller_who_is_turned_away_has_one_record(rig):
    only = rig.ports.bridge_media[0]
    bridge = await rig.start({"media_ports": [only, only + 1]})
    odd = rig.peer()
    assert (await odd.invite(odd.sdp("3 18"))).kind == 488
    await rig.call()
    persistent = rig.peer()
    assert [(await persistent.invite()).kind for _ in range(2)] == [503, 503]
    refused = (await get(bridge, "/api/calls", end_reason="refused"))["calls"]
    told = [(call["from"], call["end_detail"]) for call in refused]
    assert told == [(CALLER, "no_media_port"), (CALLER, "unusable_audio")]
