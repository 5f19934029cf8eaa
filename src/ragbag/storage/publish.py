"""Files that appear whole or not at all."""

from __future__ import annotations

import errno
import io
import os
import secrets
import weakref
from pathlib import Path

from ragbag.errors import ExistsError, place

OPEN_FILES = Path("/proc/self/fd")
NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


class PendingFile:
    """A file being written in `folder`, which no reader sees until it is published.

    On Linux it has no name until then, so even a killed process leaves nothing behind.
    """

    def __init__(self, folder: Path) -> None:
        self._hidden = folder.absolute() / f".ragbag-{secrets.token_hex(8)}.tmp"
        try:
            descriptor = _open_unnamed(folder)
            self.path = OPEN_FILES / str(descriptor)
        except OSError:
            descriptor = os.open(self._hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            self.path = self._hidden
        # Unbuffered, so that a forked child has nothing to flush into the file when it exits.
        self._file = io.FileIO(descriptor, "r+")
        self.size = 0
        self.discard = weakref.finalize(self, _discard, self._file, self._hidden, os.getpid())

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, data: bytes | memoryview) -> int:
        self.write_at(self.size, data)
        written = memoryview(data).nbytes
        self.size += written
        return written

    def write_at(self, position: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        self._file.seek(position)
        while rest:
            rest = rest[self._file.write(rest) :]

    def publish(self, target: Path, *, overwrite: bool, durable: bool = True) -> None:
        """Give the file its name. If `durable`, its data reaches the disk first."""
        try:
            if durable:
                os.fsync(self._file.fileno())
            if overwrite or not self._link_new(target):
                if self.path != self._hidden:
                    self._link(self._hidden)
                self._hidden.replace(target)
        finally:
            self.discard()

    def _link(self, name: Path) -> None:
        # Only with a folder descriptor does Python call linkat, which follows /proc's link.
        os.link(self.path, name, src_dir_fd=self._file.fileno())

    def _link_new(self, target: Path) -> bool:
        """Add a name only if it is free, in one step. False where the file system cannot."""
        try:
            self._link(target)
        except OSError as error:
            refuse_existing(target)
            if error.errno not in NO_HARD_LINKS:
                raise
            return False
        return True


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise exists(target)


def exists(name: object) -> ExistsError:
    return ExistsError(f"{place(name)} exists. Pass overwrite=True to replace it.")


def _open_unnamed(folder: Path) -> int:
    if not (hasattr(os, "O_TMPFILE") and OPEN_FILES.is_dir()):
        raise OSError(errno.EOPNOTSUPP, "unnamed files need Linux")
    return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)


def _discard(file: io.FileIO, hidden: Path, owner: int) -> None:
    with file:
        if os.getpid() == owner:
            hidden.unlink(missing_ok=True)
