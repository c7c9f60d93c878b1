"""What happens on this process's calls, as server-sent events for those who follow it live."""

import asyncio

import msgspec

from bridge.records import reading
from bridge.records.journal import Change

MAX_UNREAD_BYTES = 4 << 20


class Reader:
    """The events that one client has yet to take. Past their bound, it is cut off."""

    def __init__(self, call_id: str | None) -> None:
        self.call_id = call_id  # None for all calls
        self.is_cut_off = self.is_closed = False
        self._unread = bytearray()
        self._has_news = asyncio.Event()

    def add(self, events: bytes) -> None:
        self.is_cut_off |= len(self._unread) + len(events) > MAX_UNREAD_BYTES
        if not self.is_cut_off:
            self._unread += events
        self._has_news.set()

    async def take(self) -> bytes:
        await self._has_news.wait()
        self._has_news.clear()
        events, self._unread = self._unread, bytearray()
        return bytes(events)


class Feed:
    """Gives out the same rows as are stored, so it masks and withholds just what records do."""

    def __init__(self) -> None:
        self.readers: set[Reader] = set()

    def close(self) -> None:
        for reader in self.readers:
            reader.is_closed = True
            reader.add(b"")

    def publish(self, change: Change) -> None:
        call_id = change.call["id"]
        if readers := [each for each in self.readers if each.call_id in (None, call_id)]:
            events = _events_of(change)
            for reader in readers if events else ():
                reader.add(events)


def _events_of(change: Change) -> bytes:
    """A call's first event and its last are of the kind `call`."""
    events = [
        _event(
            row["kind"],
            {"call_id": row["call_id"], "number": row["number"]} | msgspec.json.decode(row["data"]),
        )
        for row in change.entries
    ]
    if change.begins_state:
        events.insert(0, _event("call", reading.overview(change.call)))
    if change.is_last:
        events.append(_event("call", reading.overview(change.call)))
    return b"".join(events)


def _event(kind: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode(data))
