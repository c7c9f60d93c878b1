"""Idempotency keys of outbound calls. The database decides which request may dial."""

import contextlib
from dataclasses import dataclass

import sqlalchemy as sa

from bridge.records.backend import StoreError
from bridge.records.database import Database
from bridge.records.schema import dial_keys
from bridge.records.writing import upsert

_MAX_UNUSED = 500


@dataclass(frozen=True)
class Claim:
    key_hash: str
    request_hash: str
    call_id: str


class DialKeys:
    """Gives each key to one request, across restarts and nodes.

    If `find` or `claim` raises `StoreError`, nothing may be dialled.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unused: list[Claim] = []  # may be in the database, though no call was placed

    async def find(self, key_hash: str) -> Claim | None:
        await self.release_unused()
        return await self._database.write(_find, key_hash)

    async def claim(self, claim: Claim) -> Claim:
        """The claim that holds the key: this one, or one that came first."""
        try:
            return await self._database.write(_claim, claim)
        except BaseException:
            self._note_unused(claim)  # it may have been stored all the same
            raise

    async def release(self, claim: Claim) -> None:
        """Free the key of a call that was not placed. If the database is down, retry later."""
        self._note_unused(claim)
        with contextlib.suppress(StoreError):
            await self.release_unused()

    async def release_unused(self) -> None:
        if claims := list(self._unused):
            await self._database.write(_release, claims)
            self._unused = [claim for claim in self._unused if claim not in claims]

    def _note_unused(self, claim: Claim) -> None:
        self._unused = [*self._unused, claim][-_MAX_UNUSED:]


def _find(db: sa.Connection, key_hash: str) -> Claim | None:
    row = db.execute(sa.select(dial_keys).where(dial_keys.c.key_hash == key_hash)).first()
    return Claim(*row) if row else None


def _claim(db: sa.Connection, claim: Claim) -> Claim:
    # Setting the key to itself locks the row, so its holder cannot release it before it is read.
    db.execute(upsert(db.dialect.name, dial_keys, ("key_hash",), "key_hash"), vars(claim))
    holder = _find(db, claim.key_hash)
    assert holder
    return holder


def _release(db: sa.Connection, claims: list[Claim]) -> None:
    for claim in claims:
        db.execute(dial_keys.delete().filter_by(key_hash=claim.key_hash, call_id=claim.call_id))
