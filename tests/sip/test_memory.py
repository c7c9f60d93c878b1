"""A finished call's leg and dialog are freed by reference counting."""

import weakref

from tests.carriers.test_memory import assert_freed, call_and_line
from tests.sip.test_calls_out import dial, refer


def parts_of_the_call(rig):
    (leg,) = rig.sip.legs.values()
    return [*call_and_line(rig.bridge), weakref.ref(leg), weakref.ref(leg.dialog)]


async def test_a_call_in_that_is_transferred(rig, no_collector):
    phone, _, request = await refer(rig)
    references = parts_of_the_call(rig)
    phone.reply(request, 202)
    await phone.notify(200)
    phone.reply(await phone.expect("BYE"), 200)
    await assert_freed(rig.bridge, references)


async def test_a_call_out_that_ends_while_keys_are_sent(rig, quick_timers, no_collector):
    trunk = await dial(rig)
    trunk.reply(await trunk.expect("INVITE"), 200, trunk.sdp())
    await rig.session()
    references = parts_of_the_call(rig)
    rig.bridge.seen[0][0].line.send_digits("1" * 100)
    await trunk.ask("BYE")
    await assert_freed(rig.bridge, references)
