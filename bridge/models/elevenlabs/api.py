"""ElevenLabs' HTTP API: reads the agent, changes it, and signs a conversation."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import aiohttp
import msgspec
from yarl import URL

from bridge.legs.model import Failed, Fault
from bridge.legs.schedule import timeout
from bridge.models.base.session import http_failure
from bridge.models.base.settings import ModelSettings, value_at
from bridge.models.elevenlabs import tools
from bridge.models.elevenlabs.agent import TOOL_IDS, Needs, changes_to, nested
from bridge.wire.messages import BAD_JSON
from bridge.wire.webhooks import WebhookError, read_bounded

_MAX_ANSWER_BYTES = 4 << 20
_TOOLS_PAGE = 100
_SHARE_FOR_READING = 0.5  # of `connect_timeout_s`; the rest is enough to go on without the agent

# Calls that begin together must not each create the same tools.
_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()


class ApiError(Exception):
    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.detail)
        self.failure = failure


class Api:
    """The requests about one agent. Each raises `ApiError` if it fails."""

    def __init__(self, settings: ModelSettings, http: aiohttp.ClientSession) -> None:
        self._settings, self._http = settings, http
        url = URL(settings.url.replace("ws", "http", 1))
        self._query = {**url.query, "agent_id": settings.name}
        self._branch = {key: url.query[key] for key in ("branch_id",) if key in url.query}
        self._root = url.with_path(url.path.rstrip("/").removesuffix("/conversation"))

    async def read_agent(self) -> dict[str, Any]:
        try:
            async with timeout(self._settings.connect_timeout_s * _SHARE_FOR_READING):
                return await self._request("GET", f"agents/{self._settings.name}", self._branch)
        except TimeoutError:
            raise ApiError(Failed(Fault.UNREACHABLE, "no answer")) from None

    async def signed_url(self) -> str:
        """Only the answer's query is used, so that `url` alone says where audio goes."""
        signed: Mapping[str, str] = {}
        try:
            answer = await self._request("GET", "conversation/get-signed-url", self._query)
            signed = URL(str(answer.get("signed_url", ""))).query
        except ApiError as error:
            if error.failure.fault is not Fault.REJECTED:
                raise  # otherwise the socket says what is wrong, or the agent is public
        return str(URL(self._settings.url).with_query({**self._query, **signed}))

    async def adapt_agent(self, needs: Needs) -> dict[str, Any]:
        """Makes the changes that can be made, and returns the agent as it then is."""
        settings = self._settings
        async with _locks.setdefault((settings.url, settings.name), asyncio.Lock()):
            agent = await self.read_agent()
            changes = changes_to(agent, needs)
            values = {path: value for each in changes for path, value in each.values.items()}
            if wanted := [change.tool for change in changes if change.tool]:
                values[TOOL_IDS] = await self._tool_ids(value_at(agent, TOOL_IDS) or [], wanted)
            if not values:
                return agent
            return await self._request(
                "PATCH", f"agents/{settings.name}", self._branch, nested(values)
            )

    async def _tool_ids(
        self, attached_ids: Sequence[str], wanted: Sequence[Mapping[str, Any]]
    ) -> list[str]:
        """A tool is replaced and never edited, since other agents may share it."""
        names = {tool["name"] for tool in wanted}
        attached = await asyncio.gather(*(self._request("GET", f"tools/{i}") for i in attached_ids))
        kept = [each["id"] for each in attached if value_at(each, "tool_config.name") not in names]
        return kept + await asyncio.gather(*map(self._find_or_create, wanted))

    async def _find_or_create(self, tool: Mapping[str, Any]) -> str:
        query = {"search": tool["name"], "page_size": str(_TOOLS_PAGE)}
        for stored in (await self._request("GET", "tools", query)).get("tools", ()):
            if tools.is_same(stored["tool_config"], tool):
                return str(stored["id"])
        return str((await self._request("POST", "tools", body={"tool_config": tool}))["id"])

    async def _request(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: object = None
    ) -> dict[str, Any]:
        try:
            async with self._http.request(
                method,
                self._root / path,
                params=query,
                json=body,
                headers={"xi-api-key": self._settings.key},
                allow_redirects=False,  # a redirect would carry the key to another host
            ) as answer:
                content = await read_bounded(answer, _MAX_ANSWER_BYTES)
            if answer.status != 200:
                raise ApiError(_failure(answer, content))
            return msgspec.json.decode(content, type=dict[str, Any])
        except (aiohttp.ClientError, OSError, WebhookError, *BAD_JSON) as error:
            raise ApiError(Failed(Fault.UNREACHABLE, str(error) or type(error).__name__)) from None


def _failure(answer: aiohttp.ClientResponse, content: bytes) -> Failed:
    status = answer.status
    try:
        detail = value_at(msgspec.json.decode(content), "detail")
    except BAD_JSON:
        detail = None
    if isinstance(detail, list):  # the fields that it refuses
        detail = "; ".join(f"{value_at(each, 'loc')}: {value_at(each, 'msg')}" for each in detail)
    words = value_at(detail, "message") or detail
    failure = http_failure(
        status,
        f"HTTP {status}: {words}" if words else f"HTTP {status}",
        answer.headers.get("Retry-After", ""),
        Fault.REJECTED if 400 <= status < 500 else Fault.UNREACHABLE,
    )
    is_spent = value_at(detail, "status") == "quota_exceeded"  # which comes as a 401
    return replace(failure, fault=Fault.NO_QUOTA) if is_spent else failure
