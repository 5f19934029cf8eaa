"""Makes a store appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from ragbag.errors import ExistsError, UsageError, place
from ragbag.genomics.store import cohort, reference


@contextlib.contextmanager
def publishing(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to build in, which becomes `target` on a clean exit."""
    target = target.expanduser().resolve()
    _check_free(target, overwrite)
    # Its name is fixed, so the next build clears away whatever a killed one left.
    workshop = target.with_name(f".{target.name}.building")
    workshop.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workshop / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ExistsError(f"{place(target)}: another process is building this store.") from None
    try:
        folder = workshop / "store"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield folder
        _check_free(target, overwrite)
        if target.exists():
            _move_into(folder, target)
        else:
            folder.rename(target)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
        lock.release()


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
