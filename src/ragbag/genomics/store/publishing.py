"""Makes a store appear whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ragbag.errors import CorruptFileError, ExistsError, UsageError, place
from ragbag.genomics.store import cohort, reference
from ragbag.storage import locks

KEPT_BYTES = 64 * 2**20
"""After an error in the input, finished parts stay for the next try if they are this large."""

_held_locks: set[int] = set()


class Folders(NamedTuple):
    store: Path
    """Becomes the store."""

    parts: Path
    """Keeps what an interrupted build left in it."""

    scratch: Path


@contextlib.contextmanager
def publishing(target: Path, *, overwrite: bool) -> Iterator[Folders]:
    """Folders to build in, one of which becomes `target` on a clean exit."""
    target = target.expanduser().resolve()
    _check_free(target, overwrite)
    # Its name is fixed, so that the next build finds whatever a killed one left.
    work = target.with_name(f".{target.name}.building")
    folders = Folders(*(work / name for name in Folders._fields))
    with _locked(work, target):
        for folder in (folders.store, folders.scratch):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        try:
            yield folders
            _check_free(target, overwrite)
            if target.exists():
                _move_into(folders.store, target)
            else:
                folders.store.rename(target)
        except BaseException as error:
            is_bad_input = isinstance(error, UsageError | CorruptFileError)
            done = sum(part.stat().st_size for part in folders.parts.glob("*.arrow"))
            is_worth_keeping = done >= (KEPT_BYTES if is_bad_input else 1)
            unwanted = [folders.store, folders.scratch] if is_worth_keeping else [work]
            for folder in unwanted:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def _locked(work: Path, target: Path) -> Iterator[None]:
    """Make the folder, and keep other builds out of it."""
    work.mkdir(parents=True, exist_ok=True)
    lock = work / "lock"
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    is_taken = False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error means that the file system has no locks
        is_taken = isinstance(error, BlockingIOError)
    if is_taken or not locks.is_at(descriptor, lock):
        locks.release(descriptor)
        raise ExistsError(f"{place(target)}: another process is building this store.")
    _held_locks.add(descriptor)
    try:
        yield
    finally:
        _held_locks.discard(descriptor)
        locks.release(descriptor)


def _drop_locks() -> None:
    """A worker that outlives a killed build must not keep the next one out."""
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_drop_locks)


def _check_free(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise UsageError(f"{place(target)} is a file. A store is a folder: choose another path.")
    if not overwrite and target.exists() and os.listdir(target):  # noqa: PTH208
        raise ExistsError(f"{place(target)} exists. Pass overwrite=True to replace the store.")


def _move_into(folder: Path, target: Path) -> None:
    """The variants name their reference, so replacing them switches the whole store at once.

    Nothing else that the user keeps in the folder is touched.
    """
    (target / reference.FOLDER).mkdir(exist_ok=True)
    (new,) = (folder / reference.FOLDER).iterdir()
    kept = new.replace(target / reference.FOLDER / new.name)
    (folder / cohort.FILE).replace(target / cohort.FILE)
    for old in kept.parent.glob(reference.PATTERN):
        if old != kept:
            old.unlink()
