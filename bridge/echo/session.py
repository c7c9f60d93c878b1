"""One session of the Realtime protocol (GA), from the server's side."""

import asyncio
import base64
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from bridge.audio.clips import Clip
from bridge.audio.formats import ALAW, MULAW, PCM_24K, AudioFormat
from bridge.audio.speech import SpeechDetector
from bridge.echo.mind import Mind, Turn

_FORMATS = {"audio/pcmu": MULAW, "audio/pcma": ALAW, "audio/pcm": PCM_24K}
_PRE_ROLL_MS = 300
_HANGOVER_MS = 240  # silence that the detector has waited out already
_MAX_TURN_MS = 30_000
_MIN_COMMIT_MS = 100
_MAX_TURNS = 40
_DELTA_MS = 100
_SPEED = 10  # times real time: like a real model, it runs well ahead of playback


class RequestError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Session:
    def __init__(self, mind: Mind, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        self._mind, self._send = mind, send
        self._numbers = itertools.count(1)
        pcm = {"type": "audio/pcm", "rate": 24000}
        heard = {"format": pcm, "turn_detection": {"type": "server_vad"}}
        audio = {"input": heard, "output": {"format": pcm}}
        self._session: dict[str, Any] = {"type": "realtime", "audio": audio}
        self._input = self._output = PCM_24K
        self._detector = SpeechDetector(self._input, lambda _: b"")
        self._buffer = bytearray()
        self._heard_ms = self._silent_ms = 0.0
        self._open_turn_id: str | None = None
        self._turns: deque[Turn] = deque(maxlen=_MAX_TURNS)
        self._response: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._emit("session.created", session=self._session)

    async def handle(self, event: Any) -> None:
        try:
            await self._handle(event)
        except RequestError as error:
            await self._refuse(error.code, str(error))
        except (KeyError, TypeError, ValueError, AttributeError):
            await self._refuse("invalid_event", "The event is malformed.")

    async def cancel_response(self) -> bool:
        if self._response is None or not self._response.cancel():
            return False
        await asyncio.wait([self._response])
        return True

    async def _handle(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "input_audio_buffer.append":
                await self._hear(base64.b64decode(event["audio"]))
            case "session.update":
                await self._update(event["session"])
            case "input_audio_buffer.commit":
                if self._input.duration_ms(len(self._buffer)) < _MIN_COMMIT_MS:
                    raise RequestError("input_audio_buffer_commit_empty", "buffer too small")
                await self._commit(self._new_id("item"))
            case "input_audio_buffer.clear":
                self._buffer.clear()
                await self._emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                await self._add(event["item"])
            case "conversation.item.truncate":
                await self._truncate(event["item_id"], event["audio_end_ms"])
            case "response.create":
                await self._begin_response()
            case "response.cancel":
                if not await self.cancel_response():
                    raise RequestError("response_cancel_not_active", "no active response found")
            case _:
                raise RequestError("invalid_event", "This server does not know that event.")

    async def _update(self, update: dict[str, Any]) -> None:
        audio = {
            side: current | update.get("audio", {}).get(side, {})
            for side, current in self._session["audio"].items()
        }
        heard, self._output = (_FORMATS[audio[side]["format"]["type"]] for side in audio)
        if heard != self._input:
            self._input, self._detector = heard, SpeechDetector(heard, lambda _: b"")
            self._buffer.clear()
        self._session |= update | {"audio": audio}
        await self._emit("session.updated", session=self._session)

    async def _hear(self, audio: bytes) -> None:
        detection = self._session["audio"]["input"]["turn_detection"]
        frame_bytes = self._input.byte_count(20)
        for at in range(0, len(audio), frame_bytes):
            frame = audio[at : at + frame_bytes]
            self._buffer += frame
            self._heard_ms += self._input.duration_ms(len(frame))
            if detection:
                await self._detect(frame, detection)
            idle = detection and self._open_turn_id is None
            kept_bytes = self._input.byte_count(_PRE_ROLL_MS if idle else _MAX_TURN_MS)
            del self._buffer[: max(0, len(self._buffer) - kept_bytes)]

    async def _detect(self, frame: bytes, detection: dict[str, Any]) -> None:
        self._detector.hear(frame)
        if self._detector.speaking:
            self._silent_ms = _HANGOVER_MS
            if self._open_turn_id is None:
                self._open_turn_id = self._new_id("item")
                where = {"item_id": self._open_turn_id, "audio_start_ms": int(self._heard_ms)}
                await self._emit("input_audio_buffer.speech_started", **where)
                if detection.get("interrupt_response", True):
                    await self.cancel_response()
        elif turn_id := self._open_turn_id:
            self._silent_ms += self._input.duration_ms(len(frame))
            if self._silent_ms >= detection.get("silence_duration_ms", 500):
                where = {"item_id": turn_id, "audio_end_ms": int(self._heard_ms)}
                await self._emit("input_audio_buffer.speech_stopped", **where)
                del self._buffer[
                    len(self._buffer) - self._input.byte_count(self._silent_ms - 100) :
                ]
                await self._commit(turn_id)
                if detection.get("create_response", True):
                    await self.cancel_response()
                    await self._begin_response()

    async def _commit(self, turn_id: str) -> None:
        self._turns.append(Turn(turn_id, "user", speech=Clip(bytes(self._buffer), self._input)))
        self._buffer.clear()
        self._open_turn_id = None
        await self._emit("input_audio_buffer.committed", item_id=turn_id)

    async def _add(self, item: dict[str, Any]) -> None:
        text = " ".join(part.get("text", "") for part in item.get("content", ()))
        role = item.get("role")
        turn = Turn(self._new_id("item"), "assistant" if role == "assistant" else "user", text)
        self._turns.append(turn)
        await self._emit("conversation.item.added", item=item | {"id": turn.id})

    async def _truncate(self, item_id: str, end_ms: int) -> None:
        turn = next((turn for turn in self._turns if turn.id == item_id), None)
        if turn is None:
            raise RequestError("item_truncate_invalid_item_id", "There is no such item.")
        if not 0 <= end_ms <= turn.length_ms:
            raise RequestError("invalid_value", f"The audio is already shorter than {end_ms} ms.")
        turn.text = turn.text[: int(len(turn.text) * end_ms / max(1, turn.length_ms))]
        turn.length_ms = end_ms
        where = {"item_id": item_id, "content_index": 0, "audio_end_ms": end_ms}
        await self._emit("conversation.item.truncated", **where)

    async def _begin_response(self) -> None:
        if self._response and not self._response.done():
            message = "The conversation already has an active response."
            raise RequestError("conversation_already_has_active_response", message)
        response_id = self._new_id("resp")
        await self._emit("response.created", response={"id": response_id, "status": "in_progress"})
        self._response = asyncio.create_task(self._respond(response_id, self._output))
        await asyncio.sleep(0)  # once it has begun, a cancel is sure to end in response.done

    async def _respond(self, response_id: str, output: AudioFormat) -> None:
        reply, status = Turn(self._new_id("item"), "assistant"), "failed"
        try:
            await self._transcribe()
            await self._speak(reply, response_id, output)
            status = "completed"
        except asyncio.CancelledError:
            status = "cancelled"
            raise
        finally:
            if reply.length_ms:
                for turn in self._turns:
                    turn.speech = None
                self._turns.append(reply)
            await self._emit("response.done", response={"id": response_id, "status": status})

    async def _transcribe(self) -> None:
        for turn in list(self._turns):
            if turn.speech and not turn.text:
                turn.text = await self._mind.transcribe(turn.speech)
                await self._emit(
                    "conversation.item.input_audio_transcription.completed",
                    item_id=turn.id,
                    content_index=0,
                    transcript=turn.text,
                    usage={"type": "duration", "seconds": turn.speech.duration_ms / 1000},
                )

    async def _speak(self, reply: Turn, response_id: str, output: AudioFormat) -> None:
        where = {"response_id": response_id, "item_id": reply.id}
        ids: dict[str, Any] = where | {"output_index": 0, "content_index": 0}
        instructions, size = self._session.get("instructions", ""), output.byte_count(_DELTA_MS)
        async for words, sound in self._mind.respond(instructions, list(self._turns)):
            reply.text += words
            await self._emit("response.output_audio_transcript.delta", delta=words, **ids)
            audio = sound.in_format(output)
            for at in range(0, len(audio), size):
                reply.length_ms += output.duration_ms(len(delta := audio[at : at + size]))
                encoded = base64.b64encode(delta).decode()
                await self._emit("response.output_audio.delta", delta=encoded, **ids)
                await asyncio.sleep(_DELTA_MS / 1000 / _SPEED)
        await self._emit("response.output_audio.done", **ids)
        await self._emit("response.output_audio_transcript.done", transcript=reply.text, **ids)

    async def _refuse(self, code: str, message: str) -> None:
        error = {"type": "invalid_request_error", "code": code, "message": message}
        await self._emit("error", error=error)

    async def _emit(self, kind: str, **fields: Any) -> None:
        await self._send({"type": kind, "event_id": self._new_id("event"), **fields})

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"
