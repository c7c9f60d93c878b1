"""Finds the record of a simulated call, in the database of the bridge that took it."""

import asyncio
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from bridge.config import Config
from bridge.legs.schedule import timeout
from bridge.testing.link import CallFailed

_POLL_S = 0.1
_CLOCK_SLACK = timedelta(minutes=1)  # the bridge may run on another machine


@dataclass(frozen=True)
class RecordFinder:
    config: Config
    call_id: uuid.UUID
    dialled_at: datetime

    async def read_record(self, timeout_s: float) -> dict[str, Any]:
        from bridge.records import reading  # SQLAlchemy is slow to import
        from bridge.records.backend import StoreError
        from bridge.records.database import Database
        from bridge.records.selection import MAX_PAGE, Selection

        if not self.config.records.enabled:
            raise CallFailed("the call has no record, since records.enabled is false")
        database = Database(self.config.records, self.config.server.data_dir)
        recent = Selection(since=self.dialled_at - _CLOCK_SLACK, limit=MAX_PAGE)
        problem = "is not in this config's database; is it the one that the bridge runs?"
        try:
            if database.sqlite and not database.sqlite.file.exists():
                raise CallFailed(f"the call's record {problem}")
            async with timeout(timeout_s):
                while True:
                    rows, _ = await database.read(reading.page_rows, recent)
                    if row := next(filter(self._is_ours, rows), None):
                        problem = f"was not finished within {timeout_s:g} s"
                        is_final = not row["open_until_us"] and row["review_state"] != "pending"
                        if is_final and (record := await reading.one(database, row["id"])):
                            return record
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise CallFailed(f"the call's record {problem}") from None
        except StoreError as error:
            raise CallFailed(f"the records are out of reach: {error.detail}") from None
        finally:
            await database.close()

    def _is_ours(self, row: dict[str, Any]) -> bool:
        return self.call_id.hex in row["facts"].replace("-", "")
