"""The chat step on any server that streams OpenAI's chat completions."""

from collections.abc import AsyncGenerator, Sequence

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong
from yarl import URL

from bridge.echo.responder import ResponderError
from bridge.local.dialogue import Message
from bridge.wire.messages import BAD_JSON

_TIMEOUT = aiohttp.ClientTimeout(total=120, connect=5, sock_read=30)


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: object = None


class RemoteChat:
    """A `Chat` over HTTP. Any failure of the server is raised as `ResponderError`."""

    history_chars = 8000
    understands_keys = True

    def __init__(self, http: aiohttp.ClientSession, url: str, key: str, model: str) -> None:
        self._http, self._model = http, model
        self._url = URL(url.removesuffix("/chat/completions")) / "chat/completions"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def reply(self, messages: Sequence[Message]) -> AsyncGenerator[str]:
        """Closing it drops the connection, which tells the server to stop."""
        body = {"model": self._model, "messages": messages, "stream": True}
        try:
            async with self._http.post(
                self._url, json=body, headers=self._headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                if response.status != 200 or response.content_type != "text/event-stream":
                    raise ResponderError(
                        f"the chat server answered HTTP {response.status} with no stream; "
                        "check chat_url, chat_key and name"
                    )
                async for line in response.content:
                    field, _, data = line.partition(b":")
                    if field != b"data" or not data.strip():
                        continue
                    if data.strip() == b"[DONE]":
                        return
                    chunk = msgspec.json.decode(data, type=_Chunk)
                    if chunk.error:
                        raise ResponderError("the chat server reported an error in its stream")
                    for choice in chunk.choices:
                        if choice.delta and choice.delta.content:
                            yield choice.delta.content
        except (aiohttp.ClientError, LineTooLong, TimeoutError, *BAD_JSON) as error:
            raise ResponderError(f"the chat server failed ({type(error).__name__})") from None
