"""The files of one or more folders, numbered in one series, and reading each of them whole."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.allowance import charge
from ragbag.errors import CorruptFileError, LimitError, place
from ragbag.formats.media_folder.kernels import OPEN_FLAGS, read_files
from ragbag.kernels.memory import address_of
from ragbag.limits import MAX_MEDIA_FILE_BYTES
from ragbag.schema.dtypes import UINT8
from ragbag.storage.files import File
from ragbag.storage.find import FileGroup
from ragbag.storage.location import LocalLocation
from ragbag.storage.threads import in_parallel

BYTES_AT_ONCE = 16 * 2**20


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

    def read(self, numbers: list[int], *, as_views: bool) -> list[bytes | memoryview]:
        """Each file's content. With `as_views` it may be a view of memory that files share."""
        contents: list[bytes | memoryview] = []
        if self.is_remote:
            found: Iterator[bytes | memoryview] = in_parallel(self._fetch, numbers, remote=True)
        else:
            found = _read_local(list(map(self.name, numbers)))
        for content in found:
            charge(len(content))
            contents.append(content if as_views else bytes(content))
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

    def _fetch(self, number: int) -> bytes:
        file = self._file(number)
        _check_size(file.name, file.size)
        return file.map().tobytes()


def _read_local(paths: list[str]) -> Iterator[bytes | memoryview]:
    names = [os.fsencode(path) + b"\0" for path in paths]
    joined = np.frombuffer(b"".join(names), UINT8)
    starts = np.array([0, *itertools.accumulate(map(len, names))], np.int64)
    done, ends = 0, np.empty(len(paths), np.int64)
    while done < len(paths):
        memory = buffers.empty((BYTES_AT_ONCE,), UINT8, is_scratch=True)
        count = read_files(
            address_of(joined),
            address_of(starts[done:]),
            len(paths) - done,
            address_of(memory),
            len(memory),
            address_of(ends),
        )
        for start, end in itertools.pairwise([0, *ends[:count].tolist()]):
            yield memory[start:end].data
        if not count:
            yield _read_alone(paths[done])
        done += max(count, 1)


def _read_alone(path: str) -> bytes:
    """Read a file that is too large for the kernel's memory, or say why it cannot be read."""
    try:
        descriptor = os.open(path, OPEN_FLAGS)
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
