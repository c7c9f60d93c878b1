"""Keeps each call's words in the database's own full-text index.

PostgreSQL indexes `call_words` by itself. SQLite holds a deleted word until its whole index is
rewritten, and lists all matches of a prefix before it gives one, so it has an index for each part
of the calls.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import sqlalchemy as sa

from bridge.records.schema import call_words, calls

CALLS_IN_A_PART = 16_384  # part of the schema: the indexes that exist depend on it
_MAX_LOOKUPS_SQLITE, _MAX_LOOKUPS_POSTGRES = (
    1000,
    3000,
)  # matches that are worth looking up one by one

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


def _by_part(db: sa.Connection, serials: Iterable[int]) -> dict[str, list[tuple[int]]]:
    """Group serials by SQLite index, as statement parameters. Missing indexes are created."""
    parts: dict[str, list[tuple[int]]] = {}
    for serial in serials if db.dialect.name == "sqlite" else ():
        parts.setdefault(f"word_index_{serial // CALLS_IN_A_PART:06}", []).append((serial,))
    for part in parts:
        db.exec_driver_sql(
            f"CREATE VIRTUAL TABLE IF NOT EXISTS {part} "
            "USING fts5(words, content='', tokenize=ascii, detail=none, columnsize=0)"
        )
    return parts


def has_all(db: sa.Connection, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    """A term finds the words that it begins, unless it is one sign. None may hold punctuation."""
    return _in_sqlite(db, terms) if db.dialect.name == "sqlite" else _in_postgres(db, terms)


def _in_sqlite(db: sa.Connection, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    """Take the newest 1,000 matches from the indexes.

    Beyond that the term is common, so a scan finds older ones quickly.
    """
    wanted = " ".join(f'"{term}"*' if term[1:] else f'"{term}"' for term in terms)
    found: list[int] = []
    for part in sorted(db.exec_driver_sql(_PARTS).scalars(), reverse=True):
        query = f"SELECT rowid FROM {part}(?) ORDER BY rowid DESC LIMIT ?"
        found += (
            db.exec_driver_sql(query, (wanted, _MAX_LOOKUPS_SQLITE - len(found))).scalars().all()
        )
        if len(found) == _MAX_LOOKUPS_SQLITE:
            words = " " + call_words.c.words + " "
            tests = (words.contains(f" {term}" if term[1:] else f" {term} ") for term in terms)
            matches = sa.select(sa.and_(*tests)).where(call_words.c.rowid == calls.c.serial)
            is_older_match = (_unindexed_serial() < found[-1]) & matches.scalar_subquery()
            return _unindexed_serial().in_(found) | is_older_match
    return calls.c.serial.in_(found)


def _in_postgres(db: sa.Connection, terms: Sequence[str]) -> sa.ColumnElement[bool]:
    """Ask the index first: the planner assumes that every prefix is common, and would scan."""
    wanted = " & ".join(f"'{term}':*" if term[1:] else f"'{term}'" for term in terms)
    matches = sa.text("lexemes @@ CAST(:wanted AS tsquery)").bindparams(wanted=wanted)
    serials = sa.select(call_words.c.rowid).where(matches)
    by_index = serials.cte().prefix_with("MATERIALIZED")
    some = sa.select(by_index.c.rowid).limit(_MAX_LOOKUPS_POSTGRES).scalar_subquery()
    found = db.scalar(sa.select(sa.func.array(some)))
    if len(found) == _MAX_LOOKUPS_POSTGRES:
        return _unindexed_serial().in_(serials)
    return calls.c.serial == sa.any_(sa.literal(found, sa.ARRAY(sa.BigInteger)))


def _unindexed_serial() -> sa.ColumnElement[int]:
    """Adding 0 hides the key, so the planner scans by time instead of sorting every match."""
    return calls.c.serial + 0
