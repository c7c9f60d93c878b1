"""Requests to a carrier's REST API."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp

from bridge.carriers.base.socket_line import decode_object
from bridge.legs.call import Call
from bridge.legs.line import ControlError
from bridge.legs.schedule import timeout
from bridge.wire.messages import BAD_JSON
from bridge.wire.webhooks import WebhookError, read_bounded

_TRY_TIMEOUT_S = 5
_CREATE_TIMEOUT_S = 15  # longer, as it cannot be repeated and its answer gives the call's id
_RETRY_WAITS_S = (0.5, 1.5)
_MAX_RETRY_AFTER_S = 3


class RequestRefused(ControlError):
    """The carrier answered that it has not acted, so nothing can come of the request later."""


class Unconfirmed(ControlError):
    """The request may have reached the carrier, but its answer has not come back."""


@dataclass(frozen=True)
class RestAnswer:
    status: int
    json: dict[str, Any]

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def code(self) -> str:
        """The carrier's own name for the error."""
        match self.json:
            case {"code": code} | {"errors": [{"code": code}, *_]} if code:
                return str(code)[:20]
        return ""

    def error(self) -> ControlError:
        """Carriers' messages quote phone numbers, so only the codes are passed on."""
        detail = f", code {self.code}" if self.code else ""
        if self.status == 404:
            detail += "; unless the call had just ended, check the account's id and api_url"
        kind = RequestRefused if self.status < 500 else ControlError
        if self.status in (502, 504):  # from a gateway, so the carrier may have acted
            kind = Unconfirmed
        return kind(f"the carrier answered HTTP {self.status}{detail}")


@dataclass(frozen=True)
class RestApi:
    """One account's API. Each request has a deadline and retries, and raises `ControlError`."""

    http: aiohttp.ClientSession
    base_url: str
    authorization: str = field(repr=False)
    gone_codes: tuple[str, ...] = ()  # errors that can only mean that the call is over

    async def create(self, path: Sequence[str], **body: Any) -> dict[str, Any]:
        answer = await self._request("POST", path, _CREATE_TIMEOUT_S, repeatable=False, **body)
        if not answer.ok:
            raise answer.error()
        return answer.json

    async def change(
        self, method: str, path: Sequence[str], *, hangs_up: bool = False, **body: Any
    ) -> bool:
        """Act on a call. Returns whether it was still there.

        A wrong account or region gives a 404 too, so only a hang-up takes that for the call's end.
        """
        answer = await self._request(method, path, _TRY_TIMEOUT_S, repeatable=hangs_up, **body)
        is_gone = answer.code in self.gone_codes or (hangs_up and answer.status == 404)
        if not (answer.ok or is_gone):
            raise answer.error()
        return answer.ok

    def send_digits(self, call: Call, method: str, path: Sequence[str], digits: str) -> None:
        """Send keys in the background, for a stream that cannot. The call learns of a failure."""

        async def send() -> None:
            try:
                await self.change(method, path, json={"digits": digits})
            except ControlError as error:
                call.on_digits_failed(str(error))

        call.schedule.spawn(send())

    async def _request(
        self, method: str, path: Sequence[str], timeout_s: float, *, repeatable: bool, **body: Any
    ) -> RestAnswer:
        """Tries again after a 429, and after other failures only if a repeat is harmless."""
        url = "/".join([self.base_url, *(quote(part, safe=":") for part in path)])
        options = {"headers": {"Authorization": self.authorization}, **body}
        for wait_s in (*_RETRY_WAITS_S, None):
            retry_after = ""
            try:
                async with (
                    timeout(timeout_s),
                    self.http.request(method, url, allow_redirects=False, **options) as response,
                ):
                    answer = RestAnswer(response.status, as_object(await read_bounded(response)))
                    retry_after = response.headers.get("Retry-After", "")
                may_retry = answer.status == 429 or (repeatable and answer.status >= 500)
                if wait_s is None or not may_retry:
                    return answer
            except (aiohttp.ClientError, TimeoutError, WebhookError) as error:
                if wait_s is None or not repeatable:
                    is_unsent = isinstance(error, aiohttp.ClientConnectorError)
                    kind = ControlError if is_unsent else Unconfirmed
                    raise kind(f"no answer from the carrier ({type(error).__name__})") from None
            asked_s = min(int(retry_after), _MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0
            await asyncio.sleep(max(wait_s, asked_s))
        raise AssertionError("the last try returns or raises")


def as_object(body: bytes) -> dict[str, Any]:
    try:
        return decode_object(body)
    except BAD_JSON:
        return {}
