"""Card numbers and keys, wherever a record could show them."""

import json
import re

import pytest

from bridge.call import events
from bridge.legs.model import Fault, Notice
from tests.records.scripted import ScriptedCall
from tests.records.support import get, listed, stored_bytes
from tests.support import until

VISA = "4539 1488 0343 6467"


@pytest.fixture
async def bridge(harness):
    return await harness.bridge()


async def stored(bridge, call):
    return await get(bridge, f"/api/calls/{call.facts.id}")


async def converse(bridge, *turns):
    """The stored lines of turns that alternate, from the caller's on."""
    call = ScriptedCall(bridge.service.records.observe)
    for number, text in enumerate(turns):
        call.elapsed_s += 3
        call.says("agent" if number % 2 else "caller", text)
        await bridge.service.records.flush()
    call.end()
    return [line["text"] for line in (await stored(bridge, call))["transcript"]]


async def test_a_card_is_masked_however_it_is_written(bridge):
    for said, expected in {
        f"It's {VISA}.": "It's •••• •••• •••• ••••.",
        "4539148803436467": "•" * 16,
        "4539-1488-0343-6467": "••••-••••-••••-••••",
        "4539. 1488... 0343 \u2013 6467": "••••. ••••... •••• \u2013 ••••",
        "4,539,148,803,436,467": "•,•••,•••,•••,•••,•••",
        "(453) 914-8803, 43:64 67": "(•••) •••-••••, ••:•• ••",
        "4, 5, 3, 9, 1, 4, 8, 8, 0, 3, 4, 3, 6, 4, 6, 7": ", ".join("•" * 16),
        "4539, um, 1488, oh, 0343 and then 6467": "••••, um, ••••, oh, •••• and then ••••",
        "4539 dash 1488 dash 0343 dash 6467": "•••• dash •••• dash •••• dash ••••",
        f"For 2 people, {VISA} 12 28": "For 2 people, •••• •••• •••• •••• 12 28",
        "45391488034364671228": "•" * 16 + "1228",
        "3782 822463 10005": "•••• •••••• •••••",
        "Card 4222 2222 2222 2, expiry 12/28": "Card •••• •••• •••• •, expiry 12/28",
        "9999 9999 9999 9999 998": "•••• •••• •••• •••• •••",
        "Four five three nine, one four double eight, oh three four three, six four six seven": (
            "• • • •, • • ••, • • • •, • • • •"
        ),
        "forty-five thirty nine fourteen eighty-eight zero 3 43 sixty-four 67": (
            "•• •• •• •• • • •• •• ••"
        ),
        "four thousand, 0566, 5566, triple five six": "••••, ••••, ••••, ••• •",
        "fifty-one oh five, one hundred and five, one oh five, 105, one hundred": (
            "•• • •, •••, • • •, •••, •••"
        ),
        "4539 one for eight ate 0343 6467": "•••• • • • • •••• ••••",
        "cuatro cinco tres nueve 1488 0343 seis cuatro seis siete": "• • • • •••• •••• • • • •",
        "卡号是四五三九一四八八零三四三六四六七": "卡号是" + "•" * 16,
        "٤٥٣٩ ١٤٨٨ ٠٣٤٣ ٦٤٦٧": "•••• •••• •••• ••••",
    }.items():
        assert await converse(bridge, said) == [expected]


async def test_other_numbers_stay(bridge):
    for said in (
        "Order 4539 1488 0343 6468.",  # fails the Luhn check
        "1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6",
        "4539 1488 0340",  # passes it, with 12 digits
        "Ring +49 151 1234 5676 or 202 555 0123, at one or two, for four of us.",
        *(f"On 2027-03-01 10:30:0{last}." for last in range(10)),
        *(f"Soup is 4.50, pie 12.25, tea 3.10, cake 5.75 and jam 2.9{last}." for last in range(10)),
        *(f"Booking 4a53e914-88c0-4f34-b36d-{last}cafe7ab12cd." for last in range(10)),
        *(f"We have 9:00, 9:30, 10:00, 10:3{last}." for last in range(10)),
    ):
        assert await converse(bridge, said) == [said]


async def test_the_answers_to_two_questions_are_not_taken_for_a_card(bridge):
    for last in range(10):
        turns = ["202 555 0123", "And your zip code?", f"9021{last}"]
        assert await converse(bridge, *turns) == turns


async def test_a_card_is_masked_over_several_turns_and_where_it_is_read_back(bridge):
    assert await converse(
        bridge,
        *("Table for 2. My card is 4539", "4539, go on."),
        *("One four eight eight, 0343.", "Mm-hm."),
        *("Hold on.", "Of course."),
        *("The last four are 64", "Yes?"),
        *("67, and it expires 12/28.", "The card ending 6467 pays 250 dollars."),
    ) == [
        *("Table for 2. My card is ••••", "••••, go on."),
        *("• • • •, ••••.", "Mm-hm."),
        *("Hold on.", "Of course."),
        *("The last four are ••", "Yes?"),
        *("••, and it expires 12/28.", "The card ending •••• pays 250 dollars."),
    ]
    assert await converse(bridge, "4222 2222", "Yes.", "2222 2") == ["•••• ••••", "Yes.", "•••• •"]
    digit_by_digit = [turn for digit in VISA.replace(" ", "") for turn in (digit, "Yes.")]
    assert await converse(bridge, *digit_by_digit) == ["•", "Yes."] * 16


async def test_most_of_a_card_is_not_stored_while_the_rest_is_awaited(bridge):
    card, order = (ScriptedCall(bridge.service.records.observe) for _ in range(2))
    entry = card.says("caller", "")
    for entry.text in (VISA[:length] for length in range(1, len(VISA) + 1)):
        card.emit(events.Said(entry))
        (line,) = (await stored(bridge, card))["transcript"]
        assert len(re.findall(r"\d", line["text"])) <= 10
    order.says("caller", "Order 4711 0815 2342")
    assert (await stored(bridge, order))["transcript"][0]["text"] == "Order •••• •••• ••••"
    order.end()
    assert (await stored(bridge, order))["transcript"][0]["text"] == "Order 4711 0815 2342"


async def test_a_card_in_a_reply_that_was_cut_is_masked_on_both_sides(bridge):
    call = ScriptedCall(bridge.service.records.observe)
    entry = call.says("agent", "four five three nine 1488 0343 6467, right?")
    entry.status, entry.heard_ms, entry.length_ms = "cut", 6000, 10_000
    (line,) = (await stored(bridge, call))["transcript"]
    assert (line["text"], line["unheard_text"]) == ("• • • • ••••", "•••• ••••, right?")


async def test_a_card_is_nowhere_in_what_is_stored_or_sent(harness, records, receiver):
    bridge = await harness.bridge(records=records, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe, params={"card": VISA, "shop": 7})
    call.says("caller", f"Zeppelin {VISA}")
    arguments = {
        "pan": 5555555555554444,
        "parts": ["6011", "1111", 1111, "1117"],
        "ratio": 0.1 + 0.2,
    }
    call.emit(events.ToolFinished("pay", "ok", 1, arguments, {"378282246310005": [VISA]}))
    call.emit(events.ToolFinished("pay", "ok", 1, {}, "x" * 15_987 + " 4012888888881881"))
    call.emit(events.ModelFailed("openai/gpt-realtime", Fault.REJECTED, f"bad: {VISA}"))
    call.emit(Notice("odd", f"bad: {VISA}", data={"text": VISA}))
    views = [await stored(bridge, call), await get(bridge, "/api/calls")]
    call.end()
    views += [await until(lambda: receiver.got), await get(bridge, "/api/export")]
    parts = "1488 0343|555555555|'1117'|378282|40128888"
    assert re.findall(parts, f"{views}{stored_bytes(bridge)}") == []
    assert views[0]["params"] == {"card": "•••• •••• •••• ••••", "shop": 7}
    assert views[0]["events"][1]["arguments"]["ratio"] == 0.1 + 0.2
    assert await listed(bridge, q="zeppelin") == [call.facts.id]
    assert await listed(bridge, q="14880343") == []


async def test_cards_can_be_kept(harness):
    bridge = await harness.bridge(records={"mask_digits": False})
    assert await converse(bridge, VISA) == [VISA]


async def keys_stored(bridge, entries, gap_s):
    call = ScriptedCall(bridge.service.records.observe)
    for keys in entries:
        call.elapsed_s += gap_s
        call.emit(events.DigitsEntered(keys))
        await bridge.service.records.flush()
    return [x["keys"] for x in (await stored(bridge, call))["events"] if x["type"] == "keys"]


async def test_a_single_key_is_readable_unless_it_is_part_of_a_slowly_typed_number(bridge):
    assert await keys_stored(bridge, ["1", "2#", "*", "4711#", "0"], 3) == [
        *("1", "2#", "*", "••••#", "0")
    ]
    assert await keys_stored(bridge, "90817", 4) == ["•"] * 5
    assert await keys_stored(bridge, "90817", 30) == [*"90817"]


async def test_without_transcripts_neither_params_nor_keys_are_stored(harness, receiver):
    bridge = await harness.bridge(records={"transcripts": False}, hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe, params={"name": "Rapunzel"})
    call.end()
    assert (await until(lambda: receiver.got))[0][2]["call"]["params"] == {}
    assert b"rapunzel" not in stored_bytes(bridge) + json.dumps(receiver.got).lower().encode()
    assert await keys_stored(bridge, "1", 3) == ["•"]
