"""A call with a greeting, questions, bookings and a goodbye, and what a crash does to it."""

import json
from time import perf_counter as now

from .bridge import HERE
from .faults import REPLY_DELTAS, Fragile
from .phone import Phone
from .realtime import DELTA_MS
from .sound import MULAW, caller_frames, tone
from .twiml import Leg, Stream

GREETING = "Thank you for calling the surgery."
QUESTION = "This is question {}, and I should like to know when the doctor could see me."
ANSWER = (
    "The doctor is free on Monday morning and on Thursday afternoon. Which would suit you best?"
)
BOOK_EVERY = 3  # questions
PAUSE_S = 2.5  # after an answer, so that a turn takes about 6 s
ASK_AGAIN_S = 4
GIVE_UP_S = 20


class Receptionist(Fragile):
    """It cannot be trusted: a new session makes the call's latest booking again."""

    def __init__(self, find_call):
        super().__init__(find_call)
        self.told, self.tools_due = "", []
        self.is_asked_to_greet = self.has_spoken = False
        self.asked_before = None  # the questions that were asked before it, if it is not the first

    def on_json(self, event):
        if event["type"] in ("conversation.item.create", "response.create"):
            self.is_asked_to_greet |= GREETING in (text := json.dumps(event))
            self.told += text
        super().on_json(event)

    def on_update(self, session):
        is_new = self.call is None
        super().on_update(session)
        if is_new:
            self.call.on_session(self)

    def turn_ended(self, turn, at_ms):
        caller = self.call
        caller.asked += 1
        super().turn_ended(turn, at_ms, QUESTION.format(caller.asked))
        if caller.asked % BOOK_EVERY == 0:
            self.tools_due.append(caller.asked)

    def on_response_create(self):
        caller = self.call
        if self.deltas_left:
            return
        if not self.has_spoken:
            caller.on_first_reply(self)
        elif self.tools_due:
            caller.last_slot = self.tools_due.pop(0)
            self.call_tool("book", json.dumps({"slot": caller.last_slot}))
            return
        self.has_spoken = True
        super().on_response_create()

    def end_reply(self, text):
        super().end_reply(ANSWER)
        if self.call.is_ended_by_agent and self.call.is_done and not self.in_turn:
            self.call.has_had_goodbye = True
            self.call_tool("end_call")


class Caller(Phone):
    """Waits for the greeting, and asks its questions. The agent ends every second call.

    When the line goes dead it stops talking, so that its own speech is not counted as a wait.
    """

    def __init__(self, number, fleet, questions):
        super().__init__(number, Stream)
        self.fleet, self.questions, self.leg = fleet, questions, Leg(self, fleet)
        self.frames = caller_frames(HERE / "caller.wav", MULAW)
        self.is_ended_by_agent, self.has_had_goodbye = number % 2 == 1, False
        self.model = self.last_slot = self.cut_at = None
        self.forgotten = set()  # questions that a session has lacked, which count once
        self.asked = self.ticks = self.answer_ms = 0
        self.step, self.was_greeted = 75, False
        self.heard_at = self.spoke_at = now()

    @property
    def is_done(self):
        return self.asked >= self.questions

    @property
    def true_ending(self):
        """The reason that its record should give, or None if the call was lost."""
        if self.leg.ending == "hung up by the caller":
            return "caller_hung_up"
        is_clean = self.leg.ending.startswith(("hung up", "out of verbs"))
        return "agent_hung_up" if is_clean and self.has_had_goodbye else None

    async def converse(self):
        self.fleet.clock.add(self)
        await self.leg.run()
        self.fleet.clock.remove(self)

    def refuses(self):
        return False

    def cut(self, item_id, at_ms):
        pass

    def on_session(self, model):
        model.asked_before = self.asked if self.was_greeted else None
        model.tools_due = [self.last_slot] if self.last_slot else []

    def on_first_reply(self, model):
        counts = self.fleet.score.counts
        counts["second_greetings"] += model.is_asked_to_greet and self.was_greeted
        if model.asked_before:
            told = model.instructions + model.told
            due = {*range(1, model.asked_before + 1)} - self.forgotten
            lacks = {n for n in due if QUESTION.format(n) not in told}
            self.forgotten |= lacks
            kind = (
                "whole"
                if not lacks
                else "but_last"
                if lacks == {model.asked_before}
                else "with_gaps"
            )
            counts[f"history_{kind}"] += 1

    def on_stream_started(self):
        self.spoke_at = now()
        if self.cut_at:
            self.fleet.score.delays["stream"].append((now() - self.cut_at) * 1e3)

    def on_stream_ended(self, line):
        self.clear()
        self.step, self.answer_ms = 75, 0
        if not line.was_closed_cleanly:
            self.cut_at = self.cut_at or max(self.fleet.kills_at, default=now())

    def play(self, audio):
        if audio[:80] in tone(MULAW, 400):  # the model's voice, not the holding sound
            self.heard_at, self.was_greeted = max(now(), self.play_until), True
            self.answer_ms += len(audio) / 8
            if self.cut_at:
                self.fleet.score.delays["agent"].append((self.heard_at - self.cut_at) * 1e3)
                self.cut_at = None
        super().play(audio)

    def tick(self):
        self.ticks += 1
        self.step += 1
        self.line.send_frame(self.frames[self.step if self.step < 75 else 75 + self.step % 225])
        if self.model and self.ticks % 2:
            self.model.speak()
        quiet_s = now() - max(self.play_until, self.spoke_at)
        is_answered = self.answer_ms >= REPLY_DELTAS * DELTA_MS
        if now() - self.heard_at > GIVE_UP_S:
            self.leg.end("given up")
        elif quiet_s > (PAUSE_S if is_answered else ASK_AGAIN_S):
            if is_answered and self.is_done and not self.is_ended_by_agent:
                self.leg.end("hung up by the caller")
            else:
                self.step, self.answer_ms, self.spoke_at = -1, 0, now() + 1.5
