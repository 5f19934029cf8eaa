"""What limits a loader on many cores. Batches go to torch, from an open file, in a later epoch. The
share of the CPU time of one reading thread and an idle consumer that holds the GIL is sampled by
`py-spy`. Its inverse is the most cores that the load can use."""

from __future__ import annotations

import functools
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ragbag as rb
from benchmarks import workloads
from benchmarks.harness import BOUND, ROOT, SCALE, Row, race, scratch, wanted

TITLE = "Threads and the GIL"

LOADS: dict[str, tuple[str, Any, dict[str, Any], float | None]] = {
    "3 fields": ("tabular", 256, {}, 13),
    "40 fields": ("scalars", 256, {}, 21.5),
    "tokens, padded": ("tokens", 256, {"pad": True}, 9),
    "tokens, padded, batches of 32": ("tokens", 32, {"pad": True}, 17),
    "tokens, packed": ("tokens", rb.Pack("tokens", 2048, 8), {}, 16),
    "strings of 100 bytes": ("strings", 256, {}, None),
}
"""Each load's data, batch size and options, and the most percent that should hold the GIL."""

SAMPLES_PER_SECOND, SAMPLED_SECONDS = 2000, 3 if SCALE >= 1 else 1


def run() -> Iterator[Row]:
    with scratch() as folder:
        for load, (data, _, _, most) in LOADS.items():
            if not wanted(load):
                continue
            if not (path := folder / f"{data}.arrow").exists():
                _workload(data).write(path)
            loaders = {str(threads): _loader(load, path, threads) for threads in (1, 2)}
            rates = race({n: functools.partial(_epoch, each) for n, each in loaders.items()}, 7)
            yield Row(f"two threads, {load}", rates["2"], "one thread", rates["1"], target=1)
            if shutil.which("py-spy"):
                share, case = 100 * _gil_share(load, path), f"GIL, {load}"
                yield Row(case, share, BOUND, most, "%", most and 1, smaller_is_better=True)


def _workload(name: str) -> workloads.Workload:
    if name == "strings":
        numbers = range(workloads.scaled(500_000))
        return workloads.Workload(name, {"text": [f"{number:100}" for number in numbers]})
    return workloads.make("tabular", scalars=True) if name == "scalars" else workloads.make(name)


def _loader(load: str, path: Path, threads: int) -> rb.Loader:
    _, size, options, _ = LOADS[load]
    return rb.Loader(rb.open(path), size, shuffle=True, to="torch", threads=threads, **options)


def _epoch(loader: rb.Loader) -> int:
    for _ in loader:
        pass
    return len(loader.dataset)


def _gil_share(load: str, path: Path) -> float:
    command, pipe = [sys.executable, "-m", __name__, load, path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as reader:
        try:
            reader.stdout.readline()
            held = _samples(reader.pid, path.with_suffix(".samples"))
            print(file=reader.stdin, flush=True)
            cores_used = float(reader.stdout.readline())
        finally:
            reader.kill()
    return held / (SAMPLES_PER_SECOND * SAMPLED_SECONDS) / cores_used


def _samples(process: int, output: Path) -> int:
    """How many samples found a thread that held the GIL."""
    command = (
        f"py-spy record --gil --idle --nonblocking --format raw --pid {process} "
        f"--rate {SAMPLES_PER_SECOND} --duration {SAMPLED_SECONDS} --output"
    )
    subprocess.run([*command.split(), output], capture_output=True, check=True)
    return sum(int(line.rpartition(" ")[2]) for line in output.read_text().splitlines())


def _read_while_sampled(load: str, path: str) -> None:
    """Print a line once reading is under way. After a line comes back, print the cores in use."""

    def read_forever() -> None:
        while True:
            _epoch(loader)

    _epoch(loader := _loader(load, Path(path), 1))
    threading.Thread(target=read_forever, daemon=True).start()
    cpu, wall = time.process_time(), time.perf_counter()
    input("\n")
    input(f"{(time.process_time() - cpu) / (time.perf_counter() - wall)}\n")


if __name__ == "__main__":
    _read_while_sampled(*sys.argv[1:])
