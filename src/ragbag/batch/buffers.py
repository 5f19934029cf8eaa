"""Memory for batches. Large blocks are reused, but only once nobody holds them.

Fresh memory costs a page fault for every 4 KiB, which is slower than filling it.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from ragbag.batch import allowance
from ragbag.errors import LimitError
from ragbag.kernels.memory import CACHE_LINE
from ragbag.limits import MAX_BATCH_BYTES
from ragbag.schema.dtypes import Array, DType

SMALLEST_POOLED = 64 * 2**10
LARGEST_STEP = 16 * 2**20
MAX_IDLE_BYTES = 256 * 2**20

# A lease can end in any thread and inside the garbage collector, so there is no lock to wait for:
# each change below is a single list or dict operation, which is atomic with or without the GIL.
_idle: dict[int, list[Array]] = {}
_leased: dict[int, tuple[weakref.ref[Any], Array]] = {}


def empty(shape: tuple[int, ...], dtype: DType, *, is_scratch: bool = False) -> Array:
    """`np.empty`, from the pool when large. Scratch for one value does not count as read ahead."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED or dtype.hasobject:
        return np.empty(shape, dtype)
    allowance.charge(0 if is_scratch else size)
    try:
        if size > MAX_BATCH_BYTES:
            raise MemoryError
        block = _take(_size_class(size))
    except MemoryError:
        raise LimitError(
            f"an array of shape {shape} takes {size} bytes, which is past the memory here or the "
            f"limit of {MAX_BATCH_BYTES} for one field. Use smaller batches, or less padding."
        ) from None
    # NumPy makes every view of this array, however derived, hold this array itself. Each lease has
    # a memoryview of its own, since threads cannot share one on free-threaded Python.
    lease = np.frombuffer(block.data, dtype, size // dtype.itemsize)
    watcher = weakref.ref(lease, _give_back)
    _leased[id(watcher)] = watcher, block
    return lease.reshape(shape)


def copy(array: Array) -> Array:
    if array.nbytes < SMALLEST_POOLED:
        return array.copy()
    copied = empty(array.shape, array.dtype)
    copied[...] = array
    return copied


def concatenate(arrays: list[Array]) -> Array:
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=empty(shape, np.result_type(*{a.dtype for a in arrays})))


def _size_class(size: int) -> int:
    """Few sizes, so that batches that differ take turns in a few blocks, which stay in the cache.

    The part of a block that is never written takes no memory.
    """
    step = min(1 << (size - 1).bit_length(), LARGEST_STEP)
    return -(-size // step) * step


def _take(size: int) -> Array:
    for roomy in (size, _size_class(size + 1)):  # a little waste beats page faults
        try:
            return _idle[roomy].pop()
        except (KeyError, IndexError):
            continue
    if _idle_bytes() > MAX_IDLE_BYTES // 2:
        _idle.clear()  # these sizes have gone out of use
    memory = np.empty(size + CACHE_LINE, np.uint8)
    # With `address_of`, the checked mode would let kernels use the block between its leases.
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def _give_back(watcher: weakref.ref[Any]) -> None:
    _, block = _leased.pop(id(watcher))
    if _idle_bytes() < MAX_IDLE_BYTES:
        _idle.setdefault(len(block), []).append(block)


def _idle_bytes() -> int:
    return sum([size * len(blocks) for size, blocks in _idle.copy().items()])
