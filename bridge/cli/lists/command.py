"""The course of a run: read, check every row, queue, follow, and write the results."""

import asyncio
from argparse import Namespace
from pathlib import Path
from typing import Any

import phonenumbers

from bridge.call.placeholders import placeholders
from bridge.cli import CommandError
from bridge.cli.api import Api, Unavailable
from bridge.cli.common import check_writable
from bridge.cli.lists import report
from bridge.cli.lists.cells import read_cells
from bridge.cli.lists.queue import QueuedList
from bridge.cli.lists.report import count_of, quoted, tell
from bridge.cli.lists.results import write_results
from bridge.cli.lists.rows import Row, assign_keys, param_columns, read_rows
from bridge.cli.lists.table import Table, find_table
from bridge.config import Config
from bridge.legs.numbers import region_of

_GOES_ON = (
    "What is queued goes on without this command. Run it again to carry on, "
    "or with --cancel to stop the calls."
)


async def run_list(
    api: Api, config: Config, options: Namespace, name: str, defaults: dict[str, Any]
) -> None:
    out = _results_path(options)
    table, rows = _read(config, options, defaults)
    assign_keys(rows, name, options.ring_duplicates)
    queue = QueuedList(api, name)
    try:
        distinct = [row for row in rows if not row.problem and not row.same_as]
        await queue.check(distinct, config.outbound.allow)
    finally:  # the file's own faults are worth telling even if the bridge is down
        if faulty := [row for row in rows if row.problem]:
            tell("\n".join(report.problems(faulty, table.phone_column)))
    if options.dry_run:
        print("\n".join(map(report.plan, rows)), flush=True)
    sound = [row for row in rows if row.receipt]
    if faulty and not (options.skip_faulty and sound):
        advice = " Correct the file, or give --skip-faulty." if sound else ""
        raise CommandError(f"Nothing was queued: {count_of(len(faulty), 'faulty row')}.{advice}")
    tell(f'List "{name}", {report.summary(rows)}')
    if warning := report.expiry_warning(sound, config.outbound):
        tell(warning)
    if strays := (await queue.dials(state="queued")).keys() - {r.receipt["id"] for r in sound}:
        tell(f"It also has {count_of(len(strays), 'call')} queued for rows not in this file.")
    if options.dry_run:
        tell("This was a dry run: nothing was queued.")
        return
    try:
        await queue.add([row for row in sound if not row.receipt["repeated"]])
        endings = await _follow(queue, out, table, rows)
    except CommandError, asyncio.CancelledError:
        tell(_GOES_ON)
        raise
    print(f"Done: {endings}. The results are in {out}.")


def _results_path(options: Namespace) -> Path:
    source: Path = options.list
    out: Path = options.out or source.parent / f"{source.stem}-results.csv"
    if out.exists() and out.samefile(source):
        raise CommandError("--out would overwrite the list; give another name.")
    check_writable(out)
    return out


def _read(config: Config, options: Namespace, defaults: dict[str, Any]) -> tuple[Table, list[Row]]:
    path, caller = options.list, options.caller or config.outbound.from_number
    region = options.region.upper() if options.region else region_of(caller)
    if options.region and region not in phonenumbers.SUPPORTED_REGIONS:
        raise CommandError("--region takes a country's two letters, such as US or GB")
    cells = read_cells(path, options.sheet, options.encoding)
    try:
        table = find_table(cells.rows, options.phone_column, region)
    except CommandError as error:
        raise CommandError(f"{path}: {error}") from None
    wanted = _params_in_use(config, options.agent or config.agent_for(caller or ""))
    params = param_columns(table, wanted)
    national = f"; national ones are read as {region}" if region else ""
    tell(f"{path}: the numbers are in {quoted(table.headings[table.phone_column])}{national}.")
    if encoding := cells.guessed_encoding:
        tell(f"It is not UTF-8, and was read as {encoding}: {report.accented_cells(cells.rows)}.")
        tell("If that is wrong, give --encoding, such as cp1252.")
    for missing in sorted(wanted - {*params.values(), *defaults["params"]}):
        tell(f"The agent uses {{{{params.{missing}}}}}, which no column gives.")
    return table, read_rows(table, params, region, defaults)


def _params_in_use(config: Config, agent_name: str | None) -> set[str]:
    if (agent := config.agents.get(agent_name or "")) is None:
        return set()
    used = placeholders(f"{agent.instructions} {agent.greeting.text} {agent.voicemail.text}")
    return {name.removeprefix("params.") for name in used if name.startswith("params.")}


async def _follow(queue: QueuedList, out: Path, table: Table, rows: list[Row]) -> str:
    """Returns how the calls ended."""
    line, endings = report.ProgressLine(), ""
    try:
        async for counts in queue.progress():
            if isinstance(counts, Unavailable):
                line.show(f"Waiting for the bridge: {counts}")
            else:
                line.show(report.counts_text(counts))
                endings = report.endings_text(counts)
        dials = await queue.reviewed_dials()
    except asyncio.CancelledError:
        line.clear()
        write_results(out, table.headings, rows, await queue.dials())
        tell(f"The results so far are in {out}.")
        raise
    finally:
        line.clear()
    write_results(out, table.headings, rows, dials)
    return endings
