"""`rb.genomics.variants` against `bcftools consensus` with one allele at a time."""

import gzip
import pickle

import pytest
from genomics.cohorts import (
    Consensus,
    as_bcf,
    dense_cohort,
    one_hot,
    pysam,
    text,
    write_fasta,
    write_vcf,
)

import ragbag as rb


def check(tmp_path, ds, contig, bases, alleles, chosen, length):
    """Each chosen allele is given to a sample of its own."""
    records = []
    for number, index in enumerate(chosen):
        calls = " ".join("1|1" if n == number else "0|0" for n in range(len(chosen)))
        records.append(f"{contig} {alleles[index]} {calls}")
    oracle = Consensus(tmp_path, write_vcf(tmp_path / "one.vcf", [contig], records))
    for number, index in enumerate(chosen):
        record, position = ds[index], int(alleles[index].split()[0]) - 1
        start = max(position - length // 2, 0)
        padding = "N" * (length // 2 - position)
        changed = oracle.from_position(contig, bases[: position + 2000], start, f"s{number}", 0)
        assert (record["contig"], record["position"]) == (contig, position)
        assert text(record["ref"]) == (padding + bases[start:])[:length].ljust(length, "N")
        assert text(record["alt"]) == (padding + changed)[:length].ljust(length, "N")


@pytest.mark.parametrize("length", [64, 101])
def test_random_alleles(tmp_path, length):
    bases, records = dense_cohort(length, size=700, sites=60, samples=1)
    fasta, vcf = (
        write_fasta(tmp_path / "a.fa", {"1": bases}),
        write_vcf(tmp_path / "a.vcf", "1", records),
    )
    words = [record.split() for record in records]
    alleles = [
        " ".join([p, ref, alt, *end])
        for _, p, ref, alts, _, *end in words
        for alt in alts.split(",")
        if alt != "."
    ]
    ds = rb.genomics.variants(fasta, as_bcf(vcf) if length == 64 else vcf, length, encoding="bytes")
    assert len(ds) == len(alleles)
    check(tmp_path, pickle.loads(pickle.dumps(ds)), "1", bases, alleles, range(len(ds)), length)


def test_thousand_genomes_sites(tmp_path, shared):
    fasta, vcf = (shared / "genomics" / "1kg_chr20" / name for name in ("ref.fa", "sites.vcf.gz"))
    (entry,) = pysam.FastxFile(str(fasta))
    listed = [(r.pos, r.ref, alt, r.id) for r in pysam.VariantFile(str(vcf)) for alt in r.alts]
    with pytest.warns(UserWarning, match="left out"):  # insertions, and ENDs of the uncut contig
        ds = rb.genomics.variants(fasta, vcf, 200, encoding="bytes", symbolic="skip")
    listed = [allele for allele in listed if "<" not in allele[2]]
    assert ds["id"] == [name or "." for *_, name in listed]
    indels = [n for n, (_, ref, alt, _) in enumerate(listed) if len(ref) != len(alt)]
    chosen = sorted({*indels[::40], *range(0, len(listed), 1500)})
    alleles = [f"{position} {ref} {alt}" for position, ref, alt, _ in listed]
    check(tmp_path, ds, entry.name, entry.sequence.upper(), alleles, chosen, 200)


def test_structural_alleles_longer_than_the_window(tmp_path):
    fasta = write_fasta(tmp_path / "a.fa", {"1": "AACCGGTTACGATTTCAG"})
    vcf = write_vcf(tmp_path / "a.vcf", "1", ["1 2 A <INV>,<DUP:TANDEM>,<CN0> END=14 0|0"])
    found = rb.genomics.variants(fasta, vcf, 8, encoding="bytes")[:]["alt"]
    assert text(found) == ["NNNAAAAT", "NNNAACCG", "NNNAATCA"]


def test_unsorted_sites_and_symbolic_alleles(tmp_path):
    fasta = write_fasta(tmp_path / "a.fa", {"chr1": "ACGTTGCA", "chr2": "GGCC"})
    rows = [
        "1 5 rs1 T A,<INS>,* . . .",
        "2 1 . G GT . q .",
        "1 2 sv C <INV> . . END=5",
        "1 3 . G . . . .",
    ]
    header = "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO\n"
    content = (header + "\r\n".join(rows)).replace(" ", "\t").encode()
    (path := tmp_path / "a.vcf.gz").write_bytes(gzip.compress(content))
    with pytest.raises(rb.Error, match="position 5: the allele '<INS>' gives no sequence"):
        rb.genomics.variants(fasta, path, 6)
    with pytest.warns(UserWarning, match="1 ALTs"):
        batch, hot = (
            rb.genomics.variants(fasta, path, 6, symbolic="skip", encoding=e)[:]
            for e in ("bytes", "onehot")
        )
    assert list(batch) == ["ref", "alt", "id", "contig", "position"]
    assert text(batch["alt"]) == ["CGTAGC", "CGTTGC", "NNNGTG", "NNACAA"]
    assert (batch["id"], batch["contig"]) == (
        ["rs1", "rs1", ".", "sv"],
        ["chr1", "chr1", "chr2", "chr1"],
    )
    assert (hot["alt"] == one_hot(batch["alt"])).all()
    path.write_bytes(content.replace(b"G\tGT", b"A\tAT"))
    with pytest.raises(rb.Error, match="REF is 'A'"):
        rb.genomics.variants(fasta, path, 6, symbolic="skip")
