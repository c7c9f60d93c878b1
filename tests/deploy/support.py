import asyncio
import contextlib

import aiohttp

from tests.support import ROOT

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
