"""Building a cohort of 3,000, 30,000 and 300,000 samples, on every CPU.

Each synthetic cohort has 600 million phased genotypes, and a tenth of its sites are indels. At 15%
of the sites the ALT has a frequency of 0.5% to 50%; the rest are rare, and nearly half of those
have one carrier. htslib only reads the BCF file, through cyvcf2, with one thread or all, whichever
is faster. GenVarLoader converts the PGEN file to the faster of its two sparse stores.

The estimates are arithmetic: the time for a genotype at the nearest size, times the CPUs, times
3,202 samples at 73 million sites for 1000 Genomes, and 500,000 at a billion for UK Biobank.
"""

from __future__ import annotations

import struct
import time
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.genomics import GVL, PEER, random_alleles, write_reference
from benchmarks.harness import CPUS, Outside, Row, prepared, scaled, scratch, wanted, warm

TITLE = "Biobank builds"
VERSIONS: dict[str, str] = {}

GENOTYPES = 600_000_000
BASES_PER_SITE = 20
COHORTS = {3000: ("1000 Genomes", 3202 * 73e6), 30_000: None, 300_000: ("UK Biobank", 500e3 * 1e9)}
PHASED_REFERENCE = b"\x02\x03"


def carriers(rng: np.random.Generator, haplotypes: int) -> np.ndarray:
    is_common = rng.random() < 0.15
    count = haplotypes * 0.005 * 100 ** rng.random() if is_common else 1 + rng.pareto(0.85)
    return rng.choice(haplotypes, int(min(count, haplotypes // 2)), replace=False)


def bcf_record(position: int, ref: str, alt: str, genotypes: np.ndarray) -> bytes:
    """With no ID, FILTER or INFO. GT is the header's key 1."""
    alleles = b"".join(bytes([len(each) << 4 | 7]) + each.encode() for each in (ref, alt))
    counts = 2 << 16, 1 << 24 | len(genotypes) // 2
    shared = struct.pack("<3if2I", 0, position, len(ref), 0, *counts) + b"\x07" + alleles + b"\0"
    own = b"\x11\x01\x21" + genotypes.tobytes()
    return struct.pack("<2I", len(shared), len(own)) + shared + own


def make_cohort(folder: Path, samples: int, sites: int) -> None:
    """The same genotypes as cohort.bcf and cohort.pgen."""
    import cyvcf2
    import pgenlib

    folder.mkdir()
    rng, names = np.random.default_rng(0), [f"s{number:06}" for number in range(samples)]
    bases = write_reference(folder, rng, BASES_PER_SITE * sites + 100)
    (folder / "cohort.psam").write_text("#IID\n" + "\n".join(names) + "\n")
    header = (
        f"##fileformat=VCFv4.2\n##contig=<ID=chr1,length={len(bases)}>\n"
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">\n'
        + "\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *names])
        + "\n\0"
    ).encode()
    options = {"nonref_flags": False, "hardcall_phase_present": True}
    with (
        (plain := folder / "plain.bcf").open("wb") as bcf,
        (folder / "cohort.pvar").open("w") as pvar,
        pgenlib.PgenWriter(bytes(folder / "cohort.pgen"), samples, sites, **options) as pgen,
    ):
        bcf.write(b"BCF\x02\x02" + struct.pack("<I", len(header)) + header)
        pvar.write("#CHROM\tPOS\tID\tREF\tALT\n")
        alleles = np.zeros(2 * samples, np.int32)
        encoded = np.frombuffer(PHASED_REFERENCE * samples, np.uint8).copy()
        for position, ref, alt in random_alleles(rng, bases, sites):
            chosen = carriers(rng, 2 * samples)
            alleles[chosen] = 1
            encoded[chosen] += 2
            pgen.append_alleles(alleles, all_phased=True)
            pvar.write(f"chr1\t{position + 1}\t.\t{ref}\t{alt}\n")
            bcf.write(bcf_record(position, ref, alt, encoded))
            alleles[chosen] = 0
            encoded[chosen] -= 2
    records = cyvcf2.VCF(plain)
    out = cyvcf2.Writer(folder / "cohort.bcf", records, "wb")
    out.set_threads(CPUS)
    for record in records:
        out.write_record(record)
    out.close()
    plain.unlink()


def best_seconds(*ways, rounds: int = 3) -> list[float]:
    """They take turns, so that a busy moment on the machine does not fall on one alone."""
    times = np.zeros((rounds, len(ways)))
    for turn, number in np.ndindex(times.shape):
        start = time.perf_counter()
        ways[number]()
        times[turn, number] = time.perf_counter() - start
    return times.min(0).tolist()


def read_with_htslib(path: Path, threads: int | None) -> None:
    import cyvcf2

    for _ in cyvcf2.VCF(path, threads=threads):
        pass


def _builds(samples: int, peer: Outside):
    sites = scaled(GENOTYPES) // samples
    inputs = prepared(f"biobank-{samples}", lambda path: make_cohort(path, samples, sites))
    warm(inputs)
    with scratch() as folder:

        def build(kind: str) -> None:
            rb.genomics.build(
                inputs / f"cohort.{kind}", inputs / "ref.fa", folder / kind, overwrite=True
            )

        bcf, pgen, *htslib = best_seconds(
            lambda: build("bcf"),
            lambda: build("pgen"),
            lambda: read_with_htslib(inputs / "cohort.bcf", None),
            lambda: read_with_htslib(inputs / "cohort.bcf", CPUS),
        )
        stores = (rb.genomics.open(folder / kind, [("chr1", 0, 999)]) for kind in ("bcf", "pgen"))
        assert np.array_equal(*(each[:100]["haplotypes"] for each in stores)), "the two disagree"
        theirs = peer.call("convert_pgen", inputs, folder)
    case = f"{samples:,} samples"
    yield Row(f"{case} from BCF", bcf, "htslib, only reading", min(htslib), "s", 0.5, True)
    yield Row(f"{case} from PGEN", pgen, PEER, theirs, "s", 3, True)
    if COHORTS[samples]:
        name, genotypes = COHORTS[samples]
        for kind, seconds in ("BCF", bcf), ("PGEN", pgen):
            hours = seconds * CPUS / (samples * sites) * genotypes / 3600
            yield Row(
                f"{name} from {kind}, estimated", hours, unit="CPU hours", smaller_is_better=True
            )


def run():
    with Outside(GVL, "benchmarks.peers.genvarloader") as peer:
        if peer:
            VERSIONS[PEER] = peer.call("version")
        for samples in COHORTS:
            if wanted(f"{samples:,} samples from BCF PGEN"):
                yield from _builds(samples, peer)
