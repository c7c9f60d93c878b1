"""The channel between a front and a worker."""

import contextlib
import socket

from bridge.carriers.base.channel import Channel, Note
from tests.support import until


class Numbered(Note):
    number: int
    padding: bytes


async def test_a_backlog_is_bounded_and_arrives_in_order_with_each_socket_at_its_note():
    ends, arrived, losses = socket.socketpair(), [], []
    for end in ends:
        end.setblocking(False)

    def on_note(note, passed):
        with passed or contextlib.nullcontext():
            arrived.append((note.number, passed and passed.recv(1)[0]))

    sender = Channel(ends[0], Numbered, on_note, lambda: losses.append("sender"))
    Channel(ends[1], Numbered, on_note, lambda: losses.append("receiver"))
    accepted = []
    for number in range(100):
        passed = None
        if number % 3:
            passed, far_end = socket.socketpair()
            with far_end:
                far_end.send(bytes([number]))
        if sender.send(Numbered(number, bytes(number % 2 * 100_000)), passed):
            accepted.append((number, passed and number))
    assert 40 < len(accepted) < 100
    await until(lambda: len(arrived) == len(accepted))
    assert arrived == accepted
    sender.close()
    assert await until(lambda: losses) == ["receiver"]
