"""Noticing that a mapped file was rewritten in place, before reading it ends in SIGBUS.

A file that is replaced by a rename, or deleted, does no harm: the mapping keeps the old one.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from ragbag.storage.files import File

SECONDS_PER_FILE = 1e-4
"""Between checks, so that they take about 2% of a reader's time at most."""

AT_FDCWD, STATX_BASIC_STATS, STATX_BYTES = -100, 0x7FF, 256

# Unlike os.stat, this keeps the GIL, which can take milliseconds to get back for each file.
_statx = getattr(ctypes.PyDLL(None), "statx", None)


class Watch:
    def __init__(self) -> None:
        self._files: dict[int, tuple[File, bytes, bytes]] = {}

    def add(self, number: int, file: File) -> None:
        self._files[number] = file, os.fsencode(file.name), b""

    @property
    def interval(self) -> float:
        return SECONDS_PER_FILE * len(self._files)

    def check(self, is_same: Callable[[int], bool]) -> None:
        """`is_same` compares a file's content with what it was, as `touch` alone is no fault."""
        status = ctypes.create_string_buffer(STATX_BYTES)
        for number, (file, name, before) in self._files.copy().items():
            is_known = _statx and not _statx(AT_FDCWD, name, 0, STATX_BASIC_STATS, status)
            if is_known and status.raw == before:
                continue
            try:
                stat = os.stat(name)  # noqa: PTH116
            except OSError:
                stat = None
            if stat is None or stat.st_ino != file.inode:
                self._files.pop(number, None)
                continue
            if not file.is_as(stat):
                if stat.st_size != file.size or not is_same(number):
                    raise file.changed()
                file = file.replace(version=str(stat.st_mtime_ns))
            self._files[number] = file, name, status.raw
