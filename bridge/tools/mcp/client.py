"""One session with a server: the SDK's messages, in the terms of our tools."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

import httpx2
import mcp_types as types
import msgspec
from mcp import Client
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from bridge.legs.tools import ToolError
from bridge.tools.mcp.errors import NotRun, SessionForgotten
from bridge.tools.mcp.offers import Listed
from bridge.tools.mcp.settings import Address
from bridge.tools.mcp.transports import Http, Stdio
from bridge.tools.results import FAILED, brief, result_of

_MAX_PAGES = 100

# Its lines quote addresses and messages. Each failure is reported by the tool or the connection.
logging.getLogger("mcp").setLevel(logging.CRITICAL)


class Session:
    """The caller sets every deadline."""

    def __init__(self, address: Address, on_exit: Callable[[], None], shows_stderr: bool) -> None:
        self._transport = Http(address) if address.url else Stdio(address, on_exit, shows_stderr)
        self._client = Client(
            self._transport.streams(),
            client_info=types.Implementation(name="callbridge", version="1"),
            cache=None,
            validate_tool_results=False,  # work that was done is never reported as failed
        )

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self._client)

    def explain(self, error: BaseException) -> str:
        """Why the session failed. It goes into /health, so it quotes nothing of the server's."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return "it does not answer"
        kind = f"error {error.code}" if isinstance(error, MCPError) else type(error).__name__
        return self._transport.problem or f"it does not answer as MCP requires ({kind})"

    async def list_tools(self) -> dict[str, Listed]:
        tools, cursor = {}, None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            for tool in page.tools:
                is_read_only = bool(tool.annotations and tool.annotations.read_only_hint)
                tools[tool.name] = Listed(tool.description or "", tool.input_schema, is_read_only)
            if not (cursor := page.next_cursor):
                break
        return tools

    async def call_tool(self, name: str, arguments: Mapping[str, Any], meta: Any) -> Any:
        """Raises `ToolError` for the server's word to the model, `NotRun`, or anything else."""
        try:
            result = await self._client.call_tool(name, dict(arguments), meta=meta)
        except SessionNotFoundError:
            raise SessionForgotten from None
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:
                raise ToolError(brief(error.message) or FAILED) from None
            if isinstance(error.__cause__, httpx2.ConnectError):
                raise NotRun from None
            raise
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise ToolError(brief(text) or FAILED)
        if result.structured_content is None:
            return result_of(text.encode())
        return result_of(msgspec.json.encode(result.structured_content))


def _text_of(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(name=name, uri=uri):
            return f"{name}: {uri}"
    return f"[{block.type} left out]"
