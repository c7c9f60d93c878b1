"""Notes the recordings of deleted calls until their files are gone."""

from alembic import op
from sqlalchemy import Column, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table("deleted_recordings", Column("name", Text, primary_key=True))
