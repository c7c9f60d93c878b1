"""The call-start hook, with which the user's server routes or rejects a call."""

import re
from collections.abc import Collection
from typing import Any

import aiohttp
import msgspec
import structlog

from bridge.config.tables import CallStartHook
from bridge.legs.call import Refused
from bridge.legs.facts import CallFacts
from bridge.legs.schedule import timeout
from bridge.settings import suggestion
from bridge.wire.webhooks import WebhookError

_MAX_LOGGED_KEYS = 10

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
        async with timeout(hook.timeout_s):
            body = await hook.post(http, hook.url, f"start-{facts.id}", payload)
        answer = msgspec.json.decode(body.strip() or b"{}", type=dict[str, Any])
        _warn_of_unknown_keys(answer, facts.id)
        decision = msgspec.convert(answer, _Decision)
        if not decision.reject and decision.agent and decision.agent not in agents:
            raise WebhookError("it chose an agent that does not exist")
    except (WebhookError, TimeoutError, msgspec.DecodeError, ValueError, RecursionError) as error:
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


def _warn_of_unknown_keys(keys: Collection[str], call_id: str) -> None:
    """They do not fail the hook, or a spare key would undo a rejection that came with it."""
    known = _Decision.__struct_fields__
    if unknown := [key for key in keys if key not in known][:_MAX_LOGGED_KEYS]:
        # A key that is not a plain name may be the caller's data.
        shown = [key if re.fullmatch(r"[A-Za-z_-]{1,40}[0-9]?", key) else "…" for key in unknown]
        hint = suggestion(shown[0], known)
        log.warning("start hook keys ignored", call=call_id, keys=shown, hint=hint)
