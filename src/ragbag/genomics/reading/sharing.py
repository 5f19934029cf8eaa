"""Spreads one large read over whichever CPUs other reads leave idle."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from ragbag.cpus import usable_cpus

MAX_THREADS = 8
"""More threads than this would only wait for the memory bus."""

_readers: set[int] = set()


@functools.cache
def _helpers() -> tuple[ThreadPoolExecutor, int]:
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    threads = min(usable_cpus() // (worker.num_workers if worker else 1), MAX_THREADS)
    return ThreadPoolExecutor(max(threads - 1, 1), "ragbag-genomics"), threads


def _forget_threads() -> None:
    _helpers.cache_clear()
    _readers.clear()


os.register_at_fork(after_in_child=_forget_threads)


def share(work: Callable[[slice], None], count: int, most_threads: int) -> None:
    """Call `work` on slices that cover `count` rows. This thread does any that no helper takes."""
    pool, cpus = _helpers()
    _readers.add(threading.get_ident())
    try:
        threads = max(1, min(cpus // len(_readers), most_threads, count))
        own, *others = (
            slice(count * n // threads, count * (n + 1) // threads) for n in range(threads)
        )
        offered = [(part, pool.submit(work, part)) for part in others]
        try:
            work(own)
            for part, future in offered:
                if future.cancel():
                    work(part)
                else:
                    future.result()
        except BaseException:
            wait([future for _, future in offered if not future.cancel()])
            raise
    finally:
        _readers.discard(threading.get_ident())
