"""Base for base against `bcftools consensus`."""

import random

import numpy as np
import pytest
from genomics.cohorts import Cohort, Consensus, bcftools, dense_cohort, pysam, text

import ragbag as rb


def padded(letters, length):
    return letters[:length].ljust(length, "N")


@pytest.mark.parametrize("seed", range(6))
def test_dense_cohorts_from_any_start(tmp_path, seed):
    samples = (2, 6, 40)[seed % 3]
    bases, records = dense_cohort(seed, samples=samples)
    cohort = Cohort(tmp_path, bases, records)
    assert cohort.report.overlapping > 10
    oracle, rng = Consensus(tmp_path, cohort.vcf), random.Random(seed)
    for sample in rng.sample(range(samples), 2):
        whole = [oracle.of_file(cohort.fasta, f"s{sample}", h)[0] for h in (0, 1)]
        options = {"samples": [f"s{sample}"]}
        assert cohort.read(0, 4000, **options) == [padded(each, 4000) for each in whole]

        # Every window is a piece of the whole, found through the map of coordinates.
        ends = cohort.open([("1", 0, 4000)], coordinates=True, **options)[0]["coordinates"]
        regions = [("1", start, start + 100) for start in range(len(bases))]
        for anchor, left in ("start", 0), ("center", 50), ("end", 100):
            windows = cohort.open(regions, anchor=anchor, **options)[:]["haplotypes"]
            for h in (0, 1):
                for index in np.flatnonzero(ends[h] >= left):
                    start, first = ends[h, index] - left, index - left
                    expected = ("N" * 100 + whole[h] + "N" * 100)[100 + first :][:100]
                    assert text(windows[start, h]) == expected, (anchor, start)


@pytest.mark.parametrize("seed", range(3))
def test_starts_inside_variants(tmp_path, seed):
    """Here bcftools itself cuts the window. It sees no earlier record, so none may matter."""
    bases, records = dense_cohort(seed, samples=1, sites=300)
    kept, starts, end = [], [], 0
    for record in records:
        _, position, ref, alts, _, *extra = record.split()
        if int(position) > end and alts != ".":
            end = int(extra[0][4:]) if extra else int(position) + len(ref) - 1
            kept.append(" ".join(["1", position, ref, alts, f"1|{alts.count(',') + 1}", *extra]))
            # bcftools writes outside its buffer if it starts past the ALT of a complex variant.
            room = min([len(alt) for alt in alts.split(",") if not ref.startswith(alt)] or [9])
            starts.append(int(position) - 1 + min(1 + len(kept) % 3, room - 1 + (len(ref) == 1)))
    cohort = Cohort(tmp_path, bases, kept)
    oracle = Consensus(tmp_path, cohort.vcf)
    windows = cohort.open([("1", start, start + 1) for start in starts], 150)[:]["haplotypes"]
    for start, window in zip(starts, windows, strict=True):
        expected = [oracle.from_position("1", bases, start, "s0", h)[:150] for h in (0, 1)]
        assert text(window) == expected, start


def test_snvs_only(tmp_path):
    bases, records = dense_cohort(7, sites=900)
    records = [record for record in records if "," not in record]
    cohort = Cohort(tmp_path, bases, records)
    oracle = Consensus(tmp_path, cohort.vcf)
    for sample in ("s0", "s1", "s2"):
        expected = [oracle.of_file(cohort.fasta, sample, h, "-i", 'TYPE="snp"')[0] for h in (0, 1)]
        assert cohort.read(0, len(bases), snvs_only=True, samples=sample) == expected


def test_thousand_genomes(tmp_path, shared):
    folder = shared / "genomics" / "1kg_chr20"
    vcf, fasta = folder / "phased300.vcf.gz", folder / "ref.fa"
    report = rb.genomics.build(vcf, fasta, tmp_path / "store")
    assert (report.samples, report.records) == (300, 7568)
    bcftools.view("-Ob", "-o", str(tmp_path / "all.bcf"), str(vcf), catch_stdout=False)
    oracle = Consensus(tmp_path, tmp_path / "all.bcf", "b")
    stored = (tmp_path / "store" / "variants.arrow").stat().st_size
    assert stored < (tmp_path / "all.bcf").stat().st_size / 2
    ds = rb.genomics.open(tmp_path / "store", [("z", 0, 1_001_000)], encoding="bytes")
    for number, sample in enumerate(ds.metadata["samples"]):
        for h, letters in enumerate(text(ds[number]["haplotypes"])):
            assert letters == padded(oracle.of_file(fasta, sample, h)[0], len(letters)), sample


PAIRS = [
    ("vg_small/x.fa", "vg_small/x.vcf.gz"),
    ("bcftools/consensus.fa", "bcftools/consensus.16.vcf"),
    ("bcftools/consensus2.fa", "bcftools/consensus3.vcf"),
    ("bcftools/consensus.9.1.fa", "bcftools/consensus.9.vcf"),
    *(
        (f"bcftools/consensus{name}.fa", f"bcftools/consensus{name}.vcf")
        for name in ("", "2", "5", "7", ".11", ".15", ".20", ".21", ".22", ".overlaps.1")
    ),
]


@pytest.mark.filterwarnings("ignore:.*second copy")
@pytest.mark.parametrize(("fasta", "vcf"), PAIRS)
def test_other_projects_edge_cases(tmp_path, shared, fasta, vcf):
    fasta, vcf = shared / "genomics" / fasta, shared / "genomics" / vcf
    rb.genomics.build(vcf, fasta, tmp_path / "store", unphased="as_written")
    oracle = Consensus(tmp_path, vcf)
    regions = []
    for entry in pysam.FastxFile(str(fasta)):
        name, _, span = entry.name.partition(":")
        regions.append((name, int(span.split("-")[0] or 1) - 1, 10**8))
    ds = rb.genomics.open(tmp_path / "store", regions, 1200, encoding="bytes")
    samples = ds.metadata["samples"]
    windows = ds[:]["haplotypes"].reshape(len(regions), len(samples), 2, -1)
    for number, sample in enumerate(samples):
        for h in (0, 1):
            expected = [padded(each, 1200) for each in oracle.of_file(fasta, sample, h)]
            assert text(windows[:, number, h]) == expected
