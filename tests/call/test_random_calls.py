"""Seeded random calls, in which the rules meet in orders that no written story has."""

import asyncio
import os
import random

import pytest

from bridge.audio.formats import MULAW
from bridge.call import events
from bridge.call.state import Keying, Session, Turn
from bridge.legs import model as said
from bridge.legs import prompts
from bridge.legs.facts import EndReason
from bridge.legs.line import TransferOutcome
from bridge.legs.tools import PrivateEntry, ToolSpec
from bridge.models.realtime.requests import ResponseQueue
from tests.call.conftest import story_of
from tests.call.story import Model, Pipe

CALLS = int(os.environ.get("RANDOM_CALLS", "50"))  # thousands, after a change to a rule
ONCE_FAILED = (205, 366, 650, 864, 878, 1265, 1866, 2236, 2413, 2464, 2875, 3034, 3113, 3764, 4066)
ONCE_FAILED += (4298, 4813)
NUDGES = (prompts.UNANSWERED, prompts.PICK_UP, prompts.TRY_AGAIN)
MAX_SILENCE_S = 7
END_OF_TURN_MS = 500


class LiveModel(Model):
    """Hears turns in its audio and answers them, one response at a time, over a slow network."""

    def __init__(self, walk, spec, listener, traits):
        super().__init__(spec, listener, traits)
        self._walk, self._random, self._loop = walk, walk.random, walk.story.loop
        self._pipe = Pipe(self._loop, 30, 60, walk.random.random())
        self._queue = ResponseQueue(lambda: self._loop.call_later(0.1, self._begin))
        self._response = None
        self._quiet_ms = None  # None outside a turn
        self.called, self.broken = [], False
        self.spoils = None  # the outcome of a next response that has nothing in it

    def _send(self, action, *arguments):
        if not (self.broken or self.closed):
            self._pipe.send(action, *arguments)

    def send_audio(self, audio):
        if self.spec.manual_turns:
            return
        if audio.strip(b"\xff") and self._loop.time() > self._walk.murmur_until:
            if self._quiet_ms is None:
                self._queue.caller_speaking = True
                if self.traits.reports_turns or self._response:
                    self._send(self.emit, said.SpeechStarted())
                self.stop_response()
            self._quiet_ms = 0
        elif self._quiet_ms is not None:
            self._quiet_ms += MULAW.duration_ms(len(audio))
            if self._quiet_ms >= END_OF_TURN_MS:
                self._quiet_ms = None
                if self.traits.reports_turns:
                    self._send(self.emit, said.SpeechStopped())
                self._queue.on_speech_stopped(server_responds=False)

    def prompt(self, text):
        self._walk.on_prompt(text)
        self._queue.want()

    def commit_turn(self):
        self._queue.want()

    def stop_response(self):
        if self._response:
            self._response.cancel()
            self._end("cancelled")

    def send_tool_result(self, call_id, name, output, *, reply):
        super().send_tool_result(call_id, name, output, reply=reply)
        self._walk.check_private(output)
        self._queue.on_tool_answered(call_id, reply=reply)

    def close(self):
        super().close()
        self.stop_response()

    def _begin(self):
        if not self.closed:
            reply_id = f"r{next(self._numbers)}"
            self._queue.on_created(reply_id)
            self._send(self.emit, said.ResponseStarted())
            self._response = self._loop.create_task(self._respond(reply_id))

    async def _respond(self, reply_id):
        pick = self._random
        await asyncio.sleep(pick.uniform(0.2, 1.2))
        if outcome := self.spoils:
            self.spoils = None
            self._end(outcome)
            return
        tools = self._walk.choose_tools()
        if not tools or pick.random() < 0.5:
            pace_s = pick.choice([0.02, 0.1, 0.45])
            for _ in range(pick.randint(1, 10)):
                self._send(self.audio, reply_id, b"\x70" * 4001)
                await asyncio.sleep(pace_s)
            self._send(self.emit, said.ReplyEnded(reply_id))
        for name, arguments in tools:
            call_id = f"c{next(self._numbers)}"
            self._queue.on_tool_called(call_id)
            self._send(self._call_tool, said.ToolCalled(call_id, name, arguments))
            await asyncio.sleep(0.2)
        self._end("completed")

    def _call_tool(self, event):
        self.called.append(event.call_id)
        self.emit(event)

    def _end(self, outcome):
        self._response = None
        self._send(self.emit, said.ResponseEnded(outcome))
        self._queue.on_done()


async def work(seconds=0, pin=""):
    await asyncio.sleep(seconds)
    return f"Done with {pin}."


def random_options(pick):
    tools = [(ToolSpec("work", "", {}, timeout_s=12), work)]
    if pick.random() < 0.3:
        tools += [(ToolSpec("unlock", "", {}, private_entry=PrivateEntry("pin", 4, 4)), work)]
    return {
        "tools": tools,
        "traits": {"reports_turns": pick.random() < 0.7},
        "line": {"delay_ms": pick.choice([0, 80]), "frame_bytes": pick.choice([1, 160])},
        "speak_first": True,
        "greeting": {"protected": pick.random() < 0.2},
        "barge_in": pick.choice(
            [{}, {}, {}, {"mode": "model"}, {"mode": "off"}, {"min_speech_ms": 500}]
        ),
        "turns": {"ended_by": pick.choice(["model"] * 4 + ["silence", "key"])},
        "keypad": {"actions": {"0": "transfer:desk"}},
        "transfers": {"desk": {"to": "+12025550199"}},
        "silence": {"prompt_after_s": 9},
    }


class Walk:
    """One caller who does whatever comes to mind, and the checks that hold throughout."""

    def __init__(self, story, pick):
        self.story, self.random, self.call, self._now = story, pick, story.call, story.loop.time
        self.murmur_until = 0  # the model takes no notice of sound until then
        self._has_faults = pick.random() < 0.4
        self._acting, self._spoiled = True, 0
        self._asked_at = self._sound_at = self._waited_at = self._now()
        self._excused_until = 0  # something has happened that may call for a nudge
        self._problems = []

    def open(self, spec, listener):
        model = LiveModel(self, spec, listener, self.story.traits)
        self.story.models.append(model)
        self.story.loop.call_later(0.4, model.emit, said.Ready(MULAW, MULAW))
        return model

    def choose_tools(self):
        pick, names = self.random, [spec.name for spec in self.story.specs]
        if not self._acting or pick.random() < 0.65:
            return []
        choices = [("work", {"seconds": seconds}) for seconds in (0, 0, 1, 3, 11, 20)]
        choices += [("unlock", {})] * 4 * ("unlock" in names) + [("work", {"invalid": 1})]
        choices += [("end_call", {}), ("transfer_call", {"destination": "desk"})]
        return pick.choices(choices, k=pick.choice([1, 1, 2]))

    async def transfer(self, call, transfer):
        await asyncio.sleep(0.3)
        call.on_line_closed(EndReason.CALLER_HUNG_UP)
        await asyncio.sleep(self.random.choice([2, 20]))
        self.story.loop.call_later(0.5, self.story.connect)
        self._asked_at = self._now()
        return TransferOutcome.NO_ANSWER

    def more_acts(self):
        return []

    def run(self):
        self._watch()
        acts = [self._ask] * 5 + [self._murmur] * 2 + [self._press] * 2 + [self._expire]
        acts += [self._drop, self._go_mute, self._fail_a_response] * self._has_faults
        acts += self.more_acts()
        for _ in range(10):
            self.story.wait(
                self.random.choice([300, 1500, 3000, 7000]) * self.random.uniform(0.5, 1.5)
            )
            if self.call.line:
                self.random.choice(acts)()
        self._acting = False
        for _ in range(120):
            if not self.call.ended:
                self.story.wait(1000)
        assert self._problems == []
        assert self.call.end_reason in (EndReason.SILENCE, EndReason.AGENT_HUNG_UP)
        for model in self.story.models[1:]:
            answered = [call_id for call_id, _ in model.results]
            assert len(answered) == len(set(answered)) and set(answered) <= set(model.called)
        assert not self.call.state.tools.names

    def _ask(self):
        if self.call.state.is_barge_in_blocked or self.call.state.keying is Keying.PRIVATELY:
            self._excuse(15)
        else:
            self._asked_at = self._now()
        by_key = self.call.settings.turns.ended_by == "key"
        self.story.caller_presses("*" * by_key)
        self.story.caller_says(self.random.choice([600, 1000, 2500]))
        self.story.caller_presses("*" * (by_key and self.call.state.turn is Turn.MANUAL))

    def _murmur(self):
        duration_ms = self.random.choice([300, 300, 1600])
        self.murmur_until = self._now() + duration_ms / 1000 + 0.2
        self._excuse(15)
        self.story.caller_says(duration_ms)

    def _press(self):
        keys = self.random.choice(["1", "0", "#", "7391", "7391#", "7391#"])
        for key in keys:
            self.call.on_digit(key)
            self.story.wait(self.random.uniform(200, 1200))

    def _expire(self):
        self.story.model.emit(said.Expiring(self.random.choice([10, 60])))
        self._excuse(70)

    def _drop(self):
        self.story.model.broken = True
        self.story.model.emit(said.Failed(said.Fault.DROPPED))
        self._excuse(15)

    def _go_mute(self):
        self.story.model.broken = True
        self._excuse(1000)

    def _fail_a_response(self):
        self._spoiled += 1
        self.story.model.spoils = self.random.choice(["failed", "completed"])
        self._excuse(1000)

    def _excuse(self, duration_s):
        self._excused_until = max(self._excused_until, self._now() + duration_s)

    def on_prompt(self, text):
        self.check_private(text)
        self._check(text not in NUDGES or self._now() < self._excused_until, f"needless {text}")

    def check_private(self, value):
        self._check(not self.call.state.private_tools or "7391" not in str(value), "leak")

    def on_event(self, event):
        if isinstance(event, events.ModelFailed):
            spoiled = event.fault is said.Fault.BAD_RESPONSE and self._spoiled > 2
            self._check(
                self.story.model.broken or spoiled, f"a healthy model failed: {event.detail}"
            )
        elif isinstance(event, events.Answered) and not self._has_faults:
            self._check(event.delay_ms < 25_000, f"{event} answers nothing")

    def _watch(self):
        call, now = self.call, self._now()
        if call.ended:
            return
        keying = call.state.keying is not Keying.NONE or "unlock" in call.state.tools.names
        if not call.line or self.story.line.sounding or call.state.heard or keying:
            self._sound_at = now
        if now - max(self._sound_at, self._asked_at) > MAX_SILENCE_S:
            replies = [entry for entry in call.transcript if entry.speaker == "agent"]
            replies = [entry for entry in replies if entry.status != "open"]
            last = max(replies, default=None, key=lambda entry: entry.number)
            answered = (
                last and last.status == "heard" and call.began_at + last.ends_s > self._asked_at
            )
            self._check(answered, "silence while an answer is owed")
        is_away = call.state.session is not Session.READY
        if (
            not call.state.agent.is_holding
            or call.state.tools.names
            or self.story.model.broken
            or is_away
        ):
            self._waited_at = now
        self._check(now - self._waited_at < 5, "the holding sound goes on for nothing")
        self.story.loop.call_later(0.1, self._watch)

    def _check(self, holds, problem):
        if not holds and not self._problems:
            self._problems.append(f"at {self.call.elapsed_s:.1f} s: {problem}")


class DisruptedWalk(Walk):
    """Its streams break too, and an operator steps in."""

    def more_acts(self):
        return [self._break_stream, self._take_over, self._take_over, self._tell_agent]

    def _break_stream(self):
        self.call.facts.asks_again, self._asked_at = True, self._now()
        self._excuse(15)
        is_transferring = self.call.is_transferring
        self.call.on_line_broken(EndReason.LINE_LOST)
        self.story.wait(self.random.choice([100, 1500]))
        if not is_transferring and self.call.awaits_line:
            self.call.on_carrier_back()
            self.story.connect()

    def _take_over(self):
        if self.call.state.why_busy:
            return
        self.call.post(events.TakenOver())
        sessions, self._excused_until = len(self.story.models), self._now() + 60
        for _ in range(self.random.choice([0, 2, 30])):
            self._asked_at = self._now()
            self.story.wait(500)
            self.story.caller_says(self.random.choice([0, 500]), wait=False)
            self._check(not self.story.line.sounding, "the agent talks over the operator")
        self._check(len(self.story.models) == sessions, "a session opened meanwhile")
        self._asked_at = self._now()
        self.call.post(events.HandedBack())

    def _tell_agent(self):
        self.call.post(events.OperatorMessage("Offer a discount."))


@pytest.mark.parametrize("seed", sorted({*range(CALLS), *ONCE_FAILED}))
def test_a_random_call_keeps_every_promise(seed):
    take_walk(Walk, seed)


@pytest.mark.parametrize("seed", range(CALLS // 2))
def test_so_does_one_that_is_disrupted(seed):
    take_walk(DisruptedWalk, seed)


def take_walk(kind, seed):
    pick = random.Random(seed)
    with story_of(**random_options(pick), ready_ms=None) as story:
        walk = kind(story, pick)
        story.open, story.transfer, story.on_event = walk.open, walk.transfer, walk.on_event
        story.model.broken = True
        story.model.emit(said.Failed(said.Fault.UNREACHABLE))  # makes way for a live one
        walk.run()
