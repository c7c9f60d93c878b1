"""Checks a model's arguments, and runs the tool."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import aiohttp
import msgspec
import structlog
from pydantic_core import to_jsonable_python

from bridge.legs.tools import ToolError, ToolRequest, ToolSpec
from bridge.tools.mcp.servers import McpTool
from bridge.tools.results import FAILED, UNREADABLE, brief, result_of
from bridge.tools.settings import ToolSettings
from bridge.tools.threads import threads_of
from bridge.wire.webhooks import MAX_ANSWER_BYTES, WebhookError

log = structlog.get_logger()


class DeclaredTools:
    """The `Toolbox` of one agent."""

    def __init__(
        self,
        tools: Sequence[ToolSettings],
        http: aiohttp.ClientSession,
        mcp_tools: Mapping[str, McpTool] | None = None,
    ) -> None:
        self._tools, self._http = {tool.name: tool for tool in tools}, http
        self._mcp_tools = mcp_tools or {}

    @property
    def specs(self) -> list[ToolSpec]:
        """An MCP tool is among them only while its server's latest list has it."""
        offers = filter(None, (tool.offer for tool in self._mcp_tools.values()))
        return [*(tool.spec for tool in self._tools.values()), *(offer.spec for offer in offers)]

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        tool = self._tools.get(name) or self._mcp_tools[name].usable_offer()
        if mistake := tool.argument_schema.mistake_in(arguments):
            raise ToolError(brief(mistake))

    async def run(self, request: ToolRequest) -> Any:
        try:
            if mcp_tool := self._mcp_tools.get(request.name):
                return await mcp_tool.run(request)
            tool = self._tools[request.name]
            if tool.function:
                return await _call_function(tool, request)
            return await self._post(tool, request)
        except ToolError:
            raise
        except BaseException as error:  # not even sys.exit in a tool may end the process
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the deadline or the end of the call, not something that the tool awaited
            log.error("tool crashed", call=request.facts.id, tool=request.name, exc_info=error)
            raise ToolError(FAILED) from error

    async def _post(self, tool: ToolSettings, request: ToolRequest) -> Any:
        assert tool.url is not None
        payload = {
            "type": "tool.call",
            "tool": request.name,
            "arguments": request.arguments,
            "call": request.facts.as_json(),
        }
        try:
            key = request.idempotency_key
            return result_of(await tool.post(self._http, tool.url, key, payload, _read_start))
        except WebhookError as error:
            # A 4xx is the endpoint's word to the model; a 5xx page may hold a stack trace.
            said = error.body.decode(errors="replace") if 400 <= error.status < 500 else ""
            raise ToolError(f"The tool failed: {error}. {brief(said)}".strip()) from None


async def _read_start(answer: aiohttp.ClientResponse) -> bytes:
    """The status says whether the work was done, whatever becomes of the body."""
    try:
        return await answer.content.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    except aiohttp.ClientError:
        return UNREADABLE.encode() if answer.ok else b""


async def _call_function(tool: ToolSettings, request: ToolRequest) -> Any:
    function = tool.function
    assert function is not None

    def work() -> Any:
        arguments = tool.hints.convert(request.arguments) if tool.hints else {**request.arguments}
        if "call" in function.signature.parameters:
            key = request.idempotency_key
            arguments["call"] = request.facts.as_json() | {"idempotency_key": key}
        return function.call(**arguments)

    if inspect.iscoroutinefunction(function.call):
        output = work()
    else:
        output = await threads_of(request.name, function).run(work, tool.timeout_s)
    output = await output if inspect.isawaitable(output) else output
    try:
        encoded = msgspec.json.encode(output, enc_hook=partial(to_jsonable_python, fallback=str))
    except Exception as error:
        log.error(
            "tool result unreadable", call=request.facts.id, tool=request.name, exc_info=error
        )
        return UNREADABLE
    return "Done." if encoded == b"null" else result_of(encoded)
