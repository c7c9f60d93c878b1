"""One list's dials in the queue of a running bridge."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from bridge.cli import CommandError
from bridge.cli.api import Api, Unavailable
from bridge.cli.lists.report import ProgressLine
from bridge.cli.lists.rows import Row

POLL_S = 1.0
LONG_LIST_ROWS = 5000
_BATCH_DIALS = 500
_BATCH_BYTES = 60_000  # the API takes 64 KiB
_OUTAGE_S = 300
_REVIEW_WAIT_S = 120


class QueuedList:
    """It holds no state: the bridge knows by each row's key whether it has been queued."""

    def __init__(self, api: Api, name: str) -> None:
        self._api, self.name = api, name
        self._conflict = (
            f'the list "{name}" already has this number, with other details or options; '
            "to ring people again, give a new --name"
        )

    async def exists(self) -> bool:
        return any((await self._api.ask("GET", "/api/dials/counts", list=self.name)).values())

    async def check(self, rows: list[Row], allowed_prefixes: list[str]) -> None:
        """Give each row a `receipt` or a `problem`, and queue nothing."""
        for row in rows:
            if len(msgspec.json.encode(row.dial)) > _BATCH_BYTES:
                row.problem = f"its cells hold more than {_BATCH_BYTES:,} bytes"
        if len(rows) > LONG_LIST_ROWS and not await self.exists():
            prefix_chars = max(map(len, allowed_prefixes), default=0)
            await self._check_by_kind([row for row in rows if not row.problem], prefix_chars)
        await self._check_each([row for row in rows if not row.problem and not row.receipt])

    async def _check_by_kind(self, rows: list[Row], prefix_chars: int) -> None:
        """Check one row of each prefix and times, since the bridge judges new dials by those.

        That spares it some 20 s of work on 100,000 rows. Keys outlive a deleted list, so the
        first rows are all checked, in case this one is not new after all.
        """
        barred = {each["number"] for each in await self._all("/api/do-not-call", "numbers")}
        kinds: defaultdict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for index, row in enumerate(rows):
            to = row.dial["to"]
            stands_alone = index < _BATCH_DIALS or to in barred or to.startswith("sip:")
            times = map(row.dial.get, ("time_zone", "not_before", "expires_at"))
            kinds[(index,) if stands_alone else (to[:prefix_chars], *times)].append(row)
        await self._check_each(samples := [alike[0] for alike in kinds.values()])
        if any(row.receipt.get("repeated") or row.problem == self._conflict for row in samples):
            return
        for first, *others in kinds.values():
            for row in others:
                row.receipt, row.problem = first.receipt, first.problem

    async def _check_each(self, rows: list[Row]) -> None:
        for batch in _counted(rows, "checked"):
            while batch:  # a refusal has no receipts for the sound rows
                answer = await self._post(batch, dry_run=True)
                if "dials" in answer:
                    break
                if not answer.get("problems"):
                    raise CommandError(f"Nothing was queued. {answer.get('error')}")
                for problem in answer["problems"]:
                    row, error = batch[problem["index"]], problem["error"]
                    row.problem = self._conflict if problem["code"] == "conflict" else error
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
        dials = await self._all("/api/dials", "dials", list=self.name, **filters)
        return {dial["id"]: dial for dial in dials}

    async def _all(self, path: str, key: str, **query: str) -> list[dict[str, Any]]:
        found = []
        while True:
            page = await self._api.ask("GET", path, **query)
            found += page[key]
            if not page["next"]:
                return found
            query["after"] = page["next"]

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
        if batch and (len(batch) == _BATCH_DIALS or batch_bytes + size > _BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(row)
        batch_bytes += size
    if batch:
        yield batch
