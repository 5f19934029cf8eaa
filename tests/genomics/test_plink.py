"""PGEN and PLINK 1 files give what the same genotypes give as VCF."""

import numpy as np
import pyarrow as pa
import pytest
from genomics.cohorts import Cohort, dense_cohort, everyone, write_fasta

import ragbag as rb
from ragbag.genomics.building import planning
from ragbag.genomics.variant_files import plink

pgenlib = pytest.importorskip("pgenlib")


def write_pgen(path, records, sexes=None):
    """From records as `write_vcf` takes them."""
    rows = [[word for word in record.split() if "=" not in word] for record in records]
    infos = [next((word for word in record.split() if "=" in word), ".") for record in records]
    count = len(rows[0]) - 4
    lines = [
        f"{c}\t{p}\t.\t{ref}\t{alt}\t{info}\n"
        for (c, p, ref, alt, *_), info in zip(rows, infos, strict=True)
    ]
    path.with_suffix(".pvar").write_text("##x\n#CHROM\tPOS\tID\tREF\tALT\tINFO\n" + "".join(lines))
    people = (f"s{n}\t{sex}\n" for n, sex in enumerate(sexes or ["NA"] * count))
    path.with_suffix(".psam").write_text("#IID\tSEX\n" + "".join(people))
    limit = max(row[3].count(",") + 2 for row in rows)
    options = {"nonref_flags": False, "allele_ct_limit": limit, "hardcall_phase_present": True}
    with pgenlib.PgenWriter(bytes(path), count, len(rows), **options) as out:
        for _, _, _, alts, *calls in rows:
            alleles = [-9 if "." in call else int(call[at]) for call in calls for at in (0, 2)]
            is_phased = np.array(["|" in call for call in calls])
            out.append_partially_phased(np.int32(alleles), is_phased, alts.count(",") + 2)
    return path


def write_bed(path, variants, genotypes, sexes="000"):
    """Each variant is "CHROM POS A1 A2", and each genotype counts A1, or is None."""
    lines = ("{}\t.\t0\t{}\t{}\t{}\n".format(*variant.split()) for variant in variants)
    path.with_suffix(".bim").write_text("".join(lines))
    path.with_suffix(".fam").write_text(
        "".join(f"f s{n} 0 0 {s} -9\n" for n, s in enumerate(sexes))
    )
    codes = {2: 0, None: 1, 1: 2, 0: 3}
    rows = (sum(codes[each] << 2 * n for n, each in enumerate(row)) for row in genotypes)
    path.write_bytes(b"\x6c\x1b\x01" + bytes(rows))
    return path


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("samples", [None, ["s70", "s3", "s11"]])
def test_pgen_equals_vcf(tmp_path, monkeypatch, is_sparse, samples):
    bases, lines = dense_cohort(2, size=900, samples=80, sites=250)
    records = [
        " ".join(".|." if "|" in word and "." in word else word for word in line.split())
        for line in lines
    ]
    cohort = Cohort(tmp_path, bases, records, samples=samples)
    monkeypatch.setattr(plink, "SPARSE_SAMPLES", 1 if is_sparse else 999)
    monkeypatch.setattr(planning, "MIN_PART_BYTES", 2000)
    monkeypatch.setattr(planning, "PART_BYTES_PER_SAMPLE", 0)
    write_pgen(tmp_path / "chr1.pgen", records)
    options = {"samples": samples, "workers": 1 + is_sparse}
    assert (
        rb.genomics.build(tmp_path / "chr*.p*", cohort.fasta, tmp_path / "pgen", **options)
        == cohort.report
    )
    stores = tmp_path / "pgen", cohort.store
    one, other = (everyone(store, [("1", 0, 1000)], missing="N") for store in stores)
    assert one == other


def test_sex_chromosomes_and_a_compressed_table(tmp_path):
    fasta = write_fasta(tmp_path / "ref.fa", dict.fromkeys(["chrX", "chrY", "chrM"], "AAAAAA"))
    records = [
        "PAR1 1 A C 0|1 0|0",
        "X 3 A G 1|1 0|1",
        "PAR2 5 A T 0|1 0|0",
        "Y 2 A G 1|1 .|.",
        "MT 1 A T 0|0 1|1",
    ]
    path = write_pgen(tmp_path / "a.pgen", records, sexes="12")
    with pa.output_stream(str(tmp_path / "a.pvar.zst")) as out:
        out.write((tmp_path / "a.pvar").read_bytes())
    (tmp_path / "a.pvar").unlink()
    rb.genomics.build(path, fasta, tmp_path / "store")
    assert everyone(tmp_path / "store", [(name, 0, 6) for name in "XYM"], haploid="N") == [
        ["AAGAAA", "CANNTA"],
        ["AAAAAA", "AAGAAA"],
        ["AGAAAA", "NNNNNN"],
        ["NNNNNN", "NNNNNN"],
        ["AAAAAA", "NNNNNN"],
        ["TAAAAA", "NNNNNN"],
    ]


def test_plink_1_takes_ref_from_the_reference(tmp_path):
    fasta = write_fasta(tmp_path / "ref.fa", {"1": "ACGTAC", "X": "AA"})
    variants = ["0 0 A C", "1 1 T A", "1 2 C G", "1 3 0 G", "1 4 0 A", "23 1 C A"]
    genotypes = [[0, 0, 0], [0, 1, 2], [0, 1, 2], [0, None, 0], [0, 0, None], [2, 0, 0]]
    path = write_bed(tmp_path / "a.bed", variants, genotypes, sexes="122")
    with pytest.warns(UserWarning, match="chromosome 0"):
        with pytest.raises(rb.Error, match="'s1' has the genotype 0/1, which is not phased"):
            rb.genomics.build(path, fasta, tmp_path / "store")
        report = rb.genomics.build(path, fasta, tmp_path / "store", unphased="as_written")
    assert report.swapped == 2
    assert everyone(tmp_path / "store", [("1", 0, 4)], missing="N") == [
        ["AGGA", "AGGA"],
        ["ACNA", "TGNA"],
        ["TCGN", "TCGN"],
    ]
    assert everyone(tmp_path / "store", [("X", 0, 2)], haploid="N")[0] == ["CA", "NN"]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["1 1 A T", "1 2 C CG"], "position 2: both alleles of this indel"),
        (["1 1 G T", "1 2 T C"], "position 1: REF is 'T'"),
        (["1 2 T C", "1 1 T A"], "out of order"),
        (["1 x T C", "1 1 T A"], "cannot read it as PLINK"),
        (["1 1 T A"], "not its own"),
    ],
)
def test_bad_plink_files(tmp_path, variants, message):
    path = write_bed(tmp_path / "a.bed", variants, [[0, 0, 2]] * 2)
    fasta = write_fasta(tmp_path / "ref.fa", {"1": "ACGT"})
    with pytest.raises(rb.Error, match=message):
        rb.genomics.build(path, fasta, tmp_path / "store")
    (tmp_path / "a.fam").unlink()
    with pytest.raises(rb.Error, match=r"needs 'a\.fam' beside it"):
        rb.genomics.build(path, fasta, tmp_path / "store")


def test_a_pgen_file_that_knows_ref_is_not_second_guessed(tmp_path):
    path = write_pgen(tmp_path / "a.pgen", ["1 1 T A 0|1"])
    with pytest.raises(rb.Error, match="REF is 'T'"):
        rb.genomics.build(path, write_fasta(tmp_path / "ref.fa", {"1": "ACGT"}), tmp_path / "store")


def test_chromosomes_past_22_are_autosomes_if_the_reference_has_them(tmp_path):
    names = ["23", "24", "26"]
    fasta = write_fasta(tmp_path / "ref.fa", dict.fromkeys(names, "AA"))
    path = write_pgen(tmp_path / "a.pgen", [f"{name} 1 A G 1|1" for name in names], sexes="1")
    assert rb.genomics.build(path, fasta, tmp_path / "store").haploid == 0
    regions = [(name, 0, 2) for name in names]
    assert everyone(tmp_path / "store", regions, haploid="N") == [["GA", "GA"]] * 3
