"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import math
import os
import re
import secrets
import weakref
from pathlib import Path

from ragbag.errors import ExistsError, place
from ragbag.storage.background import Background
from ragbag.storage.mapping import libc

OPEN_FILES = Path("/proc/self/fd")
PENDING_NAME = re.compile(r"\.ragbag-[0-9a-f]{16}\.tmp")
NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)
"""EOPNOTSUPP and ENOTSUP are one number on Linux, but macOS has two and gives the second."""

NO_FLUSHING = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP)
FLUSH_BYTES = 8 * 2**20
SYNC_FILE_RANGE_WRITE = 2
LARGEST_WRITE = 2**30
"""macOS fails with EINVAL on a write of 2 GiB or more."""

_flusher = Background("ragbag-flush", 1)


class PendingFile:
    """A file being written in `folder`, which no reader sees until it is published.

    On Linux it has no name until then, so even a killed process leaves nothing behind.
    """

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        self._hidden = folder.absolute() / pending_name()
        try:
            descriptor = _open_unnamed(folder, mode)
            self.path = OPEN_FILES / str(descriptor)
        except OSError:
            descriptor = os.open(self._hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            self.path = self._hidden
        # Unbuffered, so that a forked child has nothing to flush into the file when it exits.
        self._file = io.FileIO(descriptor, "r+")
        self.size = self._flushed = 0
        self._flush_every = math.inf
        self.discard = weakref.finalize(self, _discard, self._file, self._hidden, os.getpid())

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, data: bytes | memoryview) -> int:
        self.write_at(self.size, data)
        written = memoryview(data).nbytes
        self.size += written
        if self.size - self._flushed >= self._flush_every:
            _flusher.submit(self._start_flush, self._flushed, self.size)
            self._flushed = self.size
        return written

    def _start_flush(self, start: int, stop: int) -> None:
        """Send data to the disk while more is written, so that `publish` waits for little."""
        offset, size = ctypes.c_int64(start), ctypes.c_int64(stop - start)
        libc.sync_file_range(self._file.fileno(), offset, size, SYNC_FILE_RANGE_WRITE)

    def flush_early(self) -> None:
        """For a file that is to be published as durable."""
        if hasattr(libc, "sync_file_range"):
            self._flush_every = FLUSH_BYTES

    def write_at(self, position: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        while rest:
            written = os.pwrite(self.fileno(), rest[:LARGEST_WRITE], position)
            rest, position = rest[written:], position + written

    def publish(self, target: Path, *, overwrite: bool, durable: bool = True) -> None:
        """Give the file its name. If `durable`, its data reaches the disk first."""
        try:
            if durable:
                _flush(self.fileno())
            if overwrite or not self._link_new(target):
                with contextlib.suppress(OSError):  # a private file must stay private
                    os.fchmod(self.fileno(), target.stat().st_mode & 0o777)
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


def pending_name() -> str:
    return f".ragbag-{secrets.token_hex(8)}.tmp"


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NO_FLUSHING:  # some network and FUSE file systems cannot
            raise


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise exists(target)


def exists(name: object) -> ExistsError:
    return ExistsError(f"{place(name)} exists. Pass overwrite=True to replace it.")


def _open_unnamed(folder: Path, mode: int) -> int:
    if not (hasattr(os, "O_TMPFILE") and OPEN_FILES.is_dir()):
        raise OSError(errno.EOPNOTSUPP, "unnamed files need Linux")
    return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)


def _discard(file: io.FileIO, hidden: Path, owner: int) -> None:
    with file:
        if os.getpid() == owner:
            hidden.unlink(missing_ok=True)
