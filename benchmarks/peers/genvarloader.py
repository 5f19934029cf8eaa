"""GenVarLoader at its best, run in an interpreter of its own."""

import functools
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import CPUS, Timed

os.environ["GVL_NUM_THREADS"] = str(CPUS)


def version():
    import genvarloader as gvl

    return gvl.__version__


def convert(bcf, folder):
    """Write the sparse store that reads fastest. Regions are added to it in a second step."""
    import genoray

    start = time.perf_counter()
    genoray.SparseVar.from_vcf(Path(folder, "cohort.svar"), genoray.VCF(bcf), "2g", overwrite=True)
    return time.perf_counter() - start


def write(folder, bed):
    import genvarloader as gvl

    start = time.perf_counter()
    gvl.write(
        Path(folder, f"{Path(bed).stem}.gvl"), bed, Path(folder, "cohort.svar"), overwrite=True
    )
    return time.perf_counter() - start


@functools.cache
def _open(folder, bed, fasta, length):
    import genvarloader as gvl

    reference = gvl.Reference.from_path(fasta, in_memory=True)
    dataset = gvl.Dataset.open(Path(folder, f"{Path(bed).stem}.gvl"), reference)
    return dataset.with_seqs("haplotypes").with_len(length)


def window(folder, bed, fasta, length, region, sample):
    return [each.tobytes().decode() for each in _open(folder, bed, fasta, length)[region, sample]]


def read(folder, bed, fasta, length, batch_size, encoding, seconds):
    """Shuffled batches, one-hot encoded as its manual does it."""
    import seqpro

    dataset = _open(folder, bed, fasta, length)
    rng, bases, start = np.random.default_rng(0), 0, None
    while start is None or time.perf_counter() - start < seconds:
        regions, samples = (rng.integers(count, size=batch_size) for count in dataset.shape)
        batch = dataset[regions, samples]
        if encoding == "onehot":
            batch = seqpro.DNA.ohe(batch)
        bases += 0 if start is None else 2 * length * batch_size
        start = start or time.perf_counter()  # the first batch warms it up
    return Timed(bases, time.perf_counter() - start)


def convert_pgen(inputs, folder):
    """The seconds to write the faster of its two sparse stores, which `write` then starts from."""
    import genoray

    for suffix in ("pgen", "pvar", "psam"):  # it leaves an index beside them
        Path(folder, f"cohort.{suffix}").write_bytes(Path(inputs, f"cohort.{suffix}").read_bytes())
    pgen, start = Path(folder, "cohort.pgen"), time.perf_counter()
    genoray.SparseVar.from_pgen(Path(folder, "a.svar"), genoray.PGEN(pgen), "2g", n_jobs=CPUS)
    middle = time.perf_counter()
    genoray.SparseVar2.from_pgen(
        Path(folder, "a.svar2"), pgen, Path(inputs, "ref.fa"), threads=CPUS
    )
    return min(middle - start, time.perf_counter() - middle)


def write_tracks(folder, inputs, bed):
    import genvarloader as gvl

    paths = {f"{int(path.stem):03}": str(path) for path in Path(inputs).glob("*.bw")}
    start = time.perf_counter()
    gvl.write(Path(folder, "tracks.gvl"), bed, tracks=gvl.BigWigs("signal", paths), overwrite=True)
    return time.perf_counter() - start


@functools.cache
def _open_tracks(folder, length):
    import genvarloader as gvl

    return gvl.Dataset.open(Path(folder, "tracks.gvl")).with_len(length)


def _binned(dataset, regions, size):
    values = dataset[regions, :]
    return values if size == 1 else values.reshape(-1, size) @ np.ones(size, np.float32)


def bins(folder, length, size, region):
    return (
        _binned(_open_tracks(folder, length), [region], size).reshape(-1, length // size).tolist()
    )


def read_tracks(folder, length, size, batch_size, seconds):
    dataset = _open_tracks(folder, length)
    rng, records, start = np.random.default_rng(0), 0, None
    while start is None or time.perf_counter() - start < seconds:
        _binned(dataset, rng.integers(dataset.shape[0], size=batch_size), size)
        records += 0 if start is None else batch_size
        start = start or time.perf_counter()  # the first batch warms it up
    return Timed(records, time.perf_counter() - start)
