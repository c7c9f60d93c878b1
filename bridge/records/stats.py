"""Totals of the wanted calls: in all, by period and by agent."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched, pairwise

import numpy as np
import sqlalchemy as sa

from bridge.records import blocks, periods, refusals
from bridge.records.figures import FAILED_TOOLS, Array, Block
from bridge.records.finding import Finder
from bridge.records.schema import Row, now_us, timestamp
from bridge.records.selection import Selection

MAX_OUTCOME_VALUES = 50  # a field with more is free text
_PERCENTILES = {"p50_ms": 50, "p95_ms": 95}
_ADDED_UP = "duration_cs", "replies", "barge_ins", "false_pauses", "messages"
_END_REASONS, _REFUSALS = ":end_reasons", ":refusals"


@dataclass
class _Cell:
    """One agent's calls in one period."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by field and value
    delays_ms: list[Array] = field(default_factory=list)


def totals(db: sa.Connection, wanted: Selection) -> Row:
    finder = Finder(db, wanted, blocks.PARTS)
    bucket, edges_us = _periods(wanted, finder.span_us)
    tally = _Tally(edges_us)
    for block, mask in finder:
        if mask.any():
            tally.add(block, mask)
    by_agent, by_period = defaultdict[str, list[_Cell]](list), defaultdict[int, list[_Cell]](list)
    for (agent, period), cell in tally.cells.items():
        by_agent[agent].append(cell)
        by_period[period].append(cell)
    return tally.figures(tally.cells.values()) | {
        "bucket": bucket,
        "periods": [
            {"since": timestamp(since_us), "until": timestamp(until_us)}
            | tally.figures(by_period[period])
            for period, (since_us, until_us) in enumerate(pairwise(edges_us))
        ],
        "agents": {agent: tally.figures(cells) for agent, cells in sorted(by_agent.items())},
        "refusals_dropped": refusals.count_dropped(db, wanted.period_us),
        "pending": finder.pending,
    }


def _periods(wanted: Selection, span_us: tuple[int, int] | None) -> tuple[str, list[int]]:
    """From `since` or the first call to `until` or now, and cut to fit those two."""
    asked, now = wanted.period_us, now_us()
    first_us, last_us = span_us or (now, now)
    span = range(asked.start if wanted.since else first_us, min(asked.stop, max(now, last_us) + 1))
    if not span:
        return "day", []
    bucket, edges_us = periods.divide(span, wanted.time_zone)
    return bucket, [min(max(edge_us, asked.start), asked.stop) for edge_us in edges_us]


class _Tally:
    def __init__(self, edges_us: list[int]) -> None:
        self.cells: defaultdict[tuple[str, int], _Cell] = defaultdict(_Cell)
        self._inner_edges_us = np.array(edges_us[1:-1], np.int64)
        self._values: defaultdict[str, set[str]] = defaultdict(set)  # by field

    def add(self, block: Block, mask: Array) -> None:
        heads, sums, delays_ms = block.heads, block.sums, block.delays_ms
        agents, agent_codes = block.agent_codes()
        in_periods = self._inner_edges_us.searchsorted(heads["started_us"], "right")
        # A run is the calls of one cell, which a block keeps side by side.
        places = agent_codes * (len(self._inner_edges_us) + 1) + in_periods
        starts = np.flatnonzero(np.append(True, places[1:] != places[:-1]))
        runs = np.arange(len(starts)).repeat(np.append(starts[1:], len(places)) - starts)
        is_priced = mask & ~np.isnan(sums["cost_usd"])
        columns = {name: sums[name] * mask for name in _ADDED_UP}
        columns |= {"calls": mask, "priced": is_priced}
        added = {
            name: np.add.reduceat(x, starts, dtype=int).tolist() for name, x in columns.items()
        }
        added["cost_usd"] = np.add.reduceat(
            np.where(is_priced, sums["cost_usd"], 0), starts
        ).tolist()
        if not mask.all():
            delays_ms = delays_ms[np.repeat(mask, sums["replies"])]
        cells, replies_before = {}, 0
        for run, (code, period) in enumerate(
            zip(agent_codes[starts].tolist(), in_periods[starts].tolist(), strict=True)
        ):
            if added["calls"][run]:
                cells[run] = cell = self.cells[agents[code], period]
                for name, values in added.items():
                    cell.sums[name] += values[run]
                cell.delays_ms.append(delays_ms[replies_before:][: added["replies"][run]])
                replies_before += added["replies"][run]
        for run, code, count in _count_pairs(runs[mask], heads["kind"][mask]):
            kind = block.kinds[code]
            cells[run].counts[_END_REASONS, kind.end_reason] += count
            if kind.refusal:
                cells[run].counts[_REFUSALS, kind.refusal] += count
        for name, (values, rows, codes) in block.labels.items():
            if not self._is_free_text(name):
                is_wanted = mask[rows]
                for run, code, count in _count_pairs(runs[rows[is_wanted]], codes[is_wanted]):
                    cells[run].counts[name, values[code]] += count
                    self._values[name].add(values[code])

    def figures(self, cells: Iterable[_Cell]) -> Row:
        all_in_one = _Cell()
        sums, counts = all_in_one.sums, all_in_one.counts
        for cell in cells:
            for name, value in cell.sums.items():
                sums[name] += value
            counts.update(cell.counts)
            all_in_one.delays_ms += cell.delays_ms
        live = counts.pop((_END_REASONS, None), 0)
        by_field: dict[str, Row] = {}
        for (name, label), count in sorted(counts.items(), key=lambda x: (-x[1], x[0])):
            if not self._is_free_text(name):
                by_field.setdefault(name, {})[str(label)] = count
        return {
            "calls": sums["calls"],
            "live": live,
            "duration_s": sums["duration_cs"] / 100,
            "end_reasons": by_field.pop(_END_REASONS, {}),
            "refusals": by_field.pop(_REFUSALS, {}),
            "replies": sums["replies"],
            **_percentiles(all_in_one.delays_ms),
            **{name: sums[name] for name in ("barge_ins", "false_pauses", "messages")},
            "cost_usd": round(sums["cost_usd"], 6) if sums["priced"] else None,
            "failed_tools": by_field.pop(FAILED_TOOLS, {}),
            "outcomes": dict(sorted(by_field.items())),
        }

    def _is_free_text(self, name: str) -> bool:
        return name != FAILED_TOOLS and len(self._values[name]) > MAX_OUTCOME_VALUES


def _count_pairs(runs: Array, codes: Array) -> Iterator[tuple[int, int, int]]:
    width = int(codes.max(initial=0)) + 1
    counts = np.bincount(runs * width + codes)
    pairs = np.flatnonzero(counts)
    return zip(*(x.tolist() for x in (*np.divmod(pairs, width), counts[pairs])), strict=True)


def _percentiles(delays_ms: list[Array]) -> Row:
    """By nearest rank, so each is the delay of a real reply."""
    histogram = np.zeros(1, int)
    for some in batched(delays_ms, 16, strict=False):
        longer = np.bincount(np.concatenate(some), minlength=len(histogram))
        longer[: len(histogram)] += histogram
        histogram = longer
    ranks = histogram.cumsum()
    return {
        name: int(ranks.searchsorted(-(-ranks[-1] * percent // 100))) if ranks[-1] else None
        for name, percent in _PERCENTILES.items()
    }
