"""`callbridge dial --list`: checking a list, queueing it, and writing its results."""

import csv
import signal
from datetime import date, timedelta

import xlsxwriter

from .bridge import OURS, Bridge
from .command import Command
from .compare import start
from .realtime import OpenAI
from .twilio import DIALLED

OUTBOUND = {"allow": ["+1"], "from": DIALLED}
OUTBOUND |= {"hours": {"mon-sun": "09:00-17:00"}, "time_zone": "America/New_York"}


def write_list(path, count):
    rows = [("Name", "Phone", "Visit", "Time zone")]
    for n in range(count):
        number = f"(202) {200 + n // 10_000}-{n % 10_000:04}"
        rows.append(
            (f"Person {n}", number, f"Monday at 9:{n % 60:02}", "America/Chicago" * (n % 2))
        )
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for at, row in enumerate(rows):
            sheet.write_row(at, 0, row)


async def measure(count, form, options):
    """Nobody is rung: the dials are due next week, and Ctrl-C has their results written."""
    async with Bridge.surroundings(lambda _: OpenAI(None)) as bridge:
        write_list(path := bridge.folder / f"people.{form}", count)
        await start(bridge, OURS, "twilio", "openai", changes=[{"outbound": OUTBOUND}])
        words = "dial", "--list", path, "--out", path.with_stem("results")
        words += "--not-before", f"{date.today() + timedelta(7)}T10:00"
        command = await Command.start(bridge, *words)
        figures = {"check": await command.until("^List ")}
        figures["queue"] = await command.until(" done$")
        command.process.send_signal(signal.SIGINT)
        figures["results"] = await command.until("^The results so far")
        if options.again:
            figures["again"] = await (await Command.start(bridge, *words)).until(" done$")
        return {f"dial {count} {form}: {step}": each for step, each in figures.items()}
