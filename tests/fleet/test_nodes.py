"""How nodes find each other, and whom they believe."""

import asyncio
import re

import pytest
import sqlalchemy as sa

from bridge.fleet import claims, directory, neighbours, reach
from bridge.fleet.passage import Passage, sealed
from bridge.records.nodes import nodes
from tests.records.relay import Relay
from tests.records.support import eventually
from tests.support import until

SECRET = {"Authorization": "Bearer made-up-token"}


def rows(process, *columns):
    query = sa.select(*columns).order_by(*columns)
    return process.records.database.read(lambda db: db.execute(query).all())


async def test_nodes_find_each_other_and_one_that_has_moved(rig, records):
    a, b = await rig.process("a", records=records), await rig.process("b", 2, records=records)
    assert (a.fleet.processes(), b.fleet.processes()) == (["b"], ["b.1", "a"])
    assert await rig.get(a, "b") == (200, "b")
    await b.stop()
    _, received = await rig.stranger(port=b.port)  # which never answers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours.Neighbours, "on_other_nodes", lambda self: [])  # a is not told
        await rig.process("b", records=records)
        await rig.process("c", records=records)
    assert await rig.get(a, "b") == (200, "b") and received
    assert await rig.get(a, "c") == (200, "c")


async def test_a_node_on_every_address_gives_the_one_that_reaches_postgres(rig, postgres):
    relay = await rig.stack.enter_async_context(Relay(postgres.socket_path).running())
    url = postgres.new_database()
    a = await rig.process("a", records={"url": postgres.url_through(relay.port, url)})
    b = await rig.process("b", records={"url": url})
    for process, address in ((a, "127.0.0.1"), (b, None)):
        database = process.records.database
        assert await database.read(database.backend.local_address) == address
    own = a.fleet._directory
    own._server = own._server.model_copy(update={"host": "0.0.0.0"})
    a.records.database.backend.local_address = lambda db: "127.0.0.9"
    assert await a.records.database.read(own._url) == f"http://127.0.0.9:{a.port}"


async def test_requests_pass_and_calls_are_claimed_while_the_database_is_mute(rig, monkeypatch):
    monkeypatch.setattr(claims, "DATABASE_DEADLINE_S", 0.01)
    a, b = [await rig.process(name) for name in "ab"]
    for process in (a, b):
        process.records.database.locate = lambda job: asyncio.Event().wait()
    await a.fleet.claim("call")
    assert await b.fleet._claims.holder("call") == "a"
    assert await rig.get(a, "b") == (200, "b") and await rig.get(b, "a") == (200, "a")
    await b.stop()
    assert await rig.get(a, "b") == (502, "known")


async def test_a_worker_that_starts_without_the_database_learns_from_a_sibling(rig):
    a, _ = await rig.process("a", 2), await rig.process("b")
    no_database = {"url": f"postgresql://bridge@/none?host={rig.folder}"}
    late = await rig.process("a.1", 2, records=no_database)
    assert await rig.get(late, "b") == (200, "b")
    assert await rig.get(rig.boards["b"], "a.1") == (200, "a.1") and not a.requests


async def test_a_stranger_at_a_nodes_address_is_sent_nothing_and_not_believed(rig):
    a, b = await rig.process("a"), await rig.process("b")
    async with rig.http.get(f"{b.url}/fleet/hello/b/00") as response:
        overheard = response.headers["Callbridge-Proof"]
    await b.stop()
    answer = f"HTTP/1.1 204 No Content\r\nCallbridge-Proof: {overheard}\r\n\r\n".encode()
    _, received = await rig.stranger(answer, b.port)
    assert await rig.get(a, "b", headers=SECRET) == (502, "known")
    assert re.fullmatch(rb"(GET /fleet/hello/b/\w+ HTTP/1.1\r\nHost: [\d.:]+\r\n\r\n)+", received)


async def test_a_peer_header_is_good_once_and_on_its_own_connection(rig):
    a, b = await rig.process("a"), await rig.process("b")
    await rig.get(a, "b")
    replayed = b.requests.pop().headers["Callbridge-Peer"]
    for seal in (replayed, sealed(Passage(["a"]), b""), "", "é"):
        for says_hello in (False, True):
            if says_hello:
                await (await rig.http.get(f"{b.url}/fleet/hello/b/00")).read()
            assert (await rig.get(b, "b", headers={"Callbridge-Peer": seal}))[0] == 403
    assert not b.requests
    for route in b.fleet.routes()[1:]:
        async with rig.http.post(b.url + route.path) as response:
            assert response.status == 404


async def test_health_names_a_running_node_that_is_out_of_reach(rig, monkeypatch):
    monkeypatch.setattr(neighbours, "PROBE_EVERY_S", 0.02)
    monkeypatch.setattr(directory, "READ_EVERY_S", 0.02)
    a = await rig.process("a")
    b = await rig.process("b", peer_url=a.url)  # as when both say 127.0.0.1, on two machines
    await until(lambda: "node b;" in a.fleet.health())
    assert b.fleet.health() == "ok"
    await b.stop()
    await until(lambda: a.fleet.health() == "ok")


async def test_a_frozen_node_is_unreachable(rig, monkeypatch):
    port, _ = await rig.stranger()
    a, _ = await rig.process("a"), await rig.process("b", peer_url=f"http://127.0.0.1:{port}")
    monkeypatch.setattr(reach, "DEADLINE_S", 0.05)
    assert await rig.get(a, "b") == (502, "known")


async def test_old_claims_and_nodes_long_gone_are_removed(rig, records, monkeypatch):
    monkeypatch.setattr(claims, "REMOVE_EVERY_S", 0.02)
    a, *others = [await rig.process(name, records=records) for name in "abcd"]
    await a.fleet.claim("old")
    await a.records.database.write(lambda db: db.execute(claims.claims.update(), {"claimed_us": 0}))
    await a.fleet.claim("new")
    for process in others[:2]:
        await process.stop()
    long_ago = nodes.update().where(nodes.c.name != "c").values(seen_us=0)
    await a.records.database.write(lambda db: db.execute(long_ago))
    await a.fleet._directory.look_again(10)
    assert await rows(a, nodes.c.name) == [("a",), ("c",), ("d",)]
    left = await eventually(lambda: rows(a, claims.claims.c.digest), lambda found: len(found) < 2)
    assert left == [(claims._digest("new").hex(),)]
