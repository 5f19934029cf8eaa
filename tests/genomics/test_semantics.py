"""What each kind of record does, case by case."""

import numpy as np
import pytest
from genomics.cohorts import Cohort, Consensus, as_bcf, everyone, reverse_complement, text

import ragbag as rb
from ragbag.genomics.store import encoding

#      1234567890123456
REF = "ACGTTGCAAGGCTTAC"

AGREED = {
    "multi-allelic": (["1 2 C G,CAA 1|2"], "AGGTTGCA", "ACAAGTTG"),
    "missing": (["1 2 C G .|1"], "ACGTTGCA", "AGGTTGCA"),
    "star under its deletion": (["1 2 CGT C 1|0", "1 3 G *,A 1|2"], "ACTGCAAG", "ACATTGCA"),
    "symbolic deletion": (["1 2 C <DEL> END=5 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "deletion by SVLEN": (["1 2 C <DEL> SVLEN=3 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "deletion by negative SVLEN": (["1 2 C <DEL> SVLEN=-3 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "SVLEN past END": (["1 2 C <DEL> END=4 SVLEN=3 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "END past SVLEN": (["1 2 C <DEL> END=5 SVLEN=2 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "END, and no SVLEN": (["1 2 C <DEL> END=5 SVLEN=. 1|0"], "ACGCAAGG", "ACGTTGCA"),
    "END on another contig": (["1 2 C <TRA> END=99 0|0", "1 3 G A 1|0"], "ACATTGCA", "ACGTTGCA"),
    "several bases": (["1 5 TG CA 1|0"], "ACGTCACA", "ACGTTGCA"),
    "complex": (["1 5 TGC AA 0|1"], "ACGTTGCA", "ACGTAAAA"),
    "SNV inside a deletion": (["1 2 CGT C 1|0", "1 4 T A 1|1"], "ACTGCAAG", "ACGATGCA"),
    "SNV, then insertion": (["1 2 C T 1|1", "1 2 C CAA 1|0"], "ATAAGTTG", "ATGTTGCA"),
    "SNV, then deletion": (["1 2 C T 1|0", "1 2 CG C 1|1"], "ATTTGCAA", "ACTTGCAA"),
    "deletion, then SNV": (["1 2 CG C 1|0", "1 2 C T 1|1"], "ACTTGCAA", "ATGTTGCA"),
    "two insertions": (["1 2 C CA 1|0", "1 2 C CTT 1|1"], "ACAGTTGC", "ACTTGTTG"),
    "insertion on a deleted base": (["1 2 CG C 1|0", "1 3 G GA 1|1"], "ACATTGCA", "ACGATTGC"),
    "deletion of the first base": (["1 1 AC C 1|0"], "CGTTGCAA", "ACGTTGCA"),
    "insertion before the first base": (["1 1 A TTA 1|0"], "TTACGTTG", "ACGTTGCA"),
    "failed filter": (["1 2 C G 1|0 FILTER=q"], "AGGTTGCA", "ACGTTGCA"),
    "lower-case alleles": (["1 2 c gg 1|0"], "AGGGTTGC", "ACGTTGCA"),
    "unphased but homozygous": (["1 2 C G 1/1"], "AGGTTGCA", "AGGTTGCA"),
}
DEPARTURES = {
    "insertion, then SNV": (["1 2 C CAA 1|0", "1 2 C T 1|1"], "ATAAGTTG", "ATGTTGCA"),
    "two deletions": (["1 2 C <DEL>,<DEL> END=5 SVLEN=1,3 1|2"], "ACTTGCAA", "ACGCAAGG"),
    "haploid": (["1 2 C G 1"], "AGGTTGCA", "AGGTTGCA"),
    "star alone": (["1 3 G * 1|0"], "ACGTTGCA", "ACGTTGCA"),
    "inside NON_REF": (["1 2 CGT <NON_REF> 1|0", "1 3 G A 1|0"], "ACATTGCA", "ACGTTGCA"),
}


@pytest.mark.parametrize("case", AGREED | DEPARTURES)
def test_case(tmp_path, case):
    records, *expected = (AGREED | DEPARTURES)[case]
    cohort = Cohort(tmp_path, REF, records)
    assert cohort.read(0, 8) == expected
    oracle = Consensus(tmp_path, cohort.vcf)
    theirs = [oracle.of_file(cohort.fasta, "s0", h)[0][:8] for h in (0, 1)]
    assert (theirs == expected) == (case in AGREED)


def test_window_edges(tmp_path):
    cohort = Cohort(tmp_path, {"1": REF, "2": "GGGG"}, ["1 2 CGTT C 1|0", "1 3 G GAAA 0|1"])
    assert cohort.read(3, 4) == ["GCAA", "TTGC"]  # inside a deletion; just after an insertion
    assert cohort.read(-2, 6) == ["NNACGC", "NNACGA"]
    assert cohort.read(13, 6) == ["TACNNN"] * 2
    assert Cohort(tmp_path / "first", REF, ["1 1 AC C 1|0"]).read(1, 3) == ["CGT"] * 2
    with pytest.warns(UserWarning, match="beyond their contig"):
        assert cohort.read(99, 3) == ["NNN"] * 2


def test_anchors_stay_put(tmp_path):
    cohort = Cohort(tmp_path, REF, ["1 6 GC G 1|0", "1 10 G GTT 0|1"])
    assert cohort.read(4, 8, anchor="start") == ["TGAAGGCT", "TGCAAGTT"]
    assert cohort.read(4, 8, anchor="center") == ["TTGAAGGC", "TGCAAGTT"]
    assert cohort.read(4, 8, anchor="end") == ["TTGAAGGC", "CAAGTTGC"]
    for length in (4, 5):
        genes = cohort.open(
            [("1", 7, 12, "+"), ("1", 7, 12, "-")], length, anchor="tss", coordinates=True
        )
        assert genes[:]["coordinates"][:, :, length // 2].tolist() == [[7, 7], [11, 11]]


def test_long_deletions_reach_across_blocks(tmp_path):
    rng = np.random.default_rng(0)
    bases = "".join(rng.choice(list("ACGT"), 600_000))
    snvs = [f"1 {p + 1} {bases[p]} {'CA'[bases[p] == 'C']} 1|1" for p in range(100, 600_000, 100)]
    deletion = f"1 1051 {bases[1050]} <DEL> END=550050 1|0"
    cohort = Cohort(tmp_path, bases, [*snvs[:10], deletion, *snvs[10:]])
    short, whole = (
        Consensus(tmp_path, cohort.vcf).of_file(cohort.fasta, "s0", h)[0] for h in (0, 1)
    )
    assert cohort.read(900, 400) == [short[900:1300], whole[900:1300]]
    assert cohort.read(262_000, 400) == [short[1051:1451], whole[262_000:262_400]]
    assert cohort.read(549_750, 400, anchor="end") == [short[751:1151], whole[549_750:550_150]]


def test_nested_long_deletions_among_many_blocks(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    records = []
    for contig in "12":
        for p in range(2, 1500, 5):
            long = f"<DEL> SVLEN={rng.integers(1, 1500 - p)} 1|0" if rng.random() < 0.05 else ""
            records.append(f"{contig} {p} A {long or 'C 1|1'}")
    contigs = dict.fromkeys("12", "A" * 1500)
    few = Cohort(tmp_path / "few", contigs, records)
    monkeypatch.setattr(encoding, "MAX_ENTRIES", 1)
    many = Cohort(tmp_path / "many", contigs, records)
    regions = [(contig, start, start + 20) for contig in "12" for start in range(1500)]
    one, other = (each.open(regions, coordinates=True)[:] for each in (few, many))
    for name in one:
        np.testing.assert_array_equal(one[name], other[name])


def test_minus_strand_is_the_reverse_complement(tmp_path):
    cohort = Cohort(tmp_path, "ACRYKMBVDHSWNTTG", ["1 1 A ACC 1|0", "1 3 A T 0|1"])
    plus, minus = cohort.open([("1", 0, 16, "+"), ("1", 0, 16, "-")])[:]["haplotypes"]
    assert text(plus) == ["ACCCRYKMBVDHSWNT", "ACTYKMBVDHSWNTTG"]
    assert text(minus) == [reverse_complement(each) for each in text(plus)]
    hot = cohort.open([("1", 0, 16)], encoding="onehot")[0]["haplotypes"]
    assert hot[1].sum(1).tolist() == [1] * 3 + [0] * 10 + [1] * 3


def test_soft_mask(tmp_path):
    cohort = Cohort(tmp_path, "ACgttGCA", ["1 4 T A 1|0"])
    assert cohort.read(0, 8) == ["ACGATGCA", "ACGTTGCA"]
    assert cohort.read(0, 8, soft_mask="keep") == ["ACgAtGCA", "ACgttGCA"]
    assert cohort.read(0, 8, soft_mask="N") == ["ACNANGCA", "ACNNNGCA"]


def test_missing_as_n(tmp_path):
    records = [
        "1 2 C G .|1",
        "1 4 T C ./.",
        "1 4 T A 1|0",
        "1 6 G <NON_REF> END=8 .|0",
        "1 10 G A .",
    ]
    cohort = Cohort(tmp_path, REF, records)
    assert cohort.read(0, 10) == ["ACGATGCAAG", "AGGTTGCAAG"]
    assert cohort.read(0, 10, missing="N") == ["ANGATNNNAN", "AGGNTGCAAN"]


def test_haploid_as_n(tmp_path):
    records = ["1 2 C G 0|1 1", "1 5 T A 0 0", "1 7 C CTT 1 0", "1 11 G A 1|1 0|1"]
    cohort = Cohort(tmp_path, {"0": "AAAA", "1": REF}, ["0 1 A C 0|0 0|0", *records])
    windows = cohort.open([("1", 0, 14), ("0", 0, 14)], haploid="N")[:]["haplotypes"]
    assert text(windows[0]) == ["ACGTTGCTTAAGAC", "AGGTNNNNNNACTT"]
    assert text(windows[1]) == ["AGGTTGCAAGGCTT", "NNNNNNNNNNACTT"]
    assert text(windows[3]) == ["AAAA" + "N" * 10] * 2
    calls = cohort.open([("1", 0, 14)], haploid="N", encoding="genotypes")[0]["genotypes"]
    assert calls.tolist() == [[0, 1, 1], [1, -1, 1]]


def test_unphased(tmp_path):
    records = [f"1 {p + 1} A {alt}" for p in range(200) for alt in ("C 0/1 1|0", "G 1/0 0|0")]
    with pytest.raises(rb.Error, match=r"'1' position 1: sample 's0' .* 0/1.*as_written"):
        Cohort(tmp_path, "A" * 200, records)
    written = Cohort(tmp_path, "A" * 200, records, unphased="as_written")
    assert written.read(0, 200) == ["G" * 200, "C" * 200]
    assert written.report.unphased == 400

    def drawn(name, **options):
        return Cohort(tmp_path / name, "A" * 200, records, unphased="random", **options)

    first = drawn("a")
    one, other = first.read(0, 200)
    assert 70 < one.count("C") < 130
    assert all({a, b} == {"C", "G"} for a, b in zip(one, other, strict=True))
    assert first.read(0, 200, samples="s1") == ["C" * 200, "A" * 200]
    assert drawn("b", samples=["s0"]).read(0, 200) == [one, other]
    assert drawn("c", seed=1).read(0, 200) != [one, other]


@pytest.mark.parametrize("alt", ["<INS>", "<DUP>", "<DEL>", "C[1:9["])
def test_symbolic(tmp_path, alt):
    with pytest.raises(rb.Error, match=r"position 2: sample 's1' has the allele .*skip"):
        Cohort(tmp_path, REF, [f"1 2 C T,{alt} 1|0 0|2"])
    cohort = Cohort(tmp_path, REF, [f"1 2 C T,{alt} 1|2"], symbolic="skip")
    assert (cohort.read(0, 4), cohort.report.symbolic) == (["ATGT", "ACGT"], 1)


def test_report_counts_everything(tmp_path):
    records = [
        "1 2 CGT C 1|0 1",
        "1 3 G A,* 1|1 2",
        "1 6 G *,<NON_REF> 1|2 .",
        "1 8 A C 0/1 0|0|1|1 FILTER=q",
        "1 9 A C 7 9 FORMAT=DP",
    ]
    with pytest.warns(UserWarning, match="second copy|1 records have no GT") as said:
        cohort = Cohort(tmp_path, REF, records, unphased="as_written")
    assert len(said) == 2
    assert cohort.report == rb.genomics.Report(
        samples=2,
        records=5,
        applied=5,
        overlapping=1,
        missing=2,
        symbolic=1,
        lone_stars=1,
        extra_copies=2,
        unphased=1,
        haploid=2,
        not_passing=1,
        without_genotypes=1,
    )
    assert cohort.open([("1", 0, 4)]).metadata["report"] == vars(cohort.report)
    with pytest.warns(UserWarning, match="no GT"):
        passing = Cohort(tmp_path / "passing", REF, records, pass_only=True)
    assert (passing.report.filtered, passing.read(6, 2)) == (1, ["CA", "CA"])


def test_a_call_that_lost_before_the_window_stays_out_of_it(tmp_path):
    cohort = Cohort(tmp_path, "GATCCTAGCATG", ["1 2 ATC A 1|0", "1 3 TCCTA T 1|1"])
    assert cohort.read(5, 4) == ["TAGC", "GCAT"]


STRUCTURAL = {
    "1 4 T <CN0> END=8": "ACGTAGGCTTAC",
    "1 4 T <INV> END=7": "ACGTGCAAAGGC",
    "1 5 T <INV> SVLEN=5": "ACGTTCTTGCGC",
    "1 4 N <DUP:TANDEM> END=7": "ACGTTGCTGCAA",
    "1 4 T <DUP> END=7 SVCLAIM=DJ": "ACGTTGCTGCAA",
    "1 4 T <CN1> END=7": "ACGTTGCAAGGC",
    "1 0 N <DEL> END=3": "TTGCAAGGCTTA",
    "1 0 N .[1:5[": "ACGTTGCAAGGC",
    "1 17 N ]1:5].": "ACGTTGCAAGGC",
}


@pytest.mark.parametrize("record", STRUCTURAL)
def test_structural_alleles_and_telomeres(tmp_path, record):
    cohort = Cohort(tmp_path, REF, [f"{record} 1|0"])
    assert cohort.read(0, 12) == [STRUCTURAL[record], REF[:12]]
    rb.genomics.build(as_bcf(cohort.vcf), cohort.fasta, tmp_path / "bcf")
    assert everyone(tmp_path / "bcf", [("1", 0, 12)]) == [cohort.read(0, 12)]
    rebuild = rb.genomics.haplotypes(
        cohort.fasta, cohort.vcf, regions=[("1", 0, 12)], encoding="bytes"
    )
    own = cohort.open([("1", 0, 17)], encoding="genotypes").map(rebuild)
    assert text(own[0]["haplotypes"]) == cohort.read(0, 12)


@pytest.mark.parametrize("alt", ["<DUP>", "<CN2>", "<DUP:INT>", "<CNV>"])
def test_a_copy_of_unknown_place_is_not_guessed(tmp_path, alt):
    with pytest.raises(rb.Error, match="gives no sequence"):
        Cohort(tmp_path, REF, [f"1 4 T {alt} END=7 1|0"])


def test_an_inversion_keeps_case_and_coordinates(tmp_path):
    records = ["1 2 A <INV> END=6 1|0", "1 8 G <INV> END=12 1|0"]
    cohort = Cohort(tmp_path, "AAcCGAAGTTTCAA", records)
    assert cohort.read(0, 14, soft_mask="keep")[0] == "AATCGgAGGAAAAA"
    plus, minus = cohort.open([("1", 3, 10), ("1", 3, 10, "-")], coordinates=True)[:]["coordinates"]
    assert plus[0].tolist() == minus[0, ::-1].tolist() == [4, 3, 2, 6, 7, 11, 10]


@pytest.mark.parametrize("is_bcf", [False, True])
def test_each_samples_reference_block_has_its_own_length(tmp_path, is_bcf):
    cohort = Cohort(tmp_path, REF, ["1 2 C <*> FORMAT=GT:LEN ./.:3 0|.:5 0|0:9 ./.:. .:2"])
    if is_bcf:
        rb.genomics.build(as_bcf(cohort.vcf), cohort.fasta, cohort.store, overwrite=True)
    assert everyone(cohort.store, [("1", 0, 7)], missing="N") == [
        ["ANNNTGC"] * 2,
        ["ACGTTGC", "ANNNNNC"],
        ["ACGTTGC"] * 2,
        ["ANGTTGC"] * 2,
        ["ANNTTGC"] * 2,
    ]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (["2 CGT C 0/1", "4 T A,* 1/2"], ["ACGATG", "ACTGCA"]),
        (["2 CGT C 0/1", "3 G A 0/1"], ["ACATTG", "ACTGCA"]),
        (["2 CGT C 0/1", "3 G * 0/1", "3 G A 0/1"], ["ACATTG", "ACTGCA"]),
        (["2 CGT C 0/1", "3 G A 0|1"], ["ACATTG", "ACTGCA"]),
        (["2 CGT C 0/1", "3 GTTG G 0/1", "6 G A 1|0"], ["ACGCAA", "ACTACA"]),
        (["2 C A 0/1", "2 C G 0/1"], ["AAGTTG", "AGGTTG"]),
        (["2 C <DEL> END=4 0/1", "4 T A 0/1"], ["ACGATG", "ACTGCA"]),
        (["2 C A 0/1", "2 C A 0/1"], ["AAGTTG", "ACGTTG"]),
    ],
)
def test_random_phases_lose_no_allele(tmp_path, monkeypatch, records, expected):
    monkeypatch.setattr("ragbag.genomics.variant_files.sites.CHUNK_SITES", 2)
    lines = [f"1 {record}" + f" {record[-3:]}" * 39 for record in records]
    cohort = Cohort(tmp_path, REF, lines, unphased="random")
    pairs = everyone(cohort.store, [("1", 0, 6)])
    assert [sorted(pair) for pair in pairs] == [expected] * 40
    assert cohort.report.lone_stars == 0
    assert len(set(map(tuple, pairs))) == (1 if "|" in records[-1] else 2)


def test_one_haplotype_and_the_mean_use_only_the_copies_that_exist(tmp_path):
    cohort = Cohort(tmp_path, "A" * 20, ["1 2 A G 0|1", "1 8 A C 1"])
    ds = cohort.open(
        [("1", 0, 4), ("1", 0, 10), ("1", 6, 10)] * 40, 10, haploid="N", haplotypes="random"
    )
    assert set(text(ds[:]["haplotypes"])) == {"AAAAAAACAA", "ACAAAAAAAA"}
    ds = cohort.open([("1", 0, 4)] * 40, haploid="N", haplotypes="random")
    assert set(text(ds[:]["haplotypes"])) == {"AAAA", "AGAA"}
    mean = cohort.open([("1", 0, 10)], encoding="onehot", haploid="N", haplotypes="mean")[0]
    assert mean["haplotypes"][[1, 7, 9]].tolist() == [[0.5, 0, 0.5, 0], [0, 1, 0, 0], [1, 0, 0, 0]]
