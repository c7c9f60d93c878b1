"""OpenAI's chat completions, without streaming. Requests and answers are held to its SDK."""

import asyncio
import contextlib
import json

from aiohttp import web
from jsonschema import Draft202012Validator
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter, ValidationError

from tests.support import http_server

KEY = "made-up-chat-key"
_REQUEST = TypeAdapter(CompletionCreateParamsNonStreaming)


def error(status, message="No.", code=None, **headers):
    body = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": body}, status=status, headers=headers)


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    choices = [{"index": 0, "finish_reason": finish_reason, "message": message}]
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "made-up"}
    whole = ChatCompletion.model_validate(body | {"choices": choices})
    return web.json_response(text=whole.model_dump_json())


def _breaks_strict_mode(schema):
    """Every object must be closed, and must require all of its properties."""
    if isinstance(schema, list):
        return any(map(_breaks_strict_mode, schema))
    if not isinstance(schema, dict):
        return False
    if schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ["?"])) != set(schema.get("properties", ()))
    ):
        return True
    return _breaks_strict_mode(list(schema.values()))


class FakeChat:
    """Gives each of `answers` in turn, and then `answer`: a response, text, or a value as JSON."""

    def __init__(self):
        self.complaints, self.requests, self.answers = [], [], []
        self.answer = {"summary": "Nothing much.", "outcome": {}}
        self.formats = {"json_schema", "json_object", "text"}  # a compatible server may have fewer
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    def table(self):
        return {"url": self.url, "name": "made-up", "api_key": KEY}

    @contextlib.asynccontextmanager
    async def running(self):
        async with http_server(self._serve) as address:
            self.url = f"http://{address}/v1"
            try:
                yield self
            finally:
                self.may_answer.set()

    async def _serve(self, request):
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return error(404)
        if (sent := request.headers.get("Authorization")) != f"Bearer {KEY}":
            return error(401, f"Incorrect API key provided: {sent}", "invalid_api_key")
        self.requests.append(body := await request.json())
        if complaint := self._mistake_in(body, request.content_type):
            self.complaints.append(complaint)
            return error(400, complaint)
        if body.get("response_format", {"type": "text"})["type"] not in self.formats:
            return error(400, "This type is unavailable now.")
        answer = self.answers.pop(0) if self.answers else self.answer
        await self.may_answer.wait()
        if isinstance(answer, web.Response):
            return answer
        return completion(answer if isinstance(answer, str) else json.dumps(answer))

    def _mistake_in(self, body, content_type):
        try:
            known = _REQUEST.validate_python(body)
            known["messages"] = list(known["messages"])  # they are checked only as they are read
        except ValidationError as invalid:
            return str(invalid)
        if known != body or content_type != "application/json":
            return "Unrecognized request argument."
        match body.get("response_format"):
            case {"type": "json_object"} if "json" not in json.dumps(body["messages"]).lower():
                return "'messages' must contain the word 'json'."
            case {"json_schema": described}:
                Draft202012Validator.check_schema(described["schema"])
                if described.get("strict") and _breaks_strict_mode(described["schema"]):
                    return "Invalid schema for response_format."
        return None
