"""Threads that neither hold up the program's exit nor crash it.

They are daemons, so Ctrl-C does not wait for a stalled server. But a daemon that is inside native
code, such as pyarrow's, when the interpreter shuts down can abort the process. So at exit each one
is made to unwind at its next wait, read or write, and the exit waits for that. One that is busy
with something else, such as a user's map, is interrupted.
"""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ragbag.cpus import usable_cpus

TRANSFERS = 8
"""Requests that one process keeps in flight. They mostly wait, so CPUs do not limit them."""

POLL_SECONDS = 0.05
"""How soon a waiting thread notices that the program is ending."""

EXIT_SECONDS = 60.0
INTERRUPTED_EXIT_SECONDS = 0.75
ASLEEP_SECONDS, ASLEEP_CPU_SHARE = 5.0, 0.002
"""Threads that use less of a CPU than this for so long are only waiting, and can be left behind."""

Item = TypeVar("Item")
Result = TypeVar("Result")

_running: set[threading.Thread] = set()
_interrupted: set[threading.Thread] = set()
_is_exiting = False

os.register_at_fork(after_in_child=_running.clear)


class Interrupted(SystemExit):
    """Raised in a thread whose work is no longer wanted, as Ctrl-C is in the main thread."""


def is_exiting() -> bool:
    return _is_exiting


def stop_if_exiting() -> None:
    """End this thread's work if the program is ending. Exit handlers may still use ragbag."""
    if _is_exiting and threading.current_thread() is not threading.main_thread():
        raise Interrupted


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """Start a daemon thread that the exit stops and waits for."""

    def run() -> None:
        _running.add(thread)
        try:
            with contextlib.suppress(SystemExit):
                stop_if_exiting()
                work()
        finally:
            _running.discard(thread)
            _interrupted.discard(thread)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def interrupt(threads: Iterable[threading.Thread]) -> None:
    """Raise `Interrupted` in each thread, once, as soon as it next runs Python code."""
    for thread in threads:
        if thread in _running and thread not in _interrupted and thread.ident is not None:
            _interrupted.add(thread)
            error = ctypes.py_object(Interrupted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), error)


def join_all(threads: Iterable[threading.Thread], seconds: float) -> None:
    """Wait for the threads to end, for at most `seconds` in all."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        # The garbage collector can close an abandoned iterator from one of its own threads.
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


@atexit.register
def stop_threads() -> None:
    """Have every daemon thread unwind, and wait for those that `start_thread` began."""
    global _is_exiting
    _is_exiting = True
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    is_hurried = was_interrupted or bool(_interrupted)  # the program may have caught the Ctrl-C
    join_all(_running.copy(), 2 * POLL_SECONDS)
    interrupt(_running.copy())
    if is_hurried:
        join_all(_running.copy(), INTERRUPTED_EXIT_SECONDS)
    else:
        _wait_while_working()
    if _running and was_interrupted:
        # Python would end by this signal too, but only after shutting down under the thread.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _wait_while_working() -> None:
    for _ in range(round(EXIT_SECONDS / ASLEEP_SECONDS)):
        cpu_seconds = time.process_time()
        join_all(_running.copy(), ASLEEP_SECONDS)
        if not _running or time.process_time() - cpu_seconds < ASLEEP_CPU_SHARE * ASLEEP_SECONDS:
            return


def pause(seconds: float) -> None:
    """`time.sleep`, which the exit does not wait out."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_exiting()
        time.sleep(min(left, POLL_SECONDS))


def result_of(future: Future[Result]) -> Result:
    """Wait for a future. Ctrl-C or the exit cancels it."""
    try:
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
            stop_if_exiting()
        return future.result()
    finally:
        future.cancel()


def run_blocking(function: Callable[[], Result]) -> Result:
    """Call a function that may block on a socket, which the exit can safely leave behind."""
    if threading.current_thread() is threading.main_thread():
        return function()
    stop_if_exiting()
    future: Future[Result] = Future()
    threading.Thread(target=_settle, args=(future, function), name="ragbag", daemon=True).start()
    return result_of(future)


def submit(function: Callable[[], Result], name: str) -> Future[Result]:
    """Call a function on a thread of its own."""
    future: Future[Result] = Future()
    if _is_exiting:
        _settle(future, function)
    else:
        start_thread(functools.partial(_settle, future, function), name)
    return future


def _settle(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool = False
) -> Iterator[Result]:
    """`map` on a thread for each CPU. After an error or Ctrl-C, nothing more is started."""
    threads = min(len(items), TRANSFERS if remote else usable_cpus())
    if threads < 2 or _is_exiting:
        yield from map(function, items)
        return
    futures = collections.deque(Future[Result]() for _ in items)
    waiting = collections.deque(zip(futures, items, strict=True))

    def work() -> None:
        with contextlib.suppress(IndexError):  # no item is left
            while not _is_exiting:
                future, item = waiting.popleft()
                _settle(future, functools.partial(function, item))

    try:
        for _ in range(threads):
            start_thread(work, "ragbag-open")
        while futures:
            yield result_of(futures.popleft())
    finally:
        waiting.clear()


def ask_each(
    function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool
) -> Iterator[Result]:
    """`map` for small questions about files, which threads only speed up if a server answers."""
    return in_parallel(function, items, remote=True) if remote else map(function, items)
