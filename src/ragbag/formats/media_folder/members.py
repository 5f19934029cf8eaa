"""The files of one or more folders, numbered in one series, and reading each of them whole."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence

from ragbag.batch.allowance import charge
from ragbag.errors import CorruptFileError, LimitError, place
from ragbag.limits import MAX_MEDIA_FILE_BYTES
from ragbag.storage.files import File
from ragbag.storage.find import FileGroup
from ragbag.storage.location import LocalLocation
from ragbag.storage.threads import ask_each


class FolderFiles:
    def __init__(self, groups: Sequence[FileGroup]) -> None:
        self.groups = groups
        self.firsts = [0, *itertools.accumulate(len(group.paths) for group in groups)]
        self.is_remote = not all(isinstance(group.root, LocalLocation) for group in groups)
        self._others: list[File] = []

    def add(self, file: File) -> int:
        """Number a file that is in no group, such as the picture that goes with a sound."""
        self._others.append(file)
        return self.firsts[-1] + len(self._others) - 1

    def path(self, number: int) -> str:
        """From the folder that was opened."""
        if number >= self.firsts[-1]:
            return self._file(number).relative
        group, index = self._find(number)
        return group.paths[index]

    def name(self, number: int) -> str:
        """The whole path or URL."""
        if number >= self.firsts[-1]:
            return self._file(number).name
        group, index = self._find(number)
        return f"{group.root.name.rstrip('/')}/{group.paths[index]}"

    def read(self, numbers: list[int]) -> list[bytes]:
        contents = []
        for content in ask_each(self._read, numbers, remote=self.is_remote):
            charge(len(content))
            contents.append(content)
        return contents

    def mapped(self, numbers: list[int]) -> Iterator[memoryview]:
        """For a look at each file's header. A mapping ends when the next is asked for."""
        return (self._file(number).map().data for number in numbers)

    def _find(self, number: int) -> tuple[FileGroup, int]:
        which = bisect.bisect_right(self.firsts, number) - 1
        return self.groups[which], number - self.firsts[which]

    def _file(self, number: int) -> File:
        if number >= self.firsts[-1]:
            return self._others[number - self.firsts[-1]]
        group, index = self._find(number)
        return group.member(index)

    def _read(self, number: int) -> bytes:
        if self.is_remote:
            file = self._file(number)
            _check_size(file.name, file.size)
            return file.map().tobytes()
        return _read_local(self.name(number))


def _read_local(path: str) -> bytes:
    """With as few system calls as can be, since each one lets go of the GIL."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang the reader
        try:
            _check_size(path, size := os.fstat(descriptor).st_size)
            return os.pread(descriptor, size, 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise CorruptFileError(
            f"{place(path)} cannot be read ({error.strerror}). Restore it, or open the data again."
        ) from None


def _check_size(name: str, size: int) -> None:
    if size > MAX_MEDIA_FILE_BYTES:
        raise LimitError(
            f"{place(name)} has {size} bytes, past the limit of {MAX_MEDIA_FILE_BYTES} for one "
            "picture or sound. Move it out of the folder."
        )
