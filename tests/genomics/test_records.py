"""`rb.genomics.haplotypes`, for records that users wrote themselves."""

import pickle

import numpy as np
import pytest
from genomics.cohorts import text, write_fasta

import ragbag as rb

REGIONS = [("1", 600, 700), ("1", 1000, 1200, "-"), ("1", 2000, 2100)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"encoding": "bytes", "anchor": "center", "missing": "N", "coordinates": True},
        {"encoding": "tokens", "snvs_only": True, "reference": True},
        {"haplotypes": "mean", "channels": "first"},
    ],
)
@pytest.mark.parametrize("reference", ["store", "fasta"])
def test_same_as_the_store(dense, tmp_path, reference, options):
    calls = dense.open([("1", 0, 3000)] * 3, encoding="genotypes")
    rb.write(tmp_path / "own.arrow", calls)
    rebuild = rb.genomics.haplotypes(
        getattr(dense, reference), dense.vcf, 300, regions=REGIONS, **options
    )
    ds = pickle.loads(pickle.dumps(rb.open(tmp_path / "own.arrow").map(rebuild)))
    order = np.random.default_rng(0).permutation(18)
    found, expected = ds[order], rb.genomics.open(dense.store, REGIONS, 300, **options)[order]
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


@pytest.fixture
def rebuild(tmp_path):
    fasta = write_fasta(tmp_path / "ref.fa", {"chr1": "ACGTACGT", "chr2": "TTTTGGGG"})
    alleles = [("2", 4, "G", ["GA", "<INS>"]), ("1", 1, "C", "T,G"), ("1", 1, "CGT", "C")]
    function = rb.genomics.haplotypes(fasta, alleles, 6, encoding="bytes")

    def run(genotypes, positions, contig="1", start=0):
        batch = {
            "genotypes": np.array([genotypes], np.int8),
            "positions": np.array([positions], np.uint64),
            "contig": [contig],
            "start": np.array([start]),
        }
        return text(function(batch)["haplotypes"][0])

    return run


def test_a_table_and_windows_named_in_the_records(rebuild):
    assert rebuild([[2, 1], [-1, 0]], [1, 1]) == ["AGACGT", "ACGTAC"]
    assert rebuild([[0], [1]], [4], "chr2", 3) == ["TGGGGN", "TGAGGG"]
    assert rebuild([[], []], []) == ["ACGTAC"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [0]], [2]), "position 2: the table of alleles lacks"),
        (([[1] * 3, [0] * 3], [1] * 3), "lacks this site"),
        (([[3], [0]], [1]), "position 1: a genotype is neither"),
        (([[1, 0], [0, 0]], [4, 1]), "must rise"),
        (([[1, 0]], [1, 1]), r"\(2, L\)"),
        (([[2], [0]], [4], "2"), "no sequence"),
        (([[1], [0]], [1], "3"), "no contig '3'"),
    ],
)
def test_bad_records(rebuild, arguments, message):
    with pytest.raises(rb.Error, match=message):
        rebuild(*arguments)
