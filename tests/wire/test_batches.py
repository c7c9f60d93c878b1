import asyncio
import contextlib
import socket

import pytest

from bridge.wire import batches
from bridge.wire.loop import read_in_batches
from tests.carriers.test_conformance import sound_crosses
from tests.support import until


@pytest.fixture
async def connect():
    """Gives the far end of a socket that is read in batches, its near end, and what was read."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:

        def connect(read=None):
            far, near = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
            got = []
            loop.add_reader(near.fileno(), read or (lambda: got.append(near.recv(9))))
            stack.callback(loop.remove_reader, near.fileno())
            read_in_batches(near.fileno())
            return far, near, got

        yield connect


async def test_nothing_is_lost_as_sockets_come_and_go(connect):
    loop, (far, _, got), others = asyncio.get_running_loop(), connect(), []
    for count in (0, 2 * batches.MIN_SOCKETS, 0, batches.MIN_SOCKETS):
        while len(others) > count:
            assert loop.remove_reader(others.pop().fileno())
        others += [connect()[1] for _ in range(count - len(others))]
        for number in range(5):
            far.send(b"%d" % number)
        await until(lambda: len(got) == 5)
        assert got == [b"0", b"1", b"2", b"3", b"4"]
        got.clear()


async def test_a_reader_may_remove_another_of_its_batch_or_crash(connect, monkeypatch):
    monkeypatch.setattr(batches, "MIN_SOCKETS", 1)
    loop, reads, errors = asyncio.get_running_loop(), [], []
    loop.set_exception_handler(lambda _, context: errors.append(context))

    def remove_both():
        reads.extend(loop.remove_reader(near.fileno()) for _, near, _ in pair)
        raise ZeroDivisionError

    pair = connect(remove_both), connect(remove_both)
    third, _, got = connect()
    for far in (pair[0][0], pair[1][0], third):
        far.send(b"x")
    await until(lambda: got and errors)
    assert reads == [True, True]


async def test_both_legs_of_a_call_are_read_in_batches(harness, monkeypatch):
    monkeypatch.setattr(batches, "MIN_SOCKETS", 1)
    bridge = await harness.bridge()
    phone, model = await bridge.call()
    readers = asyncio.get_running_loop()._batches._readers
    assert len(readers) == 2
    await sound_crosses(phone, model)
    await phone.hang_up()
    await bridge.ending()
    await until(lambda: not readers)
