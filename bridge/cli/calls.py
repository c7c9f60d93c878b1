"""Reads the database itself, so it needs no running bridge."""

import contextlib
import sys
from argparse import Namespace
from datetime import datetime

import msgspec
from pydantic import ValidationError

from bridge.cli import CommandError
from bridge.cli.common import config_or_builtin
from bridge.config.mistakes import explain
from bridge.records import deleting, reading, stats, writing
from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.export import export, line_text
from bridge.records.schema import Row
from bridge.records.selection import Selection

_FILTERS = Selection.model_fields.keys() - {"before"}
_FIGURES = "calls", "replies", "p50_ms", "p95_ms", "barge_ins", "false_pauses", "cost_usd"
_SUMMARY_CHARS = 80  # in a list


async def run(options: Namespace) -> None:
    config = config_or_builtin(options)
    database = Database(config.records, config.server.data_dir)
    given = {key: value for key in _FILTERS if (value := getattr(options, key)) is not None}
    try:
        wanted = Selection.model_validate(given)
        if database.sqlite and not database.sqlite.file.exists():
            raise CommandError(f"There are no records yet: {database.sqlite.file} does not exist.")
        with contextlib.suppress(StoreError):  # a user who may only read can still do that
            has_hook = config.hooks.call_end is not None
            await writing.close_abandoned(database, None, with_hook=has_hook)
        await _act(options, database, wanted)
    except ValidationError as error:
        raise CommandError("\n".join(map(_with_flag, explain(error)))) from None
    except StoreError as error:
        raise CommandError(f"The records are out of reach: {error.detail}") from None
    except PermissionError as error:
        raise CommandError(f"{error.filename}: only the bridge's own user may read it") from None
    finally:
        await database.close()


def _with_flag(mistake: str) -> str:
    """Name the option as it was typed, in place of the API's parameter."""
    key, _, problem = mistake.partition(": ")
    return f"--{'search' if key == 'q' else key.replace('_', '-')}: {problem}"


async def _act(options: Namespace, database: Database, wanted: Selection) -> None:
    form = options.format or ("csv" if options.action == "export" else "text")
    if options.action == "delete":
        await _delete(database, options.id, wanted)
    elif options.action == "show":
        await _show(database, options.id, form)
    elif options.id:
        raise CommandError(f"`calls {options.action}` takes no id; try `calls show {options.id}`.")
    elif options.action == "stats":
        await _print_stats(database, wanted, form)
    elif form == "text":
        _print_list(await reading.page(database, wanted))
    else:
        if options.action == "list":
            wanted = wanted.model_copy(update={"limit": wanted.limit})  # an export obeys it if set
        async for chunk in export(database, wanted, form):
            sys.stdout.buffer.write(chunk)


async def _delete(database: Database, call_id: str | None, wanted: Selection) -> None:
    if call_id and not wanted.model_fields_set:
        result = await deleting.delete_call(database, call_id)
    elif not call_id and wanted.number and wanted.model_fields_set == {"number"}:
        result = await deleting.delete_party(database, wanted.number)
    else:
        raise CommandError("`calls delete` takes a call's id or --number, and no other filter.")
    print(f"Calls deleted: {result.deleted}")
    if result.still_live:
        raise CommandError(f"Still live, and so not deleted: {result.still_live}")
    if not result.deleted:
        raise CommandError("There is no such call.")


async def _show(database: Database, call_id: str | None, form: str) -> None:
    if not call_id or form == "csv":
        raise CommandError("`calls show` takes a call's id, and gives text or jsonl.")
    if (call := await reading.one(database, call_id)) is None:
        raise CommandError("There is no such call.")
    if form == "jsonl":
        sys.stdout.buffer.write(msgspec.json.encode(call) + b"\n")
        return
    moments = [
        (line["starts_s"], line["speaker"], line_text(line)) for line in call.pop("transcript")
    ]
    moments += [
        (event.pop("at_s"), f"({event.pop('type')})", _pairs(event)) for event in call.pop("events")
    ]
    call["usage"] = _pairs({kind: count for kind, count in call["usage"].items() if count})
    call["outcome"] = _pairs(call["outcome"] or {})
    agents = call.pop("agents")  # `agent` says it all, unless there was a hand-over
    call["agents"] = ", ".join(agents) if len(agents) > 1 else ""
    for key, value in call.items():
        if value not in (None, "", [], {}):
            _print(f"{key:16}{value}")
    print()
    for at_s, who, what in sorted(moments, key=lambda moment: moment[0]):
        _print(f"{at_s:7.1f} s  {who:14} {what}")


def _pairs(fields: Row) -> str:
    known = {key: value for key, value in fields.items() if value not in (None, "")}
    return " ".join(f"{key}={msgspec.json.encode(value).decode()}" for key, value in known.items())


def _print_list(page: Row) -> None:
    rows: list[tuple[str, ...]] = [
        ("ID", "STARTED (UTC)", "FROM", "TO", "AGENT", "LENGTH", "COST", "OUTCOME")
    ]
    rows += [
        (
            call["id"],
            call["started_at"][:19].replace("T", " "),
            call["from"][:40],
            call["to"][:40],
            call["agent"],
            "{}:{:02}".format(*divmod(round(call["duration_s"]), 60)),
            "" if call["cost_usd"] is None else f"${call['cost_usd']:.4f}",
            call["end_reason"] or call["state"],
        )
        for call in page["calls"]
    ]
    if any(summaries := [call["summary"] or "" for call in page["calls"]]):
        cells = ["SUMMARY", *(_shortened(summary) for summary in summaries)]
        rows = [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    if any(matches := [call.get("match") for call in page["calls"]]):
        cells = ["MATCH", *("{before}{text}{after}".format_map(x) if x else "" for x in matches)]
        rows = [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    _print_table(rows)
    if page["next"]:
        advice = "use --until, --limit or `calls export`"
        print(f"There are older calls, {page['total']:,} in all: {advice}.", file=sys.stderr)
    _mention_pending(page)


async def _print_stats(database: Database, wanted: Selection, form: str) -> None:
    if form == "csv":
        raise CommandError("`calls stats` gives text or jsonl.")
    totals = await database.search(stats.totals, wanted)
    _mention_pending(totals)
    if form == "jsonl":
        sys.stdout.buffer.write(msgspec.json.encode(totals) + b"\n")
        return
    figures = (*_FIGURES, "live", "duration_s", "messages", "refusals_dropped")
    _print_table([(key, _figure(totals[key])) for key in figures])
    counts = {key: totals[key] for key in ("end_reasons", "refusals", "failed_tools")}
    counts |= {f"outcome {field}": values for field, values in totals["outcomes"].items()}
    for title, each in counts.items():
        if each:
            print()
            _print_table([(title, "calls"), *((f"  {k}", str(x)) for k, x in each.items())])
    zone = wanted.time_zone
    periods = [
        (f"{datetime.fromisoformat(each['since']).astimezone(zone):%Y-%m-%d %H:%M}", each)
        for each in totals["periods"]
    ]
    groups = {"agent": totals["agents"].items(), f"{totals['bucket']} ({zone})": periods}
    for title, group in groups.items():
        if rows := [
            (name, *(_figure(x[key]) for key in _FIGURES)) for name, x in group if x["calls"]
        ]:
            print()
            _print_table([(title, *_FIGURES), *rows])


def _figure(value: float | None) -> str:
    return "-" if value is None else str(round(value, 4))


def _mention_pending(answer: Row) -> None:
    if count := answer["pending"]:
        print(f"Incomplete: a running bridge has yet to index {count:,} calls.", file=sys.stderr)


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _print("  ".join(map(str.ljust, row, widths, strict=False)))


def _shortened(text: str) -> str:
    return text if len(text) <= _SUMMARY_CHARS else f"{text[: _SUMMARY_CHARS - 1]}…"


def _print(line: str) -> None:
    """A caller's words must not be able to steer the terminal."""
    print("".join(sign if sign.isprintable() else " " for sign in line).rstrip())
