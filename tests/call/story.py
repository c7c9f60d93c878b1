"""A real `Call` in virtual time, between a simulated line and a scripted model."""

import asyncio
import itertools
import random
import selectors
from collections import deque

import audioop

from bridge.audio.formats import MULAW
from bridge.call.call import Call
from bridge.call.role import Role
from bridge.call.settings import Conversation
from bridge.legs import model as said
from bridge.legs.facts import CallFacts
from bridge.legs.line import LineTraits
from bridge.legs.tools import ToolError
from bridge.prices import Bill
from tests.support import speech, tone


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer instead of waiting for it."""

    def __init__(self):
        self.now = 1000.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout):
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


class Pipe:
    """One direction of a TCP connection: in order, but late."""

    def __init__(self, loop, delay_ms, jitter_ms, seed):
        self._loop, self._delay_ms, self._jitter_ms = loop, delay_ms, jitter_ms
        self._random, self._queue = random.Random(seed), deque()
        self._free_at = 0

    def stall(self, duration_ms):
        self._free_at = self._loop.time() + duration_ms / 1000

    def send(self, action, *arguments):
        delay_ms = self._delay_ms + self._random.uniform(0, self._jitter_ms)
        self._free_at = max(self._free_at, self._loop.time() + delay_ms / 1000)
        self._queue.append(lambda: action(*arguments))
        self._loop.call_at(self._free_at, lambda: self._queue.popleft()())


class Line:
    """Plays in real time at the far end of a network, and keeps what really sounded."""

    def __init__(self, loop, call, delay_ms=0, jitter_ms=0, seed=0, marks="on_flush_too", **traits):
        self.traits = LineTraits(**{"inbound": MULAW, "outbound": MULAW} | traits)
        self.down = Pipe(loop, delay_ms, jitter_ms, seed)
        self.up = Pipe(loop, delay_ms, jitter_ms, seed + 1)
        self._loop, self._call, self._mark_habit = loop, call, marks
        self.sent, self.digits, self.gaps_ms = [], "", []
        self.flushes, self.most_waiting_ms, self.closed = 0, 0, False
        self._audio, self._plays_until = bytearray(), 0
        self._marks = {}

    @property
    def sounding(self):
        return self._plays_until > self._loop.time()

    @property
    def heard(self):
        waiting_ms = max(0, self._plays_until - self._loop.time()) * 1000
        return bytes(self._audio[: len(self._audio) - self.traits.outbound.byte_count(waiting_ms)])

    @property
    def last_frame(self):
        end = len(self._audio) - round((self._plays_until - self._loop.time()) * 8000)
        return bytes(self._audio[max(0, end - 160) : max(0, end)]).ljust(160, b"\xff")

    @property
    def heard_ms(self):
        return self.traits.outbound.duration_ms(len(self.heard))

    def play(self, audio):
        assert not self.closed
        self.sent.append(audio)
        self.down.send(self._on_audio, audio)

    def mark(self, name):
        self.down.send(self._on_mark, name)

    def flush(self):
        self.flushes += 1
        self.down.send(self._on_flush)

    def send_digits(self, digits):
        self.digits += digits

    def close(self):
        self.closed = True

    async def wait_closed(self):
        pass

    def _on_audio(self, audio):
        now = self._loop.time()
        if 0 < self._plays_until < now - 1e-6:
            self.gaps_ms.append((now - self._plays_until) * 1000)
        self._audio += audio
        duration_s = self.traits.outbound.duration_ms(len(audio)) / 1000
        self._plays_until = max(self._plays_until, now) + duration_s
        self.most_waiting_ms = max(self.most_waiting_ms, (self._plays_until - now) * 1000)

    def _on_mark(self, name):
        if self._mark_habit != "never":
            self._marks[name] = self._loop.call_at(self._plays_until, self._return, name)

    def _return(self, name):
        self._marks.pop(name).cancel()
        self.up.send(self._call.on_mark, name)

    def _on_flush(self):
        self._audio, self._plays_until = bytearray(self.heard), 0
        for name in list(self._marks):
            if self._mark_habit == "on_flush_too":
                self._return(name)
            else:
                self._marks.pop(name).cancel()


class Model:
    """Does nothing by itself: the story speaks for it."""

    def __init__(self, spec, listener, traits):
        self.spec, self.traits, self._listener = spec, traits, listener
        self.emit = listener.on_model_event
        self.messages, self.prompts, self.truncations = [], [], []
        self.turn_steps, self.results = [], []
        self.stops, self.declined, self.demands, self.closed = 0, 0, 0, False
        self._numbers = itertools.count(1)

    @property
    def heard(self):
        return b"".join(self.messages)

    def send_audio(self, audio):
        self.messages.append(audio)

    def match_line(self, inbound, outbound):
        pass

    def prompt(self, text):
        self.prompts.append(text)

    def start_turn(self):
        self.turn_steps.append("start")

    def commit_turn(self):
        self.turn_steps.append("commit")

    def clear_turn(self):
        self.turn_steps.append("clear")

    def decline_turn(self):
        self.declined += 1

    def demand_speech(self):
        self.demands += 1

    def stop_response(self):
        self.stops += 1

    def truncate(self, reply_id, heard_ms):
        self.truncations.append((reply_id, heard_ms))

    def send_tool_result(self, call_id, name, output, *, reply):
        self.results.append((call_id, output))

    def close(self):
        self.closed = True

    async def wait_closed(self):
        pass

    def audio(self, reply_id, audio):
        self._listener.on_reply_audio(reply_id, audio)

    def speaks(self, sound, text="", tools=(), finish=True):
        """A response, all at once. `sound` is audio, or a length in milliseconds."""
        reply_id = f"r{next(self._numbers)}"
        self.emit(said.ResponseStarted())
        if sound:
            self.audio(reply_id, tone(500, sound) if isinstance(sound, int) else sound)
            self.emit(said.Transcribed("agent", reply_id, text))
        for tool_call in tools:
            self.emit(said.ToolCalled(*tool_call))
        if finish:
            self.emit(said.ResponseEnded())
        return reply_id

    def calls(self, *tools):
        self.speaks(0, tools=tools)

    def hears_speech(self):
        self._turn_id = f"t{next(self._numbers)}"
        self.emit(said.SpeechStarted(self._turn_id))

    def hears_words(self, text="Wait"):
        """As a model does that transcribes the caller while they speak."""
        self.hears_speech()
        self.emit(said.Transcribed("caller", self._turn_id, text, is_whole=False))

    def ends_turn(self, text=""):
        """With `None`, no transcript comes."""
        self.emit(said.SpeechStopped())
        if text is not None:
            self.transcribes(text)

    def transcribes(self, text):
        self.emit(said.Transcribed("caller", self._turn_id, text))


class Story:
    """Stands in for all that surrounds a call: its model source, its control and its tools."""

    name, has_fallback, ready_within_s = "scripted", False, 3600

    def __init__(
        self, loop, settings, line, traits, tools, sessions, ready_ms, facts, reply_format
    ):
        self.loop, self.traits, self._reply_format = loop, traits, reply_format
        self.models, self.events, self.transfers, self.tool_requests = [], [], [], []
        self.sessions_left, self.ready_ms = sessions, ready_ms
        self.hang_ups, self.successes, self.sends_frames = 0, 0, True
        self.echo = None  # a gain and a delay in milliseconds
        self.specs, self._tools = [spec for spec, _ in tools], {s.name: run for s, run in tools}
        self.transfer_outcome = loop.create_future()
        self._to_say, self._sounded = bytearray(), deque(maxlen=50)
        facts = CallFacts("test", "leg-1", "+12025550101", "+12025550102", **facts)
        settings = {"speak_first": False} | settings
        settings = Conversation(**{k: value for k, value in settings.items() if value is not None})
        self.on_event = lambda event: None
        observers = [
            lambda _, event: self.events.append(event),
            lambda _, event: self.on_event(event),
        ]
        self.colleagues = {}  # the settings of other agents, by name
        self.call = Call(
            loop, facts, settings, self, self, self, observers, MULAW, Bill({}, 1), self._role_of
        )
        self.call.start()
        self.line = None
        if line is not None:
            self.call.answered()
            self.connect(**line)
        self._tick()
        self.wait(1)

    @property
    def model(self):
        return self.models[-1]

    def _role_of(self, agent):
        if (settings := self.colleagues.get(agent)) is not None:
            return Role(agent, Conversation(**settings), self, self)
        return None

    def connect(self, **habits):
        self.line = Line(self.loop, self.call, **habits)
        self.call.attach_line(self.line)

    def wait(self, duration_ms):
        self.loop.run_until_complete(asyncio.sleep(duration_ms / 1000))

    def caller_says(self, sound, wait=True):
        """`sound` is audio, or that many milliseconds of speech."""
        audio = (speech()[:12800] * 40)[: sound * 8] if isinstance(sound, int) else sound
        self._to_say += audio
        if wait:
            self.wait(len(audio) / 8)

    def caller_presses(self, keys):
        for key in keys:
            self.call.on_digit(key)
            self.wait(200)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def _tick(self):
        if self.call.ended:
            return
        if self.line and self.sends_frames:
            frame = bytes(self._to_say[:160]).ljust(160, b"\xff")
            del self._to_say[:160]
            self.line.up.send(self.call.on_caller_audio, self._with_echo(frame))
        self.loop.call_later(0.02 if self.sends_frames else 60, self._tick)

    def _with_echo(self, frame):
        self._sounded.append(self.line.last_frame)
        if not self.echo or len(self._sounded) <= self.echo[1] // 20:
            return frame
        echo = audioop.mul(MULAW.decode(self._sounded[-1 - self.echo[1] // 20]), 2, self.echo[0])
        return MULAW.encode(audioop.add(MULAW.decode(frame), echo, 2))

    # As the model source.

    def open(self, spec, listener):
        if not self.sessions_left:
            return None
        self.sessions_left -= 1
        self.models.append(model := Model(spec, listener, self.traits))
        if self.ready_ms is not None:
            self.loop.call_later(
                self.ready_ms / 1000, model.emit, said.Ready(MULAW, self._reply_format)
            )
        return model

    def opened(self):
        pass

    def succeeded(self):
        self.successes += 1

    def failed(self, failure):
        return 0

    def release(self):
        pass

    # As the call's control.

    async def hang_up(self, call):
        self.hang_ups += 1

    async def transfer(self, call, transfer):
        self.transfers.append(transfer)
        return await self.transfer_outcome

    # As the toolbox.

    def check(self, name, arguments):
        if "invalid" in arguments:
            raise ToolError("That does not fit.")

    async def run(self, request):
        self.tool_requests.append(request)
        return await self._tools[request.name](**request.arguments)
