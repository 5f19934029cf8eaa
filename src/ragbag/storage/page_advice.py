"""Asking the system to read parts of mapped files before they are needed."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterable

from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array
from ragbag.storage.mapping import libc

STEP_BYTES = 2**17
"""Linux cuts one request down to the disk's read-ahead size, which may be this small."""

LONG_BYTES = 2**20
MADV_POPULATE_READ = 22  # since Linux 5.14

libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def _pages(data: Array, start: int, stop: int) -> range:
    first = address_of(data) + max(start, 0)
    return range(first - first % mmap.PAGESIZE, address_of(data) + min(stop, len(data)))


def is_in_memory(data: Array, start: int, stop: int) -> bool:
    """Linux says so of any file that this user may not write, so a yes can be wrong."""
    pages = _pages(data, start, stop)
    flags = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
    return not libc.mincore(pages.start, len(pages), flags) and all(f & 1 for f in flags.raw)


def read_soon(data: Array, extents: Iterable[tuple[int, int]]) -> None:
    for start, stop in extents:
        pages = _pages(data, start, stop)
        # Faults bring a long stretch in as large pages, at half the cost of MADV_WILLNEED's small
        # ones. They also read a little past its ends, so short stretches are left to that.
        is_long = sys.platform == "linux" and len(pages) >= LONG_BYTES
        if is_long and not libc.madvise(pages.start, len(pages), MADV_POPULATE_READ):
            continue
        for address in pages[::STEP_BYTES]:
            libc.madvise(address, min(STEP_BYTES, pages.stop - address), mmap.MADV_WILLNEED)
