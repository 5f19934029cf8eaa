"""Noticing that a mapped file was rewritten in place, before reading it ends in SIGBUS.

A file that is replaced by a rename, or deleted, does no harm: the mapping keeps the old one.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from ragbag.storage.files import File, stamp_of

SECONDS_PER_FILE = 1e-4
"""Between checks, so that they take about 2% of a reader's time at most."""

FIRST_FILE_SECONDS = 4e-5
"""Less than it takes to open a file and rewrite it."""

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
        return FIRST_FILE_SECONDS + SECONDS_PER_FILE * (len(self._files) - 1)

    def check(self, may_go_on: Callable[[int], bool]) -> None:
        """`may_go_on` looks at the content of a file of the same size, as `touch` is no fault."""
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
            if not file.key.endswith(stamp_of(stat)):
                if stat.st_size != file.size or not may_go_on(number):
                    raise file.changed()
                file = file.replace(key=stamp_of(stat))
            self._files[number] = file, name, status.raw
