"""Calls, their entries, the search index and dial keys."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "calls",
        Column("serial", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("started_us", BigInteger, nullable=False),
        Column("node", Text, nullable=False),
        Column("agent", Text, nullable=False),
        Column("party", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("end_reason", Text),
        Column("open_until_us", BigInteger),
        Column("recording", Text),
        Column("entry_count", Integer, nullable=False),
        Column("facts", Text, nullable=False),
        Column("summary", Text, nullable=False),
        Column("hook_state", Text),
        Column("hook_due_us", BigInteger),
        Column("hook_attempts", Integer, nullable=False, server_default="0"),
    )
    op.create_index("calls_by_time", "calls", ["started_us", "id", "serial"])
    for column in ("party", "agent", "state", "end_reason"):
        op.create_index(f"calls_by_{column}", "calls", [column, "started_us", "id", "serial"])
    for column in ("open_until_us", "hook_due_us"):
        is_set = text(f"{column} IS NOT NULL")
        op.create_index(
            f"calls_with_{column}", "calls", [column], sqlite_where=is_set, postgresql_where=is_set
        )
    op.create_table(
        "entries",
        Column("call_id", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", Text, nullable=False),
    )
    op.create_table(
        "dial_keys",
        Column("key_hash", Text, primary_key=True),
        Column("request_hash", Text, nullable=False),
        Column("call_id", Text, nullable=False),
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("CREATE TABLE call_words (rowid INTEGER PRIMARY KEY, words TEXT NOT NULL)")
    else:
        op.execute(
            "CREATE TABLE call_words (rowid bigint PRIMARY KEY, words text NOT NULL, lexemes "
            "tsvector GENERATED ALWAYS AS (array_to_tsvector(string_to_array(words, ' '))) STORED)"
        )
        op.execute("CREATE INDEX call_words_by_lexeme ON call_words USING gin (lexemes)")
