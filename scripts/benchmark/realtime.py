"""A model's side of a call: what every provider shares, and the Realtime protocol."""

import uuid
from binascii import a2b_base64
from functools import cache

from .sockets import Socket, base64
from .sound import MULAW, bytes_per_ms, to_pcm, tone

DELTA_MS = 200
TOKENS = {"text_tokens": 10, "audio_tokens": 40}
USAGE = {"total_tokens": 100, "input_tokens": 50, "output_tokens": 50}
USAGE |= {"input_token_details": TOKENS, "output_token_details": TOKENS}
WORDS = "One moment, please."


class Model(Socket):
    """One session. `find_call` says whose it is, once audio reaches it."""

    path = "/v1/realtime"
    name = None
    truncates = full_duplex = False
    heard = spoken = ("pcm", 24000)

    def __init__(self, find_call):
        self.find_call, self.call = find_call, None
        self.instructions = ""

    def on_audio(self, audio):
        self.call = self.call or self.find_call(self)
        if self.call:
            self.call.model_heard(audio)

    def duration_ms(self, audio):
        return len(audio) / bytes_per_ms(self.heard)

    def pcm(self, audio):
        return to_pcm(audio, self.heard)

    def delta(self):
        return base64(tone(self.spoken, DELTA_MS)).decode()


class OpenAI(Model):
    truncates = True

    def on_open(self):
        self.session = {"type": "realtime", "object": "realtime.session", "id": "sess_1"}
        self.events = 0
        self.emit("session.created", session=self.session)

    def emit(self, kind, **fields):
        self.events += 1
        self.send({"type": kind, "event_id": f"event_{self.events}", **fields})

    def on_json(self, event):
        kind = event["type"]
        if kind == "input_audio_buffer.append":
            self.on_audio(a2b_base64(event["audio"]))
        elif kind == "session.update":
            self.on_update(event["session"])
        elif kind == "conversation.item.truncate" and self.call:
            self.call.cut(event["item_id"], event["audio_end_ms"])
            where = {key: event[key] for key in ("item_id", "content_index", "audio_end_ms")}
            self.emit("conversation.item.truncated", **where)
        elif kind == "conversation.item.delete" and self.call:
            self.call.cut(event["item_id"], 0)
            self.emit("conversation.item.deleted", item_id=event["item_id"])
        elif kind == "conversation.item.create":
            self.emit("conversation.item.added", item={"id": f"own_{self.events}"} | event["item"])
        elif kind == "response.create":
            self.on_response_create()
        elif kind == "response.cancel":  # every barge-in comes after response.done
            error = {"type": "invalid_request_error", "code": "response_cancel_not_active"}
            self.emit("error", error=error | {"message": "no active response found"})

    def on_update(self, session):
        self.heard = self._format(session, "input") or self.heard
        self.spoken = self._format(session, "output") or self.spoken
        self.instructions = session.get("instructions", "")
        self.session |= session
        self.emit("session.updated", session=self.session)

    def on_response_create(self):
        """Outside the script: answered, with no speech."""
        response = {"id": f"own_{self.events}", "output": []}
        self.emit("response.created", response=response | {"status": "in_progress"})
        self.emit("response.done", response=response | {"status": "completed", "usage": USAGE})

    @staticmethod
    def _format(session, side):
        stated = session.get("audio", {}).get(side, {}).get("format")
        if stated and stated["type"] != "audio/pcmu":
            return stated["type"].removeprefix("audio/"), stated.get("rate", 24000)
        return stated and MULAW

    def speech_started(self, turn, at_ms):
        self.emit("input_audio_buffer.speech_started", item_id=f"user_{turn}", audio_start_ms=at_ms)

    def turn_ended(self, turn, at_ms, words=WORDS):
        user = f"user_{turn}"
        self.emit("input_audio_buffer.speech_stopped", item_id=user, audio_end_ms=at_ms)
        self.emit("input_audio_buffer.committed", item_id=user)
        content = [{"type": "input_audio", "transcript": None}]
        self.emit(
            "conversation.item.added", item=_item(user, "completed", content) | {"role": "user"}
        )
        usage = {"type": "duration", "seconds": 1.5}
        fields = {"item_id": user, "content_index": 0, "transcript": words, "usage": usage}
        self.emit("conversation.item.input_audio_transcription.completed", **fields)

    def call_tool(self, name, arguments="{}"):
        response = {"id": f"resp_tool_{self.events}", "status": "in_progress", "output": []}
        self.emit("response.created", response=response)
        item = {"type": "function_call", "status": "completed", "id": f"tool_{self.events}"}
        item |= {"call_id": f"call_{uuid.uuid4().hex[:16]}", "name": name, "arguments": arguments}
        response |= {"status": "completed", "output": [item], "usage": USAGE}
        self.emit("response.done", response=response)

    def start_reply(self, turn):
        response, item = f"resp_{turn}", _item(f"item_{turn}", "in_progress", [])
        self.where = {"response_id": response, "item_id": item["id"]}
        self.where |= {"output_index": 0, "content_index": 0}
        self.emit(
            "response.created", response={"id": response, "status": "in_progress", "output": []}
        )
        self.emit("response.output_item.added", response_id=response, output_index=0, item=item)
        self.emit("conversation.item.added", item=item)
        self.emit(
            "response.content_part.added", part={"type": "audio", "transcript": ""}, **self.where
        )

    def continue_reply(self):
        self.send_delta()
        self.emit("response.output_audio_transcript.delta", **self.where, delta="la ")

    def send_delta(self):
        self.emit("response.output_audio.delta", **self.where, delta=self.delta())

    def end_reply(self, text):
        response = self.where["response_id"]
        item = _item(
            self.where["item_id"], "completed", [{"type": "output_audio", "transcript": text}]
        )
        self.emit("response.output_audio.done", **self.where)
        self.emit("response.output_audio_transcript.done", **self.where, transcript=text)
        self.emit("response.output_item.done", response_id=response, output_index=0, item=item)
        done = {"id": response, "status": "completed", "output": [item], "usage": USAGE}
        self.emit("response.done", response=done)


def _item(item_id, status, content):
    kind = {"object": "realtime.item", "type": "message", "role": "assistant"}
    return {"id": item_id, "status": status, "content": content, **kind}


class XAI(OpenAI):
    decoder = None

    def on_binary(self, audio):
        self.on_audio(audio)

    def duration_ms(self, audio):
        return 20 if self.heard[0] == "opus" else super().duration_ms(audio)

    def pcm(self, audio):
        if self.heard[0] != "opus":
            return super().pcm(audio)
        import av

        self.decoder = self.decoder or av.CodecContext.create("libopus", "r")
        return b"".join(
            frame.to_ndarray().tobytes() for frame in self.decoder.decode(av.Packet(audio))
        )

    def send_delta(self):
        for frame in _opus_tone() if self.spoken[0] == "opus" else [tone(self.spoken, DELTA_MS)]:
            self.send_binary(frame)


@cache
def _opus_tone():
    import av

    encoder = av.CodecContext.create("libopus", "w")
    encoder.sample_rate, encoder.layout, encoder.format = 24000, "mono", "s16"
    frame = av.AudioFrame("s16", "mono", 48 * DELTA_MS, align=2)
    frame.sample_rate = 24000
    frame.planes[0].update(tone(("pcm", 24000), 2 * DELTA_MS))
    return [bytes(packet) for packet in encoder.encode(frame)][-DELTA_MS // 20 :]
