"""Jobs on the database that come round again and again."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from bridge.records.backend import StoreError

log = structlog.get_logger()


async def repeat(job: Callable[[], Awaitable[object]], every_s: float) -> None:
    """Run it now, and after each pause until this is cancelled. No failure ends the series."""
    while True:
        try:
            await job()
        except StoreError:
            pass  # the records' writer reports an outage
        except Exception:
            log.exception("a periodic job crashed")
        await asyncio.sleep(every_s)
