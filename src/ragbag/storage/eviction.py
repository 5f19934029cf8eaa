"""Keeping the cache within its limit.

A file in use holds a shared lock for as long as it is mapped, and one that is being built has a
locked, sparse claim of its final size. So a listing tells what is needed, and a lock what may go.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from ragbag.storage.locks import if_unused, taking_turns

CLAIM_SUFFIX = ".claim"
SPARE_DISK_BYTES = 2**30
STALE_SECONDS = 60

# The folder may be one that the user keeps other things in.
_OURS = re.compile(r"[0-9a-f]{32}\.[a-z]+(\.claim)?|\.ragbag-[0-9a-f]{16}\.tmp")

_unlisted: dict[Path, int] = {}
"""The bytes that this process has added to each cache since it last listed it."""


def make_room(folder: Path, limit: int, claim: int, size: int) -> None:
    """Raise a claim to `size`, and first evict what has gone unused for longest.

    If the files in use leave no room, the claim is still granted: waiting could deadlock.
    """
    added = size - os.fstat(claim).st_size
    # Listing the cache for each of thousands of small indexes would take quadratic time.
    unlisted = _unlisted[folder] = _unlisted.get(folder, limit) + added
    if unlisted <= limit // 4096:
        os.ftruncate(claim, size)
        return
    _unlisted[folder] = 0
    with contextlib.suppress(FileNotFoundError), taking_turns(folder):
        entries = _entries(folder)
        disk = shutil.disk_usage(folder)
        excess = max(
            sum(size for _, size, _ in entries) + added - (limit - limit // 64),
            added + min(SPARE_DISK_BYTES, disk.total // 16) - disk.free,
        )
        for _, entry_size, path in sorted(entries):
            if excess <= 0:
                break
            if _remove(path):
                excess -= entry_size
        os.ftruncate(claim, size)


def _entries(folder: Path) -> list[tuple[float, int, Path]]:
    """When each entry was last used, and its size. What killed processes left is removed."""
    entries = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):
                stat, path = entry.stat(), folder / entry.name
                if entry.name.startswith("."):  # its claim counts for it
                    if time.time() - stat.st_mtime > STALE_SECONDS:
                        _remove(path)
                elif not (entry.name.endswith(CLAIM_SUFFIX) and _remove(path)):
                    entries.append((stat.st_mtime, stat.st_size, path))
    return entries


def _remove(path: Path) -> bool:
    with if_unused(path) as is_unused:
        if is_unused:
            path.unlink(missing_ok=True)
        return is_unused
