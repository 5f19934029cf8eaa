"""A limit on the memory that a thread allocates for batches which nobody has asked for yet.

How large records are shows only while they are read. Whatever makes room for them says so here
first, and a read that would pass its limit ends before it has taken the memory.
"""

from __future__ import annotations

import math
import threading


class Exceeded(BaseException):
    """It is not an `Exception`, so that it passes through a map that catches those."""


class Allowance:
    """Applies to the thread that enters it."""

    def __init__(self, limit: float) -> None:
        self.limit, self.used = limit, 0

    def __enter__(self) -> None:
        self._outer, _this_thread.allowance = _this_thread.allowance, self

    def __exit__(self, *_: object) -> None:
        _this_thread.allowance = self._outer


class _ThisThread(threading.local):
    allowance: Allowance | None = None


_this_thread = _ThisThread()


def remaining() -> float:
    """The bytes that this thread may still allocate."""
    allowance = _this_thread.allowance
    return allowance.limit - allowance.used if allowance else math.inf


def charge(size: int) -> None:
    """Count `size` bytes against this thread's allowance, if it has one."""
    if allowance := _this_thread.allowance:
        allowance.used += size
        if allowance.used > allowance.limit:
            raise Exceeded
