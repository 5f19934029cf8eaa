"""Reading many local files in one call.

Python gives up the GIL at each of a file's four system calls, and a loader's thread may wait
milliseconds to have it again while the main thread runs Python.
"""

from __future__ import annotations

import os
from typing import Any

from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import (
    I32,
    I64,
    call,
    declare_access,
    operation,
    pointer,
    set_word,
    word_at,
)

OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
"""A pipe must not hang the reader."""


@kernel
def read_files(paths: int, path_starts: int, count: int, target: int, room: int, ends: int) -> int:
    """Put files end to end at `target`, and note where each ends. Gives how many were read.

    It stops at a file that does not fit or cannot be read. Each path ends with a zero byte.
    """
    used = 0
    for number in range(count):
        descriptor = _open(paths + word_at(path_starts, number))
        if descriptor < 0:
            return number
        size = _size_of(descriptor)
        is_read = 0 <= size <= room - used and _read(descriptor, target + used, size) == size
        _close(descriptor)
        if not is_read:
            return number
        used += size
        set_word(ends, number, used)
    return count


@operation(1)
def _open(builder: Any, path: Any) -> Any:
    return builder.sext(call(builder, "open", I32, pointer(builder, path), I32(OPEN_FLAGS)), I64)


@operation(1)
def _size_of(builder: Any, descriptor: Any) -> Any:
    return call(builder, "lseek", I64, builder.trunc(descriptor, I32), I64(0), I32(os.SEEK_END))


@operation(3)
def _read(builder: Any, descriptor: Any, target: Any, size: Any) -> Any:
    declare_access(builder, target, size, is_store=True)
    arguments = builder.trunc(descriptor, I32), pointer(builder, target), size, I64(0)
    return call(builder, "pread", I64, *arguments)


@operation(1)
def _close(builder: Any, descriptor: Any) -> Any:
    return builder.sext(call(builder, "close", I32, builder.trunc(descriptor, I32)), I64)
