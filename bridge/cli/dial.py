import asyncio
import re
from argparse import Namespace

import aiohttp

from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.config import load_config
from bridge.settings import plain_number
from bridge.wire.outgoing import new_http_client

_COUNTRY_AND_AREA = r"\+[0-9]{1,6}"
_WHOLE_NUMBER = r"\+(1[0-9]{10}|[2-9][0-9]{6,14})"  # E.164; North America has one length


async def run(options: Namespace) -> None:
    server = load_config(config_path(options)).server
    if server.admin_token is None:
        raise CommandError("Calling out goes through the API: set server.admin_token.")
    if not all(re.match("[^=]+=", pair) for pair in options.param):
        raise CommandError("--param takes NAME=VALUE")
    to = _one_number(options.to)
    body = {"to": to, "from": options.caller, "agent": options.agent, "carrier": options.carrier}
    body["params"] = dict(pair.split("=", 1) for pair in options.param)
    headers = {"Authorization": f"Bearer {server.admin_token.get_secret_value()}"}
    if key := options.idempotency_key:
        if not key.isprintable():
            raise CommandError("--idempotency-key must be one line of text")
        headers["Idempotency-Key"] = key
    url = options.url or server.local_url()
    try:
        async with (
            asyncio.timeout(15),
            new_http_client(use_proxy=False) as http,
            http.post(f"{url}/api/calls", json=body, headers=headers) as response,
        ):
            if response.status == 401:
                raise CommandError(f"{url} has another admin_token; use the config that it runs.")
            answer = await response.json()
    except aiohttp.ClientResponseError as error:
        raise CommandError(
            f"{url} answered HTTP {error.status}; is it a bridge that runs this config?"
        ) from None
    except aiohttp.ClientSSLError:
        raise CommandError(f"{url} does not speak TLS, or its certificate is not valid.") from None
    except aiohttp.ClientConnectorError, aiohttp.InvalidURL:
        raise CommandError(f"Nothing answers at {url}; is `callbridge serve` running?") from None
    except aiohttp.ClientError, TimeoutError:
        raise CommandError(
            f"{url} gave no answer, yet it may have dialled; see `callbridge calls`."
        ) from None
    if "id" not in answer:
        lacks_plus = response.status == 403 and not to.startswith(("+", "sip:"))
        hint = "; begin the number with + and its country code" if lacks_plus else ""
        raise CommandError(f"Not dialled. {answer.get('error')}{hint}")
    print(answer["id"] if response.status == 201 else f"{answer['id']} (dialled before)")


def _one_number(words: list[str]) -> str:
    """The shell splits a number that is typed with spaces, which is not the same as two numbers."""
    typed = " ".join(words)
    begins_one = re.fullmatch(_COUNTRY_AND_AREA, plain_number(words[0]))
    if len(words) > 1 and not (begins_one and re.fullmatch(_WHOLE_NUMBER, plain_number(typed))):
        raise CommandError(
            f'dial takes one number at a time; if "{typed}" is one, put it in quotes'
        )
    return typed
