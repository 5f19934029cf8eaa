"""Cohorts in several files, in parts, in several processes, and cut down as they are built."""

import gzip
import random
import subprocess
import sys

import numpy as np
import pytest
from genomics.cohorts import (
    Cohort,
    as_bcf,
    bcftools,
    dense_cohort,
    everyone,
    pysam,
    write_fasta,
    write_vcf,
)

import ragbag as rb
from ragbag.genomics.building import parts, planning
from ragbag.genomics.variant_files import bgzf, vcf

WHOLE = [("1", 0, 3100)]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(planning, "MIN_PART_BYTES", 900)
    monkeypatch.setattr(planning, "PART_BYTES_PER_SAMPLE", 0)
    monkeypatch.setattr(vcf, "WALKED_BYTES", 500)


def in_small_blocks(path):
    """The same content as BGZF with many blocks, at each of which a part can begin."""
    data = path.read_bytes()
    target = path.with_name(f"blocks-{path.name}")
    with pysam.BGZFile(str(target), "wb") as out:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        for at in range(0, len(data), 700):
            out.write(data[at : at + 700])
            out.flush()
    return target


def counting_parts(monkeypatch):
    built, build = [], parts.PartBuilder.__call__
    monkeypatch.setattr(
        parts.PartBuilder, "__call__", lambda self, task: (built.append(task), build(self, task))
    )
    return built


def three_contigs(tmp_path, **options):
    """Overlapping calls; long deletions; and runs of haploid, missing and unphased genotypes."""
    contigs, records, rng = {}, [], random.Random(0)
    for seed, name in enumerate(["1", "2", "X"]):
        contigs[name], lines = dense_cohort(
            seed, size=1200, samples=5, sites=3 if seed == 1 else 300
        )
        for line in lines:
            _, position, ref, alts, *calls = line.split()
            if name == "X":
                calls[0] = calls[0][0] if 200 < int(position) < 600 else calls[0]
                calls[1] = "." if int(position) < 400 else calls[1][0]
                calls[2] = (
                    calls[2][0] if int(position) < 300 else "./." if int(position) < 700 else "0|0"
                )
                calls[3] = calls[3][0] if rng.random() < 0.1 else calls[3]
            records.append(" ".join([name, position, ref, alts, *calls]))
    return Cohort(tmp_path / "whole", contigs, records, **options)


@pytest.mark.parametrize(("kind", "workers"), [("v", 1), ("b", 1), ("b", 2), ("gzip", 1)])
def test_parts_and_workers_change_nothing(tmp_path, request, monkeypatch, kind, workers):
    whole = three_contigs(tmp_path)
    request.getfixturevalue("small_parts")
    monkeypatch.setattr(bgzf, "_WRITTEN_BYTES", 700)
    built, path = counting_parts(monkeypatch), tmp_path / "calls.vcf.gz"
    path.write_bytes(gzip.compress(whole.vcf.read_bytes()))
    if kind != "gzip":
        path = in_small_blocks(as_bcf(whole.vcf) if kind == "b" else whole.vcf)
    assert rb.genomics.build(path, whole.fasta, tmp_path / "parts", workers=workers) == whole.report
    if workers == 1:
        assert len(built) > 6
        assert any(len(task.claims) for task in built)
    regions = [(name, 0, 1300) for name in whole.contigs]
    options = {"haploid": "N", "missing": "N"}
    assert everyone(tmp_path / "parts", regions, **options) == everyone(
        whole.store, regions, **options
    )


def test_disorder_is_found_wherever_it_lies(tmp_path, small_parts):
    fasta = write_fasta(tmp_path / "ref.fa", dict.fromkeys("12", "A" * 400))
    records = [f"1 {position} A C 0|1" for position in range(1, 300)]
    for at in range(5, 295, 17):
        for stray in ("1 2 A G 1|1", "1 399 A G 1|1", "2 9 A G 1|1"):
            path = write_vcf(tmp_path / "a.vcf", "12", [*records[:at], stray, *records[at:]])
            with pytest.raises(rb.Error, match="out of order"):
                rb.genomics.build(in_small_blocks(path), fasta, tmp_path / "store", workers=1)


@pytest.mark.parametrize("division", ["blocks", "kinds"])
def test_files_that_share_a_contig(tmp_path, small_parts, division):
    bases, records = dense_cohort(3, size=3000, sites=500)
    records = list({record.split()[1]: record for record in records}.values())
    whole = Cohort(tmp_path / "whole", bases, records)
    for number in range(12 if division == "blocks" else 2):
        own = records[number * 40 :][:40]
        if division == "kinds":
            own = [record for record in records if (len(record.split()[2]) > 1) == number]
        in_small_blocks(write_vcf(tmp_path / f"c1_b{number}.vcf", "1", own))
    assert rb.genomics.build(tmp_path / "blocks-*", whole.fasta, tmp_path / "store") == whole.report
    assert everyone(tmp_path / "store", WHOLE) == everyone(whole.store, WHOLE)


def test_an_snv_at_a_deletions_anchor_in_another_file_and_a_record_given_twice(tmp_path):
    fasta = write_fasta(tmp_path / "ref.fa", {"1": "ACGTTGCA"})
    deletion = write_vcf(tmp_path / "a.vcf", "1", ["1 2 C <DEL> END=4 1|0"])
    snv = write_vcf(tmp_path / "b.vcf", "1", ["1 2 C T 1|0"])
    rb.genomics.build([deletion, snv], fasta, tmp_path / "store")
    assert everyone(tmp_path / "store", [("1", 0, 4)]) == [["ATTG", "ACGT"]]
    for files, message in ([snv, as_bcf(snv)], "has this record too"), ([snv, snv], "given twice"):
        with pytest.raises(rb.Error, match=message):
            rb.genomics.build(files, fasta, tmp_path / "other")


def test_a_file_of_chry_with_only_the_males(tmp_path):
    fasta = write_fasta(tmp_path / "ref.fa", dict.fromkeys(["chr1", "chrY", "chr2"], "AAAA"))
    males = write_vcf(tmp_path / "y.vcf", ["Y"], ["Y 2 A G 1"], ["m"])
    both = write_vcf(tmp_path / "1.vcf", ["1"], ["1 2 A C 0|1 1|1"], ["f", "m"])
    rb.genomics.build([males, both], fasta, store := tmp_path / "store")
    assert everyone(store, [("1", 0, 3), ("Y", 0, 3)]) == [
        ["AAA", "ACA"],
        ["ACA", "ACA"],
        ["NNN", "NNN"],
        ["AGA", "AGA"],
    ]
    assert everyone(store, [("Y", 0, 3)], haploid="N") == [["NNN", "NNN"], ["AGA", "NNN"]]
    with pytest.warns(UserWarning, match="no record on 'chr2'"):
        rb.genomics.open(store, [("1", 0, 3), ("2", 0, 3)])
    rb.genomics.build([males, both], fasta, store, samples=["f"], overwrite=True)
    assert everyone(store, [("Y", 0, 3)]) == [["NNN", "NNN"]]


@pytest.mark.filterwarnings("error")
def test_a_contig_on_which_nobody_differs_is_not_warned_of(tmp_path):
    assert Cohort(tmp_path, "ACGT", ["1 2 C T 0|0"]).read(0, 2) == ["AC", "AC"]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_regions_keep_all_that_their_windows_show(tmp_path, small_parts, is_indexed):
    whole = Cohort(tmp_path, *dense_cohort(5, size=6000, sites=500))
    path = in_small_blocks(as_bcf(whole.vcf))
    if is_indexed:
        bcftools.index(str(path))
    regions = [("1", start, start + 150) for start in (0, 700, 2000, 2100, 4000)]
    report = rb.genomics.build(path, whole.fasta, store := tmp_path / "some", regions=regions)
    assert 0 < report.records < whole.report.records / 2
    for anchor in ("start", "center", "end"):
        assert everyone(store, regions, anchor=anchor) == everyone(
            whole.store, regions, anchor=anchor
        )
    with pytest.warns(UserWarning, match="outside the regions that the store was built for"):
        rb.genomics.open(store, regions[1:], jitter=1)


def test_a_deletion_that_reaches_a_region_from_afar(tmp_path, monkeypatch):
    monkeypatch.setattr("ragbag.genomics.building.selection.MAX_FLANK", 50)
    records = ["1 2 A <DEL> END=905 1|0", "1 500 A T 0|1", "1 908 A C 1|1", "1 990 A G 1|1"]
    contigs = {"1": "A" * 1000, "2": "A"}
    cohort = Cohort(tmp_path, contigs, [*records, "2 1 A C 1|1"], regions=[("1", 900, 906)])
    assert (cohort.report.records, cohort.read(900, 6)) == (2, ["AACAAA", "AAAAAA"])


def test_min_af(tmp_path):
    records = [
        "1 1 A C 0|1 0|0 0|0",
        "1 2 A C,G 1|2 2|0 0|0",
        "1 3 A T 1 . .",
        "1 4 A C 1|1 1|1 0|1",
    ]
    cohort = Cohort(tmp_path, "AAAA", records, min_af=1 / 3)
    assert everyone(cohort.store, [("1", 0, 4)]) == [
        ["AATC", "AGTC"],
        ["AGAC", "AAAC"],
        ["AAAA", "AAAC"],
    ]
    assert cohort.report.rare == 2
    assert Cohort(tmp_path / "one", "AAAA", records, min_af=0.5, samples="s0").report.rare == 0
    with pytest.raises(rb.Error, match="min_af must be"):
        Cohort(tmp_path / "bad", "AAAA", records, min_af=5)


KILLED = """
import os, sys, ragbag as rb
from ragbag.genomics.building import parts, planning, scanning

planning.MIN_PART_BYTES, planning.PART_BYTES_PER_SAMPLE = 900, 0
calls, boundary = iter(range(99)), scanning.Scan.boundary
scanning.Scan.boundary = lambda self: os._exit(9) if next(calls) == 5 else boundary(self)
rb.genomics.build(*sys.argv[1:], workers=1)
"""


def test_a_killed_build_resumes(dense, tmp_path, small_parts, monkeypatch):
    (tmp_path / "a.vcf").write_bytes(dense.vcf.read_bytes())
    arguments = in_small_blocks(tmp_path / "a.vcf"), dense.fasta, tmp_path / "store"
    built = counting_parts(monkeypatch)
    rb.genomics.build(*arguments[:2], tmp_path / "fresh", workers=1)
    count = len(built)
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments]).returncode == 9
    assert not arguments[2].exists()
    assert rb.genomics.build(*arguments, workers=1) == dense.report
    assert len(built) == 2 * count - 5
    stores = (tmp_path / name / "variants.arrow" for name in ("store", "fresh"))
    assert len({store.read_bytes() for store in stores}) == 1
    assert not list(tmp_path.glob(".*"))


def test_parts_of_another_build_are_not_taken(dense, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ragbag.genomics.store.cohort.StoreWriter.finish", interrupt)
        rb.genomics.build(dense.vcf, dense.fasta, tmp_path / "store", min_af=0.4)
    assert list(tmp_path.glob(".*/parts/*.arrow"))
    assert rb.genomics.build(dense.vcf, dense.fasta, tmp_path / "store") == dense.report


def test_wide_genotypes_and_other_fields(tmp_path):
    """More than 63 ALTs need two bytes for each, and GT is not alone in its column."""
    alts = ",".join("A" + "C" * count for count in range(1, 71))
    rng = np.random.default_rng(0)
    calls = [" ".join(f"{a}|{b}:7" for a, b in rng.integers(n, size=(40, 2))) for n in (71, 2)]
    records = [f"1 1 A {alts} {calls[0]} FORMAT=GT:DP", f"1 3 T G {calls[1]} FORMAT=GT:DP"]
    cohort = Cohort(tmp_path, "AGT" * 30, records)
    rb.genomics.build(as_bcf(cohort.vcf, "u"), cohort.fasta, tmp_path / "bcf")
    expected = [
        [
            ("A" + "C" * int(first) + "G" + "TG"[int(second)] + "AGT" * 29)[:80]
            for first, second in pairs
        ]
        for pairs in (
            zip(*(call[:-2].split("|") for call in own), strict=True)
            for own in zip(*map(str.split, calls), strict=True)
        )
    ]
    for store in (tmp_path / "bcf", cohort.store):
        assert everyone(store, [("1", 0, 80)]) == expected


def test_people_with_no_call_on_chry_have_no_copy_of_it(tmp_path):
    records = ["1 2 A G 1|0 0|0 .|.", "Y 1 A C . 0 ./.", "Y 2 A G 1 . ./."]
    cohort = Cohort(tmp_path, dict.fromkeys("1Y", "AAA"), records)
    assert everyone(cohort.store, [("Y", 0, 3)]) == [["AGA"] * 2, ["AAA"] * 2, ["NNN"] * 2]
    assert everyone(cohort.store, [("1", 0, 3)])[2] == ["AAA"] * 2
