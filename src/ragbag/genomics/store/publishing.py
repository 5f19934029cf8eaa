"""Makes a store appear whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ragbag.errors import ExistsError, UsageError, place
from ragbag.genomics.store import cohort, reference
from ragbag.storage import locks


@contextlib.contextmanager
def publishing(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to build in, which becomes `target` on a clean exit."""
    target = target.expanduser().resolve()
    _check_free(target, overwrite)
    # Its name is fixed, so the next build clears away whatever a killed one left.
    workshop = target.with_name(f".{target.name}.building")
    with _claimed(workshop, target):
        folder = workshop / "store"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield folder
        _check_free(target, overwrite)
        if target.exists():
            _move_into(folder, target)
        else:
            folder.rename(target)


@contextlib.contextmanager
def _claimed(workshop: Path, target: Path) -> Iterator[None]:
    """Make the folder and keep other builds out of it; remove it afterwards."""
    workshop.mkdir(parents=True, exist_ok=True)
    lock = workshop / "lock"
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    is_taken = False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error means that the file system has no locks
        is_taken = isinstance(error, BlockingIOError)
    if is_taken or not locks.is_at(descriptor, lock):
        locks.release(descriptor)
        raise ExistsError(f"{place(target)}: another process is building this store.")
    try:
        yield
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
        locks.release(descriptor)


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
