"""The figures of a few thousand calls as arrays, which add up far faster than rows do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from bridge.records.stored_calls import Kind, StoredCall
from bridge.records.worker import throttled

Array = NDArray[Any]

# These are stored, so a change takes a migration that rebuilds the blocks.
SHORT = np.dtype("<u2")
HEAD = np.dtype([("serial", "<i8"), ("started_us", "<i8"), ("kind", SHORT)])
_COUNTS = "replies", "slowest_ms", "barge_ins", "false_pauses", "messages"
SUMS = np.dtype([("cost_usd", "<f8"), ("duration_cs", "<u4"), *((x, SHORT) for x in _COUNTS)])

FAILED_TOOLS = ":failed_tools"  # the other labels are named after the fields of an outcome
_MAX_SHORT = 65_535
_MAX_FIELDS, _MAX_VALUES = 50, 10  # of one call; and of one field in it
_MAX_LABEL_CHARS = 64


class Labels(NamedTuple):
    """The call at `rows[n]` has the value `values[codes[n]]`. A call may have several, or none."""

    values: list[str]
    rows: Array
    codes: Array


@dataclass
class Block:
    """One entry in `heads` and `sums` for each call, ordered by agent and then by time.

    So the calls of one agent in one period are side by side, and so are their `delays_ms`.
    """

    kinds: list[Kind]
    heads: Array
    sums: Array  # `cost_usd` is NaN where it is unknown
    delays_ms: Array  # of each call's replies in turn
    labels: dict[str, Labels]

    @classmethod
    def of(cls, found: Sequence[StoredCall]) -> Self:
        kinds: dict[Kind, int] = {}
        heads, sums, all_delays_ms = [], [], []
        labelled: dict[str, list[tuple[int, str]]] = {}
        for row, call in enumerate(throttled(found)):
            summary, events = call.summary, call.events
            delays_ms = [_short(event.delay_ms) for event in events if event.type == "reply"]
            all_delays_ms += delays_ms
            heads.append((call.serial, call.started_us, kinds.setdefault(call.kind, len(kinds))))
            sums.append(
                (
                    np.nan if summary.cost_usd is None else summary.cost_usd,
                    min(max(round(summary.duration_s * 100), 0), 2**32 - 1),
                    len(delays_ms),
                    max(delays_ms, default=0),
                    _short(summary.barge_ins),
                    sum(event.type == "false_pause" for event in events),
                    bool(summary.messages),
                )
            )
            for field, value in _labels_of(call):
                labelled.setdefault(field, []).append((row, value))
        labels = {}
        for field, pairs in labelled.items():
            values, codes = coded([value for _, value in pairs])
            labels[field] = Labels(values, np.array([row for row, _ in pairs], SHORT), codes)
        arrays = np.array(heads, HEAD), np.array(sums, SUMS), np.array(all_delays_ms, SHORT)
        return cls(list(kinds), *arrays, labels).only(np.ones(len(found), bool))

    def agent_codes(self) -> tuple[list[str], Array]:
        """The agents, and which of them each call had."""
        agents = sorted({kind.agent for kind in self.kinds})
        by_kind = np.array([agents.index(kind.agent) for kind in self.kinds], int)
        return agents, by_kind[self.heads["kind"]]

    def only(self, mask: Array) -> Self:
        """Those calls, in order, with no trace of the others."""
        order = np.lexsort((self.heads["started_us"], self.agent_codes()[1]))
        order = order[mask[order]]
        heads, sums = self.heads[order], self.sums[order]
        kinds, heads["kind"] = _used(self.kinds, heads["kind"])
        old_ends, counts = self.sums["replies"].cumsum(dtype=int), sums["replies"].astype(int)
        shifts = np.repeat(old_ends[order] - counts.cumsum(), counts)
        delays_ms = self.delays_ms[np.arange(len(shifts)) + shifts]
        new_rows = np.zeros(len(mask), SHORT)
        new_rows[order] = np.arange(len(order))
        labels = {}
        for field, (values, rows, codes) in self.labels.items():
            if (is_kept := mask[rows]).any():
                values, codes = _used(values, codes[is_kept])
                labels[field] = Labels(values, new_rows[rows[is_kept]], codes)
        return type(self)(kinds, heads, sums, delays_ms, labels)

    def followed_by(self, other: Self) -> Self:
        """Out of order, until `only`."""
        heads = np.concatenate([self.heads, other.heads])
        kinds, heads["kind"] = _merged(
            self.kinds, self.heads["kind"], other.kinds, other.heads["kind"]
        )
        labels = dict(self.labels)
        for field, theirs in other.labels.items():
            ours = labels.get(field, Labels([], np.empty(0, SHORT), np.empty(0, SHORT)))
            values, codes = _merged(ours.values, ours.codes, theirs.values, theirs.codes)
            rows = np.concatenate([ours.rows, theirs.rows + len(self.heads)])
            labels[field] = Labels(values, rows, codes)
        sums = np.concatenate([self.sums, other.sums])
        delays_ms = np.concatenate([self.delays_ms, other.delays_ms])
        return type(self)(kinds, heads, sums, delays_ms, labels)

    def having(self, field: str, value: str | None = None) -> Array:
        """A mask of the calls with that value, or with any."""
        mask = np.zeros(len(self.heads), bool)
        if labels := self.labels.get(field):
            if value is None:
                mask[labels.rows] = True
            elif value in labels.values:
                mask[labels.rows[labels.codes == labels.values.index(value)]] = True
        return mask


def _short(count: float) -> int:
    return min(max(round(count), 0), _MAX_SHORT)


def _labels_of(call: StoredCall) -> Iterator[tuple[str, str]]:
    tools = (x for x in call.events if x.type == "tool" and x.outcome in ("error", "timeout"))
    fields = {FAILED_TOOLS: [tool.name[:_MAX_LABEL_CHARS] for tool in tools]}
    if call.review.outcome:
        fields = dict(islice(_flattened(call.review.outcome), _MAX_FIELDS)) | fields
    for field, values in fields.items():
        for value in islice(dict.fromkeys(values), _MAX_VALUES):
            if 0 < len(value) <= _MAX_LABEL_CHARS:
                yield field, value


def _flattened(outcome: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each field's values as text. In a filter, a colon ends the field's name."""
    for key, value in outcome.items():
        field = prefix + key.replace(":", "_")
        if isinstance(value, dict):
            yield from _flattened(value, f"{field}.")
        else:
            values = value if isinstance(value, list) else [value]
            plain = (x for x in values if isinstance(x, str | int | float))
            yield (
                field,
                [x if isinstance(x, str) else msgspec.json.encode(x).decode() for x in plain],
            )


def coded[T](each: list[T]) -> tuple[list[T], Array]:
    codes: dict[T, int] = {}
    in_turn = np.array([codes.setdefault(value, len(codes)) for value in each], SHORT)
    return list(codes), in_turn


def _used[T](values: list[T], codes: Array) -> tuple[list[T], Array]:
    used, codes = np.unique(codes, return_inverse=True)
    return [values[code] for code in used.tolist()], codes.astype(SHORT)


def _merged[T](
    values: list[T], codes: Array, more_values: list[T], more_codes: Array
) -> tuple[list[T], Array]:
    merged, new_codes = coded(values + more_values)
    return merged, np.concatenate([codes, new_codes[len(values) :][more_codes]])
