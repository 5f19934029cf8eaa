"""Running the user's Python in several processes, which threads could not speed up."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

from ragbag.errors import Error
from ragbag.storage.publish import OPEN_FILES

_VALUE, _FAILURE, _END = range(3)

Work = Callable[[int, Callable[[Any], None]], None]
"""Takes the worker's number, and a function that sends the parent a value."""


class Workers(contextlib.AbstractContextManager["Workers"]):
    """They are forked, as torch's are, so the user's objects need not be picklable."""

    def __init__(self, work: Work, count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._running: dict[Connection, Any] = {}
        self._pipes: list[Connection] = []
        try:
            for number in range(count):
                ours, theirs = context.Pipe(duplex=False)
                self._pipes.append(ours)
                arguments = (work, number, theirs, self._pipes)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                with theirs:
                    process.start()
                self._running[ours] = process
        except BaseException:
            self.__exit__()
            raise

    def next_from(self, number: int) -> Any:
        return next(self._receive(self._pipes[number]))

    def as_they_come(self) -> Iterator[Any]:
        while self._running:
            for pipe in wait(list(self._running)):
                yield from self._receive(pipe)  # type: ignore[arg-type]

    def _receive(self, pipe: Connection) -> Iterator[Any]:
        try:
            kind, value = pipe.recv()
        except (EOFError, OSError):
            self._running[pipe].join()
            raise Error(
                f"a worker died with exit code {self._running[pipe].exitcode}, and nothing was "
                "published. If it ran out of memory, use fewer workers."
            ) from None
        if kind == _FAILURE:
            raise value
        if kind == _END:
            self._running.pop(pipe).join()
        else:
            yield value

    def __exit__(self, *error: object) -> None:
        for process in self._running.values():
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()


def _serve(work: Work, number: int, pipe: Connection, parents: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    for each in parents:
        each.close()  # so that sending fails, and this ends, if the parent is killed
    _own_file_positions()
    _own_random_numbers(number)
    with contextlib.suppress(BrokenPipeError):
        try:
            work(number, lambda value: pipe.send((_VALUE, value)))
        except Exception as error:
            pipe.send((_FAILURE, _sendable(error, number)))
        else:
            pipe.send((_END, None))


def _sendable(error: Exception, number: int) -> Exception:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = Error(f"a worker raised {error!r}.")
    if not isinstance(error, Error):
        error.add_note(f"In worker {number}:\n{trace}")
    return error


def _own_file_positions() -> None:
    """Forked processes share each open file's position, and would read one another's bytes."""
    for link in list(OPEN_FILES.iterdir()) if OPEN_FILES.is_dir() else []:
        with contextlib.suppress(OSError):
            descriptor = int(link.name)
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_log = mode & os.O_WRONLY or descriptor <= 2
            if not is_log and stat.S_ISREG(os.fstat(descriptor).st_mode):
                copy = os.open(link, mode)
                os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(copy, descriptor, inheritable=False)
                os.close(copy)


def _own_random_numbers(number: int) -> None:
    """Or else every worker would draw the same ones. Python reseeds its own generator."""
    np.random.seed([np.random.randint(2**32), number])
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
        torch.default_generator.manual_seed(int(torch.randint(2**62, ())) + number)
