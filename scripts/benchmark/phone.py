"""A phone that plays what it is sent in real time, and the clock that drives all of them."""

import asyncio
from collections import Counter, defaultdict, deque
from time import perf_counter as now

from .sound import bytes_per_ms


class Score:
    """What was seen since the last reset; delays are in milliseconds."""

    def __init__(self):
        self.delays, self.counts = defaultdict(list), Counter()

    def reset(self):
        self.delays.clear()
        self.counts.clear()

    def percentile(self, name, share):
        ordered = sorted(self.delays[name])
        return (
            round(ordered[min(len(ordered) - 1, int(len(ordered) * share))], 1) if ordered else None
        )


class Phone:
    def __init__(self, number, line_class):
        self.number = number
        self.line = line_class(self)
        self.marks = deque()
        self.play_until = 0.0
        self.heard_ms = 0.0

    @property
    def instructions(self):
        """What our bridge makes of `{{caller}}` for this call's model."""
        return f'"{self.line.caller}"'

    def play(self, audio):
        duration_ms = len(audio) / bytes_per_ms(self.line.format)
        self.play_until = max(self.play_until, now()) + duration_ms / 1000
        self.heard_ms += duration_ms

    def mark(self, name):
        self.marks.append((self.play_until, name))
        self.return_marks()

    def clear(self):
        """Returns the marks that were waiting."""
        dropped_s = max(0.0, self.play_until - now())
        if self.line.chunk_s:
            dropped_s -= dropped_s % self.line.chunk_s
        self.heard_ms -= dropped_s * 1000
        self.play_until -= dropped_s
        names, self.marks = [name for _, name in self.marks], deque()
        return names

    def return_marks(self):
        """On time, not at the next frame: a late mark would mislead a bridge that trusts it."""
        while self.line.open and self.marks and (wait := self.marks[0][0] - now()) < 0.02:
            if wait > 0.001:
                asyncio.get_running_loop().call_later(wait, self.return_marks)
                return
            self.line.send_mark(self.marks.popleft()[1])


class Clock:
    """Ticks each phone every 20 ms, the phones spread over twenty 1 ms slots."""

    def __init__(self, score, max_lag_ms=1000):
        self.score, self.slots = score, [[] for _ in range(20)]
        self.max_lag_ms = max_lag_ms

    def add(self, phone):
        self.slots[phone.number % 20].append(phone)

    def remove(self, phone):
        self.slots[phone.number % 20].remove(phone)

    async def run(self):
        start, done = now(), 0
        while True:
            await asyncio.sleep(0.001)
            due = int((now() - start) * 1000)
            if due - done > self.max_lag_ms:
                raise SystemExit(
                    "the rig fell too far behind: use fewer calls or a quieter machine"
                )
            for slot in range(done, due):
                self.score.delays["rig_lag"].append(int((now() - start) * 1000) - slot - 1)
                for phone in self.slots[slot % 20]:
                    if phone.line.open:
                        phone.return_marks()
                        phone.tick()
            done = due
