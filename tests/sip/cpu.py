"""Measures a bridge's CPU for SIP calls with and without SRTP: python -m tests.sip.cpu"""

import asyncio
import contextlib
import statistics
import tempfile
from pathlib import Path

import psutil
import uvloop

from tests.fakes.openai import FakeOpenAI
from tests.processes import Node, write_config
from tests.sip.peer import Peer
from tests.sip.secure_peer import Authority, SecurePeer
from tests.support import speech, until

CALLS, ROUND_S, ROUNDS = 25, 6, 11


async def start_bridge(stack, folder, is_secure):
    """Its process, its phones in their calls, and its provider."""
    authority, provider = Authority(), await stack.enter_async_context(FakeOpenAI().running())
    folder.mkdir()
    sip = {"port": 0, "allow": ["127.0.0.1"]} | authority.table(folder)
    tables = {"sip": sip, "server": {"port": 0, "max_lag_ms": 60_000}}
    agent = {"speak_first": False, "silence": {"prompt_after_s": 0}, "model": provider.table()}
    path = write_config(folder / "callbridge.toml", tables | {"agents": {"default": agent}})
    node = await stack.enter_async_context(Node.serving(path))
    process = psutil.Process(node.process.pid)
    plain_port = next(each.laddr.port for each in process.net_connections("udp"))
    listening = {each.laddr.port for each in process.net_connections("tcp") if not each.raddr}
    (tls_port,) = listening - {plain_port, int(node.local_url.rpartition(":")[2])}
    phones = []
    for _ in range(CALLS):
        phone = stack.enter_context(contextlib.closing(SecurePeer() if is_secure else Peer()))
        phone.bridge = ("127.0.0.1", plain_port)
        if is_secure:
            await phone.connect(tls_port, authority.client())
        assert (await phone.invite()).kind == 200
        phones.append(phone)
    await until(lambda: len(provider.sessions) == CALLS)
    return process, phones, provider


async def converse(phones, sessions):
    """The agents speak for two seconds, the callers for two, and the rest is quiet."""
    said, loop = (
        (b"\xff" * 24_000 + speech()).ljust(8000 * ROUND_S, b"\xff"),
        asyncio.get_running_loop(),
    )
    for session in sessions:
        await session.speak(2000)
    began = loop.time()
    for frame in range(50 * ROUND_S):
        for phone in phones:
            phone.say(said[160 * frame :][:160])
        await asyncio.sleep(began + (frame + 1) / 50 - loop.time())
    for phone in phones:
        assert len(phone.packets) > 45 * ROUND_S
        phone.packets.clear()


async def main(folder):
    async with contextlib.AsyncExitStack() as stack:
        bridges = [await start_bridge(stack, folder / str(secure), secure) for secure in (0, 1)]
        phones = [phone for _, each, _ in bridges for phone in each]
        sessions = [session for *_, provider in bridges for session in provider.sessions]
        ratios = []
        for _ in range(ROUNDS):  # both at once, so that other load falls on them alike
            before = [sum(process.cpu_times()[:2]) for process, *_ in bridges]
            await converse(phones, sessions)
            plain, secure = (
                (sum(process.cpu_times()[:2]) - spent_s) * 1000 / CALLS / ROUND_S
                for (process, *_), spent_s in zip(bridges, before, strict=True)
            )
            ratios.append(secure / plain)
            print(f"CPU ms for a second of a call: plain {plain:.2f}, SRTP {secure:.2f}")
        print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        uvloop.run(main(Path(temporary)))
