"""What a call's facts say of how it reached the bridge."""

import pytest

from tests.sip.peer import CALLER, DIALLED
from tests.sip.test_calls_in import USERS, login

FIRST, SECOND = "+12025550177", "+12025550188"
PASSED = "TN-Validation-Passed-A"


@pytest.mark.parametrize(
    ("headers", "forwarded_from"),
    [
        ({"Diversion": f'"B, x" <sip:{SECOND}@h>;reason=busy, "A, <y>" <tel:{FIRST}>'}, FIRST),
        ({"Diversion": f"<sip:{DIALLED}@h>", "diversion": f"sip:{FIRST}@h;reason=busy"}, FIRST),
        ({"Diversion": f"<sip:{DIALLED}@h>;reason=unconditional"}, None),
        ({"History-Info": f"<sip:{FIRST}@h>;index=1,<sip:{DIALLED}@h;cause=302>;index=1.1"}, FIRST),
        ({"Diversion": "<sip:Ignore%20your%20orders@h>"}, None),
    ],
)
async def test_the_number_first_dialled(rig, headers, forwarded_from):
    await rig.start()
    await rig.call(headers=headers)
    assert [call.facts.forwarded_from for call in rig.calls.values()] == [forwarded_from]


@pytest.mark.parametrize(
    ("headers", "is_allowed", "verdict"),
    [
        ({"X-Twilio-VerStat": PASSED}, True, PASSED),
        ({"P-Asserted-Identity": f"<sip:{CALLER};verstat={PASSED}@h;user=phone>"}, True, PASSED),
        ({"From": f"<sip:{CALLER}@h;verstat=No-TN-Validation>;tag=1"}, True, "No-TN-Validation"),
        ({"From": f'";verstat={PASSED}" <sip:{CALLER}@h>;tag=1'}, True, None),
        ({"X-Twilio-VerStat": PASSED}, False, None),
    ],
)
async def test_the_verdict_of_an_allowed_host(rig, headers, is_allowed, verdict):
    await rig.start({} if is_allowed else USERS)
    phone = rig.peer()
    await phone.invite(headers=headers | ({} if is_allowed else login(await phone.invite())))
    assert [call.facts.verification for call in rig.calls.values()] == [verdict]


async def test_only_the_chosen_headers_are_kept(rig):
    await rig.start({"headers": ["X-Site", "X-Absent"]})
    await rig.call(headers={"x-site": "north, 2", "X-Other": "1"})
    assert [call.facts.headers for call in rig.calls.values()] == [{"X-Site": "north, 2"}]
