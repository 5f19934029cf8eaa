"""The cache: indexes, and local copies of files that cannot be mapped where they lie.

All of a user's processes on a machine share it. Each entry is built once, is checked for damage
when it is loaded, and stays as long as it is mapped.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from ragbag.errors import LimitError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.byte_sizes import format_size, parse_size
from ragbag.storage.cache_folder import (
    CLAIM_SUFFIX,
    PRIVATE_FILE,
    cache_folder,
    entry_path,
    group_of,
    is_ours,
    make_private,
)
from ragbag.storage.eviction import make_room
from ragbag.storage.failures import NO_SPACE, explained
from ragbag.storage.integrity import TRAILER_BYTES, is_intact, note_use, trailer_of, write_receipt
from ragbag.storage.locks import is_at, lock, release, taking_turns, wait_for_lock
from ragbag.storage.mapping import map_descriptor
from ragbag.storage.publish import PendingFile
from ragbag.storage.threads import stop_if_exiting

DEFAULT_LIMIT = "64GiB"
GROWTH = 1.125
NO_SPACE_REMEDY = "Free some space, or set RAGBAG_CACHE to a folder on a larger disk."

_claims: set[int] = set()
_mapped: dict[int, tuple[Path, os.stat_result]] = {}
"""By the id of its array, each mapped entry as it was when it was found sound."""


def _drop_claims() -> None:
    """A forked child is building nothing, and must not wait on a lock that it inherited."""
    while _claims:
        os.close(_claims.pop())


os.register_at_fork(after_in_child=_drop_claims)


def cache_limit() -> int:
    return parse_size("RAGBAG_CACHE_LIMIT", os.environ.get("RAGBAG_CACHE_LIMIT") or DEFAULT_LIMIT)


def refuse_oversized(size: float, name: str | None = None) -> None:
    """The cache's limit is also the limit on one downloaded, decompressed or decoded file."""
    if size > (limit := cache_limit()):
        raise LimitError(
            f"{place(name) + ': ' if name else ''}a local copy takes {format_size(size)} or more, "
            f"past the cache's limit of {format_size(limit)}. Raise RAGBAG_CACHE_LIMIT, or split "
            "the data into smaller files."
        )


class Entry(PendingFile):
    """An entry being built. Room is made for it as it grows."""

    def __init__(self, folder: Path, claim: int | None = None) -> None:
        super().__init__(folder, PRIVATE_FILE)
        self._folder, self._claim, self._reserved = folder, claim, 0
        lock(self.fileno(), fcntl.LOCK_SH)

    def reserve(self, size: int) -> None:
        refuse_oversized(size)
        if self._claim is not None:
            make_room(self._folder, cache_limit(), self._claim, size + TRAILER_BYTES)
        self._reserved = size

    def write(self, data: bytes | memoryview) -> int:
        stop_if_exiting()
        return super().write(data)

    def _store(self, position: int, data: memoryview) -> None:
        needed = position + len(data)
        if needed > self._reserved:
            self.reserve(max(needed, min(int(needed * GROWTH), cache_limit())))
        super()._store(position, data)

    def resize(self, size: int) -> None:
        """Cut the entry short, or take in what `write_at` has put past its end."""
        self.flush()
        os.ftruncate(self.fileno(), size)
        self.size = size


def cached(
    key: str,
    kind: str,
    build: Callable[[Entry], None],
    is_sound: Callable[[Array], bool] = lambda data: True,
) -> Array:
    """Map the entry for `key`. If it is absent, damaged or unsound, one process builds it for all.

    The key of an entry that is made from a file begins with that file's key.
    """
    path = entry_path(key, kind)
    if (data := _load(path)) is not None and is_sound(data):
        return data
    with explained(path.parent, NO_SPACE_REMEDY), contextlib.ExitStack() as stack:
        try:
            claim = stack.enter_context(_claimed(path))
            entry = Entry(path.parent, claim)
        except OSError as error:
            if error.errno in NO_SPACE:
                raise
            return uncached(build)  # there is nowhere to keep it
        stack.callback(entry.discard)
        if (data := _load(path)) is not None and is_sound(data):
            return data
        build(entry)
        return _publish(entry, path, claim)


def _publish(entry: Entry, path: Path, claim: int) -> Array:
    entry.flush()
    size = os.fstat(entry.fileno()).st_size
    entry.resize(size + TRAILER_BYTES)
    stored = entry.map()
    os.pwrite(entry.fileno(), trailer_of(path, stored[:size]), size)  # it has its room already
    # The cache may have been deleted. No listing must fall between the claim and the entry.
    with contextlib.suppress(FileNotFoundError, FileExistsError), taking_turns(path.parent):
        path.unlink(missing_ok=True)
        os.ftruncate(claim, 0)
        entry.publish(path, overwrite=False, durable=False)
        write_receipt(path, stat := path.stat())
        _remember(stored, path, stat)
    return stored[:size]


def _remember(stored: Array, path: Path, stat: os.stat_result) -> None:
    _mapped[id(stored)] = path, stat
    weakref.finalize(stored, _mapped.pop, id(stored), None).atexit = False


def entry_behind(data: Array) -> tuple[Path, os.stat_result] | None:
    """The entry that an array from `cached` or `load`, or a slice of one, lies in."""
    return _mapped.get(id(data.base))


def is_undamaged(path: Path) -> bool:
    return _load(path, is_use=False) is not None


def load(key: str, kind: str) -> Array | None:
    """The entry for `key`, if it is there and undamaged."""
    return _load(entry_path(key, kind))


def discard(file_key: str) -> bool:
    """Drop every entry that was made from a file. Says whether there was any."""
    folder, group, names = cache_folder(), group_of(file_key), []
    with contextlib.suppress(OSError):
        ours = (p.name for p in folder.iterdir() if p.name.startswith(group) and is_ours(p.name))
        names = [name for name in ours if not name.endswith(CLAIM_SUFFIX)]
        for name in names:
            (folder / name).unlink(missing_ok=True)
    return bool(names)


def uncached(build: Callable[[Entry], None]) -> Array:
    """Build an entry for this process alone."""
    folder = Path(tempfile.gettempdir())
    with explained(folder, "Free some space, or set TMPDIR to a folder on a larger disk."):
        entry = Entry(folder)
        try:
            build(entry)
            return entry.map()
        finally:
            entry.discard()


def _load(path: Path, *, is_use: bool = True) -> Array | None:
    stop_if_exiting()
    try:
        if not (path.exists() and make_private(path.parent)):  # looking makes no folder
            return None
        with path.open("rb", buffering=0) as file:
            lock(file.fileno(), fcntl.LOCK_SH)
            if not is_at(file.fileno(), path):  # it was being evicted
                return None
            stat, stored = os.fstat(file.fileno()), map_descriptor(file.fileno())
    except OSError:
        return None
    if not is_intact(path, stored, stat):
        return None
    if is_use:
        note_use(path, len(stored))
        _remember(stored, path, stat)
    return stored[:-TRAILER_BYTES]


@contextlib.contextmanager
def _claimed(entry: Path) -> Iterator[int]:
    """Wait to be the only one who builds an entry."""
    path = entry.with_name(entry.name + CLAIM_SUFFIX)
    while True:
        if not make_private(path.parent):
            raise PermissionError
        claim = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        _claims.add(claim)
        try:
            wait_for_lock(claim)
            if is_at(claim, path):  # or else whoever held it has removed it
                try:
                    yield claim
                finally:
                    if is_at(claim, path):
                        path.unlink(missing_ok=True)
                return
        finally:
            _claims.discard(claim)
            release(claim)
