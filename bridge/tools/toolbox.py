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

from bridge.legs.tools import ToolError, ToolRequest
from bridge.tools.importing import Function
from bridge.tools.settings import ToolSettings
from bridge.tools.threads import threads_of
from bridge.wire.webhooks import MAX_ANSWER_BYTES, WebhookError

_MAX_ERROR_CHARS = 500
_TOO_LONG = f"Done. Its result is over {MAX_ANSWER_BYTES // 1024} KiB, so this is only the start."
_UNREADABLE = "Done, but its result could not be read."


class DeclaredTools:
    def __init__(self, tools: Sequence[ToolSettings], http: aiohttp.ClientSession) -> None:
        self._tools, self._http = {tool.name: tool for tool in tools}, http
        self.specs = [tool.spec for tool in tools]

    def check(self, name: str, arguments: Mapping[str, Any]) -> None:
        if mistake := self._tools[name].argument_schema.mistake_in(arguments):
            raise ToolError(mistake[:_MAX_ERROR_CHARS])

    async def run(self, request: ToolRequest) -> Any:
        tool = self._tools[request.name]
        try:
            if tool.function:
                return await _call_function(tool.function, request, tool.timeout_s)
            return await self._post(tool, request)
        except ToolError:
            raise
        except BaseException as error:  # not even sys.exit in a tool may end the process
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
            key = request.idempotency_key
            return _result_of(await tool.post(self._http, tool.url, key, payload, _read_start))
        except WebhookError as error:
            # A 4xx is the endpoint's word to the model; a 5xx page may hold a stack trace.
            said = error.body.decode(errors="replace") if 400 <= error.status < 500 else ""
            raise ToolError(
                f"The tool failed: {error}. {said[:_MAX_ERROR_CHARS]}".strip()
            ) from None


async def _read_start(answer: aiohttp.ClientResponse) -> bytes:
    """The status says whether the work was done, whatever becomes of the body."""
    try:
        return await answer.content.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    except aiohttp.ClientError:
        return _UNREADABLE.encode() if answer.ok else b""


def _result_of(body: bytes) -> Any:
    """Work that was done is never reported as failed, or the model would do it again."""
    text = body[:MAX_ANSWER_BYTES].decode(errors="replace").removeprefix("\ufeff")
    if len(body) > MAX_ANSWER_BYTES:
        # A number that was cut in two could be a private entry, which would not be recognised.
        return {"note": _TOO_LONG, "result_begins": text.rstrip("0123456789 .-")}
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return text or "Done."


async def _call_function(function: Function, request: ToolRequest, timeout_s: float) -> Any:
    arguments = dict(request.arguments)
    if "call" in function.signature.parameters:
        arguments["call"] = request.facts.as_json() | {"idempotency_key": request.idempotency_key}
    work = partial(function.call, **arguments)
    if inspect.iscoroutinefunction(function.call):
        output = work()
    else:
        output = await threads_of(request.name, function).run(work, timeout_s)
    output = await output if inspect.isawaitable(output) else output
    try:
        encoded = msgspec.json.encode(output, enc_hook=partial(to_jsonable_python, fallback=str))
    except Exception as error:
        log = structlog.get_logger()
        log.error(
            "tool result unreadable", call=request.facts.id, tool=request.name, exc_info=error
        )
        return _UNREADABLE
    return "Done." if encoded == b"null" else _result_of(encoded)
