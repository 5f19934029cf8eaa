"""Keeping the cache within its limit.

A file in use holds a shared lock for as long as it is mapped, and one that is being built has a
locked, sparse claim of its final size. So a listing tells what is needed, and a lock what may go.
Listing for each of thousands of entries would take quadratic time, so between listings all
processes add what they claim to a tally.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
import time
from pathlib import Path

from ragbag.storage.cache_folder import CLAIM_SUFFIX, PRIVATE_FILE, RECEIPT_SUFFIX, is_ours
from ragbag.storage.integrity import receipt_path
from ragbag.storage.locks import if_unused, taking_turns
from ragbag.storage.publish import PENDING_NAME

SPARE_DISK_BYTES = 2**30
STALE_SECONDS = 60
SLACK = 64
"""An eviction frees this fraction of the limit more than it must, so that the next is far off."""

TALLY_NAME = ".ragbag-tally"
TALLY = struct.Struct("<qqq")
"""When the cache was last listed, the bytes that were left then, and those claimed since."""

TALLY_SECONDS = 3600
"""After this long the cache is listed in any case, to remove what killed processes left."""


def make_room(folder: Path, limit: int, claim: int, size: int) -> None:
    """Raise a claim to `size`, and first evict what has gone unused for longest.

    If the files in use leave no room, the claim is still granted: waiting could deadlock.
    """
    added = size - os.fstat(claim).st_size
    with contextlib.suppress(FileNotFoundError), taking_turns(folder):
        descriptor = os.open(folder / TALLY_NAME, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        with os.fdopen(descriptor, "r+b", buffering=0) as tally:
            stored = tally.read(TALLY.size)
            when, listed, claimed = TALLY.unpack(stored) if len(stored) == TALLY.size else (0, 0, 0)
            is_known = abs(time.time() - when) < TALLY_SECONDS and min(listed, claimed) >= 0
            claimed += added
            disk = shutil.disk_usage(folder)
            shortage = added + min(SPARE_DISK_BYTES, disk.total // 16) - disk.free
            # When all is in use, a listing frees nothing, so the next waits for some growth.
            is_due = (listed + claimed > limit or shortage > 0) and claimed > limit // SLACK**2
            if is_due or not is_known:
                room = limit - limit // SLACK - added
                listed = _evict(folder, room, shortage) + added
                when, claimed = int(time.time()), 0
            os.pwrite(descriptor, TALLY.pack(when, listed, claimed), 0)
        os.ftruncate(claim, size)


def _evict(folder: Path, room: int, shortage: int) -> int:
    """Leave at most `room` bytes, and free at least `shortage`. Returns the bytes that are left."""
    entries = _entries(folder)
    total = sum(size for _, size, _ in entries)
    goal = min(room, total - shortage)
    for _, size, name in sorted(entries):
        if total <= goal:
            break
        if _remove(folder / name):
            total -= size
    return total


def _entries(folder: Path) -> list[tuple[int, int, str]]:
    """When each entry was last used, its size and its name. What killed processes left goes."""
    stats = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            if is_ours(entry.name):
                stats[entry.name] = entry.stat()
            elif PENDING_NAME.fullmatch(entry.name) and _is_stale(entry.stat()):
                _remove(folder / entry.name)  # one that stays is counted by its claim
    entries = []
    for name, stat in stats.items():
        if name.endswith(RECEIPT_SUFFIX):
            if name.removesuffix(RECEIPT_SUFFIX) not in stats:
                (folder / name).unlink(missing_ok=True)
        elif not (name.endswith(CLAIM_SUFFIX) and _remove(folder / name)):
            last_used = stats.get(name + RECEIPT_SUFFIX, stat).st_mtime_ns
            entries.append((last_used, stat.st_size, name))
    return entries


def _is_stale(stat: os.stat_result) -> bool:
    return time.time() - stat.st_mtime > STALE_SECONDS


def _remove(path: Path) -> bool:
    with if_unused(path) as is_unused:
        if is_unused:
            path.unlink(missing_ok=True)
            receipt_path(path).unlink(missing_ok=True)
        return is_unused
