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

import numpy as np

from ragbag.errors import ExistsError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.background import Background
from ragbag.storage.mapping import libc, map_descriptor

OPEN_FILES = Path("/proc/self/fd")
PENDING_NAME = re.compile(r"\.ragbag-[0-9a-f]{16}\.tmp")
NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)
"""EOPNOTSUPP and ENOTSUP are one number on Linux, but macOS has two and gives the second."""

NO_SYNCING = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP)
SYNC_BYTES = 8 * 2**20
SYNC_FILE_RANGE_WRITE = 2
LARGEST_WRITE = 2**30
"""macOS fails with EINVAL on a write of 2 GiB or more."""

BLOCK_BYTES = 2 * 2**20
"""Linux can keep an aligned block of this size in one huge page, if one call writes all of it.
A reader then maps the block with one page fault, where small pages take 32 faults or more."""

_syncer = Background("ragbag-sync", 1)


class PendingFile:
    """A file being written in `folder`, which no reader sees until it is published.

    On Linux it has no name until then, so even a killed process leaves nothing behind.
    """

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        self._hidden = folder.absolute() / pending_name()
        try:
            descriptor = _open_unnamed(folder, mode)
            self._path = OPEN_FILES / str(descriptor)
        except OSError:
            descriptor = os.open(self._hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            self._path = self._hidden
        # Unbuffered, so that a forked child has nothing to flush into the file when it exits.
        self._file = io.FileIO(descriptor, "r+")
        self.size = 0
        self._held, self._held_bytes = np.empty(BLOCK_BYTES, np.uint8), 0
        self._synced, self._sync_every = 0, math.inf
        self.discard = weakref.finalize(self, _discard, self._file, self._hidden, os.getpid())

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def path(self) -> Path:
        """Where the file can be opened. Everything that was written is flushed to it first."""
        self.flush()
        return self._path

    def map(self) -> Array:
        self.flush()
        return self.map_flushed()

    def map_flushed(self) -> Array:
        """The file without the last bytes, which `write` may still be holding back."""
        return map_descriptor(self.fileno())

    def write(self, data: bytes | memoryview) -> int:
        """Append. An unfinished block is held back until it is whole, or until `flush`."""
        rest = whole = _as_bytes(data)
        while rest:
            room = BLOCK_BYTES - self.size % BLOCK_BYTES
            if room == BLOCK_BYTES <= len(rest):
                taken = len(rest) - len(rest) % BLOCK_BYTES
                self._store(self.size, rest[:taken])
            else:
                taken = min(room, len(rest))
                self._held[self._held_bytes : self._held_bytes + taken] = rest[:taken]
                self._held_bytes += taken
            self.size, rest = self.size + taken, rest[taken:]
            if taken == room:
                self.flush()
        flushed = self.size - self._held_bytes
        if flushed - self._synced >= self._sync_every:
            _syncer.submit(self._start_sync, self._synced, flushed)
            self._synced = flushed
        return len(whole)

    def flush(self) -> None:
        if self._held_bytes:
            self._store(self.size - self._held_bytes, self._held[: self._held_bytes].data)
            self._held_bytes = 0

    def write_at(self, position: int, data: bytes | memoryview) -> None:
        self.flush()
        self._store(position, _as_bytes(data))

    def _store(self, position: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self.fileno(), data[:LARGEST_WRITE], position)
            data, position = data[written:], position + written

    def sync_early(self) -> None:
        """Send data to the disk while more is written, so that `publish` waits for little."""
        if hasattr(libc, "sync_file_range"):
            self._sync_every = SYNC_BYTES

    def _start_sync(self, start: int, stop: int) -> None:
        offset, size = ctypes.c_int64(start), ctypes.c_int64(stop - start)
        libc.sync_file_range(self._file.fileno(), offset, size, SYNC_FILE_RANGE_WRITE)

    def publish(self, target: Path, *, overwrite: bool, durable: bool = True) -> None:
        """Give the file its name. If `durable`, its data reaches the disk first."""
        try:
            self.flush()
            if durable:
                _sync(self.fileno())
            if overwrite or not self._link_new(target):
                with contextlib.suppress(OSError):  # a private file must stay private
                    os.fchmod(self.fileno(), target.stat().st_mode & 0o777)
                if self._path != self._hidden:
                    self._link(self._hidden)
                self._hidden.replace(target)
        finally:
            self.discard()

    def _link(self, name: Path) -> None:
        # Only with a folder descriptor does Python call linkat, which follows /proc's link.
        os.link(self._path, name, src_dir_fd=self._file.fileno())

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


def _as_bytes(data: bytes | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NO_SYNCING:  # some network and FUSE file systems cannot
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
