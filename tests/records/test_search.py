"""What a search finds and what it shows, in live calls and through each database's index."""

import pytest

from bridge.call.events import ToolFinished
from bridge.records import finding, indexing
from tests.records.scripted import ScriptedCall
from tests.records.support import get, listed

# What was said, the searches that find it with what each marks, and those that must not.
CASES = [
    ("Send an e-mail.", {"email": "e-mail", "E\u2011Mail": "e-mail", "mail": "e-mail"}, []),
    ("Do you have wifi?", {"Wi-Fi": "wifi"}, []),
    ("A follow up, then", {"follow-up": "follow"}, []),
    (
        "It is O\u2019Brien's",
        {"OBrien": "O\u2019Brien's", "o'brien": "O\u2019Brien's", "brien": "O\u2019Brien's"},
        [],
    ),
    ("We'll ask AT&T", {"att": "AT&T", "we'll": "We'll"}, ["well"]),
    (
        "Pay $1,250.50 now",
        dict.fromkeys(["1250", "1,250", "1250.5", "$1,250.50"], "$1,250.50"),
        ["125050"],
    ),
    ("Zahle 3.470,90 Euro", {"3470": "3.470,90", "3470.90": "3.470,90"}, ["3470.91"]),
    ("Only 86.40 left", {"86.40": "86.40", "86,4": "86.40"}, ["8640"]),
    ("Ring 0113 496 0321", {"+44 113 496 0321": "0113 496 0321", "4960321": "0113 496 0321"}, []),
    (
        "Or +33 1 99 00 12 34.",
        dict.fromkeys(["01.99.00.12.34", "0033199001234"], "+33 1 99 00 12 34"),
        [],
    ),
    ("رقم ٧٧٤٣٩ كِتَاب", {"77439": "٧٧٤٣٩", "كتاب": "كِتَاب"}, []),
    (
        "京都の東に行きたいのですが",
        {"京都": "京都", "東": "東", "都の東に行きたいの": "都の東に行きたいの"},
        ["東京", "ですか"],
    ),
    ("大阪府と阪南市", {"阪南": "阪南"}, ["大阪南"]),
    ("कब तक बात होगी", {"बात": "बात", "होग": "होगी"}, ["किताब", "बीत"]),
    ("मेरी पुस्तकें", {"पुस्तक": "पुस्तकें"}, []),
    ("ฉันจองโต๊ะ", {"จอง": "จอง"}, ["งอจ"]),
    ("서울에서 Søren", {"서울": "서울에서", "soren": "Søren"}, ["서우"]),
]


@pytest.fixture
async def bridge(harness, records):
    return await harness.bridge(records=records)


async def close(bridge, *calls):
    for call in calls:
        call.end()
    await bridge.service.records.flush()
    await indexing.catch_up(bridge.service.records.database)


async def test_a_word_is_found_however_it_is_written_and_only_where_it_is(bridge):
    calls = [ScriptedCall(bridge.service.records.observe) for _ in CASES]
    for call, (said, _, _) in zip(calls, CASES, strict=True):
        call.says("caller", said)

    async def check():
        for call, (said, marked, misses) in zip(calls, CASES, strict=True):
            for query, text in marked.items():
                found = (await get(bridge, "/api/calls", q=query))["calls"]
                assert [each["id"] for each in found] == [call.facts.id], query
                match = found[0]["match"]
                assert (match["text"], "{before}{text}{after}".format_map(match)) == (text, said)
            for query in misses:
                assert await listed(bridge, q=query) == [], query

    await check()
    await close(bridge, *calls)
    await check()


async def test_numbers_ids_and_tools(bridge):
    call = ScriptedCall(bridge.service.records.observe, caller="+442079460001")
    call.says("agent", "Some words before it, " * 5 + "a refund, " + "and more after it. " * 5)
    call.emit(ToolFinished("book", "ok", 5, {"guest": {"name": "Quill"}, "seats": 417}, "Walnut"))
    await close(bridge, call)
    call_id = call.facts.id
    for query, place, text in [
        *(
            (x, "number", "+442079460001")
            for x in ("020 7946 0001", "(020) 7946", "0044 2079460001")
        ),
        ("+44 (0)20 7946 0001", "number", "+442079460001"),
        ("quill", "tool", "Quill"),
        ("417", "tool", "417"),
        (call_id, "id", call_id),
        (f"CA{call_id}", "id", f"CA{call_id}"),
        ("refund 020 7946 0001", "number", "+442079460001"),
        ("refund", "agent", "refund"),
    ]:
        (found,) = (await get(bridge, "/api/calls", q=query))["calls"]
        assert (found["match"]["in"], found["match"]["text"]) == (place, text), query
    assert found["match"]["before"] == "…before it, Some words before it, a "
    assert found["match"]["after"] == ", and more after it. and more after it.…"
    for query in ("ca", call_id[:-1], "§", "guest", "\0"):
        assert await listed(bridge, q=query) == [], query


async def test_live_calls_beyond_the_bound_are_owned_up_to(harness, monkeypatch):
    monkeypatch.setattr(finding, "MAX_READ_WHOLE", 2)
    bridge = await harness.bridge()
    for _ in range(3):
        ScriptedCall(bridge.service.records.observe).says("caller", "Hello")
    page = await get(bridge, "/api/calls", q="hello")
    assert (page["total"], page["pending"]) == (2, 1)
    page = await get(bridge, "/api/calls")
    assert (page["total"], page["pending"]) == (3, 0)
