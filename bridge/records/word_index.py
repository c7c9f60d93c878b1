"""Keeps each call's words in the database's own full-text index.

PostgreSQL indexes `call_words` by itself. SQLite holds a deleted word until its whole index is
rewritten, so it has an index for each part of the calls.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from bridge.records.schema import call_words
from bridge.records.search import Query, is_prefix

Serials = NDArray[np.int64]

CALLS_IN_A_PART = 16_384  # part of the schema: the indexes that exist depend on it

_FORGET = call_words.delete().where(call_words.c.rowid.in_(sa.bindparam("serials", expanding=True)))
_ADD = call_words.insert()
_PARTS = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE word_index_%'"


def add(db: sa.Connection, words_by_serial: Mapping[int, str]) -> None:
    remove(db, words_by_serial)
    db.execute(_ADD, [{"rowid": key, "words": words} for key, words in words_by_serial.items()])
    for part, serials in _by_part(db, words_by_serial).items():
        db.exec_driver_sql(
            f"INSERT INTO {part} (rowid, words) "
            "SELECT rowid, words FROM call_words WHERE rowid = ?",
            serials,
        )


def remove(db: sa.Connection, serials: Collection[int]) -> set[str]:
    """Returns the indexes whose files still hold the removed words, until `purge`."""
    parts = _by_part(db, serials)
    for part, its_serials in parts.items():
        db.exec_driver_sql(
            f"INSERT INTO {part} ({part}, rowid, words) "
            "SELECT 'delete', rowid, words FROM call_words WHERE rowid = ?",
            its_serials,
        )
    db.execute(_FORGET, {"serials": list(serials)})
    return set(parts)


def purge(db: sa.Connection, part: str) -> None:
    db.exec_driver_sql(f"INSERT INTO {part} ({part}) VALUES ('optimize')")


def _part_of(serial: int) -> str:
    return f"word_index_{serial // CALLS_IN_A_PART:06}"


def _by_part(db: sa.Connection, serials: Iterable[int]) -> dict[str, list[tuple[int]]]:
    """Group serials by SQLite index, as statement parameters. Missing indexes are created."""
    parts: dict[str, list[tuple[int]]] = {}
    for serial in serials if db.dialect.name == "sqlite" else ():
        parts.setdefault(_part_of(serial), []).append((serial,))
    for part in parts:
        db.exec_driver_sql(
            f"CREATE VIRTUAL TABLE IF NOT EXISTS {part} "
            "USING fts5(words, content='', tokenize=ascii, detail=none, columnsize=0)"
        )
    return parts


def matching(db: sa.Connection, query: Query, among: range) -> Serials:
    """The indexed calls that match, and perhaps some outside that range too."""
    if db.dialect.name != "sqlite":
        # The planner takes every prefix for common, and would scan. With less memory, the index
        # would only name pages, and each of their rows would be tested.
        db.exec_driver_sql(
            "SET LOCAL work_mem = '64MB'; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
        )
        wanted = _expression(query, "'{}'", ":*", " & ", " | ")
        return serials_where(
            db,
            call_words.c.rowid,
            sa.text("lexemes @@ CAST(:wanted AS tsquery)").bindparams(wanted=wanted),
            (call_words.c.rowid + 0).between(among.start, among.stop),  # not by the key's index
        )
    wanted, found = _expression(query, '"{}"', "*", " AND ", " OR "), []
    for part in db.exec_driver_sql(_PARTS).scalars().all():
        if _part_of(among.start) <= part <= _part_of(among.stop):
            is_match = sa.text(f"{part} MATCH :wanted").bindparams(wanted=wanted)
            found.append(serials_where(db, sa.table(part, sa.column("rowid")).c.rowid, is_match))
    return np.concatenate([np.empty(0, np.int64), *found])


def serials_where(
    db: sa.Connection, serial: sa.ColumnElement[int], *tests: sa.ColumnElement[bool] | sa.TextClause
) -> Serials:
    """They come as one text: a million rows would take a second."""
    joined = sa.func.aggregate_strings(sa.cast(serial, sa.Text), ",")
    return np.fromstring(db.scalar(sa.select(joined).where(*tests)) or "", np.int64, sep=",")


def _expression(query: Query, quoted: str, as_prefix: str, both: str, either: str) -> str:
    """No word of a query holds a quote."""

    def way(words: list[str]) -> str:
        return both.join(quoted.format(x) + (as_prefix if is_prefix(x) else "") for x in words)

    terms = [f"({either.join(f'({way(each)})' for each in term)})" for term in query.terms]
    return either.join(
        [quoted.format(query.id_word), *([f"({both.join(terms)})"] if terms else [])]
    )
