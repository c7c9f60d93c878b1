"""However a call goes, nothing of it is kept."""

import gc

import pytest

from bridge.call.rules import limits
from bridge.legs.facts import CallFacts
from bridge.records import service as record_service
from tests.fakes.carrier import DIALLED
from tests.fakes.twilio import TwilioPhone
from tests.harness import is_up
from tests.support import until


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def is_kept(phone):
    """Every part of a call leads to its facts."""
    gc.collect()
    return any(type(o) is CallFacts and o.carrier_call_id == phone.sid for o in gc.get_objects())


@pytest.mark.parametrize("course", ["hung up", "no stream", "no model", "refused"])
async def test_a_recorded_call_leaves_nothing_and_frees_its_place(harness, monkeypatch, course):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 0.05)
    monkeypatch.setattr(limits, "STREAM_DEADLINE_S", 0.05 if course == "no stream" else 15)
    bridge = await harness.bridge(server={"max_calls": 1}, records={"audio": True})
    listed = bridge.tables["agents"]["default"] | {"numbers": [DIALLED]}
    await bridge.service.reload(bridge.config(agents={"default": None, "listed": listed}))
    bridge.provider.refusal = 401 if course == "no model" else None

    phone = TwilioPhone(bridge.carrier, to="+12025550177" if course == "refused" else DIALLED)
    await phone.webhook()
    if course in ("hung up", "no model"):
        await phone.follow(phone.twiml)
        await until(lambda: phone.played or is_up(bridge.seen[0][0]))
        assert is_kept(phone)
        await phone.hang_up()
    if course != "refused":
        await bridge.ending()
    bridge.seen.clear()
    await until(lambda: not is_kept(phone))
    assert bridge.service.switchboard.refusal_reason is None
