"""The script of one benchmark call, and its scoring."""

import asyncio
import math
from collections import deque
from time import perf_counter as now

import audioop

from .phone import Phone
from .realtime import DELTA_MS
from .sound import LOUD, TURN_FRAMES, caller_frames, first_above, is_loud

MODEL_VAD_FRAMES = 15  # the model reports speech 300 ms after its onset
REPLY_FRAME = 100  # and starts its reply 2 s after the onset
END_OF_TURN_FRAMES = 25  # a model needs 500 ms of quiet to end the caller's turn


class Call(Phone):
    """Replies last 3 s and 6 s in turn; the caller talks over every long one after 4 s."""

    def __init__(self, number, line_class, speech, score, has_room=False):
        super().__init__(number, line_class)
        self.frames, self.score = caller_frames(speech, self.line.format, has_room), score
        self.model, self.paired = None, asyncio.Event()
        loud = [at for at in range(75) if is_loud(self.frames[at], self.line.format)]
        self.last_loud, self.waiting = loud[-1], deque()  # frames that the model has yet to get
        self.end_of_turn = loud[-1] + END_OF_TURN_FRAMES
        self.lead_in = 25 + number * 37 % TURN_FRAMES  # spreads the calls' turns evenly
        self.step, self.turn, self.sent_ms = -1, number % 2, 0
        self.spoke_at = self.finished_at = self.replied_at = self.interrupted_at = None
        self.truncated_at = None
        self.turn_ms = 0.0  # how much of the caller's turn the model has
        self.reply_ms = self.reply_left_ms = 0
        self.starved, self.loud_until = False, math.inf

    @property
    def is_up(self):
        return self.line.open and self.model.open

    def pair(self, model):
        self.model = model
        self.paired.set()
        return self

    def cut(self, item_id, at_ms):
        if item_id == f"item_{self.turn}":
            self.truncated_at = at_ms

    def play(self, audio):
        at = now()
        if self.replied_at is not None:
            if is_loud(audio, self.line.format):
                self.score.delays["reply"].append(
                    (max(at, self.play_until) - self.replied_at) * 1e3
                )
                self.replied_at = None
        elif at > self.play_until + 0.02 and self.interrupted_at is None:
            self.starved = True
        super().play(audio)
        if self.model and self.model.full_duplex and is_loud(audio, self.line.format):
            self.loud_until = self.play_until  # what follows is its silence, not its talk

    def model_heard(self, audio):
        duration_ms = self.model.duration_ms(audio)
        self.score.counts["ms_delivered"] += duration_ms
        self.turn_ms += duration_ms
        if self.spoke_at is not None:
            if audioop.max(pcm := self.model.pcm(audio), 2) > LOUD:
                self.score.delays["listen"].append((now() - self.spoke_at) * 1e3)
                self.spoke_at = None
                self.turn_ms = duration_ms * (1 - first_above(pcm, LOUD) / len(pcm))
                while self.waiting and self.waiting[0][0]:  # the rest of the turn before
                    self._note_arrival()
        elif self.finished_at is not None and self.turn_ms > self.end_of_turn * 20:
            self.score.delays["listen"].append((now() - self.finished_at) * 1e3)
            self.finished_at = None
        if self.spoke_at is None:
            while self.waiting and self.waiting[0][0] * 20 + 10 < self.turn_ms:
                self._note_arrival()

    def _note_arrival(self):
        step, sent_at = self.waiting.popleft()
        kind = "speech_frame" if step <= self.last_loud else "other_frame"
        self.score.delays[kind].append((now() - sent_at) * 1e3)

    def tick(self):
        """Send the next 20 ms of the caller and do what the script has due."""
        if self.model and self.lead_in:
            self.lead_in -= 1
        elif self.model:
            self.step = (self.step + 1) % TURN_FRAMES
            self._script(self.model, self.step)
            self.waiting.append((self.step, now()))
        self.sent_ms += 20
        self.score.counts["ms_sent"] += 20
        self.line.send_frame(self.frames[self.step])

    def _script(self, model, step):
        if step == self.end_of_turn:
            self.finished_at = now()
        if step == 0:
            at = now()
            for name, since in (("listen", self.finished_at), ("reply", self.replied_at)):
                if since is not None:  # never arrived: count the whole wait
                    self.score.delays[name].append((at - since) * 1e3)
            self.spoke_at, self.finished_at, self.replied_at = at, None, None
            self.interrupted_at = at if self.reply_ms > 4000 else None
        elif step == MODEL_VAD_FRAMES:
            self.reply_left_ms = 0
            model.speech_started(self.turn, self.sent_ms - step * 20)
        elif step == REPLY_FRAME:
            self._judge_last_reply()
            model.turn_ended(self.turn, self.sent_ms)
            self.turn += 1
            self.reply_ms = self.reply_left_ms = 6000 if self.turn % 2 else 3000
            model.start_reply(self.turn)
            self.replied_at = now()
        if model.full_duplex:
            if step % 5 == 0:
                model.stream(self.reply_left_ms > 0, self.sent_ms)
                self.reply_left_ms -= 100
        elif self.reply_left_ms and step % 2 == 0:  # five times faster than real time
            model.continue_reply()
            self.reply_left_ms -= DELTA_MS
            if not self.reply_left_ms:
                model.end_reply("la " * (self.reply_ms // DELTA_MS))

    def _judge_last_reply(self):
        delays, counts = self.score.delays, self.score.counts
        if self.interrupted_at is not None:
            counts["barge_ins"] += 1
            talk_over = (min(self.play_until, self.loud_until) - self.interrupted_at) * 1e3
            if talk_over >= 0:
                delays["talk_over"].append(talk_over)
            else:  # it fell silent before the caller spoke
                delays["reply_lost"].append(min(-talk_over, self.reply_ms))
            counts["barge_ins_without_truncate"] += (
                self.model.truncates and self.truncated_at is None
            )
        elif self.reply_ms:
            delays["reply_lost"].append(max(0.0, self.reply_ms - self.heard_ms))
        if self.truncated_at is not None:
            delays["truncate_error"].append(abs(self.truncated_at - self.heard_ms))
        if self.reply_ms:
            counts["replies"] += 1
            counts["replies_with_gaps"] += self.starved
        self.interrupted_at = self.truncated_at = None
        self.heard_ms, self.starved = 0.0, False
