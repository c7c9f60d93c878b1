"""Stores the figures of closed calls, a block for each range of serials."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa

from bridge.records.figures import HEAD, SHORT, SUMS, Block, Labels
from bridge.records.schema import Row, metadata
from bridge.records.stored_calls import Kind, StoredCall

CALLS_IN_A_BLOCK = 4000
PARTS = frozenset({"sums", "labels", "delays_ms"})  # that a reader may do without
_READ_AT_ONCE = 8

figure_blocks = sa.Table(
    "figure_blocks",
    metadata,
    sa.Column("first_serial", sa.BigInteger, primary_key=True),  # up to the next block's
    sa.Column("last_serial", sa.BigInteger),
    sa.Column("first_us", sa.BigInteger),
    sa.Column("last_us", sa.BigInteger),
    *(sa.Column(x, sa.LargeBinary) for x in ("kinds", "heads", "sums", "labels", "delays_ms")),
)
_KEY = figure_blocks.c.first_serial

_decode_kinds = msgspec.msgpack.Decoder(list[Kind]).decode
_decode_labels = msgspec.msgpack.Decoder(dict[str, tuple[list[str], bytes, bytes]]).decode


class Extent(NamedTuple):
    first_serial: int
    last_serial: int
    first_us: int
    last_us: int


_EXTENTS = sa.select(*(figure_blocks.c[name] for name in Extent._fields)).order_by(_KEY)


def extents(db: sa.Connection) -> list[Extent]:
    return [Extent(*row) for row in db.execute(_EXTENTS)]


def read(db: sa.Connection, wanted: Sequence[Extent], parts: Collection[str]) -> Iterator[Block]:
    """The calls in these extents, each once, even if a block is split or changed meanwhile."""
    names = "kinds", "heads", *parts
    query = sa.select(*(figure_blocks.c[name] for name in names))
    if db.dialect.name != "sqlite":
        sa.event.listen(db, "before_cursor_execute", _ask_for_binary)
    for some in batched(wanted, _READ_AT_ONCE, strict=False):
        keys = sa.or_(*(_KEY.between(each.first_serial, each.last_serial) for each in some))
        yield from map(_decoded, db.execute(query.where(keys)).mappings().all())


def _ask_for_binary(db: sa.Connection, cursor: Any, *statement: object) -> None:
    """As text, PostgreSQL sends bytes in hex, which takes longer than adding them up."""
    cursor.format = 1


def replace(db: sa.Connection, serials: Collection[int], found: Sequence[StoredCall]) -> None:
    """Take those calls out, and put the ones that were found in. The caller holds the lock."""
    keys = sorted({0, *db.scalars(sa.select(_KEY))})
    changes: dict[int, list[StoredCall]] = {keys[bisect_right(keys, x) - 1]: [] for x in serials}
    for call in found:
        changes[keys[bisect_right(keys, call.serial) - 1]].append(call)
    for key, added in changes.items():
        row = db.execute(figure_blocks.select().filter_by(first_serial=key)).mappings().first()
        block = _decoded(row) if row else Block.of([])
        block = block.only(~np.isin(block.heads["serial"], list(serials)))
        db.execute(figure_blocks.delete().filter_by(first_serial=key))
        insert(db, key, block.followed_by(Block.of(added)))


def insert(db: sa.Connection, key: int, block: Block) -> None:
    """One that has grown by half is split, which leaves room for calls that close late."""
    serials = block.heads["serial"]
    keys = [key]
    if len(serials) >= CALLS_IN_A_BLOCK * 1.5:
        keys += np.sort(serials)[CALLS_IN_A_BLOCK::CALLS_IN_A_BLOCK].tolist()
    places = np.searchsorted(keys, serials, "right") - 1
    for place, first_serial in enumerate(keys if len(serials) else ()):
        values = _encoded(block.only(places == place)) | {"first_serial": first_serial}
        db.execute(figure_blocks.insert(), values)


def _encoded(block: Block) -> Row:
    labels = {
        field: (values, rows.tobytes(), codes.tobytes())
        for field, (values, rows, codes) in block.labels.items()
    }
    return {
        "last_serial": int(block.heads["serial"].max()),
        "first_us": int(block.heads["started_us"].min()),
        "last_us": int(block.heads["started_us"].max()),
        "kinds": msgspec.msgpack.encode(block.kinds),
        "heads": block.heads.tobytes(),
        "sums": block.sums.tobytes(),
        "labels": msgspec.msgpack.encode(labels),
        "delays_ms": block.delays_ms.tobytes(),
    }


def _decoded(row: sa.RowMapping) -> Block:
    stored: dict[str, Any] = _decode_labels(row["labels"]) if "labels" in row else {}
    labels = {
        field: Labels(values, np.frombuffer(rows, SHORT), np.frombuffer(codes, SHORT))
        for field, (values, rows, codes) in stored.items()
    }
    return Block(
        _decode_kinds(row["kinds"]),
        np.frombuffer(row["heads"], HEAD),
        np.frombuffer(row.get("sums", b""), SUMS),
        np.frombuffer(row.get("delays_ms", b""), SHORT),
        labels,
    )
