"""Noticing that a mapped file was rewritten in place, before reading it ends in SIGBUS.

A file that is replaced by a rename, or deleted, does no harm: the mapping keeps the old one.
"""

from __future__ import annotations

import collections
import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from ragbag.errors import CorruptFileError, Error, place
from ragbag.schema.dtypes import Array
from ragbag.storage import cache
from ragbag.storage.files import File, file_of, stamp_of

TIME_PER_STAT = 50
"""A look at a file waits for this many times what it costs, so looks take 2% of a reader's time."""

SAVED_SECONDS = 0.25
"""The time that may be saved up, so that a reader who is not in a hurry has every file checked."""

SECONDS_PER_FILE = 1e-4
"""The least that a look waits."""

FIRST_FILE_SECONDS = 4e-5
"""Less than it takes to open a file and rewrite it."""

FILES_AT_ONCE = 32
COSTS_KEPT = 8
AT_FDCWD, STATX_BASIC_STATS, STATX_BYTES = -100, 0x7FF, 256

# Unlike os.stat, this keeps the GIL, which can take milliseconds to get back for each file.
_statx = getattr(ctypes.PyDLL(None), "statx", None)


class _Copy(File):
    """An entry of the cache, which has a checksum of its own."""

    def changed(self) -> CorruptFileError:
        return CorruptFileError(
            f"{place(self.name)}, a copy in the cache, keeps being damaged while it is read. "
            "Check its disk, or set RAGBAG_CACHE to another."
        )


class Watch:
    """Looks at files in turn, as many as the time since the last check pays for."""

    def __init__(self) -> None:
        self._files: dict[int, tuple[File, bytes, bytes]] = {}
        self._turns: list[int] = []
        self._costs = collections.deque([0.0], COSTS_KEPT)
        self._paid_until = monotonic() - SAVED_SECONDS

    def add(self, number: int, file: File) -> None:
        self._files[number] = file, os.fsencode(file.name), b""

    def add_copy(self, number: int, data: Array) -> None:
        """Watch the entry of the cache that `data` lies in, if it lies in one."""
        if found := cache.entry_behind(data):
            self.add(number, _Copy(**vars(file_of(str(found[0]), "", found[1]))))

    def remove(self, number: int) -> None:
        self._files.pop(number, None)

    @property
    def interval(self) -> float:
        """The seconds until the next check is due."""
        others = min(len(self._files), FILES_AT_ONCE) - 1
        debt = self._paid_until - monotonic()
        return max(debt, FIRST_FILE_SECONDS + SECONDS_PER_FILE * others)

    def check(self, may_go_on: Callable[[int], bool]) -> None:
        """`may_go_on` looks at the content of a file of the same size, as `touch` is no fault.

        For a copy in the cache it is only called if that is damaged, to make it again.
        """
        now, status = monotonic(), ctypes.create_string_buffer(STATX_BYTES)
        for _ in range(len(self._files)):
            if self._paid_until > now:
                return
            turns = self._turns = self._turns or list(self._files)
            # A file keeps its turn until it passes, so that every thread meets its error.
            for number in turns[-1:]:
                self._pay(self._look_at(number, status, may_go_on))
                if turns[-1:] == [number]:
                    del turns[-1:]
        self._paid_until = max(self._paid_until, now - SAVED_SECONDS)

    def _pay(self, seconds: float) -> None:
        # One slow look among quick ones only means that this thread lost the CPU.
        usual = min(seconds, max(self._costs.copy()))
        self._costs.append(seconds)
        self._paid_until += max(TIME_PER_STAT * usual, SECONDS_PER_FILE)

    def _look_at(
        self, number: int, status: ctypes.Array[ctypes.c_char], may_go_on: Callable[[int], bool]
    ) -> float:
        """Returns the seconds that the system took to answer."""
        if (watched := self._files.get(number)) is None:
            return 0.0
        file, name, before = watched
        began = monotonic()
        is_known = _statx and not _statx(AT_FDCWD, name, 0, STATX_BASIC_STATS, status)
        if is_known and status.raw == before:
            return monotonic() - began
        stat = _stat_if_there(file)
        seconds = monotonic() - began
        if stat is None:
            self.remove(number)
            return seconds
        if not file.key.endswith(stamp_of(stat)):
            if not isinstance(file, _Copy):
                _refuse_rewritten(file, stat.st_size, lambda: may_go_on(number))
            elif not cache.is_undamaged(Path(file.name)):
                if _stat_if_there(file) and not may_go_on(number):
                    raise file.changed()
                return seconds
            file = file.replace(key=stamp_of(stat))
        self._files[number] = file, name, status.raw
        return seconds


def _refuse_rewritten(file: File, size: int, may_go_on: Callable[[], bool]) -> None:
    if size != file.size:
        raise file.changed()
    try:
        if not may_go_on():
            raise file.changed()
    except Error:
        if _stat_if_there(file):
            raise


def _stat_if_there(file: File) -> os.stat_result | None:
    """None if the file has been deleted, or another has taken its name.

    That does no harm, but it makes a check that is under way fail. So ask again after a failure.
    """
    try:
        stat = os.stat(file.name)  # noqa: PTH116
    except OSError:
        return None
    return stat if stat.st_ino == file.inode else None
