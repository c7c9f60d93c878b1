from argparse import Namespace

import aiohttp

from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.config import load_config


async def run(options: Namespace) -> None:
    server = load_config(config_path(options)).server
    if server.admin_token is None:
        raise CommandError("Calling out goes through the API: set server.admin_token.")
    if not all("=" in pair for pair in options.param):
        raise CommandError("--param takes NAME=VALUE")
    body = {"to": options.to, "from": options.caller, "agent": options.agent}
    body |= {"carrier": options.carrier, "params": dict(p.split("=", 1) for p in options.param)}
    headers = {"Authorization": f"Bearer {server.admin_token.get_secret_value()}"}
    if options.idempotency_key:
        headers["Idempotency-Key"] = options.idempotency_key
    url = (options.url or server.local_url()).rstrip("/")
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(15)) as http,
            http.post(f"{url}/api/calls", json=body, headers=headers) as response,
        ):
            answer = await response.json()
    except aiohttp.ContentTypeError as error:
        raise CommandError(
            f"{url} answered HTTP {error.status}; is it running this config?"
        ) from None
    except (aiohttp.ClientError, TimeoutError):
        raise CommandError(f"Nothing answers at {url}; is `callbridge serve` running?") from None
    if "id" not in answer:
        raise CommandError(f"Not dialled. {answer.get('error')}")
    print(answer["id"] if response.status == 201 else f"{answer['id']} (dialled before)")
