"""Reviews, the dial queue, and a note of deleted calls' recordings until their files are gone."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, Text, false, text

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
    _index_where("calls", "review_due_us IS NOT NULL", "review_due_us")
    _create_dial_queue()
    if op.get_bind().dialect.name == "sqlite":
        _split_single_word_index()


def _index_where(table: str, condition: str, *columns: str) -> None:
    name, where = f"{table}_with_{columns[0]}", text(condition)
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)


def _create_dial_queue() -> None:
    required = ("lane", "state", "carrier", "from_number")
    optional = ("list_name", "to_number", "party", "callee", "request", "node", "owner")
    times = ("queued_us", "expires_us", "retry_after_us")
    op.create_table(
        "dials",
        Column("serial", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        *(Column(name, Text, nullable=False) for name in required),
        *(Column(name, Text) for name in optional),
        *(Column(name, BigInteger, nullable=False) for name in times),
        Column("due_us", BigInteger),
        Column("lease_us", BigInteger),
        Column("retries", Integer, nullable=False),
        Column("attempts", Integer, nullable=False, server_default="0"),
        Column("keeps_number", Boolean, nullable=False),
        Column("is_cancelled", Boolean, nullable=False, server_default=false()),
        Column("end_reason", Text),
    )
    _index_where("dials", "due_us IS NOT NULL AND lane <> ''", "lane", "due_us", "serial")
    _index_where("dials", "due_us IS NOT NULL AND expires_us <> 0", "expires_us")
    for column in ("lease_us", "owner", "party", "callee"):
        _index_where("dials", f"{column} IS NOT NULL", column)
    _index_where("dials", "list_name IS NOT NULL", "list_name", "serial")
    op.create_index("dials_by_state", "dials", ["list_name", "state", "end_reason"])
    op.create_index("dials_by_time", "dials", ["queued_us"])
    state = op.create_table(
        "queue_state",
        Column("open_dials", BigInteger, nullable=False),
        Column("last_claim_us", BigInteger, nullable=False),
    )
    op.bulk_insert(state, [{"open_dials": 0, "last_claim_us": 0}])
    op.create_table(
        "do_not_call",
        Column("number", Text, primary_key=True),
        Column("added_us", BigInteger, nullable=False),
        Column("source", Text, nullable=False),
    )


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
