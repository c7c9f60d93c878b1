"""Each call's review, and a note of deleted calls' recordings until their files are gone."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

revision = "3"
down_revision = "2"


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
