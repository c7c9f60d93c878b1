"""The parts of a `strain` scene: a provider that has a bad day, and callers who keep asking."""

import asyncio
import contextlib
import json
import math
from collections import deque
from http import HTTPStatus
from time import perf_counter as now

import aiohttp
import picows
from aiohttp import web

from .compare import start
from .faults import Caller, Fragile
from .phone import Clock, Score

FALLBACK_PATH = "/fallback"
RING_EVERY_S = 0.05
REQUEST_DEADLINE_S = 2
LAST_ANSWER_DEADLINE_S = 30
NO_ANSWER = (TimeoutError, aiohttp.ClientError, OSError, picows.WSError)


class Provider:
    """A scene changes these attributes as it goes. The fallback's path is always healthy."""

    def __init__(self):
        self.callers = {}  # by their instructions
        self.down_until = self.limited_until = 0.0
        self.sessions_per_s = math.inf
        self.ready_after_s = 0
        self.refusals = 0  # of sessions and of responses
        self._admitted_at = deque()

    def on_upgrade(self, request):
        while self._admitted_at and self._admitted_at[0] < now() - 1:
            self._admitted_at.popleft()
        if request.path.startswith(FALLBACK_PATH.encode()):
            return Session(self, ready_after_s=0)
        if now() < self.down_until:
            return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, {})
        if len(self._admitted_at) >= self.sessions_per_s:
            return self._refuse(HTTPStatus.TOO_MANY_REQUESTS, {"Retry-After": "1"})
        self._admitted_at.append(now())
        return Session(self, self.ready_after_s)

    def _refuse(self, status, headers):
        self.refusals += 1
        response = picows.WSUpgradeResponse.create_error_response(status, extra_headers=headers)
        return picows.WSUpgradeResponseWithListener(response, None)


class Session(Fragile):
    def __init__(self, provider, ready_after_s):
        super().__init__(provider.callers.get)
        self.provider, self.ready_after_s = provider, ready_after_s

    def on_update(self, session):
        asyncio.get_running_loop().call_later(self.ready_after_s, self._get_ready, session)

    def _get_ready(self, session):
        if self.open:
            super().on_update(session)
            if self.call:
                self.call.ready_at = min(self.call.ready_at, now())

    def on_response_create(self):
        if (left_s := self.provider.limited_until - now()) <= 0:
            super().on_response_create()
            return
        self.provider.refusals += 1
        response = {"id": f"limited_{self.events}", "output": []}
        error = {"type": "tokens", "code": "rate_limit_exceeded"}
        error["message"] = f"Rate limit reached. Please try again in {left_s:.3f}s."
        failed = {"status": "failed", "status_details": {"type": "failed", "error": error}}
        self.emit("response.created", response=response | {"status": "in_progress"})
        self.emit("response.done", response=response | failed)

    def on_json(self, event):
        if self.call and event.get("item", {}).get("type") == "function_call_output":
            self.call.on_tool_result(event["item"]["output"])
        super().on_json(event)


class Talker(Caller):
    """Asks one question after another, until it is told that this one is the last."""

    def __init__(self, number):
        super().__init__(number, None, math.inf)
        self.turns = math.inf
        self.rang_at, self.ready_at = now(), math.inf
        self.longest_wait_s = 0.0  # for an answer, with the holding sound or without
        self.tool_worked = False
        self.tool_called_at = self.tool_wait_s = None

    @property
    def is_lost(self):
        return self.answers < self.turns

    def note_silence(self):
        super().note_silence()
        if self.due_at and not self.answer_ms:
            self.longest_wait_s = max(self.longest_wait_s, now() - self.due_at)

    def use_tool(self):
        self.model.finish()
        self.model.call_tool("look_up")
        self.tool_called_at = now()

    def on_tool_result(self, output):
        self.tool_wait_s, self.tool_worked = now() - self.tool_called_at, "found" in output

    def reset(self):
        self.model.socket.underlying_transport.abort()


class Stage:
    """One bridge process with default settings, and all that is seen of it from outside."""

    def __init__(self, bridge, provider, command):
        self.bridge, self.provider, self.command = bridge, provider, command
        self.talkers, self.refused, self.health = [], 0, set()
        self.clock = Clock(Score())

    async def start(self, tables=(), **process_options):
        await start(
            self.bridge, self.command, "twilio", "openai", "auto", tables, **process_options
        )
        for work in (self.clock.run(), self._watch_health()):
            self.bridge.stack.callback(asyncio.create_task(work).cancel)

    async def tool_tables(self, answers_after_s=0):
        async def answer(request):
            await asyncio.sleep(answers_after_s)
            return web.json_response({"found": True})

        tool = {"name": "look_up", "url": await self.bridge.serve_http(answer)}
        return {"agents": {"default": {"tools": [tool]}}}

    async def dial(self, talker):
        """Returns whether the bridge took the call."""
        with contextlib.suppress(*NO_ANSWER):
            return await asyncio.wait_for(talker.line.dial(self.bridge), REQUEST_DEADLINE_S)
        return False

    async def ring(self, count, every_s=RING_EVERY_S):
        """Returns the calls that were taken."""
        first = len(self.talkers)
        for _ in range(count):
            talker = Talker(len(self.provider.callers))
            self.provider.callers[talker.instructions] = talker
            if await self.dial(talker):
                self.talkers.append(talker)
                self.clock.add(talker)
            else:
                self.refused += 1
            await asyncio.sleep(every_s)
        return self.talkers[first:]

    async def fill(self, count):
        """Ring, and let every call get under way."""
        talkers = await self.ring(count)
        await asyncio.sleep(3)
        if not talkers or not all(talker.model for talker in talkers):
            self.bridge.give_up("calls failed before the strain began")
        return talkers

    async def finish(self):
        """Every caller waits for one more answer, and hangs up. Returns the common figures."""
        for talker in self.talkers:
            talker.turns = talker.answers + 1
        live, deadline = self.talkers, now() + LAST_ANSWER_DEADLINE_S
        while live and now() < deadline:
            await asyncio.sleep(0.1)
            live = [talker for talker in live if talker.line.open]
        for talker in live:
            talker.note_silence()
            talker.line.hang_up()
        return {
            "calls": len(self.talkers),
            "calls_refused": self.refused,
            "calls_lost": sum(talker.is_lost for talker in self.talkers),
            "longest_silence_s": round(max(each.longest_silence_s for each in self.talkers), 2),
            "longest_wait_s": round(max(each.longest_wait_s for each in self.talkers), 2),
            "health": "+".join(sorted(self.health)),
            "provider_refusals": self.provider.refusals,
        }

    async def get(self, path):
        with contextlib.suppress(*NO_ANSWER):
            return await asyncio.wait_for(self.bridge.get(path), REQUEST_DEADLINE_S)
        return None

    async def _watch_health(self):
        while True:
            report = await self.get("/health")
            self.health.add(json.loads(report)["status"] if report else "mute")
            await asyncio.sleep(0.25)
