"""Files as read-only byte arrays, which hold no descriptor."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from pathlib import Path

import numpy as np

from ragbag.schema.dtypes import Array

MAP_COUNT_LIMIT = Path("/proc/sys/vm/max_map_count")
USUAL_MAP_COUNT_LIMIT = 65_530
MAP_FAILED = ctypes.c_void_p(-1).value

# Python's mmap keeps a descriptor for each file, and pyarrow's cannot map one that holds a lock.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self._unmap = functools.partial(libc.munmap, address, size)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }

    def __del__(self) -> None:
        self._unmap()


def map_descriptor(descriptor: int) -> Array:
    """Map a file for as long as the array lives. On Linux, its `flock` lasts just as long."""
    size = os.fstat(descriptor).st_size
    if not size:
        return np.frombuffer(b"", np.uint8)
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"cannot map a file: {os.strerror(ctypes.get_errno())}")
    return np.asarray(_Mapping(address, size))


def map_file(path: str | os.PathLike[str]) -> Array:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return map_descriptor(file.fileno())


@functools.cache
def most_mapped_files() -> int:
    """How many files one dataset may keep mapped. Each may bring an index, and others need room."""
    limit = int(MAP_COUNT_LIMIT.read_text()) if MAP_COUNT_LIMIT.exists() else USUAL_MAP_COUNT_LIMIT
    return limit // 4
