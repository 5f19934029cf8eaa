"""Starting one worker process, and making sure that it ends."""

from __future__ import annotations

import fcntl
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from ragbag.errors import Error
from ragbag.workers.channel import Channel
from ragbag.workers.child import Identity, run_forked

CHANNELS = 2
"""For each worker: one for the call that it is working on, and one for the next."""

CHECK_SECONDS = 1.0
"""How often to ask whether a silent worker is alive. A child of it can keep its channels open."""

# Unlike multiprocessing's spawn, this does not run the main module again, so it needs no guard.
SPAWNED_PROGRAM = """
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path, descriptors, who = json.loads(sys.argv.pop())
from ragbag.workers.child import run_spawned
run_spawned(descriptors, who)
"""

_parent_ends: weakref.WeakSet[Channel | io.FileIO] = weakref.WeakSet()


def _close_parent_ends() -> None:
    """A copy in any other process would hide from a worker that its parent is gone."""
    for end in list(_parent_ends):
        end.close()


os.register_at_fork(after_in_child=_close_parent_ends)


class WorkerProcess:
    """A process that applies a function to each message on its channels, and sends the result."""

    def __init__(self, function: Callable[[Any], Any] | None, who: Identity) -> None:
        """With a function it is forked. With None it is spawned, and must first be sent one."""
        self._number = who[1]
        pairs = [Channel.pair() for _ in range(CHANNELS)]
        self.channels, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        watched, held = os.pipe()
        self._held_pipe = io.FileIO(held, "w")
        _parent_ends.update([*self.channels, self._held_pipe])
        self._process: _Forked | subprocess.Popen[bytes]
        try:
            if function is not None:
                self._process = _Forked(function, theirs, who)
            else:
                self._process = _spawn(theirs, watched, who)
            _kill_when_closed(watched, self._process.pid)
        finally:
            os.close(watched)
            for channel in theirs:
                channel.close()

    def answer(self, channel: Channel) -> Any:
        """Wait for the result of the call that was sent on this channel, or raise its error."""
        try:
            while not wait([channel.fileno()], CHECK_SECONDS):
                if self._process.poll() is not None:
                    raise EOFError
            result, error = channel.receive()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        """The exit code, which is negative for a signal."""
        code = self._process.wait()
        self._held_pipe.close()
        return code

    def _death(self) -> Error:
        """The error for a worker that has stopped answering."""
        self.kill()  # in case it has only closed its channels; this does not change an exit code
        code = self.wait()
        how = f"with exit code {code}" if code >= 0 else f"of signal {signal.Signals(-code).name}"
        remedy = (
            "If it ran out of memory, use fewer workers or smaller batches."
            if code == -signal.SIGKILL
            else "Run without workers= to see why. If a library does not survive a fork, call "
            'multiprocessing.set_start_method("spawn").'
        )
        return Error(f"worker {self._number} (process {self._process.pid}) died {how}. {remedy}")


class _Forked:
    """A forked process, with the methods of `subprocess.Popen`. Any thread may call them."""

    def __init__(
        self, function: Callable[[Any], Any], channels: list[Channel], who: Identity
    ) -> None:
        # Unlike a bare fork, this keeps the user's multiprocessing queues and managers working.
        self._process = multiprocessing.get_context("fork").Process(
            target=run_forked, args=(function, channels, who), name="ragbag-worker", daemon=True
        )
        self._process.start()
        self.pid = self._process.pid or 0
        self._code: int | None = None
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            return self._process.exitcode if self._code is None else self._code

    def kill(self) -> None:
        with self._lock:
            if self._code is None:
                self._process.kill()

    def wait(self) -> int:
        with self._lock:
            if self._code is None:
                self._process.join()
                self._code = self._process.exitcode or 0
                del self._process  # which frees its descriptors; closing it would upset the exit
            return self._code


def _spawn(channels: list[Channel], watched: int, who: Identity) -> subprocess.Popen[bytes]:
    descriptors = [channel.descriptors for channel in channels]
    settings = json.dumps([list(map(str, sys.path)), descriptors, who])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", SPAWNED_PROGRAM, settings],
        stdin=subprocess.DEVNULL,
        pass_fds=[watched, *(each for pair in descriptors for each in pair)],
    )


def _kill_when_closed(pipe: int, pid: int) -> None:
    """Have Linux kill the process, whatever it is doing, once the pipe's other end is closed.

    That happens however the parent ends. On other systems, a worker whose parent was killed
    finishes its call first, and ends when it finds its channels closed.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
