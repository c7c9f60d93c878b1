"""Checks a model's arguments, and runs the tool."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import aiohttp
import msgspec
import structlog

from bridge.legs.tools import ToolError, ToolRequest
from bridge.tools.settings import ToolSettings, undeclared
from bridge.wire.webhooks import MAX_ANSWER_BYTES, WebhookError

MAX_THREADS = 64
_MAX_ERROR_CHARS = 500


@cache
def _threads() -> ThreadPoolExecutor:
    """Our own, so that tools which hang cannot hold up the loop's name look-ups."""
    return ThreadPoolExecutor(MAX_THREADS, "tool")


class DeclaredTools:
    def __init__(self, tools: Sequence[ToolSettings], http: aiohttp.ClientSession) -> None:
        self._tools, self._http = {tool.name: tool for tool in tools}, http
        self.specs = [tool.spec for tool in tools]

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        tool = self._tools[name]
        try:
            error = best_match(tool.validator.iter_errors(arguments))
        except Unresolvable:
            raise ToolError("The tool's schema has a $ref that leads nowhere.") from None
        if error:
            raise ToolError(f"{error.json_path}: {error.message}"[:_MAX_ERROR_CHARS])
        # JSON Schema lets undeclared names through, and they could reach a function's defaults.
        if extra := undeclared(tool.parameters, arguments):
            raise ToolError(f"Unknown arguments: {', '.join(extra)}"[:_MAX_ERROR_CHARS])

    async def run(self, request: ToolRequest) -> Any:
        tool = self._tools[request.name]
        try:
            if tool.function:
                return await _call_function(tool.function, request)
            return await self._post(tool, request)
        except ToolError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the deadline or the end of the call, not something that the tool awaited
            log = structlog.get_logger()
            log.error("tool crashed", call=request.facts.id, tool=request.name, exc_info=error)
            raise ToolError("The tool failed.") from error

    async def _post(self, tool: ToolSettings, request: ToolRequest) -> Any:
        assert tool.url is not None
        payload = {
            "type": "tool.call",
            "tool": request.name,
            "arguments": request.arguments,
            "call": request.facts.as_json(),
        }
        try:
            return _json_or_text(
                await tool.post(self._http, tool.url, request.idempotency_key, payload)
            )
        except WebhookError as error:
            # A 4xx is the endpoint's word to the model; a 5xx page may hold a stack trace.
            said = error.body.decode(errors="replace") if 400 <= error.status < 500 else ""
            raise ToolError(
                f"The tool failed: {error}. {said[:_MAX_ERROR_CHARS]}".strip()
            ) from None


def _json_or_text(body: bytes) -> Any:
    text = body.decode("utf-8-sig", errors="replace")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text or "Done."


async def _call_function(function: Callable[..., Any], request: ToolRequest) -> Any:
    arguments = dict(request.arguments)
    if "call" in inspect.signature(function).parameters:
        arguments["call"] = request.facts.as_json() | {"idempotency_key": request.idempotency_key}
    work = partial(function, **arguments)
    if inspect.iscoroutinefunction(function):
        output = work()
    else:
        output = await asyncio.get_running_loop().run_in_executor(_threads(), work)
    encoded = msgspec.json.encode(await output if inspect.isawaitable(output) else output)
    if len(encoded) > MAX_ANSWER_BYTES:
        raise ToolError(f"The tool's answer is over the limit of {MAX_ANSWER_BYTES // 1024} KiB.")
    return "Done." if encoded == b"null" else msgspec.json.decode(encoded)
