"""Requests to the API of a running bridge, with errors that say what to do."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from bridge.cli import CommandError
from bridge.config import Config
from bridge.wire.outgoing import new_http_client

_DEADLINE_S = 15


class Unavailable(CommandError):
    """The bridge or its database is out of reach, perhaps only for a restart."""


class Api:
    def __init__(self, http: aiohttp.ClientSession, url: str, token: str) -> None:
        self._http, self._url, self._token = http, url, token

    async def send(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> tuple[int, dict[str, Any]]:
        """The status and the answer, which may be a refusal."""
        url, headers = self._url, {"Authorization": f"Bearer {self._token}"} | (headers or {})
        try:
            async with (
                asyncio.timeout(_DEADLINE_S),
                self._http.request(method, url + path, headers=headers, **options) as response,
            ):
                if response.status == 401:
                    raise CommandError(
                        f"{url} has another admin_token; use the config that it runs."
                    )
                return response.status, await response.json()
        except aiohttp.ClientResponseError as error:
            raise (Unavailable if error.status >= 500 else CommandError)(
                f"{url} answered HTTP {error.status}; is it a bridge that runs this config?"
            ) from None
        except aiohttp.ClientSSLError:
            raise CommandError(
                f"{url} does not speak TLS, or its certificate is not valid."
            ) from None
        except aiohttp.ClientConnectorError, aiohttp.InvalidURL:
            raise Unavailable(f"Nothing answers at {url}; is `callbridge serve` running?") from None
        except aiohttp.ClientError, TimeoutError:
            doubt = ", yet it may have dialled; see `callbridge calls`" if "json" in options else ""
            raise Unavailable(f"{url} gave no answer{doubt}.") from None

    async def ask(self, method: str, path: str, **query: str) -> dict[str, Any]:
        """The answer. A refusal is an error."""
        status, answer = await self.send(method, path, params=query)
        if status >= 400:
            raise (Unavailable if status >= 500 else CommandError)(str(answer.get("error")))
        return answer


@asynccontextmanager
async def connect(config: Config, url: str | None) -> AsyncIterator[Api]:
    if (token := config.server.admin_token) is None:
        raise CommandError("Calling out goes through the API: set server.admin_token.")
    async with new_http_client(use_proxy=False) as http:
        yield Api(http, url or config.server.local_url(), token.get_secret_value())
