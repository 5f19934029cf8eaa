"""Locks between processes. They need no files of their own, and end when their holder does."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ragbag.storage.threads import pause

PATIENCE_SECONDS = 10.0
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.0002, 0.02


def lock(descriptor: int, kind: int) -> bool:
    """False if the lock is taken and `kind` does not wait, or the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind)
    except OSError:
        return False
    return True


def wait_for_lock(descriptor: int, patience: float = math.inf) -> None:
    """Take an exclusive lock, where the file system has locks.

    It polls, because a thread that blocks in `flock` cannot be told that the program is ending.
    """
    deadline, seconds = time.monotonic() + patience, FIRST_POLL_SECONDS
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pause(seconds)
            seconds = min(1.5 * seconds, LONGEST_POLL_SECONDS)


def is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


@contextlib.contextmanager
def if_unused(path: Path) -> Iterator[bool]:
    """Whether it is certain that nobody holds a lock on a file. If so, nobody can in this block."""
    try:
        descriptor = os.open(path, os.O_RDWR)  # NFS gives exclusive locks only to writers
    except OSError:
        yield False
        return
    try:
        yield lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) and is_at(descriptor, path)
    finally:
        release(descriptor)


def release(descriptor: int) -> None:
    """Closing is not enough, as a child that was forked meanwhile shares the lock."""
    lock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """One process at a time, where the file system allows. A stuck one holds up nobody for long."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        wait_for_lock(descriptor, PATIENCE_SECONDS)
        yield
    finally:
        release(descriptor)
