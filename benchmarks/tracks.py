"""Windows of DNA with many BigWig tracks as targets, in shuffled order.

The genome has 4 Mb. Each of 50 synthetic tracks covers four fifths of it with intervals, whose mean
length is 5 to 100 bases. Preparing starts from an empty cache, and covers 20 windows of 196,608
bases. GenVarLoader gives no sequence here, takes the files as its samples, which is its fastest
way, and has its bins summed by NumPy. The last row is how far a process's peak memory rises while
it prepares 200 tracks and reads 524,288 bases of them in batches of four: as `Tracks`, and as a
field for each file.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.genomics import GVL, PEAK_MEGABYTES, PEER, write_reference
from benchmarks.harness import (
    Outside,
    Row,
    drain,
    fresh_process,
    prepared,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)

TITLE = "Genomic tracks"
VERSIONS: dict[str, str] = {}

LENGTH, LONG_LENGTH, TRACKS = 196_608, 524_288, 50
MEAN_INTERVALS = (5, 25, 25, 50, 100)
BATCH, SECONDS = 2, 1.0


def make_tracks(folder: Path, size: int) -> None:
    import pybigtools

    folder.mkdir()
    rng = np.random.default_rng(0)
    write_reference(folder, rng, size)
    for length in (LENGTH, LONG_LENGTH):
        starts = range(1000, size - length, length + 37)
        (folder / f"{length}.bed").write_text("".join(f"chr1\t{s}\t{s + length}\n" for s in starts))
    for number, mean in zip(range(TRACKS), itertools.cycle(MEAN_INTERVALS)):
        ends = np.cumsum(rng.geometric(1 / mean, size // mean))
        kept = np.flatnonzero((ends <= size) & (rng.random(len(ends)) < 0.8))
        starts, values = np.append(0, ends)[kept], rng.gamma(0.5, 2, len(kept)).round(2) + 0.01
        rows = zip(itertools.repeat("chr1"), starts.tolist(), ends[kept].tolist(), values.tolist())
        pybigtools.open(str(folder / f"{number}.bw"), "w").write({"chr1": size}, rows)


def open_tracks(inputs: Path, size: int) -> rb.Dataset:
    tracks = rb.genomics.Tracks(inputs / "*.bw", bin=size)
    return rb.genomics.open(inputs / "ref.fa", inputs / f"{LENGTH}.bed", tracks=tracks)


def read(inputs: Path, size: int):
    loader = rb.Loader(open_tracks(inputs, size), BATCH, shuffle=True, drop_last=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return drain(epochs, BATCH, 2**62, SECONDS, skip=4)


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def _beside_peer(inputs: Path):
    with scratch() as folder, Outside(GVL, "benchmarks.peers.genvarloader") as peer:
        if peer:
            VERSIONS[PEER] = peer.call("version")
        times, bed = [], inputs / f"{LENGTH}.bed"
        for number in range(3):
            os.environ["RAGBAG_CACHE"] = str(cache := folder / f"cache-{number}")
            start = time.perf_counter()
            open_tracks(inputs, 128)
            times.append(time.perf_counter() - start)
        theirs = (
            min(peer.call("write_tracks", folder, inputs, bed) for _ in range(2)) if peer else None
        )
        yield Row("50 tracks: preparing", min(times), PEER, theirs, "s", 1, smaller_is_better=True)
        theirs = _megabytes(folder / "tracks.gvl") if peer else None
        yield Row(
            "50 tracks: disk", _megabytes(cache), PEER, theirs, "MB", 1, smaller_is_better=True
        )

        if peer:
            ours = open_tracks(inputs, 128)[1]["track"].T
            assert np.allclose(ours, peer.call("bins", folder, LENGTH, 128, 1), 1e-4), (
                "they disagree"
            )
        for case, size, target in ("in bins of 128", 128, 10), ("at base resolution", 1, 2):
            if wanted(case := f"50 tracks {case}"):
                rates = race(
                    {
                        "ragbag": lambda size=size: read(inputs, size),
                        PEER: peer.contender("read_tracks", folder, LENGTH, size, BATCH, SECONDS),
                    }
                )
                yield Row(case, rates["ragbag"], PEER, rates[PEER], target=target)


_MEMORY = f"""
import sys
from pathlib import Path
import ragbag as rb

inputs, paths = Path(sys.argv[2]), sorted(Path(sys.argv[3]).glob("*.bw"))
arguments = inputs / "ref.fa", inputs / "{LONG_LENGTH}.bed"
next(iter(rb.Loader(rb.genomics.open(*arguments), 1, shuffle=True)))
before = {PEAK_MEGABYTES}
tracks = {{path.stem: path for path in paths}}
if sys.argv[1] == "binned":
    tracks = rb.genomics.Tracks(paths, bin=32)
ds = rb.genomics.open(*arguments, tracks=tracks)
for batch in rb.Loader(ds.select([n % len(ds) for n in range(12)]), 4, shuffle=True):
    pass
print({PEAK_MEGABYTES} - before)
"""


def _memory(inputs: Path):
    with scratch() as folder:
        for number in range(200):
            shutil.copy(inputs / f"{number % TRACKS}.bw", folder / f"{number}.bw")
        ours, theirs = (
            json.loads(
                fresh_process(_MEMORY, way, inputs, folder, RAGBAG_CACHE=folder / "cache")[1]
            )
            for way in ("binned", "by file")
        )
    case = "200 tracks in bins of 32: peak memory"
    yield Row(case, ours, "a field for each file", theirs, "MB", 10, smaller_is_better=True)


def run():
    size = max(scaled(4_000_000), 3 * LONG_LENGTH)
    inputs = prepared(f"tracks-{size}", lambda path: make_tracks(path, size))
    warm(inputs)
    if wanted("50 tracks: preparing disk in bins of 128 at base resolution"):
        yield from _beside_peer(inputs)
    if wanted("200 tracks in bins of 32: peak memory"):
        yield from _memory(inputs)
