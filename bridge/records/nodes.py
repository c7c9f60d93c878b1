"""The table in which each node tells the others where it listens."""

import sqlalchemy as sa

from bridge.records.schema import metadata

nodes = sa.Table(
    "nodes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("url", sa.Text),
    sa.Column("key", sa.Text),  # what it and those who connect to it prove that they know
    sa.Column("worker_count", sa.Integer),
    sa.Column("seen_us", sa.BigInteger),  # only says when to remove the row, not who is running
)
