"""One list's dials in the queue of a running bridge."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from bridge.cli import CommandError
from bridge.cli.api import Api, Unavailable
from bridge.cli.lists.report import ProgressLine
from bridge.cli.lists.rows import Row

POLL_S = 1.0
_BATCH_DIALS = 500
_BATCH_BYTES = 60_000  # the API takes 64 KiB
_OUTAGE_S = 300
_REVIEW_WAIT_S = 120


class QueuedList:
    """It holds no state: the bridge knows by each row's key whether it has been queued."""

    def __init__(self, api: Api, name: str) -> None:
        self._api, self.name = api, name

    async def check(self, rows: list[Row]) -> None:
        """Give each row a `receipt` or a `problem`, and queue nothing."""
        for batch in _counted(rows, "checked"):
            while batch:  # a refusal has no receipts for the sound rows
                answer = await self._post(batch, dry_run=True)
                if "dials" in answer:
                    break
                if not answer.get("problems"):
                    raise CommandError(f"Nothing was queued. {answer.get('error')}")
                for problem in answer["problems"]:
                    batch[problem["index"]].problem = self._explained(problem["error"])
                batch = [row for row in batch if not row.problem]

    async def add(self, rows: list[Row]) -> None:
        for batch in _counted(rows, "queued"):
            answer = await self._post(batch, dry_run=False)
            if "dials" not in answer:
                raise CommandError(f"From row {batch[0].number} on: {answer.get('error')}")

    async def _post(self, batch: list[Row], dry_run: bool) -> dict[str, Any]:
        body = {"list": self.name, "dry_run": dry_run, "dials": [row.dial for row in batch]}
        headers = {"Content-Type": "application/json"}
        _, answer = await self._api.send(
            "POST", "/api/dials", headers, data=msgspec.json.encode(body)
        )
        for row, receipt in zip(batch, answer.get("dials", ()), strict=False):
            row.receipt = receipt
        return answer

    def _explained(self, error: str) -> str:
        if "another request" not in error:
            return error
        return (
            f'the list "{self.name}" already has this number, with other details or options; '
            "to ring people again, give a new --name"
        )

    async def progress(self) -> AsyncIterator[dict[str, Any] | Unavailable]:
        """The counts, until no dial waits or is in a call. It outlasts a restart of the bridge."""
        answered_at = time.monotonic()
        while True:
            try:
                counts = await self._api.ask("GET", "/api/dials/counts", list=self.name)
            except Unavailable as outage:
                if time.monotonic() - answered_at > _OUTAGE_S:
                    raise
                yield outage
            else:
                answered_at = time.monotonic()
                yield counts
                if not counts["queued"] and not counts["calling"]:
                    return
            await asyncio.sleep(POLL_S)

    async def dials(self, **filters: str) -> dict[str, dict[str, Any]]:
        """By id."""
        found: dict[str, dict[str, Any]] = {}
        while True:
            page = await self._api.ask("GET", "/api/dials", list=self.name, **filters)
            found |= {dial["id"]: dial for dial in page["dials"]}
            if not page["next"]:
                return found
            filters["after"] = page["next"]

    async def reviewed_dials(self) -> dict[str, dict[str, Any]]:
        """A call's summary comes a little after its end."""
        dials, deadline = await self.dials(), time.monotonic() + _REVIEW_WAIT_S
        for key in dials:
            while dials[key]["review"] == "pending" and time.monotonic() < deadline:
                await asyncio.sleep(POLL_S / 10)
                dials[key] = await self._api.ask("GET", f"/api/dials/{key}")
        return dials


def _counted(rows: list[Row], action: str) -> Iterator[list[Row]]:
    """Batches, with a line of progress if there are several."""
    line, done = ProgressLine(), 0
    try:
        for batch in _batches(rows):
            if done:
                line.show(f"{done:,} of {len(rows):,} {action}")
            yield batch
            done += len(batch)
    finally:
        line.clear()


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    batch_bytes = 0
    for row in rows:
        size = len(msgspec.json.encode(row.dial)) + 1
        if size > _BATCH_BYTES:
            row.problem = f"its cells hold more than {_BATCH_BYTES:,} bytes"
            continue
        if len(batch) == _BATCH_DIALS or batch_bytes + size > _BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(row)
        batch_bytes += size
    if batch:
        yield batch
