"""Notes which of SQLite's word indexes still hold traces of deleted calls."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "traces",
        Column("serial", Integer, primary_key=True),
        Column("part", Text, nullable=False),
        sqlite_autoincrement=True,  # a serial that was used again could be cleared unerased
    )
