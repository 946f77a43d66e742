"""Keeping a second run out of a folder, in a way that a dead run does not keep up."""

import errno
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

BEAT_SECONDS = 3.0
MISSED_BEATS = 10


def folder_lock(folder: Path) -> "BaseFileLock | Lease":
    """A lock whose ``acquire`` raises ``Timeout`` while another process holds it."""
    return FileLock(folder / ".lock", timeout=0) if _has_flock(folder) else Lease(folder / ".lease")


class Lease:
    """For file systems without flock, as Lustre often is. The holder keeps rewriting a file.

    A file that stays the same is a dead run's, on whichever node. No clocks are compared.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._released = threading.Event()
        self._beats = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> None:
        if (first := self._read()) is not None:
            for _ in range(MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if self._read() not in (first, None):
                    raise Timeout(str(self.path))
            self.path.unlink(missing_ok=True)
        try:
            self.path.touch(exist_ok=False)
        except FileExistsError:
            raise Timeout(str(self.path)) from None
        self._beats.start()

    def release(self) -> None:
        if self._beats.is_alive():
            self._released.set()
            self._beats.join()
            self.path.unlink(missing_ok=True)

    def _beat(self) -> None:
        holder = uuid.uuid4().hex
        for number in count():
            with suppress(OSError):  # a full disk is reported when a checkpoint is written
                self.path.write_text(f"{holder} {number}")
            if self._released.wait(BEAT_SECONDS):
                return

    def _read(self) -> str | None:
        try:
            return self.path.read_text()
        except FileNotFoundError:
            return None


def _has_flock(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
