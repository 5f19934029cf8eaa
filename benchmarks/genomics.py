"""Both haplotypes of shuffled (region, sample) pairs, rebuilt from variants.

The cohort is synthetic: 20 Mb, 200 phased samples and 200,000 sites, of which a tenth are indels;
each sample differs from the reference at about a tenth of the sites. A batch holds 8 M bases of
each haplotype. GenVarLoader reads its fastest store, a sparse `.svar` with the reference in
memory, on every CPU. The last rows compare 2,000 samples with 200, on 2 Mb.
"""

from __future__ import annotations

import itertools
import json
import time
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.harness import (
    Outside,
    Row,
    Timed,
    drain,
    fresh_process,
    geometric_mean,
    prepared,
    race,
    scaled,
    scratch,
    wanted,
    warm,
)

TITLE = "Personal genomes"
VERSIONS: dict[str, str] = {}

GVL = "RAGBAG_BENCH_GVL"
"""The variable that names an interpreter with GenVarLoader installed."""
PEER = "GenVarLoader"

WINDOWS = (2048, 16384, 131072)
BATCH_BASES = 2**23
REGIONS = 1000
SECONDS = 0.5
BASES_PER_SITE = 100
LETTERS = np.frombuffer(b"ACGT", np.uint8)
PEAK_MEGABYTES = 'int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1000'
"""An expression for a measured process to print."""


def write_reference(folder: Path, rng: np.random.Generator, size: int) -> str:
    import pysam

    bases = LETTERS[rng.integers(4, size=size)].tobytes().decode()
    lines = (bases[at : at + 80] for at in range(0, size, 80))
    (folder / "ref.fa").write_text(">chr1\n" + "\n".join(lines) + "\n")
    pysam.faidx(str(folder / "ref.fa"))
    return bases


def random_alleles(rng: np.random.Generator, bases: str, count: int):
    """The position, REF and ALT of sites, of which a tenth are indels."""
    for position in (np.sort(rng.choice(len(bases) - 50, count, replace=False)) + 1).tolist():
        ref = alt = bases[position]
        kind, extra = rng.random(), rng.integers(1, 11)
        if kind < 0.05:
            ref = bases[position : position + 1 + extra]
        elif kind < 0.1:
            alt += LETTERS[rng.integers(4, size=extra)].tobytes().decode()
        else:
            alt = "ACGT".replace(ref, "")[extra % 3]
        yield position, ref, alt


def make_cohort(folder: Path, size: int, samples: int) -> None:
    import pysam.bcftools

    folder.mkdir()
    rng = np.random.default_rng(0)
    bases = write_reference(folder, rng, size)
    for length in WINDOWS:
        starts = np.sort(rng.integers(size - min(2 * length, size // 2), size=REGIONS))
        (folder / f"{length}.bed").write_text("".join(f"chr1\t{s}\t{s + length}\n" for s in starts))

    names = [f"s{number:05}" for number in range(samples)]
    header = [
        "##fileformat=VCFv4.2",
        f"##contig=<ID=chr1,length={size}>",
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *names]),
    ]
    calls = np.frombuffer(b"\t0|0" * samples, np.uint8).copy()
    with (folder / "cohort.vcf").open("w") as vcf:
        print(*header, sep="\n", file=vcf)
        for position, ref, alt in random_alleles(rng, bases, size // BASES_PER_SITE):
            calls[1::2] = ord("0") + (rng.random(2 * samples) < rng.beta(0.5, 8.5))
            site = f"chr1\t{position + 1}\t.\t{ref}\t{alt}\t.\t.\t.\tGT"
            print(site + calls.tobytes().decode(), file=vcf)
    bcf = str(folder / "cohort.bcf")
    pysam.bcftools.view("-Ob", "-o", bcf, str(folder / "cohort.vcf"), catch_stdout=False)
    pysam.bcftools.index(bcf)
    (folder / "cohort.vcf").unlink()


def cohort(size: int, samples: int) -> Path:
    size = max(scaled(size), 4 * max(WINDOWS))
    folder = prepared(f"cohort-{size}-{samples}", lambda path: make_cohort(path, size, samples))
    warm(folder)
    return folder


def build(inputs: Path, store: Path) -> float:
    start = time.perf_counter()
    rb.genomics.build(inputs / "cohort.bcf", inputs / "ref.fa", store, overwrite=True)
    return time.perf_counter() - start


def read(inputs: Path, store: Path, length: int, encoding: str) -> Timed:
    ds = rb.genomics.open(store, inputs / f"{length}.bed", encoding=encoding)
    size = BATCH_BASES // length
    loader = rb.Loader(ds, size, shuffle=True, drop_last=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return drain(epochs, 2 * length * size, 2**62, SECONDS, skip=8)


def _beside_peer():
    inputs = cohort(20_000_000, 200)
    with scratch() as folder, Outside(GVL, "benchmarks.peers.genvarloader") as peer:
        if peer:
            VERSIONS[PEER] = peer.call("version")
        store = folder / "store"
        seconds = min(build(inputs, store) for _ in range(2))
        converting = peer.call("convert", inputs / "cohort.bcf", folder)
        writing = [peer.call("write", folder, inputs / f"{length}.bed") for length in WINDOWS]
        theirs = converting + min(writing) if peer else None
        yield Row("build", seconds, PEER, theirs, "s", target=1, smaller_is_better=True)
        files = store / "variants.arrow", inputs / "cohort.bcf"
        ours, bcf = (file.stat().st_size / 1e6 for file in files)
        case = "store, less the reference"
        yield Row(case, ours, "BCF", bcf, "MB", target=1, smaller_is_better=True)

        for encoding, target, bytes_each in ("onehot", 6, 4), ("bytes", 1, 1):
            rows = []
            for length in WINDOWS:
                if not wanted(case := f"{encoding}, window {length:,}"):
                    continue
                theirs = folder, inputs / f"{length}.bed", inputs / "ref.fa", length
                if peer:
                    ds = rb.genomics.open(store, theirs[1], encoding="bytes")
                    ours = [each.tobytes().decode() for each in ds[7 * 200 + 3]["haplotypes"]]
                    assert ours == peer.call("window", *theirs, 7, 3), "the two disagree"
                batch = BATCH_BASES // length, encoding, SECONDS
                rates = race(
                    {
                        "ragbag": lambda: read(inputs, store, length, encoding),  # noqa: B023
                        PEER: peer.contender("read", *theirs, *batch),
                    }
                )
                row = Row(case, rates["ragbag"], PEER, rates[PEER], "bases/s", target)
                row.bytes_each = bytes_each
                rows.append(row)
                yield row
            if len(rows) == len(WINDOWS):
                yield geometric_mean(
                    f"Haplotypes as {encoding}, mean of 3 window sizes", rows, max(target, 2)
                )


_MEASURE = f"""
import json, sys
from pathlib import Path
from benchmarks.genomics import build, race, read

inputs, store = map(Path, sys.argv[2:])
if sys.argv[1] == "build":
    figure = build(inputs, store)
else:
    figure = race({{"": lambda: read(inputs, store, 16384, "onehot")}})[""]
print(json.dumps([figure, {PEAK_MEGABYTES}]))
"""


def _tenfold():
    figures = []
    for samples in (2000, 200):
        inputs = cohort(2_000_000, samples)
        with scratch() as folder:
            steps = (
                fresh_process(_MEASURE, step, inputs, folder / "s") for step in ("build", "read")
            )
            figures.append([figure for _, printed in steps for figure in json.loads(printed)])
            sizes = (folder / "s" / "variants.arrow").stat(), (inputs / "cohort.bcf").stat()
        if samples == 2000:
            ours, bcf = (size.st_size / 1e6 for size in sizes)
            yield Row("2,000 samples: store", ours, "BCF", bcf, "MB", 1, smaller_is_better=True)
    cases = ("build", "s"), ("build, peak memory", "MB"), ("onehot", "bases/s")
    for (case, unit), many, few in zip(
        (*cases, ("read, peak memory", "MB")), *figures, strict=True
    ):
        is_cost = unit != "bases/s"
        yield Row(f"2,000 samples: {case}", many, "200 samples", few, unit, None, is_cost)


def run():
    if any(wanted(f"build store onehot bytes, window {length:,}") for length in WINDOWS):
        yield from _beside_peer()
    if wanted("2,000 samples"):
        yield from _tenfold()
