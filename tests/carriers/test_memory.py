"""What a call leaves behind is freed by reference counting, as a collection stalls live calls."""

import weakref

from bridge.call.events import LineAttached
from bridge.legs.facts import EndReason
from tests.carriers.test_conformance import every_line, transferring
from tests.support import until


def call_and_line(bridge):
    call = bridge.seen[0][0]
    return [weakref.ref(call), weakref.ref(call.line)]


async def assert_freed(bridge, references):
    await bridge.ending()
    bridge.seen.clear()
    await until(lambda: not any(reference() for reference in references))


@every_line
async def test_a_line_is_freed_when_the_caller_hangs_up(harness, carrier, no_collector):
    bridge = await harness.bridge(carrier=carrier)
    phone, _ = await bridge.call()
    references = call_and_line(bridge)
    await phone.press("1")
    await phone.hang_up()
    await assert_freed(bridge, references)


@every_line
async def test_a_call_that_came_back_from_a_transfer_is_freed(harness, carrier, no_collector):
    bridge, phone, _ = await transferring(harness, carrier)
    await phone.transfer_target()
    await phone.refuse_transfer()
    await bridge.event(LineAttached, 1)
    references = call_and_line(bridge)
    bridge.seen[0][0].end(EndReason.OPERATOR_HUNG_UP)
    await assert_freed(bridge, references)
