"""One session of the Realtime protocol (GA), from the server's side."""

import asyncio
import base64
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import msgspec
import structlog

from bridge.echo.input_buffer import FRAME_MS, InputBuffer
from bridge.echo.requests import Item, Request, RequestError, Settings, decode_request
from bridge.echo.responder import Responder, ResponderError, Turn

_MIN_COMMIT_MS = 100
_MAX_TURNS = 40
_DELTA_MS = 100
_SPEED = 10  # times real time: like a real model, it runs well ahead of playback
_TRANSCRIPTION = "conversation.item.input_audio_transcription"

log = structlog.get_logger()


class Session:
    """Takes one client's events through `handle`, and answers through `send`.

    A bad event gets an `error` event, and the session goes on. One response runs at a time.
    """

    def __init__(
        self, responder: Responder, send: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        self._responder, self._send = responder, send
        self._numbers = itertools.count(1)
        pcm = {"type": "audio/pcm", "rate": 24000}
        heard = {"format": pcm, "turn_detection": {"type": "server_vad"}}
        audio = {"input": heard, "output": {"format": pcm}}
        self._session: dict[str, Any] = {"type": "realtime", "audio": audio}
        self._settings = msgspec.convert(self._session, Settings)
        self._input = InputBuffer(self._settings.audio.input.audio_format)
        self._heard_ms = 0.0
        self._turn_id = self._new_id("item")  # of the speech in the buffer
        self._turns: deque[Turn] = deque(maxlen=_MAX_TURNS)
        self._untranscribed: deque[Turn] = deque(maxlen=_MAX_TURNS)
        self._transcription: asyncio.Task[None] | None = None
        self._response: asyncio.Task[None] | None = None

    @property
    def _is_responding(self) -> bool:
        return self._response is not None and not self._response.done()

    async def start(self) -> None:
        await self._emit("session.created", session=self._session)

    async def handle(self, message: str) -> None:
        request = Request("")
        try:
            await self._handle(request := decode_request(message))
        except RequestError as error:
            await self._refuse(request, error.code, str(error))
        except (msgspec.DecodeError, RecursionError) as error:
            await self._refuse(request, "invalid_event", f"The event is malformed: {error}")

    async def close(self) -> None:
        await asyncio.gather(_cancel(self._response), _cancel(self._transcription))
        self._response = self._transcription = None  # a cancelled task refers back to this

    async def _handle(self, request: Request) -> None:
        match request.type:
            case "input_audio_buffer.append":
                await self._append_audio(request.audio)
            case "session.update":
                await self._update(request.session)
            case "input_audio_buffer.commit":
                if self._input.buffered_ms < _MIN_COMMIT_MS:
                    raise RequestError("input_audio_buffer_commit_empty", "buffer too small")
                await self._commit()
            case "input_audio_buffer.clear":
                self._input.take()
                await self._emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                await self._add(request.item)
            case "conversation.item.truncate":
                await self._truncate(request.item_id, request.audio_end_ms)
            case "response.create":
                await self._begin_response()
            case "response.cancel":
                if not await _cancel(self._response):
                    raise RequestError("response_cancel_not_active", "no active response found")
            case _:
                raise RequestError("invalid_event", "This server does not know that event.")

    async def _update(self, update: dict[str, Any]) -> None:
        sides = msgspec.convert(update.get("audio", {}), dict[str, dict[str, Any]])
        audio = {side: now | sides.get(side, {}) for side, now in self._session["audio"].items()}
        session = self._session | update | {"audio": audio}
        self._settings = settings = msgspec.convert(session, Settings)
        self._session = {"type": "realtime", "instructions": settings.instructions, "audio": audio}
        if settings.audio.input.audio_format != self._input.format:
            self._input = InputBuffer(settings.audio.input.audio_format)
        await self._emit("session.updated", session=self._session)

    async def _append_audio(self, audio: bytes) -> None:
        heard, detection = self._input.format, self._settings.audio.input.turn_detection
        if len(audio) % heard.sample_bytes:
            raise RequestError("invalid_value", "The audio ends in half a sample.")
        size = heard.byte_count(FRAME_MS)
        for at in range(0, len(audio), size):
            self._heard_ms += heard.duration_ms(len(frame := audio[at : at + size]))
            change = self._input.append(frame, detection)
            if change == "full":  # a long turn becomes several items, and loses nothing
                await self._commit()
            elif detection and change == "started":
                start_ms = int(self._heard_ms - self._input.buffered_ms)
                where = {"item_id": self._turn_id, "audio_start_ms": start_ms}
                await self._emit("input_audio_buffer.speech_started", **where)
                if detection.interrupt_response:
                    await _cancel(self._response)
            elif detection and change == "stopped":
                where = {"item_id": self._turn_id, "audio_end_ms": int(self._heard_ms)}
                await self._emit("input_audio_buffer.speech_stopped", **where)
                await self._commit()
                if detection.interrupt_response:
                    await _cancel(self._response)
                if detection.create_response and not self._is_responding:
                    await self._begin_response()

    async def _commit(self) -> None:
        turn = Turn(self._turn_id, "user", speech=self._input.take())
        self._turn_id = self._new_id("item")
        self._turns.append(turn)
        await self._emit("input_audio_buffer.committed", item_id=turn.id)
        self._untranscribed.append(turn)
        if self._transcription is None or self._transcription.done():
            self._transcription = asyncio.create_task(self._transcribe())

    async def _transcribe(self) -> None:
        while self._untranscribed:
            turn = self._untranscribed.popleft()
            assert turn.speech
            where = {"item_id": turn.id, "content_index": 0}
            usage = {"type": "duration", "seconds": turn.speech.duration_ms / 1000}
            try:
                turn.text = await self._responder.transcribe(turn.speech)
            except Exception as error:
                await self._emit(f"{_TRANSCRIPTION}.failed", error=_reported(error), **where)
            else:
                result = {"transcript": turn.text, "usage": usage}
                await self._emit(f"{_TRANSCRIPTION}.completed", **result, **where)

    async def _add(self, given: dict[str, Any]) -> None:
        item = msgspec.convert(given, Item)
        turn = Turn(
            item.id or self._new_id("item"),
            "assistant" if item.role == "assistant" else "user",
            " ".join(part.text for part in item.content),
        )
        self._turns.append(turn)
        await self._emit("conversation.item.added", item=given | {"id": turn.id})

    async def _truncate(self, item_id: str, end_ms: int) -> None:
        turn = next((turn for turn in self._turns if turn.id == item_id), None)
        if turn is None or turn.role != "assistant":
            raise RequestError("item_truncate_invalid_item_id", "There is no such reply.")
        if not 0 <= end_ms <= turn.length_ms:
            raise RequestError("invalid_value", f"The audio is already shorter than {end_ms} ms.")
        if end_ms < int(turn.length_ms):
            heard_chars = int(len(turn.text) * end_ms / turn.length_ms)
            turn.text = turn.text[: heard_chars + 1].rpartition(" ")[0]
            turn.length_ms, turn.is_cut = end_ms, True
        where = {"item_id": item_id, "content_index": 0, "audio_end_ms": end_ms}
        await self._emit("conversation.item.truncated", **where)

    async def _begin_response(self) -> None:
        if self._is_responding:
            message = "The conversation already has an active response."
            raise RequestError("conversation_already_has_active_response", message)
        response_id = self._new_id("resp")
        await self._emit("response.created", response={"id": response_id, "status": "in_progress"})
        self._response = asyncio.create_task(self._respond(response_id))
        await asyncio.sleep(0)  # a task cancelled before it starts would send no response.done

    async def _respond(self, response_id: str) -> None:
        asked, reply = list(self._turns), Turn(self._new_id("item"), "assistant")
        self._turns.append(reply)  # now, so that what is added meanwhile comes after it
        outcome: dict[str, Any] = {"status": "cancelled"}
        try:
            if self._transcription:
                await asyncio.wait([self._transcription])  # a cancel leaves it running
            await self._speak(reply, asked, response_id)
            outcome = {"status": "completed"}
        except Exception as error:
            details = {"type": "failed", "error": _reported(error)}
            outcome = {"status": "failed", "status_details": details}
        finally:
            reply.is_cut |= outcome["status"] != "completed"
            if reply.length_ms:
                for turn in asked:
                    turn.speech = None
            elif reply in self._turns:
                self._turns.remove(reply)
            await self._emit("response.done", response={"id": response_id} | outcome)

    async def _speak(self, reply: Turn, asked: list[Turn], response_id: str) -> None:
        where = {"response_id": response_id, "output_index": 0}
        item = {"id": reply.id, "type": "message", "role": "assistant", "content": []}
        await self._emit("response.output_item.added", item=item, **where)
        ids = where | {"item_id": reply.id, "content_index": 0}
        output = self._settings.audio.output.audio_format
        size = output.byte_count(_DELTA_MS)
        async with aclosing(self._responder.respond(self._settings.instructions, asked)) as pieces:
            async for words, sound in pieces:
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
        content = [{"type": "output_audio", "transcript": reply.text}]
        await self._emit("response.output_item.done", item=item | {"content": content}, **where)

    async def _refuse(self, request: Request, code: str, message: str) -> None:
        error = {"type": "invalid_request_error", "code": code, "message": message}
        await self._emit("error", error=error | {"event_id": request.event_id})

    async def _emit(self, kind: str, **fields: Any) -> None:
        await self._send({"type": kind, "event_id": self._new_id("event"), **fields})

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"


async def _cancel(task: asyncio.Task[None] | None) -> bool:
    if task is None or not task.cancel():
        return False
    await asyncio.wait([task])
    return True


def _reported(error: Exception) -> dict[str, str]:
    if not isinstance(error, ResponderError):
        log.error("model crashed", exc_info=error)
        return {"type": "server_error"}
    log.error("model failed", detail=str(error))
    return {"type": "server_error", "code": str(error)}
