"""Users' functions take turns: few are written to run in several threads at once.

A tokenizer, for one, keeps its truncation in shared state, so two threads would change each
other's. All the loaders of a process share one lock, as their functions may share such an object.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _ThisThread(threading.local):
    lock: threading.Lock | None = None
    """Inside a user's function, the lock for other functions that it has ragbag call."""

    seconds_in_turn = seconds_out_of_turn = 0.0


_lock, _this_thread = threading.Lock(), _ThisThread()


def _after_fork() -> None:
    """The thread that held the lock does not exist in the child."""
    global _lock
    _lock, _this_thread.lock = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)


def call_in_turn(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a user's function once no other is running, but for one that is waiting for this."""
    outer = _this_thread.lock
    with outer or _lock:
        _this_thread.lock, began = threading.Lock(), time.perf_counter()
        try:
            return function(*arguments)
        finally:
            _this_thread.lock = outer
            _this_thread.seconds_in_turn += time.perf_counter() - began


def call_out_of_turn(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that the user has declared safe for threads."""
    began = time.perf_counter()
    try:
        return function(*arguments)
    finally:
        _this_thread.seconds_out_of_turn += time.perf_counter() - began


def add_seconds(seconds: float) -> None:
    """Count the time that another process spent in users' functions for this thread."""
    _this_thread.seconds_in_turn += seconds


def take_seconds() -> tuple[float, float]:
    """This thread's time in users' functions since it last asked: in turn, and out of turn."""
    seconds = _this_thread.seconds_in_turn, _this_thread.seconds_out_of_turn
    _this_thread.seconds_in_turn = _this_thread.seconds_out_of_turn = 0.0
    return seconds


def on_behalf(work: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`work`, for another thread to do while this one waits.

    A user's function may run a Loader of its own, whose threads must not wait for its turn to end.
    """
    lock = _this_thread.lock

    def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        _this_thread.lock = lock
        return work(*arguments, **options)

    return run
