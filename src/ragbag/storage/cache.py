"""The cache: indexes, and local copies of files that cannot be mapped where they lie.

All processes of a machine share it. Each entry is built once, and stays as long as it is mapped.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ragbag.errors import LimitError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.eviction import CLAIM_SUFFIX, make_room
from ragbag.storage.failures import NO_SPACE, explained
from ragbag.storage.locks import is_at, lock, release, taking_turns
from ragbag.storage.mapping import map_descriptor
from ragbag.storage.publish import PendingFile
from ragbag.storage.sizes import format_size, parse_size

DEFAULT_LIMIT = "64GiB"
GROWTH = 1.125
NO_SPACE_REMEDY = "Free some space, or set RAGBAG_CACHE to a folder on a larger disk."

_claims: set[int] = set()


def _drop_claims() -> None:
    """A forked child is building nothing, and must not wait on a lock that it inherited."""
    while _claims:
        os.close(_claims.pop())


os.register_at_fork(after_in_child=_drop_claims)


def cache_folder() -> Path:
    return _folder(os.environ.get("RAGBAG_CACHE"))


@functools.lru_cache(maxsize=1)
def _folder(chosen: str | None) -> Path:
    import platformdirs

    return Path(chosen or platformdirs.user_cache_dir("ragbag")).expanduser()


def cache_limit() -> int:
    return parse_size("RAGBAG_CACHE_LIMIT", os.environ.get("RAGBAG_CACHE_LIMIT") or DEFAULT_LIMIT)


def entry_path(key: str, kind: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.{kind}"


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
        super().__init__(folder)
        self._folder, self._claim, self._reserved = folder, claim, 0
        lock(self.fileno(), fcntl.LOCK_SH)

    def reserve(self, size: int) -> None:
        refuse_oversized(size)
        if self._claim is not None:
            make_room(self._folder, cache_limit(), self._claim, size)
        self._reserved = size

    def write(self, data: bytes | memoryview) -> int:
        needed = self.size + memoryview(data).nbytes
        if needed > self._reserved:
            self.reserve(max(needed, min(int(needed * GROWTH), cache_limit())))
        return super().write(data)

    def map(self) -> Array:
        return map_descriptor(self.fileno())


def cached(
    key: str,
    kind: str,
    build: Callable[[Entry], None],
    is_sound: Callable[[Array], bool] = lambda data: True,
) -> Array:
    """Map the entry for `key`. If it is absent or unsound, one process builds it for all."""
    path = entry_path(key, kind)
    if (data := _load(path, is_sound)) is not None:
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
        if (data := _load(path, is_sound)) is not None:
            return data
        build(entry)
        data = entry.map()
        # The cache may have been deleted. No listing must fall between the claim and the entry.
        with contextlib.suppress(FileNotFoundError, FileExistsError), taking_turns(path.parent):
            path.unlink(missing_ok=True)
            os.ftruncate(claim, 0)
            entry.publish(path, overwrite=False, durable=False)
        return data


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


def _load(path: Path, is_sound: Callable[[Array], bool]) -> Array | None:
    try:
        with path.open("rb", buffering=0) as file:
            lock(file.fileno(), fcntl.LOCK_SH)
            if not is_at(file.fileno(), path):  # it was being evicted
                return None
            data = map_descriptor(file.fileno())
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(file.fileno())
    except OSError:
        return None
    return data if is_sound(data) else None


@contextlib.contextmanager
def _claimed(entry: Path) -> Iterator[int]:
    """Wait to be the only one who builds an entry."""
    path = entry.with_name(entry.name + CLAIM_SUFFIX)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        claim = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _claims.add(claim)
        try:
            lock(claim, fcntl.LOCK_EX)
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
