"""What Backboard's REST API tells `callbridge check`: its catalogue, and an assistant's tools."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from bridge.models.base.settings import Finding
from bridge.settings import suggestion
from bridge.wire.messages import BAD_JSON
from bridge.wire.webhooks import WebhookError, read_bounded

_MAX_ANSWER_BYTES = 4 << 20
_CATALOGUE_PAGE = 100  # as the vendor's SDK asks
_MAX_CAPABILITIES_CHARS = 2000


class _Listed(msgspec.Struct):
    provider: str
    name: str
    realtime_capabilities: dict[str, Any] | None = None  # its SDK gives these no shape


class _Catalogue(msgspec.Struct):
    models: list[_Listed]
    total: int = 0


class _Function(msgspec.Struct):
    name: str


class _Tool(msgspec.Struct):
    function: _Function | None = None


class _Assistant(msgspec.Struct):
    tools: list[_Tool] | None = None


@dataclass(frozen=True)
class Inspector:
    """Each look-up returns a finding, even one that gets no answer."""

    http: aiohttp.ClientSession
    socket_url: str
    key: str = field(repr=False)
    timeout_s: float

    async def look_up_model(self, name: str) -> Finding:
        try:
            query = {"model_type": "realtime", "limit": str(_CATALOGUE_PAGE)}
            catalogue = await self._get(_Catalogue, "models", query)
        except WebhookError as error:
            return Finding(f"Backboard's catalogue could not be read ({error}).")
        models = {f"{model.provider}/{model.name}": model for model in catalogue.models}
        names = sorted(models)
        if listed := next((models[each] for each in names if each.lower() == name.lower()), None):
            text = f"Backboard's catalogue has it, among {', '.join(names)}."
            if listed.realtime_capabilities:
                capabilities = msgspec.json.encode(listed.realtime_capabilities).decode()
                text += f" It can do: {capabilities[:_MAX_CAPABILITIES_CHARS]}"
            return Finding(text)
        is_partial = catalogue.total > len(names)
        part = f" (the first {len(names)} of {catalogue.total})" if is_partial else ""
        advice = suggestion(name, names) if names else "it lists no realtime models"
        return Finding(f"{name} is not in Backboard's catalogue{part}; {advice}")

    async def compare_tools(self, assistant_id: str, agent_tools: Iterable[str]) -> Finding:
        try:
            assistant = await self._get(_Assistant, f"assistants/{quote(assistant_id, safe='')}")
        except WebhookError as error:
            return Finding(f"The assistant's tools could not be read ({error}).")
        saved = {tool.function.name for tool in assistant.tools or () if tool.function}
        ours, problems = set(agent_tools), []
        if only_saved := ", ".join(sorted(saved - ours)):
            problems.append(
                f"The agent has no tool to run the saved {only_saved}; add it to tools."
            )
        if only_ours := ", ".join(sorted(ours - saved)):
            problems.append(f"The model cannot call {only_ours}; save it at the assistant too.")
        text = " ".join(problems) or "The assistant's tools match the agent's."
        return Finding(text, fails_calls=bool(problems))

    async def _get[T](self, kind: type[T], path: str, query: dict[str, str] | None = None) -> T:
        url = URL(self.socket_url.replace("ws", "http", 1))
        root = url.raw_path.rstrip("/").removesuffix("/threads/realtime")
        try:
            async with self.http.get(
                url.with_path(f"{root}/{path}", encoded=True),
                params=query,
                headers={"X-API-Key": self.key},
                allow_redirects=False,  # a redirect would carry the key to another host
                timeout=aiohttp.ClientTimeout(total=self.timeout_s),
            ) as answer:
                if answer.status != 200:
                    raise WebhookError(f"HTTP {answer.status}")
                body = await read_bounded(answer, _MAX_ANSWER_BYTES)
            return msgspec.json.decode(body, type=kind)
        except (aiohttp.ClientError, TimeoutError, *BAD_JSON) as error:
            raise WebhookError(type(error).__name__) from None
