"""Finds the calls that a selection wants. Lists, exports and totals all begin here."""

from collections.abc import Iterator, Set
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import sqlalchemy as sa

from bridge.records import blocks, indexing, stored_calls, word_index
from bridge.records.figures import FAILED_TOOLS, Array, Block
from bridge.records.indexing import unindexed
from bridge.records.schema import calls, party_of
from bridge.records.search import Query
from bridge.records.selection import Selection
from bridge.records.stored_calls import Kind, StoredCall
from bridge.records.word_index import Serials
from bridge.records.worker import throttled

MAX_READ_WHOLE = 1000  # calls that are live or not yet indexed
_MAX_QUEUED = 20_000

_STATES = {"live": ("ringing", "live"), "past": ("ended", "interrupted")}
_IS_OPEN = calls.c.open_until_us > 0
_NEWEST_QUEUED = sa.select(unindexed.c.serial).order_by(unindexed.c.serial.desc())
_COUNT_QUEUED = sa.select(sa.func.count()).select_from(unindexed)


class Finder:
    """Gives the wanted calls as blocks with masks, each call once.

    Closed calls come from the stored blocks. Those that are open or wait to be indexed are fresh:
    they come from their rows, and hide what a block has of them. `pending` counts the calls
    whose words or events were needed, and could not be read yet.
    """

    def __init__(self, db: sa.Connection, wanted: Selection, parts: Set[str] = frozenset()) -> None:
        self._db, self._wanted = db, wanted
        self._parts = parts | _parts_for(wanted)
        self._query = Query(wanted.q) if wanted.q.strip() else None
        self._fresh: list[StoredCall] = []
        self._required: list[Serials] = []  # each is sorted
        # A call goes from open to queued to a block. Reading in that order misses none.
        self.pending = self._read_fresh()
        period = wanted.period_us
        self._extents = [
            extent
            for extent in ([] if wanted.state == "live" else blocks.extents(db))
            if extent.first_us < period.stop and extent.last_us >= period.start
        ]
        if wanted.number:
            is_party = calls.c.party == party_of(wanted.number)
            self._required.append(np.sort(word_index.serials_where(db, calls.c.serial, is_party)))
        if self._query:
            self._required.append(self._search(self._query))

    @property
    def span_us(self) -> tuple[int, int] | None:
        """No wanted call began outside it."""
        times_us = [call.started_us for call in self._fresh]
        times_us += [us for extent in self._extents for us in (extent.first_us, extent.last_us)]
        return (min(times_us), max(times_us)) if times_us else None

    def __iter__(self) -> Iterator[tuple[Block, Array]]:
        for some in batched(self._fresh, blocks.CALLS_IN_A_BLOCK, strict=False):
            block = Block.of(some)
            yield block, self._mask(block)
        extents = [
            extent
            for extent in self._extents
            if all(len(_within(x, extent.first_serial, extent.last_serial)) for x in self._required)
        ]
        for block in blocks.read(self._db, extents, self._parts):
            yield block, self._mask(block) & ~_is_in(block.heads["serial"], self._hidden)

    def _read_fresh(self) -> int:
        db, wanted = self._db, self._wanted
        needs_entries = bool(self._query or self._parts)
        fresh = {call.serial: call for call in stored_calls.read(db, _IS_OPEN)}
        queued_count = 0 if wanted.state == "live" else db.scalar(_COUNT_QUEUED) or 0
        queue = _NEWEST_QUEUED.limit(_MAX_QUEUED)
        if queued_count > MAX_READ_WHOLE:
            queue = queue.where(unindexed.c.mark != indexing.OUTLINED)
        queued = db.scalars(queue).all() if queued_count else []
        if queued:
            fresh |= {x.serial: x for x in stored_calls.read(db, calls.c.serial.in_(queued))}
        self._hidden = np.array(sorted({*fresh, *queued}), np.int64)
        period = wanted.period_us
        self._fresh = [
            call
            for _, call in sorted(fresh.items(), reverse=True)
            if call.started_us in period and _is_wanted(call.kind, wanted)
        ]
        if not needs_entries:
            return queued_count - len(queued) if len(queued) == _MAX_QUEUED else 0
        stored_calls.read_entries(db, self._fresh[:MAX_READ_WHOLE], with_lines=bool(self._query))
        return max(queued_count - len(queued), 0) + len(self._fresh[MAX_READ_WHOLE:])

    def _search(self, query: Query) -> Serials:
        found, read_whole = np.empty(0, np.int64), self._fresh[:MAX_READ_WHOLE]
        if self._extents:
            among = range(self._extents[0].first_serial, self._extents[-1].last_serial)
            found = word_index.matching(self._db, query, among)
            found = found[~np.isin(found, [call.serial for call in read_whole])]
        fresh = [call.serial for call in throttled(read_whole) if query.matches(call.words())]
        return np.sort(np.concatenate([found, np.array(fresh, np.int64)]))

    def _mask(self, block: Block) -> Array:
        wanted, heads, sums = self._wanted, block.heads, block.sums
        mask: Array = np.array([_is_wanted(kind, wanted) for kind in block.kinds])[heads["kind"]]
        period = wanted.period_us
        mask &= (heads["started_us"] >= period.start) & (heads["started_us"] < period.stop)
        for serials in self._required:
            mask &= _is_in(heads["serial"], serials)
        if wanted.failed_tool or wanted.having == "failed_tools":
            mask &= block.having(FAILED_TOOLS, wanted.failed_tool)
        if wanted.outcome:
            mask &= block.having(*wanted.outcome.split(":", 1))
        if wanted.having and wanted.having != "failed_tools":
            mask &= sums["cost_usd" if wanted.having == "cost" else wanted.having] > 0
        if wanted.min_delay_ms is not None:
            mask &= (sums["slowest_ms"] >= wanted.min_delay_ms) & (sums["replies"] > 0)
        if wanted.min_cost_usd is not None:
            mask &= sums["cost_usd"] >= wanted.min_cost_usd
        return mask


def _parts_for(wanted: Selection) -> set[str]:
    filters = {
        "sums": (wanted.having, wanted.min_delay_ms, wanted.min_cost_usd),
        "labels": (wanted.having, wanted.failed_tool, wanted.outcome),
    }
    return {part for part, values in filters.items() if any(x is not None for x in values)}


def _is_wanted(kind: Kind, wanted: Selection) -> bool:
    return (
        (wanted.state is None or kind.state in _STATES.get(wanted.state, (wanted.state,)))
        and wanted.agent in (None, kind.agent)
        and wanted.end_reason in (None, kind.end_reason)
        and wanted.refusal in (None, kind.refusal)
    )


def _within(ordered: Serials, first: int, last: int) -> Serials:
    return ordered[ordered.searchsorted(first) : ordered.searchsorted(last, "right")]


def _is_in(serials: Serials, ordered: Serials) -> Array:
    return np.isin(serials, _within(ordered, int(serials.min()), int(serials.max())))


class Matches(NamedTuple):
    """Calls by their start and serial, which together are their order and a page's cursor."""

    started_us: Array
    serials: Array

    @classmethod
    def of(cls, finder: Finder) -> Self:
        times_us, serials = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for block, mask in finder:
            times_us.append(block.heads["started_us"][mask])
            serials.append(block.heads["serial"][mask])
        return cls(np.concatenate(times_us), np.concatenate(serials))

    @property
    def size(self) -> int:
        return len(self.serials)

    def at(self, places: Array | slice) -> Self:
        return type(self)(self.started_us[places], self.serials[places])

    def cursor(self, place: int) -> str:
        return f"{self.started_us[place]}-{self.serials[place]}"

    def split(self, cursor: str | None) -> tuple[Self, Self]:
        """Those up to the cursor, and those that are older."""
        if cursor is None:
            return self.at(slice(0)), self
        us, serial = map(int, cursor.split("-"))
        is_older = (self.started_us < us) | ((self.started_us == us) & (self.serials < serial))
        return self.at(~is_older), self.at(is_older)

    def newest(self, count: int) -> Self:
        return self.at(_lowest(-self.started_us, -self.serials, count))

    def oldest(self, count: int) -> Self:
        return self.at(_lowest(self.started_us, self.serials, count))


def _lowest(keys: Array, tie_breakers: Array, count: int) -> Array:
    """Their places, in order. The others are not sorted."""
    if count < len(keys):
        places = np.flatnonzero(keys <= np.partition(keys, count)[count])
    else:
        places = np.arange(len(keys))
    return places[np.lexsort((tie_breakers[places], keys[places]))[:count]]
