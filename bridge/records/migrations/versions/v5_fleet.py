"""Where each node listens, which process took which call, and whose disk holds a deleted file."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "nodes",
        Column("name", Text, primary_key=True),
        Column("url", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("worker_count", Integer, nullable=False),
        Column("seen_us", BigInteger, nullable=False),
    )
    op.create_table(
        "claims",
        Column("digest", Text, primary_key=True),
        Column("process", Text, nullable=False),
        Column("claimed_us", BigInteger, nullable=False),
    )
    op.create_index("claims_by_age", "claims", ["claimed_us"])
    op.create_table(
        "left_recordings",
        Column("node", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("deleted_us", BigInteger, nullable=False),
    )
