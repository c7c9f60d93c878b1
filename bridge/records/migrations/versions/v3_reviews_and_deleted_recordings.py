"""Each call's review, and a note of deleted calls' recordings until their files are gone."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

revision = "3"
down_revision = "2"

_CALLS_IN_A_PART = 16_384
_VIRTUAL_TABLES = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE %'"


def upgrade() -> None:
    op.create_table("deleted_recordings", Column("name", Text, primary_key=True))
    op.add_column("calls", Column("review", Text))
    op.add_column("calls", Column("review_state", Text))
    op.add_column("calls", Column("review_due_us", BigInteger))
    op.add_column("calls", Column("review_attempts", Integer))
    is_set = text("review_due_us IS NOT NULL")
    op.create_index(
        "calls_with_review_due_us",
        "calls",
        ["review_due_us"],
        sqlite_where=is_set,
        postgresql_where=is_set,
    )
    if op.get_bind().dialect.name == "sqlite":
        _split_single_word_index()


def _split_single_word_index() -> None:
    """In the earliest databases `call_words` is itself the index, which no search reads now."""
    db = op.get_bind()
    indexes = db.scalars(text(_VIRTUAL_TABLES)).all()
    if "call_words" not in indexes:
        return
    op.execute("CREATE TABLE plain_words (rowid INTEGER PRIMARY KEY, words TEXT NOT NULL)")
    op.execute("INSERT INTO plain_words SELECT rowid, words FROM call_words")
    for name in indexes:
        if name.startswith(("call_words", "word_index_")):
            op.drop_table(name)
    op.rename_table("plain_words", "call_words")
    last_serial = db.scalar(text("SELECT max(rowid) FROM call_words")) or 0
    for part in range(last_serial // _CALLS_IN_A_PART + 1):
        name, first = f"word_index_{part:06}", part * _CALLS_IN_A_PART
        op.execute(
            f"CREATE VIRTUAL TABLE {name} "
            "USING fts5(words, content='', tokenize=ascii, detail=none, columnsize=0)"
        )
        op.execute(
            f"INSERT INTO {name} (rowid, words) SELECT rowid, words FROM call_words "
            f"WHERE rowid >= {first} AND rowid < {first + _CALLS_IN_A_PART}"
        )
