"""Requests to a carrier's REST API."""

import asyncio
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from bridge.call.line import ControlError
from bridge.wire.webhooks import WebhookError, read_bounded

_TRY_TIMEOUT_S = 5
_RETRY_WAITS_S = (0.5, 1.5)
_MAX_RETRY_AFTER_S = 3


@dataclass(frozen=True)
class RestAnswer:
    status: int
    json: dict[str, Any]

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def error(self, code: object = None) -> ControlError:
        """Carriers' messages quote phone numbers, so only the codes are passed on."""
        detail = f", code {str(code)[:20]}" if code else ""
        return ControlError(f"the carrier answered HTTP {self.status}{detail}")


async def request(
    http: aiohttp.ClientSession, method: str, url: str, *, repeatable: bool, **options: Any
) -> RestAnswer:
    """Tries again after a 429, and after any other failure only if doing it twice is harmless."""
    for wait_s in (*_RETRY_WAITS_S, None):
        retry_after = ""
        try:
            async with (
                asyncio.timeout(_TRY_TIMEOUT_S),
                http.request(method, url, allow_redirects=False, **options) as response,
            ):
                answer = RestAnswer(response.status, _as_object(await read_bounded(response)))
                retry_after = response.headers.get("Retry-After", "")
            if wait_s is None or not (
                answer.status == 429 or (repeatable and answer.status >= 500)
            ):
                return answer
        except (aiohttp.ClientError, TimeoutError, WebhookError) as error:
            if wait_s is None or not repeatable:
                raise ControlError(f"no answer from the carrier ({type(error).__name__})") from None
        asked_s = min(int(retry_after), _MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0
        await asyncio.sleep(max(wait_s, asked_s))
    raise AssertionError("the last try returns or raises")


def _as_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}
