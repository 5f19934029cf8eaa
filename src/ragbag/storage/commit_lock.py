"""Taking turns to commit to a remote folder. The lock is an object that only one can create."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from ragbag.errors import CorruptFileError, Error, ExistsError, NotFoundError
from ragbag.storage.location import Location
from ragbag.storage.manifest import COMMIT_LOCK

PATIENCE_SECONDS = 30.0
"""A commit takes a listing and one small upload, so a job that holds the lock longer is dead."""

POLL_SECONDS = 0.2


@contextlib.contextmanager
def commit_lock(folder: Location, job: str) -> Iterator[None]:
    _acquire(folder, job.encode())
    try:
        yield
    finally:
        with contextlib.suppress(OSError, Error):  # the next job breaks a lock that stays
            if _holder(folder) == job.encode():
                folder.delete([COMMIT_LOCK])


def _acquire(folder: Location, job: bytes) -> None:
    waited_for, deadline = None, 0.0
    while True:
        with contextlib.suppress(ExistsError):
            (folder / COMMIT_LOCK).put_bytes(job, overwrite=False)
            return
        holder = _holder(folder)
        if holder == job:  # the upload was tried again, after its first answer was lost
            return
        if holder != waited_for:
            waited_for, deadline = holder, time.monotonic() + PATIENCE_SECONDS
        elif holder is not None and time.monotonic() > deadline:
            # Others may be breaking the lock too. The last to write its name has it.
            (folder / COMMIT_LOCK).put_bytes(job, overwrite=True)
            time.sleep(POLL_SECONDS)
        time.sleep(POLL_SECONDS)


def _holder(folder: Location) -> bytes | None:
    try:
        file = (folder / COMMIT_LOCK).file()
        return file.read(0, file.size)
    except (NotFoundError, CorruptFileError):  # it was released, or has just changed hands
        return None
