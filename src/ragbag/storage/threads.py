"""Doing the same to many files at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ragbag.cpus import usable_cpus

TRANSFERS = 8
"""Requests that one process keeps in flight. They mostly wait, so CPUs do not limit them."""

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool = False
) -> Iterator[Result]:
    """`map` on a thread for each CPU. After an error or Ctrl-C, nothing more is started."""
    threads = min(len(items), TRANSFERS if remote else usable_cpus())
    if threads < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "ragbag-open")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ask_each(
    function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool
) -> Iterator[Result]:
    """`map` for small questions about files, which threads only speed up if a server answers."""
    return in_parallel(function, items, remote=True) if remote else map(function, items)
