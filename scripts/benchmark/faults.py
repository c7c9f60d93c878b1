"""Calls whose model fails at a random moment: how long is the caller left in silence?"""

import asyncio
import json
import random
from collections import Counter, defaultdict
from time import perf_counter as now

import uvloop

from .bridge import HERE, OURS, Bridge
from .compare import start
from .phone import Clock, Phone, Score
from .realtime import OpenAI
from .sound import MULAW, caller_frames, is_loud, tone
from .twilio import Twilio

# The first four show on the socket. After "outage" no session ever opens again.
FAULTS = ("refused", "reset", "garbage", "outage", "stalled", "mute")
TURNS = 3
END_OF_TURN_MS = 500
REPLY_DELTAS = 8
CALL_DEADLINE_S = 60


def add_arguments(parser):
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)


class Fragile(OpenAI):
    """Answers each turn that it hears, until its call's fault strikes."""

    mute = False
    in_turn, quiet_ms, replies, deltas_left = False, 0, 0, 0

    def on_update(self, session):
        self.call = self.find_call(session.get("instructions", ""))
        if self.call and self.call.refuses():
            self.socket.disconnect(graceful=False)
            return
        if self.call:
            self.call.model = self
        super().on_update(session)

    def on_audio(self, audio):
        if is_loud(audio, MULAW):
            self.quiet_ms = 0
            if not self.in_turn:
                self.in_turn = True
                self.finish()
                self.speech_started(self.events, 0)
        elif self.in_turn:
            self.quiet_ms += self.duration_ms(audio)
            if self.quiet_ms >= END_OF_TURN_MS:
                self.in_turn = False
                self.turn_ended(self.events, 0)
                self.on_response_create()

    def on_response_create(self):
        if not self.mute and not self.deltas_left:
            self.start_reply(self.events)
            self.deltas_left = REPLY_DELTAS

    def speak(self):
        if self.open and self.deltas_left and not self.mute:
            self.continue_reply()
            if self.deltas_left == 1:
                self.finish()
            self.deltas_left = max(0, self.deltas_left - 1)

    def finish(self):
        if self.deltas_left and not self.mute:
            self.deltas_left = 0
            self.end_reply("la la")


class Caller(Phone):
    """Asks, waits for the whole answer, and asks again."""

    def __init__(self, number, fault, strikes_after_s):
        super().__init__(number, Twilio)
        self.frames = caller_frames(HERE / "caller.wav", MULAW)
        self.last_loud = max(at for at in range(75) if is_loud(self.frames[at], MULAW))
        self.fault, self.strikes_after_s = fault, strikes_after_s
        self.model, self.struck, self.refusals = None, False, 0
        self.turns, self.step, self.ticks = TURNS, 75, 0
        self.due_at = None  # since when an answer has been due
        self.answer_ms, self.answers, self.longest_silence_s = 0, 0, 0.0

    def refuses(self):
        self.refusals -= 1
        return self.refusals >= 0

    def cut(self, item_id, at_ms):
        pass

    def play(self, audio):
        self.note_silence()
        if audio[:80] in tone(MULAW, 400):  # the model's voice, not the holding sound
            self.answer_ms += len(audio) / 8
        super().play(audio)

    def tick(self):
        self.ticks += 1
        self.step += 1
        self.line.send_frame(self.frames[self.step if self.step < 75 else 75 + self.step % 225])
        if self.step == self.last_loud:
            self.due_at, self.answer_ms = now() + END_OF_TURN_MS / 1000, 0
        if self.model and self.ticks % 2:
            self.model.speak()
        if not self.struck and self.ticks * 0.02 >= self.strikes_after_s:
            self._strike()
        if self.due_at and self.answer_ms >= REPLY_DELTAS * 200:
            self.due_at, self.answers = None, self.answers + 1
        if self.step >= 75 and self.due_at is None and now() > self.play_until + 0.4:
            if self.answers < self.turns:
                self.step = -1
            else:
                self.line.hang_up()

    def note_silence(self):
        if self.due_at:
            silence_s = now() - max(self.due_at, self.play_until)
            self.longest_silence_s = max(self.longest_silence_s, silence_s)

    def _strike(self):
        if self.model is None:
            return
        self.struck, connection = True, self.model.socket.underlying_transport
        self.refusals = {"refused": 2, "outage": 1000}.get(self.fault, 0)
        self.model.mute = True
        if self.fault == "garbage":
            self.model.send_text(b'{"type": ["response.done"')
            connection.write(b"\xff" * 64)
        elif self.fault == "stalled":
            connection.pause_reading()
        elif self.fault != "mute":
            connection.abort()

    async def converse(self, bridge, clock):
        if not await self.line.dial(bridge):
            bridge.give_up("a call was refused")
        clock.add(self)
        began = now()
        while self.line.open and now() - began < CALL_DEADLINE_S:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self.note_silence()
        clock.remove(self)


def end_reasons(bridge):
    """By the carrier's call id, from the bridge's own log."""
    lines = [json.loads(line) for line in bridge.log_path.read_text().splitlines()]
    legs = {x["call"]: x["carrier_call_id"] for x in lines if x["event"] == "call started"}
    return {legs[x["call"]]: x["reason"] for x in lines if x["event"] == "call ended"}


async def measure(options):
    chance = random.Random(options.seed)
    callers = [
        Caller(n, FAULTS[n % len(FAULTS)], chance.uniform(0, 7)) for n in range(options.calls)
    ]
    by_number = {caller.instructions: caller for caller in callers}
    async with Bridge.surroundings(lambda _: Fragile(by_number.get)) as bridge:
        await start(bridge, OURS, "twilio", "openai")
        clock, room = Clock(Score()), asyncio.Semaphore(options.at_once)
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        async with asyncio.TaskGroup() as group:
            for caller in callers:
                await room.acquire()
                group.create_task(caller.converse(bridge, clock)).add_done_callback(
                    lambda _: room.release()
                )
                await asyncio.sleep(0.02)
        await asyncio.sleep(1)
        reasons = end_reasons(bridge)

    results = defaultdict(Counter)
    for caller in callers:
        result, expected = (
            results[caller.fault],
            "model_failed" if caller.fault == "outage" else "caller_hung_up",
        )
        result["calls"] += 1
        result["struck"] += caller.struck
        result["longest_silence_s"] = max(
            result["longest_silence_s"], round(caller.longest_silence_s, 2)
        )
        result["all_questions_answered"] += caller.answers == TURNS
        result["right_end_reason"] += reasons.get(f"CA{caller.line.call_id}") == expected
    return results


def run(options):
    return uvloop.run(measure(options))
