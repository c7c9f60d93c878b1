import asyncio
import contextlib
import ssl

import aiohttp
import trustme
from aiohttp.test_utils import unused_port

from tests.processes import running
from tests.support import ROOT, program

FILES = ROOT / "configs/deploy"


async def until_served(http, url, timeout_s=30, **options):
    async with asyncio.timeout(timeout_s):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(url, **options) as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.05)


async def output_of(*command, code=0, stdin="", **options):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT, **options
    )
    output = (await process.communicate(stdin.encode()))[0].decode()
    assert process.returncode == code, output
    return output


async def haproxy(harness, node_a, node_b):
    """Runs the shipped file before two addresses. Returns its URL, and a client that trusts it."""
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    certificate, address = harness.folder / "voice.pem", f"127.0.0.1:{unused_port()}"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    env = {"BIND": address, "CERTIFICATE": str(certificate), "NODE_A": node_a, "NODE_B": node_b}
    command = (program("haproxy"), "-db", "-q", "-f", FILES / "haproxy.cfg")
    await harness.stack.enter_async_context(running(*command, env=env))
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls))
    await harness.stack.enter_async_context(http)
    await until_served(http, f"https://{address}/ready")
    return f"https://{address}", http
