"""What the command tells its user about a list."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from bridge.cli.lists.rows import Row
from bridge.config.tables import Outbound

_SHOWN_PROBLEMS = 20
_SHOWN_ROWS = 10  # of each problem
_LOG_EVERY_S = 10
_HOURS_SAMPLES = 500


def tell(text: str) -> None:
    print(text, file=sys.stderr)


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(value: object) -> str:
    """On one line, and with no control character for the terminal to obey."""
    return json.dumps(value, ensure_ascii=False)


def later_time(due_at: str | None) -> str | None:
    """That moment by the local clock, if it is still to come."""
    if due_at and ((due := datetime.fromisoformat(due_at)) - datetime.now(UTC)).total_seconds() > 1:
        return due.astimezone().strftime("%Y-%m-%d %H:%M %Z")
    return None


def accented_cells(rows: list[list[str]]) -> str:
    """Cells that would show a wrong guess at the encoding, each with a letter of its own."""
    seen: set[str] = set()
    examples = []
    for number, row in enumerate(rows, 1):
        for cell in row:
            if not cell.isascii() and (new := {c for c in cell if not c.isascii()} - seen):
                seen |= new
                examples.append(f"row {number} has {quoted(cell[:40])}")
    return ", ".join(examples[:_SHOWN_ROWS])


def problems(rows: list[Row], phone_column: int) -> Iterator[str]:
    """Each problem once, with the first rows that have it."""
    by_problem: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_problem[row.problem].append(row)
    for problem, faulty in list(by_problem.items())[:_SHOWN_PROBLEMS]:
        shown = faulty[:_SHOWN_ROWS]
        places = ", ".join(f"row {r.number} ({quoted(r.cells[phone_column][:40])})" for r in shown)
        more = f" and {len(faulty) - len(shown):,} more" if len(faulty) > len(shown) else ""
        yield f"  {places}{more}: {problem}"
    if len(by_problem) > _SHOWN_PROBLEMS:
        yield "  and others; --dry-run lists every row"


def plan(row: Row) -> str:
    """What a run would do with a row."""
    if row.problem:
        return f"row {row.number}: faulty: {row.problem}"
    if row.same_as:
        action = f"the same as row {row.same_as.number}"
    elif row.receipt["repeated"]:
        action = "queued before"
    elif row.receipt["do_not_call"]:
        action = "on the do-not-call list"
    else:
        action = f"ring from {at}" if (at := later_time(row.receipt["due_at"])) else "ring now"
    return f"row {row.number}: {row.dial['to']} {action} {quoted(row.dial['params'])}"


def summary(rows: list[Row]) -> str:
    new = [row.receipt for row in rows if row.receipt and not row.receipt["repeated"]]
    due = [receipt["due_at"] for receipt in new if not receipt["do_not_call"]]
    others = {
        "queued before": sum(bool(row.receipt.get("repeated")) for row in rows),
        "on the do-not-call list": len(new) - len(due),
        "the same as an earlier row": sum(bool(row.same_as) for row in rows),
        "faulty": sum(bool(row.problem) for row in rows),
    }
    start = f" from {at}" if (at := later_time(min(due, default=None))) else ""
    rest = "".join(f", {count:,} {kind}" for kind, count in others.items() if count)
    return f"{count_of(len(rows), 'row')}: {len(due):,} to ring{start}{rest}."


def expiry_warning(rows: list[Row], outbound: Outbound) -> str | None:
    """Whether the pace and the hours leave time for every new dial. An estimate."""
    due = [r.receipt["due_at"] for r in rows if r.receipt["due_at"] and "expires_at" not in r.dial]
    if not due:
        return None
    first, last = (datetime.fromisoformat(at).timestamp() for at in (min(due), max(due)))
    step_s = (last - first + outbound.expire_after_s) / _HOURS_SAMPLES
    moments_us = (int((first + step * step_s) * 1e6) for step in range(_HOURS_SAMPLES))
    zone = rows[0].dial.get("time_zone", "")
    open_s = step_s * sum(outbound.opening_us(at, zone) == at for at in moments_us)
    if len(due) <= (room := int(open_s * outbound.calls_per_s)):
        return None
    return (
        f"Only about {room:,} can be rung before they expire, at outbound.calls_per_s within the "
        "hours. For more time, give --expires-at or raise outbound.expire_after_s."
    )


def counts_text(counts: dict[str, Any]) -> str:
    total = counts["queued"] + counts["calling"] + counts["done"]
    text = f"{counts['done']:,} of {total:,} done"
    text += f", {counts['calling']:,} in a call" if counts["calling"] else ""
    return text


def endings_text(counts: dict[str, Any]) -> str:
    endings = sorted(counts["end_reasons"].items(), key=lambda ending: -ending[1])
    return ", ".join(f"{count:,} {reason}" for reason, count in endings)


class ProgressLine:
    """One line that is rewritten on a terminal. A log gets a line now and then."""

    def __init__(self) -> None:
        self._text, self._next_at = "", 0.0

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif text != self._text and time.monotonic() >= self._next_at:
            self._text, self._next_at = text, time.monotonic() + _LOG_EVERY_S
            tell(text)

    def clear(self) -> None:
        if sys.stderr.isatty():
            self.show("")
