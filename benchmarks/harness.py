"""What every suite shares: result rows, fair timing, reused data and peers in other interpreters.

A suite is a module of this package with a docstring, a `TITLE` and a `run()` that yields rows:

    TITLE = "Adding up"

    def run():
        if wanted("sum"):
            data = np.ones(scaled(10**7))
            rates = race({"ragbag": lambda: ours(data), "NumPy": lambda: theirs(data)})
            yield Row("sum", rates["ragbag"], "NumPy", rates["NumPy"], target=2)

The docstring is published above the suite's table. Peers' interpreters import this file too, so
it needs nothing but NumPy.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("RAGBAG_BENCH_DATA", ROOT / "build" / "benchmark-data"))
SCALE = float(os.environ.get("RAGBAG_BENCH_SCALE", "1"))
ONLY = os.environ.get("RAGBAG_BENCH_ONLY", "")
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = sorted({1, CPUS})
"""A peer runs with each of these numbers of threads or workers, and the faster counts."""

FFCV = "RAGBAG_BENCH_FFCV"
"""The variable that names an interpreter with FFCV installed."""

MEDIA = "RAGBAG_BENCH_MEDIA"
"""Likewise with DALI, SPDL, OpenCV, wids and torchcodec."""

BOUND = "bound"
"""The `peer` of a row that is held against a fixed figure, such as 1 s, and not a library."""


@dataclasses.dataclass
class Row:
    """One comparison. `theirs` is None if the peer is not installed.

    A case names its parts between commas. The summary puts a suite's rows with the same peer,
    target and unit on one line, and names it by the parts that they share.
    """

    case: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    unit: str = "records/s"
    target: float | None = None
    """The least `ratio` that counts as success."""

    smaller_is_better: bool = False
    """For times and sizes. A ratio above 1 always favours ragbag."""

    bytes_each: float | None = None
    """The bytes delivered for each unit of a rate, to compare it with the memory-copy limit."""

    headline: bool = False
    """Whether the README shows this row. Its case must then make sense without the suite."""

    suite: str = ""
    """Filled in by the runner."""

    @property
    def ratio(self) -> float | None:
        if self.theirs is None:
            return None
        above, below = (self.ours, self.theirs)[:: -1 if self.smaller_is_better else 1]
        return above / below if below else float("inf")

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio is not None and self.ratio < self.target


def geometric_mean(case: str, rows: Sequence[Row], target: float | None) -> Row:
    """One headline row that sums up rows with the same peer and unit."""
    theirs = [row.theirs for row in rows if row.theirs is not None]
    return dataclasses.replace(
        rows[0],
        case=case,
        ours=statistics.geometric_mean(row.ours for row in rows),
        theirs=statistics.geometric_mean(theirs) if len(theirs) == len(rows) else None,
        target=target,
        bytes_each=None,
        headline=True,
    )


def scaled(count: int) -> int:
    """A number of records, adjusted by `--scale`."""
    return max(1, round(count * SCALE))


def wanted(case: str) -> bool:
    """Whether every word of `--only` is in this case's name."""
    return all(word in case for word in ONLY.split())


class Timed(NamedTuple):
    """What a contender returns if only a part of its run should count."""

    work: float
    seconds: float


Contender = Callable[[], float | Timed | None]
"""Does the job once and returns how much it did, such as the records read; None if it cannot."""


def race(contenders: Mapping[str, Contender | None], rounds: int = 3) -> dict[str, Any]:
    """Each contender's best rate, in work per second, or None for one that is absent.

    They take turns, so that a busy moment on the machine does not fall on one alone.
    """
    best: dict[str, Any] = dict.fromkeys(contenders)
    for _ in range(rounds):
        gc.collect()
        for name, contender in contenders.items():
            start = time.perf_counter()
            done = contender() if contender else None
            elapsed = time.perf_counter() - start
            if done is not None:
                work, seconds = done if isinstance(done, tuple) else (done, elapsed)
                best[name] = max(best[name] or 0, work / seconds)
    return best


def drain(
    batches: Iterable[Any], each: int, total: int, seconds: float | None = None, skip: int = 0
) -> Timed:
    """Time a pass over `total` records in batches of `each`, or its first `seconds`.

    The first `skip` batches are not timed, so that a pass that is cut short does not bear the
    whole cost of starting, such as filling a shuffle buffer.
    """
    start = time.perf_counter()
    iterator, skipped, count = iter(batches), 0, 0
    if 0 < skip * each < total / 2:
        skipped = sum(each for _ in zip(range(skip), iterator, strict=False))
        start = time.perf_counter()
    for _ in iterator:
        count += each
        if seconds is not None and time.perf_counter() - start > seconds:
            break
    return Timed(min(count, total - skipped), time.perf_counter() - start)


def fastest(runs: Iterable[Timed]) -> Timed:
    return max(runs, key=lambda run: run.work / run.seconds)


def on_threads(read: Callable[[Any], Timed], order: Any, threads: int) -> Timed:
    """Time `read` on equal shares of `order`, one for each thread.

    The threads hand no batch to a consumer, which is the best case for a peer.
    """
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        done = sum(share.work for share in pool.map(read, np.array_split(order, threads)))
        return Timed(done, time.perf_counter() - start)


def copy_limit() -> float:
    """The bytes a second that all CPUs together copy from main memory into a reused buffer."""
    sources = [np.ones((256, 2**20), np.uint8) for _ in range(min(CPUS, 16))]

    def copy(source: Any) -> int:
        target = np.empty_like(source[0])
        for block in source:
            np.copyto(target, block)
        return int(source.nbytes)

    with ThreadPoolExecutor(len(sources)) as pool:
        return float(race({"copy": lambda: sum(pool.map(copy, sources))}, rounds=5)["copy"])


def prepared(name: str, make: Callable[[Path], object]) -> Path:
    """The file or folder `name` in the data folder. `make(path)` writes it if it is not there."""
    path = DATA / f"scale-{SCALE:g}" / name
    if not path.exists():
        with scratch() as folder:
            make(folder / path.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            (folder / path.name).rename(path)
        os.sync()  # or the disk would be busy while the next case is timed
    return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder on the same disk as the data."""
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA, prefix="scratch-") as folder:
        yield Path(folder)


def warm(*paths: Path) -> None:
    """Bring files, or the files in folders, into the page cache."""
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                with file.open("rb") as source, Path(os.devnull).open("wb") as sink:
                    shutil.copyfileobj(source, sink, 2**20)


def fresh_process(code: str, *arguments: object, **environment: object) -> tuple[float, str]:
    """Run Python source in a new interpreter. Returns the seconds it took and what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    start = time.perf_counter()
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"a measured process failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout


class Outside(contextlib.AbstractContextManager["Outside"]):
    """A module of peer code, kept running in the interpreter that a variable names.

    Arguments and results travel as JSON. If the variable is unset, this is false and every call
    gives None, so that its rows are left out. `environment` adds variables for that interpreter.
    """

    def __init__(self, variable: str, module: str, **environment: str) -> None:
        self._environment = os.environ | {"TQDM_DISABLE": "1"} | environment
        self._python, self._module = self._environment.get(variable), module
        self._process: subprocess.Popen[str] | None = None

    def __bool__(self) -> bool:
        return bool(self._python)

    def call(self, function: str, *arguments: object) -> Any:
        if not self._python:
            return None
        if self._process is None:
            command = [self._python, "-m", __name__, self._module]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=self._environment
            )
        assert self._process.stdin and self._process.stdout
        print(json.dumps([function, *arguments], default=str), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise RuntimeError(f"{self._module}.{function} failed under {self._python}")
        return json.loads(reply)

    def contender(self, function: str, *arguments: object) -> Contender | None:
        """A contender for `race`. The function times itself and returns a `Timed`."""
        return (lambda: Timed(*self.call(function, *arguments))) if self else None

    def __exit__(self, *error: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


def _serve(module_name: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the peer prints is no reply
    module = importlib.import_module(module_name)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(module, function)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
