"""Files as read-only byte arrays, which hold no descriptor."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from ragbag.memory import usable_memory
from ragbag.schema.dtypes import Array

MAP_COUNT_LIMIT = Path("/proc/sys/vm/max_map_count")
USUAL_MAP_COUNT_LIMIT = 65_530
COPIED_FILE_BYTES = 4 * 2**20
SHARE_OF_MEMORY = 4
"""Copies of small files take at most a quarter of it."""

MAP_FAILED = ctypes.c_void_p(-1).value

# Python's mmap keeps a descriptor for each file, and pyarrow's cannot map one that holds a lock.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


_mapped: set[int] = set()
"""The address of each file that this process has mapped."""


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        _mapped.add(address)
        self._forget = functools.partial(_mapped.discard, address)
        self._unmap = functools.partial(libc.munmap, address, size)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }

    def __del__(self) -> None:
        self._forget()
        self._unmap()


def map_descriptor(descriptor: int) -> Array:
    """Map a file for as long as the array lives. On Linux, its `flock` lasts just as long.

    A process can have only so many mappings, so once it has many, small files are copied instead.
    """
    size = os.fstat(descriptor).st_size
    if not size:
        return np.frombuffer(b"", np.uint8)
    if not _is_sparing() or not _copies.has_room_for(size):
        return _map(descriptor, size)
    return _copies.read(descriptor, size)


def _map(descriptor: int, size: int) -> Array:
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"cannot map a file: {os.strerror(ctypes.get_errno())}")
    return np.asarray(_Mapping(address, size))


def drop_pages(data: Array) -> None:
    """Stop counting a mapped file's pages as this process's. They stay readable, and in memory."""
    whole = data.base if isinstance(data.base, np.ndarray) else data
    if isinstance(whole.base, _Mapping):  # for a copy, this would discard the bytes
        libc.madvise(
            ctypes.c_void_p(whole.ctypes.data), ctypes.c_size_t(whole.nbytes), mmap.MADV_DONTNEED
        )


class _Copies:
    """Files that were read into memory in place of being mapped."""

    def __init__(self) -> None:
        self._bytes = 0  # threads may race here, which only moves the limit a little

    @functools.cached_property
    def _most_bytes(self) -> int:
        return usable_memory() // SHARE_OF_MEMORY

    def has_room_for(self, size: int) -> bool:
        return size <= COPIED_FILE_BYTES and self._bytes + size <= self._most_bytes

    def read(self, descriptor: int, size: int) -> Array:
        copy = np.frombuffer(os.pread(descriptor, size, 0), np.uint8)
        self._add(size)
        weakref.finalize(copy, self._add, -size).atexit = False
        return copy

    def _add(self, size: int) -> None:
        self._bytes += size


_copies = _Copies()


@functools.cache
def most_mapped_files() -> int:
    """A quarter of the mappings that a process may have.

    Two quarters are for files that stay mapped, one for those that come and go, and one is left
    for the rest of the program.
    """
    limit = int(MAP_COUNT_LIMIT.read_text()) if MAP_COUNT_LIMIT.exists() else USUAL_MAP_COUNT_LIMIT
    return limit // 4


def _is_sparing() -> bool:
    return len(_mapped) >= 2 * most_mapped_files()


def may_stay_mapped(size: int) -> bool:
    """Whether the process has room to keep one more file for as long as its dataset is open."""
    return not _is_sparing() or _copies.has_room_for(size)


def mappings_to_free() -> int:
    """How far the process is over its budget."""
    return max(0, len(_mapped) - 3 * most_mapped_files())
