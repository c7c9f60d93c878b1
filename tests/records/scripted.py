"""Calls that exist only as what records see of them, so that an hour can pass in a moment."""

from collections import Counter
from types import SimpleNamespace

from bridge.audio.formats import MULAW, PCM_24K
from bridge.call import events
from bridge.call.transcript import Transcript
from bridge.legs.facts import CallFacts, EndReason
from bridge.legs.model import Usage
from bridge.prices import Bill
from tests.support import speech

TURN_S = 6
_VOICE = (speech() * 2)[:24_000]
_CALLER = _VOICE[:16_000] + MULAW.silence(32_000)
_FRAMES = [_CALLER[at : at + 160] for at in range(0, len(_CALLER), 160)]


class ScriptedCall:
    """In each turn the caller speaks for two seconds and, a second later, the agent for three."""

    settings = SimpleNamespace(max_call_s=7200)
    began_at, is_answered, line_quality, past, epoch = 0.0, True, None, None, 0

    def __init__(self, observe, sentence=lambda: "Hello.", caller="+12025550101", params=()):
        self._observe, self._sentence = observe, sentence
        self.facts = CallFacts("twilio", "", caller, "+12025550102", agent="default")
        self.facts.params = dict(params)
        self.facts.carrier_call_id = f"CA{self.facts.id}"
        self.transcript = Transcript(lambda entry: None)
        self.usage, self.skipped, self.bill = Usage(), Counter(), Bill({})
        self.elapsed_s, self.ended, self.end_reason, self.tap = 0, False, None, None
        self.emit(events.CallStarted())
        self.emit(events.ModelReady("openai/gpt-realtime", MULAW, PCM_24K, 300, False))

    @property
    def schedule(self):
        return SimpleNamespace(now=lambda: self.elapsed_s)

    def secure_with(self, secure):
        pass

    def emit(self, event):
        self._observe(self, event)

    def pass_second(self):
        now, into_turn_s = self.elapsed_s, self.elapsed_s % TURN_S
        if tap := self.tap:
            for number, frame in enumerate(_FRAMES[into_turn_s * 50 :][:50], 1):
                tap.on_caller_audio(now + number / 50, frame, MULAW)
            for at in range(0, len(_VOICE), 800) if into_turn_s == 3 else ():
                tap.on_agent_audio(now + at / 8000, _VOICE[at : at + 800], MULAW)
        self.elapsed_s += 1
        if into_turn_s == 2:
            self.says("caller", self._sentence())
            self.emit(events.Answered(700))
        elif into_turn_s == 5:
            self.says("agent", self._sentence())
            self.emit(Usage(input_audio_tokens=100, output_audio_tokens=60))

    def says(self, speaker, text):
        entry = self.transcript.add(speaker, self.elapsed_s - 3)
        entry.text, entry.status, entry.ends_s = text, "heard", self.elapsed_s - 1
        self.emit(events.Said(entry))
        return entry

    def end(self):
        self.ended, self.end_reason = True, EndReason.CALLER_HUNG_UP
        self.emit(events.CallEnded(self.end_reason, "", self.elapsed_s))
        self.emit(events.CallClosed())
