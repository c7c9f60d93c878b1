"""A PostgreSQL server of the tests' own, on a Unix socket."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support import program


class Postgres:
    def __init__(self, folder, user):
        self.folder, self._user = folder, user
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._pg_ctl = debian[-1] if debian else program("pg_ctl")

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with tempfile.TemporaryDirectory(prefix="pg") as folder:
            if user:
                shutil.chown(folder, user)
            server = cls(Path(folder), user)
            server._control("init", "-o", "--auth=trust --username=bridge --no-sync -E UTF8")
            server.start()
            try:
                yield server
            finally:
                server.stop()

    def start(self):
        options = f"-c listen_addresses='' -c fsync=off -k {self.folder}"
        self._control("start", "--log", self.folder / "log", "-o", options)

    def stop(self):
        self._control("stop", "--mode=immediate")

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    @property
    def socket_path(self):
        return self.folder / ".s.PGSQL.5432"

    def url_through(self, port, url):
        """The same database, reached through a relay on that port."""
        return url.replace(f"host={self.folder}", f"host=127.0.0.1&port={port}&sslmode=disable")

    def _url(self, name):
        return f"postgresql://bridge@/{name}?host={self.folder}"

    def _control(self, *arguments):
        command = [self._pg_ctl, "--silent", "--pgdata", self.folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, timeout=60)
