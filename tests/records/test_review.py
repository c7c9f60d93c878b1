"""A call's summary and outcome: the queue, and every place where they show."""

import asyncio
import csv
import io
import json

import pytest

from bridge.call import events
from bridge.config import ConfigError
from bridge.records import follow_ups, reviewer, schema
from bridge.records import service as record_service
from bridge.records.backend import StoreError
from bridge.records.schema import calls
from tests.fakes.chat import FakeChat, error
from tests.harness import PUBLIC_URL, merged
from tests.processes import Node, run, write_config
from tests.records.scripted import ScriptedCall
from tests.records.support import (
    ask,
    eventually,
    get,
    health,
    listed,
    other_node,
    short_call,
    stored_bytes,
)
from tests.support import until

FIELDS = {
    "properties": {"reason": {"enum": ["booking", "billing"]}, "urgent": {"type": "boolean"}},
    "required": ["reason"],
}
ANSWER = {"summary": "Wants a zeppelin.", "outcome": {"reason": "billing", "urgent": True}}


@pytest.fixture
async def chat(harness, monkeypatch):
    monkeypatch.setattr(reviewer, "RETRY_WAITS_S", (0, 0, 0))
    fake = await harness.fake(FakeChat)
    fake.answer = ANSWER
    return fake


def reviewing(chat, **changes):
    return {"review": chat.table() | {"fields": FIELDS} | changes}


def scripted(bridge, text="About my bill."):
    call = ScriptedCall(bridge.service.records.observe)
    call.says("caller", text)
    call.end()
    return call.facts.id


async def reviewed(bridge, call_id):
    path = f"/api/calls/{call_id}"
    return await eventually(lambda: get(bridge, path), lambda call: call["review"] != "pending")


async def sent(receiver):
    return (await until(lambda: receiver.got))[0][2]["call"]


async def change(bridge, **values):
    update = calls.update().values(values)
    await bridge.service.records.flush()
    await bridge.service.records.database.write(lambda db: db.execute(update).close())


async def test_it_reaches_the_record_the_webhook_the_search_and_the_exports(
    harness, records, receiver, chat
):
    chat.may_answer.clear()
    bridge = await harness.bridge(agent=reviewing(chat), records=records, hooks=receiver.hooks)
    call = await short_call(bridge, "My card is 4111 1111 1111 1111.")
    await until(lambda: chat.requests)
    await bridge.service.records.send_hooks()
    assert (call["review"], call["summary"], receiver.got) == ("pending", None, [])
    chat.may_answer.set()
    expected = ANSWER | {"review": "done", "review_error": None}
    assert (await sent(receiver)).items() >= expected.items()
    assert (await get(bridge, "/api/calls"))["calls"][0].items() >= expected.items()
    for word, is_found in {"zeppelin card": 1, "billing": 1, "urgent": 1, "reason": 0}.items():
        assert await listed(bridge, q=word) == [call["id"]] * is_found
    assert json.loads(await get(bridge, "/api/export", format="jsonl")).items() >= expected.items()
    (request,) = chat.requests
    assert "My card is •••• •••• •••• ••••." in request["messages"][1]["content"]


async def test_the_command_shows_it_and_a_cell_stays_text(harness, chat):
    chat.answer = ANSWER | {"summary": '=HYPERLINK("x")\n\x1b[2J'}
    bridge = await harness.bridge(agent=reviewing(chat))
    call = await reviewed(bridge, scripted(bridge))
    text = (await get(bridge, "/api/export")).decode("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(text, newline=""))
    assert (row["summary"], json.loads(row["outcome"])) == (f"'{call['summary']}", call["outcome"])
    write_config(harness.folder / "callbridge.toml", bridge.tables)
    (_, listing), (_, shown) = await asyncio.gather(
        run(harness.folder, "calls"), run(harness.folder, "calls", "show", call["id"])
    )
    assert 'caller_hung_up  =HYPERLINK("x")  [2J\n' in listing
    assert 'outcome         reason="billing" urgent=true\n' in shown


async def test_a_call_with_nothing_said_costs_no_request(harness, receiver, chat):
    bridge = await harness.bridge(agent=reviewing(chat), hooks=receiver.hooks)
    call = ScriptedCall(bridge.service.records.observe)
    call.says("agent", "Hello, how can I help?")
    call.end()
    assert ((await sent(receiver))["review"], chat.requests) == ("skipped", [])


async def test_a_failure_is_retried_and_shown_and_loses_nothing_else(harness, receiver, chat):
    chat.answers = [error(500), "Sorry?", error(429), error(503)]
    bridge = await harness.bridge(agent=reviewing(chat), hooks=receiver.hooks)
    scripted(bridge)
    call = await sent(receiver)
    problem = "it answered HTTP 503 (invalid_request_error)"
    assert (call["review"], call["review_error"], call["summary"]) == ("failed", problem, None)
    assert (len(chat.requests), await listed(bridge, q="bill")) == (4, [call["id"]])
    assert await health(bridge, bool) == ("degraded", f"agents.default.review fails: {problem}")
    chat.answers = [error(500)]
    call = await reviewed(bridge, scripted(bridge))
    assert (call["review"], call["review_error"]) == ("done", None)
    assert await health(bridge, bool) == ("ok", "ok")


async def test_a_wrong_key_is_not_retried_or_repeated(harness, chat):
    bridge = await harness.bridge(agent=reviewing(chat, api_key="wrong-key"))
    call = await reviewed(bridge, scripted(bridge))
    problem = "it answered HTTP 401 (invalid_request_error, invalid_api_key); check api_key"
    assert call["review_error"] == problem
    assert await bridge.service.records.database.read(attempts) == 1


def attempts(db):
    return db.execute(calls.select()).one().review_attempts


async def test_a_rate_limit_is_waited_out(harness, chat):
    chat.answers = [error(429, **{"Retry-After": "9" * 400})]
    bridge = await harness.bridge(agent=reviewing(chat))
    path, began_us = f"/api/calls/{scripted(bridge)}", schema.now_us()
    await eventually(lambda: get(bridge, path), lambda call: call["review_error"])
    row = await bridge.service.records.database.read(lambda db: db.execute(calls.select()).one())
    assert began_us <= row.review_due_us - 60 * 10**6 <= schema.now_us()


async def test_an_outcome_that_never_fits_leaves_the_summary(harness, chat):
    chat.answers = [ANSWER | {"outcome": {"reason": "toothache"}}] * 4
    bridge = await harness.bridge(agent=reviewing(chat))
    call = await reviewed(bridge, scripted(bridge))
    assert (call["review"], call["summary"], call["outcome"]) == ("failed", ANSWER["summary"], None)
    assert "$.reason: 'toothache' is not one of" in call["review_error"]
    assert (await health(bridge, bool))[1].endswith("the outcome does not fit the fields")


async def test_the_webhook_waits_only_so_long(harness, receiver, chat, monkeypatch):
    chat.may_answer.clear()
    bridge = await harness.bridge(agent=reviewing(chat), hooks=receiver.hooks)
    call_id = scripted(bridge)
    await until(lambda: chat.requests)
    monkeypatch.setattr(follow_ups, "REVIEW_GRACE_S", 0.1 - 30)
    assert (await sent(receiver))["review"] == "pending"
    chat.may_answer.set()
    assert (await reviewed(bridge, call_id))["summary"] == ANSWER["summary"]


async def test_after_kill_9_and_a_long_stop_the_webhook_still_has_it(harness, receiver, chat):
    chat.may_answer.clear()
    bridge = await harness.bridge()
    changes = {"hooks": receiver.hooks, "agents": {"default": reviewing(chat)}}
    tables = merged(bridge.tables, changes | {"server": {"node": "b"}})
    async with Node.serving(write_config(harness.folder / "b.toml", tables)) as node:
        bridge.carrier.point_at(node, PUBLIC_URL)
        phone = await bridge.carrier.ring()
        model = await bridge.provider.session(0)
        await model.hear_speech()
        await model.end_turn("About my bill.")
        (call_id,) = await eventually(lambda: listed(bridge), bool)
        await eventually(lambda: get(bridge, f"/api/calls/{call_id}"), lambda x: x["transcript"])
        await phone.hang_up()
        await until(lambda: chat.requests, 20)
        node.process.kill()
    await change(bridge, hook_due_us=schema.now_us() - 600 * 10**6, review_due_us=schema.now_us())
    chat.may_answer.set()
    async with other_node(bridge, "b", **changes):
        assert (await sent(receiver))["summary"] == ANSWER["summary"]


async def test_a_stop_waits_for_the_last_review(harness, receiver, chat, monkeypatch):
    monkeypatch.setattr(record_service, "WRITE_EVERY_S", 3600)
    bridge = await harness.bridge()
    async with other_node(bridge, hooks=receiver.hooks, agents={"default": reviewing(chat)}):
        scripted(bridge)
    assert receiver.got[0][2]["call"]["summary"] == ANSWER["summary"]


async def test_a_fleet_reviews_each_call_once(harness, records, receiver, chat):
    bridge = await harness.bridge(agent=reviewing(chat), records=records, hooks=receiver.hooks)
    async with other_node(bridge, "b"), other_node(bridge, "c"):
        for number in range(50):
            scripted(bridge, f"Call {number}.")
        await until(lambda: len(receiver.got) == 50, 30)
    assert len(chat.requests) == 50
    assert {body["call"]["review"] for _, _, body in receiver.got} == {"done"}


async def test_a_slow_request_keeps_its_lease(harness, records, chat):
    chat.may_answer.clear()
    bridge = await harness.bridge(agent=reviewing(chat), records=records)
    call_id = scripted(bridge)
    await until(lambda: chat.requests)
    await change(bridge, review_due_us=1)

    def row():
        return bridge.service.records.database.read(lambda db: db.execute(calls.select()).one())

    assert (await eventually(row, lambda row: row.review_due_us > 1)).review_attempts == 1
    chat.may_answer.set()
    assert ((await reviewed(bridge, call_id))["review"], len(chat.requests)) == ("done", 1)


async def test_a_result_waits_for_a_database_that_is_down(harness, chat, monkeypatch):
    chat.may_answer.clear()
    bridge = await harness.bridge(agent=reviewing(chat))
    call_id, refused = scripted(bridge), []
    await until(lambda: chat.requests)

    def refuse(db, results, *rest):
        refused.extend(results)
        raise StoreError("down")

    with monkeypatch.context() as patch:
        patch.setattr(reviewer, "_exchange", refuse)
        chat.may_answer.set()
        await until(lambda: refused)
    assert ((await reviewed(bridge, call_id))["review"], len(chat.requests)) == ("done", 1)


async def test_a_review_that_keeps_killing_its_node_is_given_up(harness, chat):
    bridge = await harness.bridge()
    call_id = scripted(bridge)
    await change(bridge, review_state="pending", review_due_us=schema.now_us(), review_attempts=4)
    async with other_node(bridge, agents={"default": reviewing(chat)}):
        assert ((await reviewed(bridge, call_id))["review"], chat.requests) == ("failed", [])


async def test_a_review_that_left_the_config_does_not_stay_pending(harness, records):
    bridge = await harness.bridge(records=records)
    call_id = scripted(bridge)
    await change(bridge, review_state="pending", review_due_us=1, review_attempts=0)
    async with other_node(bridge):
        assert "no running bridge" in (await reviewed(bridge, call_id))["review_error"]


async def test_a_call_that_was_taken_for_dead_is_reviewed_again_whole(harness, records, chat):
    chat.answers = [ANSWER | {"summary": "Half a call."}]
    bridge = await harness.bridge(agent=reviewing(chat), records=records)
    call = ScriptedCall(bridge.service.records.observe)
    call.says("caller", "About my bill.")
    await change(bridge, node="cut-off", open_until_us=1)
    async with other_node(bridge):
        assert (await reviewed(bridge, call.facts.id))["summary"] == "Half a call."
    call.says("caller", "I am still here.")
    call.end()
    assert (await reviewed(bridge, call.facts.id))["summary"] == ANSWER["summary"]
    assert await listed(bridge, q="half") == []


@pytest.mark.parametrize("when", ["during", "after"])
async def test_a_deleted_call_leaves_no_summary(harness, chat, when):
    chat.may_answer.clear()
    bridge = await harness.bridge(agent=reviewing(chat))
    call_id = scripted(bridge)
    await until(lambda: chat.requests)
    if when == "after":
        chat.may_answer.set()
        await reviewed(bridge, call_id)
    await ask(bridge, "DELETE", f"/api/calls/{call_id}", 204)
    chat.may_answer.set()
    chat.answer = ANSWER | {"summary": "Another call."}
    await reviewed(bridge, scripted(bridge))  # in SQLite it has the deleted call's serial
    assert await listed(bridge, q="zeppelin") == []
    assert b"zeppelin" not in stored_bytes(bridge)


async def test_after_a_hand_over_it_is_the_first_agents(harness, chat):
    bridge = await harness.bridge(agent=reviewing(chat, name="first"))
    billing = bridge.tables["agents"]["default"] | reviewing(chat, name="second")
    await bridge.service.reload(bridge.config(agents={"billing": billing}))
    call = ScriptedCall(bridge.service.records.observe)
    call.says("caller", "About my bill.")
    call.facts.agent = "billing"
    call.emit(events.HandedOver("billing"))
    call.end()
    await reviewed(bridge, call.facts.id)
    assert [request["model"] for request in chat.requests] == ["first"]


async def test_an_agent_without_one_gets_none(harness, receiver):
    bridge = await harness.bridge(hooks=receiver.hooks)
    scripted(bridge)
    call = await sent(receiver)
    assert [call[key] for key in ("review", "summary", "outcome", "review_error")] == [None] * 4


@pytest.mark.parametrize(
    ("review", "records", "mistake"),
    [
        ({}, {"enabled": False}, "review: needs a stored transcript; .* records.enabled"),
        ({}, {"transcripts": False}, "review: needs a stored transcript; .* records.transcripts"),
        ({"url": "http://chat.example.com/v1"}, {}, "review.url: is not encrypted"),
        ({"url": "https://a:b@chat.example.com"}, {}, "review.url: has a login"),
        ({"url": None, "api_key": None}, {}, "review.api_key: is missing; set it, or OPENAI"),
        ({"fields": {"paid": {"type": "boolean"}}}, {}, "declare it as fields.properties.paid"),
        ({"fields": {"type": "string"}}, {}, 'review.fields: must have type = "object"'),
    ],
)
async def test_a_config_that_cannot_work_is_refused(harness, chat, review, records, mistake):
    bridge = await harness.bridge(agent=reviewing(chat))
    with pytest.raises(ConfigError, match=mistake):
        bridge.config(agents={"default": {"review": review}}, records=records)
