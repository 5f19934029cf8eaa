"""Files as users bring them, and what `build` does to the folder."""

import gzip
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from genomics.cohorts import (
    Cohort,
    Consensus,
    bcftools,
    dense_cohort,
    pysam,
    text,
    write_fasta,
    write_vcf,
)
from typer.testing import CliRunner

import ragbag as rb
from ragbag.genomics.command import app
from ragbag.genomics.inputs import fasta
from ragbag.genomics.store import encoding
from ragbag.genomics.store.publishing import publishing
from ragbag.genomics.variant_files import sites

CONTIGS = {"chr1": "ACGTTGCAAG", "chrM": "GGGGCCCC"}
RECORDS = ["1 2 C T 1|0 0|0", "MT 4 GC G 0|1 1|1"]
EXPECTED = [["ATGTT", "ACGTT"], ["ACGTT"] * 2, ["GGGGC", "GGGGC"], ["GGGGC"] * 2]


def everything(store, regions=(("1", 0, 5), ("M", 0, 5))):
    return text(rb.genomics.open(store, regions, encoding="bytes")[:]["haplotypes"])


@pytest.fixture
def files(tmp_path):
    calls = write_vcf(tmp_path / "calls.vcf", ["1", "MT"], RECORDS)
    return calls, write_fasta(tmp_path / "ref.fa", CONTIGS), tmp_path / "store"


def test_sample_lists(files, tmp_path):
    (tmp_path / "people.txt").write_bytes(b'\xef\xbb\xbf# kept\r\n s1 \r\n\r\n"s0"')
    rb.genomics.build(*files, samples=tmp_path / "people.txt")
    assert everything(files[2]) == [EXPECTED[n] for n in (1, 0, 3, 2)]
    (tmp_path / "people.txt").write_text("s1\ns2\n")
    with pytest.raises(rb.Error, match=r"people\.txt', line 2: .* no sample 's2'"):
        rb.genomics.open(files[2], [("1", 0, 1)], samples=tmp_path / "people.txt")


def test_a_name_that_could_mean_two_contigs(tmp_path):
    cohort = Cohort(tmp_path, {"chrM": "AA", "MT": "CC"}, ["MT 1 C G 1|0"])
    assert text(cohort.open([("MT", 0, 2)])[0]["haplotypes"]) == ["GC", "CC"]
    with pytest.raises(rb.Error, match="could be any of"):
        cohort.open([("M", 0, 2)])


@pytest.mark.parametrize("packing", ["plain", "gzip", "bgzip"])
def test_fasta_files(files, monkeypatch, packing):
    monkeypatch.setattr(fasta, "READ_BYTES", 5)
    calls, path, store = files
    data = b"\xef\xbb\xbf>chr1 a > note\r\nACG\r\nTTGCA\r\nAG\r\n\r\n>chrM\tx\nggggCCCC"
    with {"plain": open, "gzip": gzip.open, "bgzip": pysam.BGZFile}[packing](
        str(path), "wb"
    ) as out:
        out.write(data)
    rb.genomics.build(calls, path, store)
    assert everything(store) == EXPECTED
    assert sorted(each.name for each in store.parent.iterdir()) == ["calls.vcf", "ref.fa", "store"]


def test_a_file_for_each_contig(files, tmp_path):
    _, reference, store = files
    first = write_vcf(tmp_path / "b.vcf", ["1"], RECORDS[:1])
    other = write_vcf(tmp_path / "other", ["MT"], ["MT 4 GC G 1|1 0|1"], ["s1", "s0"])
    bcftools.view("-Ob", "-o", str(tmp_path / "part.2.bcf"), str(other), catch_stdout=False)
    bcftools.view("-Oz", "-o", str(tmp_path / "part.1.vcf.gz"), str(first), catch_stdout=False)
    bcftools.index(str(tmp_path / "part.1.vcf.gz"))
    rb.genomics.build(tmp_path / "part.*", reference, store)
    assert everything(store, [("1", 0, 9), ("M", 0, 9)])[2] == ["GGGGCCCCN", "GGGGCCCNN"]
    write_vcf(other, ["MT"], ["MT 4 GC G 1|1"], ["s1"])
    with pytest.raises(rb.Error, match=r"differ in their samples: 's0'"):
        rb.genomics.build([first, other], reference, store, overwrite=True)
    assert (
        rb.genomics.build([first, other], reference, store, samples="s1", overwrite=True).applied
        == 2
    )


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            ["1 2 C T 0|0", "1 3 GA G 0|0"],
            "'1' position 3: REF is 'GA', but the reference has 'GT'",
        ),
        (["1 11 G T 1|0"], "position 11: .* positions 1 to 10 only"),
        (["1 0 A T 1|0"], "position 0: .* positions 1 to 10 only"),
        (["1 2 C <DEL> END=11 1|0"], "position 2: .*END"),
        (["1 2 C <DEL> SVLEN=-9 1|0"], "position 2: .*SVLEN"),
        (["7 2 C T 1|0"], "'7' position 2: the reference has no contig '7'"),
        (["1 3 G T 1|0", "1 2 C T 1|0"], "position 2: the records are out of order"),
        (["1 2 C T 1|0", "MT 1 G T 1|0", "1 3 G T 1|0"], "out of order"),
        (["1 2 C T 1|2"], r"sample 's0' has the genotype 1\|2, but the record has 1 ALT"),
        (["1 2 C T 1|40000"], "position 2"),
        (["1 2 C T 1|0", "1 x C T 1|0"], "after '1' position 2: a record is malformed"),
        (["1 2 C T 1|0 1|0", "1 3 G T 1|0"], "after '1' position 2: a record is malformed"),
    ],
)
def test_bad_records_publish_nothing(files, records, message):
    write_vcf(files[0], ["1", "7", "MT"], records)
    with pytest.raises(rb.Error, match=r"calls\.vcf'.*" + message):
        rb.genomics.build(*files)
    assert sorted(each.name for each in files[0].parent.iterdir()) == ["calls.vcf", "ref.fa"]


@pytest.mark.parametrize(
    ("which", "content", "message"),
    [
        (0, b"hello\n", "cannot read it as VCF"),
        (0, b"", "cannot read it as VCF"),
        (0, b"##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n", "no samples"),
        (1, b"ACGT\n", "must start with"),
        (1, b"", "no sequence"),
        (1, b">chr1\nAC1T\n", "'chr1' position 3: expected a base"),
        (1, b">chr1\nAC\n>chr1\nAC\n", "twice"),
        (1, gzip.compress(b">chr1\n" + b"ACGT" * 99)[:-9], "cannot read it"),
    ],
)
def test_bad_files(files, which, content, message):
    files[which].write_bytes(content)
    with pytest.raises(rb.Error, match=message):
        rb.genomics.build(*files)


def test_a_download_cut_between_blocks(files, tmp_path):
    packed = tmp_path / "calls.vcf.gz"
    pysam.tabix_compress(str(files[0]), str(packed))
    packed.write_bytes(packed.read_bytes()[:-28])
    with pytest.raises(rb.Error, match="cut short"):
        rb.genomics.build(packed, *files[1:])


@pytest.mark.parametrize(
    "cut", ["M", "MT\t4\t.", "MT\t4\t.\tGC\tG", "MT\t4\t.\tGC\tG\t.\t.\t.\tGT\t0|1"]
)
def test_a_file_cut_inside_a_line(files, cut):
    write_vcf(files[0], ["1", "MT"], RECORDS[:1])
    files[0].write_text(files[0].read_text() + cut)
    with pytest.raises(rb.Error, match="after '1' position 2: a record is malformed"):
        rb.genomics.build(*files)


def test_no_variants(files):
    write_vcf(files[0], ["1"], [])
    rb.genomics.build(*files)
    assert everything(files[2]) == [["ACGTT"] * 2, ["GGGGC"] * 2]


def test_chunk_sizes_change_nothing(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "CHUNK_SITES", 3)
    monkeypatch.setattr(encoding, "HELD_ENTRIES", 7)
    again = Cohort(tmp_path, *dense_cohort(11, size=3000, sites=800))
    assert again.report == dense.report
    regions = [("1", start, start + 200) for start in range(0, 3000, 37)]
    one, other = (each.open(regions, anchor="center")[:]["haplotypes"] for each in (dense, again))
    assert np.array_equal(one, other)


def test_overwriting(files):
    calls, reference, store = files
    rb.genomics.build(*files)
    (store / "notes.txt").write_text("mine")
    old = rb.genomics.open(store, [("1", 0, 5)], encoding="bytes")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rb.genomics.build(*files)
    write_fasta(reference, CONTIGS | {"chr1": "TTTTTTTTTT"})
    with pytest.raises(rb.Error, match="REF is"):
        rb.genomics.build(*files, overwrite=True)
    assert everything(store) == EXPECTED
    write_vcf(calls, ["1"], ["1 1 T G 0|1"])
    rb.genomics.build(*files, overwrite=True)
    assert everything(store)[0] == ["TTTTT", "GTTTT"]
    assert text(old[0]["haplotypes"]) == EXPECTED[0]
    assert ((store / "notes.txt").read_text(), len([*store.glob("reference/*")])) == ("mine", 1)
    with pytest.raises(rb.Error, match="rebuilt since"):
        pickle.loads(pickle.dumps(old))


def test_a_killed_build_leaves_no_store(files):
    code = """import os, sys, ragbag.genomics.store.cohort as store, ragbag as rb
store.StoreWriter.finish = lambda *_: os._exit(9)
rb.genomics.build(*sys.argv[1:])"""
    assert subprocess.run([sys.executable, "-c", code, *files]).returncode == 9
    assert not files[2].exists()
    rb.genomics.build(*files)
    assert sorted(each.name for each in files[0].parent.iterdir()) == [
        "calls.vcf",
        "ref.fa",
        "store",
    ]


def test_command(files):
    built = CliRunner().invoke(app, ["build", *map(str, files), "--unphased", "as-written"])
    assert "4  calls applied" in built.output
    assert everything(files[2]) == EXPECTED
    assert CliRunner().invoke(app, ["report", str(files[2])]).output in built.output


def test_only_building_needs_the_extra(files, monkeypatch):
    rb.genomics.build(*files)
    for module in ("pysam", "pgenlib"):
        monkeypatch.setitem(sys.modules, module, None)
    assert everything(files[2]) == EXPECTED
    with pytest.raises(rb.Error, match=r"\[genomics\]"):
        rb.genomics.build(*files, overwrite=True)


def test_a_blank_last_line_in_a_vcf_changes_nothing(files):
    calls, _, store = files
    calls.write_text(calls.read_text() + "\n")
    assert rb.genomics.build(*files).records == len(RECORDS)
    assert everything(store) == EXPECTED


def test_a_byte_order_mark_in_a_vcf_is_named(files):
    files[0].write_text(files[0].read_text(), "utf-8-sig")
    with pytest.raises(rb.Error, match="byte order mark"):
        rb.genomics.build(*files)


def test_ref_may_be_n_only_before_a_symbolic_allele(tmp_path):
    cohort = Cohort(tmp_path / "a", "ACGTTGCAAG", ["1 2 N <DEL> 0|1 END=5"])
    assert cohort.read(0, 5) == ["ACGTT", "ACGCA"]
    with pytest.raises(rb.Error, match="REF is 'N'"):
        Cohort(tmp_path / "b", "ACGTTGCAAG", ["1 2 N G,<DEL> 0|1 END=5"])


@pytest.mark.parametrize("alt", ["DEL", "I"])
def test_a_word_in_alt_is_not_taken_for_bases(tmp_path, alt):
    with pytest.raises(rb.Error, match="gives no sequence"):
        Cohort(tmp_path, "ACGT", [f"1 2 C {alt} 0|1"])


def test_arguments_of_the_wrong_kind_are_named(files):
    rb.genomics.build(*files)
    with pytest.raises(rb.Error, match="regions must be"):
        rb.genomics.open(files[2], None)
    with pytest.raises(rb.Error, match="samples must be"):
        rb.genomics.open(files[2], [("1", 0, 4)], samples=1)
    with pytest.raises(rb.Error, match="unknown must be"):
        rb.genomics.open(files[2], [("1", 0, 4)], encoding="bytes", unknown="N")
    with pytest.raises(rb.Error, match="not 'jitter'"):
        rb.genomics.haplotypes(files[1], files[0], 4, jitter=1)


def test_two_builds_of_one_store_do_not_mix(files):
    with publishing(files[2], overwrite=False) as folders:
        with pytest.raises(rb.Error, match="another process"):
            rb.genomics.build(*files)
        assert folders.store.is_dir()


@pytest.mark.parametrize("kind", ["v", "z", "b"])
@pytest.mark.parametrize("samples", [None, ["s1", "s0"]])
def test_leading_phase_marks(files, tmp_path, kind, samples):
    calls, reference, store = files
    records = ["2 C T |1|0 /0|1", "3 G A,C /1/1 |2|.", "4 T <DEL> SVLEN=2 0|1 0|0", "8 A G /0 |1|0"]
    write_vcf(calls, ["chr1"], [f"chr1 {record}" for record in records])
    calls.write_text(calls.read_text().replace("VCFv4.2", "VCFv4.4"))
    oracle = Consensus(tmp_path, calls)
    if kind == "z":
        pysam.tabix_compress(str(calls), str(calls := tmp_path / "calls.vcf.gz"))
    elif kind == "b":
        calls = tmp_path / "calls.bcf"
        bcftools.view("-Ob", "-o", str(calls), oracle.vcf, catch_stdout=False)
    assert rb.genomics.build(calls, reference, store, samples=samples).records == 4
    assert everything(store, [("1", 0, 8)]) == [
        [oracle.of_file(reference, sample, h)[0][:8] for h in (0, 1)]
        for sample in samples or ["s0", "s1"]
    ]
    rebuild = rb.genomics.haplotypes(store, calls, regions=[("1", 0, 8)], encoding="bytes")
    own = rb.genomics.open(store, [("1", 0, 10)], encoding="genotypes").map(rebuild)
    assert text(own[:]["haplotypes"]) == everything(store, [("1", 0, 8)])


@pytest.mark.parametrize(
    ("call", "message"), [("/0/1", "not phased"), ("|0/1", "not phased"), ("||1", "malformed")]
)
def test_bad_calls_with_leading_marks(files, call, message):
    write_vcf(files[0], ["1"], [f"1 2 C T {call}"])
    files[0].write_text(files[0].read_text().replace("VCFv4.2", "VCFv4.5"))
    with pytest.raises(rb.Error, match=r"calls\.vcf'.*" + message):
        rb.genomics.build(*files)


@pytest.mark.parametrize("info", ["END=5", "SVLEN=-3"])
def test_a_deletion_whose_length_the_header_does_not_declare(files, info):
    write_vcf(files[0], ["1"], [f"1 2 C <DEL> {info} 0|1"])
    lines = files[0].read_text().splitlines(keepends=True)
    files[0].write_text("".join(line for line in lines if not line.startswith("##INFO")))
    rb.genomics.build(*files)
    assert everything(files[2])[0] == ["ACGTT", "ACGCA"]


def test_a_file_of_dosages_is_not_taken_for_the_reference(files):
    write_vcf(files[0], ["1"], ["1 2 C T 1 2 FORMAT=DP"])
    with pytest.raises(rb.Error, match="no record has a GT"):
        rb.genomics.build(*files)
    assert not files[2].exists()


def test_a_pattern_across_folders(files, tmp_path):
    for contig, record in zip(["1", "MT"], RECORDS, strict=True):
        (tmp_path / contig).mkdir()
        write_vcf(tmp_path / contig / "part.vcf", [contig], [record])
        (tmp_path / contig / "part.vcf.md5").write_text("0")
    rb.genomics.build(tmp_path / "*" / "part.*", *files[1:])
    assert everything(files[2]) == EXPECTED


def test_a_pipe_is_refused_without_waiting_for_it(files, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(rb.Error, match="is a pipe"):
        rb.genomics.build(tmp_path / "pipe", *files[1:])


def test_a_pattern_in_a_folder_that_looks_like_one(files, tmp_path):
    (tmp_path / "run[1]").mkdir()
    files[0].rename(tmp_path / "run[1]" / "calls.vcf")
    rb.genomics.build(tmp_path / "run[1]" / "*.vcf", *files[1:])
    assert everything(files[2]) == EXPECTED


def test_metadata_belongs_to_whoever_asked(dense):
    ds = dense.open([("1", 0, 4)])
    ds.metadata["samples"].reverse()
    assert ds.metadata["samples"][0] == "s0"
