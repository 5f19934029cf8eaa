"""Asking the system, from a kernel, for pages of a mapped file that a read is about to touch."""

from __future__ import annotations

import mmap
from typing import Any

from numba import types

from ragbag.kernels.jit import helper
from ragbag.kernels.memory import I32, call, operation, pointer
from ragbag.storage.page_advice import STEP_BYTES

PAGE_BYTES = mmap.PAGESIZE

MAX_VALUE_BYTES = 4 * 2**20
"""The system's own read-ahead suits a larger value, and wastes little beside it."""


@operation(2, types.void)
def _will_need(builder: Any, address: Any, size: Any) -> None:
    call(builder, "madvise", I32, pointer(builder, address), size, I32(mmap.MADV_WILLNEED))


@helper
def ask_for_pages(start: int, stop: int) -> None:
    """Start reading just the pages between two addresses, without waiting. Harmless anywhere."""
    if 0 < stop - start <= MAX_VALUE_BYTES:
        for address in range(start & -PAGE_BYTES, stop, STEP_BYTES):
            _will_need(address, min(STEP_BYTES, stop - address))
