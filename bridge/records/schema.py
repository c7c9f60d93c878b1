"""The tables as they are now. Changing one takes a new file in `migrations/versions`.

Whatever a caller or a model chose lives inside JSON text, which both databases take as it is.
"""

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, MetaData, Table, Text

from bridge.settings import plain_number

_MIGRATIONS = Path(__file__).with_name("migrations").glob("versions/v*.py")
VERSION = str(max(int(path.name[1:].partition("_")[0]) for path in _MIGRATIONS))

Row = dict[str, Any]

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)

metadata = MetaData()

calls = Table(
    "calls",
    metadata,
    Column("serial", BigInteger, primary_key=True),
    Column("id", Text),
    Column("started_us", BigInteger),
    Column("node", Text),
    Column("agent", Text),
    Column("party", Text),  # the other end's number
    Column("state", Text),
    Column("end_reason", Text),
    Column("open_until_us", BigInteger),  # when it should be over at the latest; null once closed
    Column("recording", Text),  # a path inside the audio folder
    Column("entry_count", Integer),  # more than are stored, if some were lost
    Column("facts", Text),
    Column("summary", Text),  # counts and costs; the record's `summary` is in `review`
    Column("hook_state", Text),
    Column("hook_due_us", BigInteger),
    Column("hook_attempts", Integer),
    Column("review", Text),
    Column("review_state", Text),  # null if the call's agent had no review
    Column("review_due_us", BigInteger),
    Column("review_attempts", Integer),
    Column("epoch", Integer),  # rises when another process takes the call; no lower one may write
    Column("checkpoint", LargeBinary),  # sealed, and empty once the call is closed
)

entries = Table(
    "entries",
    metadata,
    Column("call_id", Text, primary_key=True),
    Column("kind", Text, primary_key=True),  # "line" or "event"
    Column("number", Integer, primary_key=True),
    Column("data", Text),
)

call_words = Table(
    "call_words",
    metadata,
    Column("rowid", BigInteger),  # the call's serial
    Column("words", Text),
)

pending_erasures = Table(
    "traces",  # its stored name
    metadata,
    Column("serial", Integer, primary_key=True),
    Column("part", Text),  # one of SQLite's word indexes, which holds words of deleted calls
)

deleted_recordings = Table(
    "deleted_recordings",
    metadata,
    Column("name", Text, primary_key=True),  # its call is deleted, and its file may still exist
)

dial_keys = Table(
    "dial_keys",
    metadata,
    Column("key_hash", Text, primary_key=True),
    Column("request_hash", Text),
    Column("call_id", Text),
)

dials = Table(
    "dials",
    metadata,
    Column("serial", BigInteger, primary_key=True),
    Column("id", Text),  # also its first call's
    Column("list_name", Text),
    Column("lane", Text),
    Column("state", Text),
    Column("carrier", Text),
    Column("from_number", Text),
    Column("to_number", Text),
    Column("party", Text),  # as in `calls`
    Column("callee", Text),  # as in `do_not_call`
    Column("keeps_number", Boolean),  # once it is done
    Column("request", Text),  # the params and the like; null once it is done
    Column("queued_us", BigInteger),
    Column("due_us", BigInteger),  # null unless it is queued
    Column("expires_us", BigInteger),
    Column("retries", Integer),
    Column("retry_after_us", BigInteger),
    Column("attempts", Integer),
    Column("is_cancelled", Boolean),  # while it was calling
    Column("node", Text),
    Column("owner", Text),  # the process that has yet to report how its call ended
    Column("lease_us", BigInteger),  # null unless it is calling
    Column("end_reason", Text),
)

queue_state = Table(
    "queue_state",  # one row
    metadata,
    Column("open_dials", BigInteger),
    Column("last_claim_us", BigInteger),
)

do_not_call = Table(
    "do_not_call",
    metadata,
    Column("number", Text, primary_key=True),
    Column("added_us", BigInteger),
    Column("source", Text),
)


def now_us() -> int:
    return time.time_ns() // 1000


def microseconds(moment: datetime) -> int:
    """A time with no zone is taken as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def timestamp(us: int) -> str:
    return (_EPOCH + us * _MICROSECOND).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def party_of(number: str) -> str:
    """The same for every way of writing one number."""
    return "".join(filter(str.isprintable, plain_number(number[:255]))).removeprefix("+")
