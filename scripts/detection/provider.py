"""A Realtime endpoint whose turn detection is told the truth, or else is fooled by any sound."""

import asyncio
import base64
import itertools
from collections.abc import Coroutine
from dataclasses import dataclass, field

import audioop
from aiohttp import web

NOTICES_AFTER_S = 0.3
END_OF_TURN_S = 0.5
_SHORTEST_TURN_S = 0.1
_FIRST_AUDIO_S = 0.3
_DELTA_BYTES = 1600  # 200 ms
_SPEED = 5  # times real time
_LOUD = 184  # -45 dBFS


@dataclass(frozen=True)
class Habits:
    transcript_after_s: float | None = 0.3  # from the end of the turn
    always_cancels: bool = False  # its reply, whatever it is told
    is_fooled: bool = False  # it takes all sound for speech, and then finds no words in it


@dataclass
class Response:
    id: str
    audio: bytes
    began_s: float
    sent_bytes: int = 0
    truncated_s: float | None = None  # when


@dataclass
class Provider:
    """One session. The phone calls `tick` every 20 ms, with what is really being said."""

    habits: Habits
    long_reply: bytes  # all audio is µ-law
    answer: bytes  # what it says to a turn, once `answers_briefly`
    answers_briefly: bool = False
    responses: list[Response] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_ready = asyncio.Event()
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task] = set()
        self._speaking: asyncio.Task | None = None
        self._now_s = 0.0
        self._is_loud = False
        self._began_s = self._heard_s = self._turn_id = None
        self._words: dict[str, None] = {}

    async def serve(self, socket: web.WebSocketResponse, session: dict) -> None:
        self._socket, self._detection = socket, session["audio"]["input"]["turn_detection"]
        await self._emit("session.updated", session=session)
        self.is_ready.set()
        try:
            async for message in socket:
                await self._on_event(message.json())
        finally:
            for task in self._tasks:
                task.cancel()

    async def greet(self) -> None:
        await self._respond()

    async def tick(self, now_s: float, words: str | None, echoed_words: str | None) -> None:
        self._now_s = now_s
        if self.habits.is_fooled or echoed_words is not None:
            is_speech, words = self._is_loud, words or echoed_words
        else:
            is_speech = words is not None
        if is_speech:
            self._began_s, self._heard_s = self._began_s or now_s, now_s
            self._words[words or ""] = None
        if self._began_s is None:
            return
        is_due = now_s >= self._began_s + NOTICES_AFTER_S
        if is_due and not self._turn_id and self._heard_s - self._began_s >= _SHORTEST_TURN_S:
            self._turn_id = f"turn_{next(self._numbers)}"
            await self._emit("input_audio_buffer.speech_started", item_id=self._turn_id)
            if self.habits.always_cancels or self._detection.get("interrupt_response", True):
                await self._cancel()
        if now_s >= self._heard_s + END_OF_TURN_S:
            await self._end_turn()

    async def _end_turn(self) -> None:
        turn_id, text = self._turn_id, " ".join(self._words).strip()
        self._turn_id, self._began_s, self._words = None, None, {}
        if turn_id:
            await self._emit("input_audio_buffer.speech_stopped", item_id=turn_id)
            await self._emit("input_audio_buffer.committed", item_id=turn_id)
            if self.habits.transcript_after_s is not None:
                self._spawn(self._transcribe(turn_id, text))
            if self._speaking is None:
                await self._respond()

    async def _on_event(self, event: dict) -> None:
        match event["type"]:
            case "input_audio_buffer.append":
                pcm = audioop.ulaw2lin(base64.b64decode(event["audio"]), 2)
                frames = (pcm[at : at + 320] for at in range(0, len(pcm), 320))
                self._is_loud = any(audioop.rms(frame, 2) > _LOUD for frame in frames)
            case "conversation.item.create":
                self.prompts.append(event["item"]["content"][0]["text"])
            case "conversation.item.truncate":
                cut = next(each for each in self.responses if each.id == event["item_id"])
                cut.truncated_s = self._now_s
            case "response.create" if self._speaking:
                error = {"code": "conversation_already_has_active_response"}
                await self._emit("error", error=error)
            case "response.create":
                await self._respond(is_asked=True)
            case "response.cancel":
                await self._cancel()

    async def _respond(self, *, is_asked: bool = False) -> None:
        audio = self.answer if self.answers_briefly else self.long_reply
        if is_asked and self.prompts and "Go on with your earlier reply" in self.prompts[-1]:
            earlier = next(each for each in self.responses[::-1] if each.audio is not self.answer)
            audio = earlier.audio[earlier.sent_bytes :]
        self.responses.append(response := Response(f"r{next(self._numbers)}", audio, self._now_s))
        await self._emit("response.created", response={"id": response.id})
        self._speaking = self._spawn(self._speak(response))

    async def _speak(self, response: Response) -> None:
        where = {"response_id": response.id, "item_id": response.id}
        await asyncio.sleep(_FIRST_AUDIO_S)
        while delta := response.audio[response.sent_bytes :][:_DELTA_BYTES]:
            response.sent_bytes += len(delta)
            encoded = base64.b64encode(delta).decode()
            await self._emit("response.output_audio.delta", delta=encoded, **where)
            await asyncio.sleep(len(delta) / 8000 / _SPEED)
        self._speaking = None
        await self._emit("response.output_audio_transcript.done", transcript="A reply.", **where)
        await self._emit("response.done", response={"id": response.id, "status": "completed"})

    async def _cancel(self) -> None:
        if speaking := self._speaking:
            self._speaking = None
            speaking.cancel()
            response = {"id": self.responses[-1].id, "status": "cancelled"}
            await self._emit("response.done", response=response)

    async def _transcribe(self, turn_id: str, text: str) -> None:
        await asyncio.sleep(self.habits.transcript_after_s)
        kind = "conversation.item.input_audio_transcription.completed"
        await self._emit(kind, item_id=turn_id, transcript=text)

    def _spawn(self, work: Coroutine) -> asyncio.Task:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _emit(self, kind: str, **fields: object) -> None:
        if not self._socket.closed:
            await self._socket.send_json({"type": kind, **fields})
