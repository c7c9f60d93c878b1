"""The folders that records are kept in: whether they can be written, and what is really there."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from bridge.records.settings import SQLITE_FILE, RecordSettings
from bridge.records.worker import Worker

DISK_DEADLINE_S = 5
_LOOK_DEADLINE_S = 1
_STALL_PAUSE_S = 10
_PROBE_BYTES = 1 << 16
_WAV_HEADER_BYTES = 44


def audio_dir_of(settings: RecordSettings, data_dir: Path) -> Path:
    return settings.audio_dir or data_dir / "recordings"


def why_unwritable(settings: RecordSettings, data_dir: Path) -> str | None:
    """Write to each folder that these settings need. Returns the key at fault and the cause."""
    needed = []
    if settings.enabled and not settings.url:
        needed.append(("server.data_dir", data_dir))
        file = data_dir / SQLITE_FILE
        if os.path.lexists(file) and not (file.is_file() and os.access(file, os.R_OK | os.W_OK)):
            return f"server.data_dir: {file} is not a file that this user can write to."
    if settings.audio:
        key = "records.audio_dir" if settings.audio_dir else "server.data_dir"
        needed.append((key, audio_dir_of(settings, data_dir)))
    for key, folder in needed:
        try:
            _write_probe(folder)
        except OSError as error:
            return f"{key}: this user cannot write to {folder} ({error.strerror})."
    return None


def _write_probe(folder: Path) -> None:
    """A missing folder is not made, as the bridge may run as another user: its parent is tried."""
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    with tempfile.TemporaryFile(dir=nearest) as file:
        file.write(bytes(_PROBE_BYTES))


class Folder:
    """Touches a folder from a thread of its own, so that a stalled disk holds up nothing else."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self._label = path, label
        self._worker = Worker(label)

    async def find_problem(self) -> str:
        """Why it cannot be written right now, in words that are safe to publish; or ""."""
        try:
            await self._worker.run(lambda: _write_probe(self.path), DISK_DEADLINE_S)
        except TimeoutError:
            return f"the {self._label} does not answer"
        except OSError as error:
            return f"the {self._label} cannot be written: {error.strerror}"
        return ""

    def close(self) -> None:
        self._worker.stop()


class AudioFolder(Folder):
    """The recordings' files, by their paths inside the folder."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "audio folder")
        self._stalled_until = 0.0

    async def playable(self, names: Iterable[str | None]) -> set[str]:
        """Those that exist and hold audio. While the disk stalls, all are assumed to."""
        wanted = set(filter(None, names))
        if not wanted or time.monotonic() < self._stalled_until:
            return wanted
        try:
            return await self._worker.run(
                lambda: set(filter(self._has_audio, wanted)), _LOOK_DEADLINE_S
            )
        except TimeoutError:
            self._stalled_until = time.monotonic() + _STALL_PAUSE_S
            return wanted

    async def remove(self, names: Sequence[str], deadline_s: float) -> dict[str, OSError]:
        """Returns the errors of those that are still there, by name. Raises `TimeoutError`."""
        return await self._worker.run(lambda: self._remove(names), deadline_s)

    def _has_audio(self, name: str) -> bool:
        path = self.path / name
        with contextlib.suppress(OSError):
            return path.is_file() and path.stat().st_size > _WAV_HEADER_BYTES
        return False

    def _remove(self, names: Sequence[str]) -> dict[str, OSError]:
        errors = {}
        for name in names:
            try:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    (self.path / name).unlink()
            except OSError as error:
                errors[name] = error
        return errors
