"""The latest replies of a session, so that the model can be told how much of each was heard."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_MAX_REPLIES = 64  # how far back a truncate can reach


@dataclass(slots=True)
class Reply:
    id: str  # ours, which the call uses
    item_id: str | None  # the provider's, if it has named one
    running: bool = True  # its response has not ended
    has_all_audio: bool = False  # the server has said so
    length_ms: float = 0
    heard_ms: int | None = None  # for a truncate that has yet to be sent
    text_pieces: list[str] = field(default_factory=list)  # not yet reported


class Replies:
    """Keeps each reply's length, and sends its truncate once its response has ended."""

    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self._send = send
        self._replies: deque[Reply] = deque(maxlen=_MAX_REPLIES)

    @property
    def latest(self) -> Reply | None:
        return self._replies[-1] if self._replies else None

    def add(self, reply_id: str, item_id: str | None) -> Reply:
        self._replies.append(Reply(reply_id, item_id))
        return self._replies[-1]

    def named(self, item_id: str | None) -> Reply | None:
        return next((r for r in reversed(self._replies) if item_id and r.item_id == item_id), None)

    def truncate(self, reply_id: str, heard_ms: int) -> None:
        """One that is sent during the response cuts the audio but leaves the text in context."""
        if reply := next((r for r in reversed(self._replies) if r.id == reply_id), None):
            reply.heard_ms = heard_ms
            if not reply.running:
                self._send_truncate(reply)

    def on_response_ended(self) -> list[Reply]:
        """Returns the replies of that response."""
        ended = [reply for reply in self._replies if reply.running]
        for reply in ended:
            reply.running = False
            self._send_truncate(reply)
        return ended

    def _send_truncate(self, reply: Reply) -> None:
        heard_ms, reply.heard_ms = reply.heard_ms, None
        if reply.item_id and heard_ms is not None and heard_ms < int(reply.length_ms):
            where = {"item_id": reply.item_id, "content_index": 0, "audio_end_ms": heard_ms}
            self._send({"type": "conversation.item.truncate", **where})
