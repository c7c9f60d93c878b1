"""The user's say at the start of a call."""

import asyncio
from collections.abc import Collection
from typing import Any

import aiohttp
import msgspec
import structlog

from bridge.config.tables import CallStartHook
from bridge.legs.call import Refused
from bridge.legs.facts import CallFacts
from bridge.wire.webhooks import WebhookError

log = structlog.get_logger()


class _Decision(msgspec.Struct):
    reject: bool | None = None
    agent: str | None = None
    params: dict[str, Any] | None = None
    thread_id: str | None = None


async def consult(
    hook: CallStartHook, http: aiohttp.ClientSession, facts: CallFacts, agents: Collection[str]
) -> None:
    """Let the hook change the facts, or raise `Refused`."""
    payload = {"type": "call.start", "call": facts.as_json()}
    try:
        async with asyncio.timeout(hook.timeout_s):
            body = await hook.post(http, hook.url, f"start-{facts.id}", payload)
        decision = msgspec.json.decode(body.strip() or b"{}", type=_Decision)
        if not decision.reject and decision.agent and decision.agent not in agents:
            raise WebhookError("it chose an agent that does not exist")
    except (WebhookError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError) as error:
        detail = str(error) or f"no answer within {hook.timeout_s:g} s"
        log.warning("start hook failed", call=facts.id, detail=detail, then=hook.on_failure)
        if hook.on_failure == "reject":
            raise Refused("hook_failed") from None
        return
    if decision.reject:
        raise Refused("rejected")
    facts.agent = decision.agent or facts.agent
    facts.params |= decision.params or {}
    facts.thread_id = decision.thread_id
