"""What a process needs to take a call back from one that has died."""

from alembic import op
from sqlalchemy import Column, Integer, LargeBinary

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("calls", Column("epoch", Integer, nullable=False, server_default="0"))
    op.add_column("calls", Column("checkpoint", LargeBinary))
