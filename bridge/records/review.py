"""Asks a chat model for one call's summary and outcome, over OpenAI's chat completions API."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, tzinfo
from itertools import islice
from typing import Any

import aiohttp
import msgspec

from bridge.legs.schedule import timeout
from bridge.records.content import storable
from bridge.records.masking import Masker
from bridge.records.review_prompt import has_content, messages_for
from bridge.records.schema import Row
from bridge.records.settings import ReviewSettings
from bridge.wire.messages import BAD_JSON
from bridge.wire.webhooks import WebhookError, read_bounded

_MAX_ANSWER_BYTES = 256 * 1024  # it may hold the model's reasoning too
_MAX_SUMMARY_CHARS = 4000
_MAX_MISTAKE_CHARS = 300
_MAX_BRACES_TRIED = 20
_PASSING_STATUSES = (408, 409, 425, 429)  # and every 5xx
_FIXES = {401: "check api_key", 403: "check api_key", 404: "check url and name"}
_ABOUT_THE_FORMAT = re.compile(rb"response_format|json_schema|json_object|grammar")
_ERROR_CODE = re.compile(rb'"(?:code|type)"\s*:\s*"([a-z_]{1,40})"')
_DEFINITIONS = ("$defs", "definitions")
_STRICT_KEYWORDS = {"type", "description", "title", "enum", "items"}
_STRICT_KEYWORDS |= {"properties", "required", "additionalProperties"}
# Only one: each rests half of the time for the calls' sake, and others would fill those rests.
_PROMPT_THREAD = ThreadPoolExecutor(1, "review prompts")


@dataclass(frozen=True)
class Review:
    summary: str
    outcome: Row


class ReviewError(Exception):
    """The message is safe to publish. `detail` may quote what the model wrote about the call.

    `summary` is set if only the outcome was at fault.
    """

    def __init__(
        self,
        problem: str,
        *,
        detail: str = "",
        summary: str | None = None,
        is_lasting: bool = False,
        retry_after_s: float = 0,
    ) -> None:
        super().__init__(problem)
        self.detail = f"{problem}: {detail}" if detail else problem
        self.summary, self.is_lasting, self.retry_after_s = summary, is_lasting, retry_after_s


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


async def review_call(
    http: aiohttp.ClientSession, settings: ReviewSettings, record: Row, time_zone: tzinfo = UTC
) -> Review | None:
    """One attempt, on a finished call's whole record. None if the call has nothing to review.

    Raises `ReviewError`. `time_zone` is the agent's, which tells what day "tomorrow" is.
    """
    if not has_content(record):
        return None
    loop = asyncio.get_running_loop()
    messages = await loop.run_in_executor(_PROMPT_THREAD, messages_for, record, settings, time_zone)
    try:
        async with timeout(settings.timeout_s):
            body = await _complete(http, settings, messages)
    except TimeoutError:
        raise ReviewError(f"no answer within {settings.timeout_s:g} s") from None
    except WebhookError as error:
        raise ReviewError(str(error)) from None
    except (aiohttp.ClientError, ValueError) as error:
        raise ReviewError(f"it could not be reached ({type(error).__name__})") from None
    return await asyncio.to_thread(_review_in, body, settings)


async def _complete(
    http: aiohttp.ClientSession, settings: ReviewSettings, messages: list[Row]
) -> bytes:
    """Ask for less where a server refuses a response format. The prompt has the schema too."""
    url, key = f"{settings.url}/chat/completions", settings.api_key
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key.get_secret_value()}"
    for response_format in (_schema_format(settings.fields), {"type": "json_object"}, None):
        request: Row = {"model": settings.name, "messages": messages}
        if response_format:
            request["response_format"] = response_format
        data = msgspec.json.encode(request)
        async with http.post(url, data=data, headers=headers, allow_redirects=False) as answer:
            body = await read_bounded(answer, _MAX_ANSWER_BYTES)
        if answer.status == 200:
            return body
        if answer.status not in (400, 422) and not _ABOUT_THE_FORMAT.search(body):
            break
    raise _refusal(answer, body)


def _refusal(answer: aiohttp.ClientResponse, body: bytes) -> ReviewError:
    """Of the body it takes only error codes: a message can quote the key or the call."""
    status, retry_after = answer.status, answer.headers.get("Retry-After", "")
    problem = f"it answered HTTP {status}"
    if codes := dict.fromkeys(_ERROR_CODE.findall(body)[:2]):
        problem += f" ({b', '.join(codes).decode()})"
    return ReviewError(
        f"{problem}; {_FIXES[status]}" if status in _FIXES else problem,
        is_lasting=status < 500 and status not in _PASSING_STATUSES,
        retry_after_s=float(retry_after) if retry_after.isdecimal() else 0,
    )


def _schema_format(fields: Row) -> Row:
    outcome = _closed({key: value for key, value in fields.items() if key not in _DEFINITIONS})
    schema = {
        "type": "object",
        "properties": {"summary": {"type": "string"}, "outcome": outcome},
        "required": ["summary", "outcome"],
        "additionalProperties": False,
        **{key: fields[key] for key in _DEFINITIONS if key in fields},  # where a $ref looks
    }
    described = {"name": "call_review", "schema": schema, "strict": _can_be_strict(schema)}
    return {"type": "json_schema", "json_schema": described}


def _closed(schema: Any) -> Any:
    """A plain object takes no keys but those that it lists, as strict mode demands."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return schema
    if "items" in schema:
        return schema | {"items": _closed(schema["items"])}
    if "properties" in schema:
        properties = {name: _closed(each) for name, each in schema["properties"].items()}
        return {"additionalProperties": False, "required": []} | schema | {"properties": properties}
    return schema


def _can_be_strict(schema: Any) -> bool:
    """Strict mode refuses optional fields, and which keywords it takes differs by server."""
    if not (isinstance(schema, dict) and "type" in schema and schema.keys() <= _STRICT_KEYWORDS):
        return False
    if "array" in schema["type"]:
        return _can_be_strict(schema.get("items"))
    if "object" in schema["type"]:
        properties = schema.get("properties", {})
        return (
            schema.get("additionalProperties") is False
            and properties.keys() == set(schema.get("required", ()))
            and all(map(_can_be_strict, properties.values()))
        )
    return True


def _review_in(body: bytes, settings: ReviewSettings) -> Review:
    answer, masker = _answer_in(body), Masker()
    summary = masker.value(storable(answer["summary"].strip()[:_MAX_SUMMARY_CHARS]))
    outcome = storable(answer.get("outcome") or {})
    if not isinstance(outcome, dict):
        raise ReviewError("the outcome is no object, or is too long", summary=summary)
    if not settings.is_set("fields"):
        return Review(summary, {})
    if settings.outcome_schema.mistake_in(outcome):  # models write null for "does not apply"
        required = settings.fields.get("required", ())
        outcome = {key: x for key, x in outcome.items() if x is not None or key in required}
    if mistake := settings.outcome_schema.mistake_in(outcome):
        detail = masker.value(mistake)[:_MAX_MISTAKE_CHARS]
        raise ReviewError("the outcome does not fit the fields", detail=detail, summary=summary)
    return Review(summary, masker.value(outcome))


def _answer_in(body: bytes) -> Row:
    """The object with the summary, also after reasoning, inside a code fence or among prose."""
    try:
        choice = msgspec.json.decode(body, type=_Completion).choices[0]
    except (*BAD_JSON, IndexError):
        raise ReviewError("its answer is no chat completion; check url") from None
    if choice.message.refusal or choice.finish_reason == "content_filter":
        raise ReviewError("the model refused", is_lasting=True)
    content = choice.message.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    if not text.lstrip().startswith(("{", "```")):
        text = text.split("</think>", 1)[-1]
    decoder = json.JSONDecoder(strict=False)  # takes a line break inside a string
    for brace in islice(re.finditer(r'\{\s*"', text), _MAX_BRACES_TRIED):
        with contextlib.suppress(ValueError, RecursionError):
            match decoder.raw_decode(text, brace.start())[0]:
                case {"summary": str(summary)} as answer if summary.strip():
                    return dict(answer)
    if choice.finish_reason == "length":
        raise ReviewError("the model's answer was cut off at the server's token limit")
    raise ReviewError("the model wrote no JSON with a summary")
