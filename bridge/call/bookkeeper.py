"""Enters what was said and spent in a call's transcript and bill."""

from collections import Counter

from bridge.audio.speech import HANGOVER_S
from bridge.call.dispatch import on
from bridge.call.events import ModelReady
from bridge.call.inputs import CallerHeard, CallerSaid
from bridge.call.state import State
from bridge.legs.model import Skipped, SpeechStarted, Transcribed, Usage


class Bookkeeper:
    """Unlike a rule, it goes on after the call has ended, for the last transcripts and usage."""

    def __init__(self, state: State) -> None:
        self._state, self._transcript, self._bill = state, state.transcript, state.bill
        self.usage = Usage()
        self.skipped: Counter[tuple[str, str]] = Counter()  # messages, by leg and reason
        self.has_call_ended = False

    @on(CallerHeard)
    def _on_heard(self, change: CallerHeard) -> None:
        if not (change.before and change.heard):
            at_s = self._state.elapsed_s - (0 if change.heard else HANGOVER_S)
            self._transcript.on_caller_speech(bool(change.heard), at_s)

    @on(SpeechStarted)
    def _on_speech_started(self, started: SpeechStarted) -> None:
        if started.turn_id:
            self._transcript.entry("caller", started.turn_id, self._state.elapsed_s)

    @on(Transcribed)
    def _on_transcribed(self, said: Transcribed) -> None:
        entry = self._transcript.entry(said.speaker, said.id, self._state.elapsed_s)
        if said.speaker == "agent" or self.has_call_ended:  # else it is checked for echo first
            self._transcript.set_text(entry, said.text)

    @on(CallerSaid)
    def _on_caller_said(self, said: CallerSaid) -> None:
        entry = self._transcript.entry("caller", said.turn_id, self._state.elapsed_s)
        self._transcript.set_text(entry, said.text)

    @on(ModelReady)
    def _on_model(self, ready: ModelReady) -> None:
        self._bill.use_model(ready.model)

    @on(Usage)
    def _on_usage(self, usage: Usage) -> None:
        self.usage += usage
        self._bill.add(usage)

    @on(Skipped)
    def _on_skipped(self, skipped: Skipped) -> None:
        self.skipped["model", skipped.why] += 1
