"""`rb.genomics.transcripts` against exons cut from `bcftools consensus`."""

import pickle
import random

import numpy as np
import pytest
from genomics.cohorts import Cohort, Consensus, dense_cohort, one_hot, reverse_complement, text

import ragbag as rb


def random_transcripts(rng, size, count, allowed=lambda position: True):
    """Each is a strand, its exons, and the start and end of its CDS."""
    for _ in range(count):
        low = rng.randrange(size - 900)
        places = [p for p in range(low, low + 900) if allowed(p)]
        edges = sorted(rng.sample(places, 2 * rng.randint(1, 4)))
        exons = list(zip(edges[::2], edges[1::2], strict=True))
        inner = [p for p in places if any(start <= p < end for start, end in exons)]
        yield rng.choice("+-"), exons, (rng.choice(inner), edges[-1])


def parts(transcript, feature):
    _, exons, (low, high) = transcript
    cut = exons if feature == "exon" else [(max(a, low), min(b, high)) for a, b in exons]
    return [(start, end) for start, end in cut if start < end]


def write_annotation(path, contig, transcripts):
    lines = ["#!genome-build test"]
    for number, transcript in enumerate(transcripts):
        strand, exons, thick = transcript
        if path.suffix == ".bed":
            start, sizes = exons[0][0], "".join(f"{b - a}," for a, b in exons)
            offsets = ",".join(str(a - start) for a, _ in exons)
            rows = [
                [
                    contig,
                    start,
                    exons[-1][1],
                    f"t{number}",
                    0,
                    strand,
                    *thick,
                    0,
                    len(exons),
                    sizes,
                    offsets,
                ]
            ]
        else:
            names = (
                f'gene_id "g"; transcript_id "t{number}";'
                if path.suffix == ".gtf"
                else f"Parent=t{number}"
            )
            rows = [
                [contig, "x", feature, start + 1, end, ".", strand, ".", names]
                for feature in ("exon", "CDS")
                for start, end in parts(transcript, feature)[:: -1 if strand == "-" else 1]
            ]
        lines += ["\t".join(map(str, row)) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def consensus_with_places(oracle, fasta, sample, haplotype):
    """A whole haplotype, and where on it each reference base lies, by bcftools' own chain file."""
    chain = oracle.folder / "chain"
    (letters,) = oracle.of_file(fasta, sample, haplotype, "-c", str(chain))
    places, at = [], 0
    for line in chain.read_text().split("\n")[1:]:
        size, removed, added = [*map(int, line.split()), 0, 0, 0][:3]
        places += [*range(at, at + size), *[None] * removed]
        at += size + added
    return letters, places


def check(ds, oracle, fasta, transcripts, feature, samples):
    names = ds.metadata["samples"]
    for sample in samples:
        for h in (0, 1):
            letters, places = consensus_with_places(oracle, fasta, sample, h)
            for number, transcript in enumerate(transcripts):
                joined = "".join(
                    letters[places[a] : places[b]] for a, b in parts(transcript, feature)
                )
                record = ds[number * len(names) + names.index(sample)]
                assert record["transcript_id"] == f"t{number}"
                assert text(record["haplotypes"][h]) == (
                    joined if transcript[0] == "+" else reverse_complement(joined)
                )


def clear_of(records):
    """Where an exon's edge lies inside a record's REF, a chain file does not say where it goes."""
    covered = {p for position, size in records for p in range(position - 1, position + size + 1)}
    return lambda position: position not in covered


@pytest.mark.parametrize(
    ("name", "feature"), [("a.gtf", "exon"), ("a.gff3", "CDS"), ("a.bed", "CDS"), ("a.bed", "exon")]
)
def test_random_cohorts(tmp_path, name, feature):
    rng = random.Random(name + feature)
    bases, lines = dense_cohort(rng.random(), size=2000, sites=200, samples=3)
    records, spans = [], [(0, 0)]
    for line in lines:
        position, ref = int(line.split()[1]) - 1, line.split()[2]
        if position > sum(spans[-1]) and "<DEL>" not in line:
            records.append(line.replace("0|0", "1|0") if " . " not in line else line)
            spans.append((position, len(ref)))
    cohort = Cohort(tmp_path, bases, records)
    transcripts = list(random_transcripts(rng, len(bases), 12, clear_of(spans)))
    path = write_annotation(tmp_path / name, "chr1", transcripts)
    ds = pickle.loads(
        pickle.dumps(rb.genomics.transcripts(cohort.store, path, feature, encoding="bytes"))
    )
    check(ds, Consensus(tmp_path, cohort.vcf), cohort.fasta, transcripts, feature, ["s0", "s2"])


def test_thousand_genomes(tmp_path, shared):
    fasta, vcf = (
        shared / "genomics" / "1kg_chr20" / name for name in ("ref.fa", "phased300.vcf.gz")
    )
    rb.genomics.build(vcf, fasta, tmp_path / "store")
    records = [
        (r.start, len(r.ref))
        for r in pytest.importorskip("pysam").VariantFile(str(vcf), drop_samples=True)
    ]
    transcripts = list(random_transcripts(random.Random(0), 1_000_000, 150, clear_of(records)))
    ds = rb.genomics.transcripts(
        tmp_path / "store", write_annotation(tmp_path / "a.gtf", "z", transcripts), encoding="bytes"
    )
    check(
        ds, Consensus(tmp_path, vcf, "b"), fasta, transcripts, "exon", ds.metadata["samples"][::150]
    )


@pytest.fixture
def small(tmp_path):
    records = ["1 2 C CAA 1|0", "1 4 T TGG 1|0", "1 5 TGC T 0|1", "1 9 AGGC A 0|1"]
    transcripts = [(strand, [(2, 4), (6, 10)], (2, 10)) for strand in "+-"]
    return Cohort(tmp_path, "ACGTTGCAAGGCTTAC", records), write_annotation(
        tmp_path / "a.gtf", "1", transcripts
    )


def test_indels_at_the_edges_of_exons(small):
    """An insertion belongs to the base before it. A deletion takes only the exon's own bases."""
    cohort, path = small
    ds = rb.genomics.transcripts(cohort.store, path, encoding="bytes", reference=True)
    assert [text(each) for each in ds[0]["haplotypes"]] == ["GTGGCAAG", "GTAA"]
    assert (text(ds[1]["haplotypes"][0]), text(ds[1]["reference"])) == ("CTTGCCAC", "CTTGAC")
    assert (
        text(rb.genomics.transcripts(cohort.fasta, path, encoding="bytes")[0]["sequence"])
        == "GTCAAG"
    )


def test_options_and_batches(small):
    cohort, path = small
    letters = rb.genomics.transcripts(cohort.store, path, encoding="bytes")[:]["haplotypes"].items
    assert isinstance(letters, rb.Ragged)
    options = {"channels": "first", "dtype": "float32", "targets": np.array([[1], [2]])}
    ds = rb.genomics.transcripts(cohort.store, path, haplotypes="random", **options)
    (batch,) = rb.Loader(ds, 2, pad=True)
    for row, picked in enumerate(batch["haplotype"]):
        expected = one_hot(letters[2 * row + picked]).T
        assert np.array_equal(batch["haplotypes"][row, :, : expected.shape[1]], expected)
    assert (batch["target"].tolist(), batch["gene_id"]) == ([1, 2], ["g", "g"])
    assert len(rb.genomics.split(ds, regions={"transcript_id": "t1"})[1]) == 1
    (both,) = rb.Loader(rb.genomics.transcripts(cohort.store, path, encoding="tokens"), 2)
    assert both["haplotypes"].items.padded().shape == (4, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exon", "Exon", "no 'exon'. It has 'Exon', 'CDS'"),
        ("transcript_id", "name", "line 2: it has no transcript_id"),
        ("\t7\t10\t", "\t4\t10\t", "lines 2 and 3: .* overlap"),
        ("\t3\t4\t", "\t0\t4\t", "line 2: an exon must start"),
        ("\t", ",", "line 2: expected the 9 columns"),
    ],
)
def test_bad_annotations(small, old, new, message):
    cohort, path = small
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(rb.Error, match=message):
        rb.genomics.transcripts(cohort.store, path)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('gene_id "{}"; transcript_id "unknown";', [("unknown", "AC"), ("unknown", "TG")]),
        ('gene_id "{}"; transcript_id "";', [("a", "AC"), ("b", "TG")]),
        ("ID={};transcript_id=x%2C1,y", [("x,1", "ACTG"), ("y", "ACTG")]),
    ],
)
def test_which_exons_make_one_transcript(tmp_path, attributes, expected):
    line = "1\tme\texon\t{}\t{}\t.\t+\t.\t" + attributes + "\n"
    (tmp_path / "a.gtf").write_text(line.format(1, 2, "a") + line.format(5, 6, "b"))
    (tmp_path / "a.fa").write_text(">1\nACGTTGCA\n")
    ds = rb.genomics.transcripts(tmp_path / "a.fa", tmp_path / "a.gtf", encoding="bytes")
    assert [(each["transcript_id"], text(each["sequence"])) for each in ds] == expected
