"""What runs in a worker process."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import pickle
import selectors
import signal
import stat
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ragbag.errors import Error
from ragbag.storage.publish import OPEN_FILES
from ragbag.workers.channel import Channel

Identity = tuple[int, int]
"""The number of a worker's pool among the program's pools, and the worker's number in it."""


def run_forked(function: Callable[[Any], Any], channels: list[Channel], who: Identity) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler of the parent's may save checkpoints
    _own_file_positions()
    _serve(function, channels, who)


def run_spawned(descriptors: Sequence[tuple[int, int]], who: Identity) -> None:
    """The first call has the pickled function, and its answer says whether that could be loaded."""
    channels, loaded = [Channel(*pair) for pair in descriptors], []
    with contextlib.suppress(EOFError, ConnectionError):
        _answer(lambda pickled: loaded.append(pickle.loads(pickled)), channels[0], who[1])
    if loaded:
        _serve(loaded[0], channels, who)


def _serve(function: Callable[[Any], Any], channels: list[Channel], who: Identity) -> None:
    """Answer calls until the parent closes the channels."""
    _own_random_numbers(who)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    gc.freeze()  # or each collection would visit, and so copy, all of the parent's objects
    with selectors.PollSelector() as selector, contextlib.suppress(EOFError, ConnectionError):
        for channel in channels:
            selector.register(channel, selectors.EVENT_READ, channel)
        while True:
            for key, _ in selector.select():
                _answer(function, key.data, who[1])


def _answer(function: Callable[[Any], Any], channel: Channel, number: int) -> None:
    """Send the result and None, or None and the error."""
    argument = channel.receive()
    try:
        try:
            result = function(argument)
        finally:
            _flush_output()
        channel.send((result, None))
    except BaseException as error:
        channel.send((None, _sendable(error, number)))


def _flush_output() -> None:
    """Workers are ended by a signal, which would lose what they have printed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _sendable(error: BaseException, number: int) -> BaseException:
    import cloudpickle

    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return Error(f"worker {number} raised an error that cannot be pickled:\n{trace}")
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


def _own_random_numbers(who: Identity) -> None:
    """Or else all workers of all epochs would draw the same ones. Python reseeds its own."""
    np.random.seed([np.random.randint(2**32), *who])
    if torch := sys.modules.get("torch"):
        seeds = np.random.SeedSequence([int(torch.randint(2**62, ())), *who])
        torch.default_generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
