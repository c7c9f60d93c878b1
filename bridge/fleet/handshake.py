"""How two nodes prove to each other that they can read the database.

One asks for a process by name, with a nonce. That process answers with a nonce of its own, and a
proof made from both with its node's key. The same makes the secret that seals the next request on
that connection. So a stranger is sent nothing but a name, and nothing can be replayed.
"""

import contextlib
import hmac
import re
import secrets
import socket
import sys

from aiohttp import web
from yarl import URL

from bridge.fleet.directory import Node
from bridge.fleet.link import Link, exchange
from bridge.fleet.passage import Gate
from bridge.wire.outgoing import connect_socket

ROUTE = "/fleet/hello/{process}/{nonce:[0-9a-f]+}"
_SILENCE_LIMIT_MS = 2000
_PROOF = re.compile(rb"\r\nCallbridge-Proof: (\w+) (\w+)\r\n")


def _derive(purpose: str, node: Node, process: str, *nonces: str) -> bytes:
    """It covers the URL, so a stranger at a node's old address cannot relay to the new one."""
    text = "\n".join([purpose, node.url, process, *nonces])
    return hmac.digest(node.key.encode(), text.encode(), "sha256")


async def connect(node: Node, process: str) -> Link:
    """Raises `OSError`. The caller sets the deadline."""
    url, ours = URL(node.url), secrets.token_hex(16)
    hello = f"GET /fleet/hello/{process}/{ours} HTTP/1.1\r\nHost: {url.raw_authority}\r\n\r\n"
    with contextlib.ExitStack() as on_failure:
        connection = await connect_socket(url.raw_host or "", url.port or 80)
        on_failure.enter_context(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _enable_keep_alive(connection)
        found = _PROOF.search(await exchange(connection, hello.encode()))
        theirs, proof = (found[1].decode(), found[2].decode()) if found else ("", "")
        if not hmac.compare_digest(proof, _derive("proof", node, process, ours, theirs).hex()):
            raise ConnectionError("that process is not at its address")
        on_failure.pop_all()
    return Link(connection, _derive("secret", node, process, ours, theirs))


def answer(request: web.Request, own: Node, gate: Gate) -> web.Response:
    ours = secrets.token_hex(16)
    facts = request.match_info["process"], request.match_info["nonce"], ours
    gate.expect(request.protocol, _derive("secret", own, *facts))
    proof = f"{ours} {_derive('proof', own, *facts).hex()}"
    return web.Response(status=204, headers={"Callbridge-Proof": proof})


def _enable_keep_alive(connection: socket.socket) -> None:
    """A machine that loses power resets nothing, and TCP alone would wait for many minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_LIMIT_MS)
