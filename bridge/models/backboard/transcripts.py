"""Backboard's transcripts. An item's text can come before, during or after its audio."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from bridge.legs.model import ModelEvent, Transcribed
from bridge.models.base.session import MAX_TEXT_CHARS, new_id

_MAX_ITEMS = 32


@dataclass
class _Item:
    item_id: str
    owner_id: str  # of the turn or the reply; empty while that reply has yet to begin
    text: str = ""
    final: bool = False
    reported: bool = True


class Transcripts:
    """Joins each item's pieces of text, and reports them under the turn or reply that they fit."""

    def __init__(self, emit: Callable[[ModelEvent], None]) -> None:
        self._emit = emit
        self._caller_items: deque[_Item] = deque(maxlen=_MAX_ITEMS)
        self._agent_items: deque[_Item] = deque(maxlen=_MAX_ITEMS)
        self._prompts: deque[str] = deque(maxlen=8)
        self._reply_id = ""  # the latest
        self._replying = False

    def on_prompt(self, text: str) -> None:
        """It may come back as a transcript, but the caller did not say it."""
        self._prompts.append(text)

    def on_caller_text(self, item_id: str, text: str, *, final: bool) -> None:
        if text in self._prompts:
            return
        item = _find(self._caller_items, item_id)
        if item is None:
            self._caller_items.append(item := _Item(item_id, item_id or new_id()))
        _update(item, text, final)
        self._emit(Transcribed("caller", item.owner_id, item.text, item.final))

    def is_of_another_reply(self, item_id: str) -> bool:
        """Whether it is a new item, although the latest reply has a named one already."""
        named = any(each.item_id and each.owner_id == self._reply_id for each in self._agent_items)
        return bool(item_id) and named and _find(self._agent_items, item_id) is None

    def on_agent_text(self, item_id: str, text: str, *, final: bool, reply_due: bool) -> None:
        item = _find(self._agent_items, item_id)
        if item is None:
            has_text = any(each.owner_id == self._reply_id for each in self._agent_items)
            is_early = not self._replying and (has_text or reply_due)
            self._agent_items.append(item := _Item(item_id, "" if is_early else self._reply_id))
        _update(item, text, final)
        if final or not self._replying:
            self._flush()

    def on_reply_begun(self, reply_id: str, item_id: str) -> None:
        self._flush()
        self._reply_id, self._replying = reply_id, True
        for item in self._agent_items:
            if not item.owner_id or (item_id and item.item_id == item_id):
                item.owner_id = reply_id
            elif not item.item_id:
                item.final = True  # later text without an id is the new reply's
        if item_id and _find(self._agent_items, item_id) is None:
            self._agent_items.append(_Item(item_id, reply_id))

    def on_response_ended(self) -> None:
        self._replying = False
        self._flush()

    def _flush(self) -> None:
        for reply_id in {item.owner_id for item in self._agent_items if not item.reported} - {""}:
            items = [item for item in self._agent_items if item.owner_id == reply_id]
            for item in items:
                item.reported = True
            self._emit(Transcribed("agent", reply_id, " ".join(i.text for i in items if i.text)))


def _find(items: deque[_Item], item_id: str) -> _Item | None:
    same = (item for item in reversed(items) if item.item_id == item_id)
    return next((item for item in same if item_id or not item.final), None)


def _update(item: _Item, text: str, final: bool) -> None:
    if final or not item.final:
        item.text = ((text or item.text) if final else item.text + text)[:MAX_TEXT_CHARS]
        item.final, item.reported = final, False
