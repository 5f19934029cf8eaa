"""Targets for the inputs of the genomics package. Its store is fuzzed in its own tests."""

import contextlib
import gzip
import shutil

import numpy as np

import ragbag as rb
from fuzz.mutation import edit_text, mutate, overwrite

CONTIGS = {"1": "ACGTTGCAAGGCTTAC" * 2, "X": "acgtNNRY"}
CALLS = [
    "1 2 C G,CAA 1|2 0|0",
    "1 7 CAA C 0|0:3 1|.:4 FORMAT=GT:DP",
    "1 11 G <DEL> 1|0 0|1 END=14 SVLEN=-3",
    "1 20 T <NON_REF> ./.:5 0/0:2 FORMAT=GT:LEN FILTER=q",
    "X 3 G T 1 0|1",
]
REGIONS, LENGTH = [("1", 0, 16), ("1", 16, 32), ("X", 0, 8)], 16
BITS = [*'\0\n\r\t >:;=,.-+/|<*#"09AN', "-1", "1e3", "nan", str(2**31), "9" * 20, "\ufeff"]


def _reference(folder):
    from genomics.cohorts import write_fasta

    return write_fasta(folder / "ref.fa", CONTIGS)


def _saved(path, data):
    """As a new file, so that what was cached for another case's is not taken for it."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def _build_and_read(folder, variants, **options):
    """Whether the variants could be stored. Every record of a store must then be readable."""
    store = folder / "store"
    shutil.rmtree(store, ignore_errors=True)
    try:
        rb.genomics.build(variants, folder / "ref.fa", store, workers=1, **options)
    except rb.Error:
        return False
    batch = rb.genomics.open(store, REGIONS[:2], LENGTH, encoding="bytes")[:]
    assert batch["haplotypes"].shape[1:] == (2, LENGTH)
    assert batch["haplotypes"].tobytes().isalpha()
    return True


def variant_files(folder):
    """VCF, and BCF without the compression whose checksums would keep damage from the parser."""
    from genomics.cohorts import as_bcf, write_vcf

    reference, vcf = _reference(folder), write_vcf(folder / "seed.vcf", CONTIGS, CALLS)
    text, binary = vcf.read_text(), gzip.decompress(as_bcf(vcf).read_bytes())
    first_line, first_record = text.index("#CHROM"), 9 + int.from_bytes(binary[5:9], "little")

    def case(random):
        changes = [
            ("case.vcf", edit_text(random, text, BITS)),
            ("case.vcf", text[:first_line].encode() + edit_text(random, text[first_line:], BITS)),
            ("case.bcf", overwrite(random, binary, first_record)),
            ("case.bcf", mutate(random, binary)),
        ]
        name, data = random.choice(changes)
        path = _saved(folder / name, data)
        assert _build_and_read(folder, path) or data not in (text.encode(), binary)
        with contextlib.suppress(rb.Error):
            sites = rb.genomics.variants(reference, path, LENGTH, symbolic="skip")
            assert sites[:]["alt"].shape == (len(sites), LENGTH, 4)

    return case


def plink_files(folder):
    """The tables of variants and samples, and the genotypes that pgenlib reads."""
    from genomics.test_plink import write_bed, write_pgen

    _reference(folder)
    pgen = write_pgen(folder / "a.pgen", ["1 2 C G,CAA 1|2 0|0", "X 3 G T 1|1 0|1"], [1, 2])
    bed = write_bed(folder / "b.bed", ["1 2 G C", "23 3 T G"], [[0, 1, 2], [2, None, 0]], "120")
    suffixes = {pgen: (".pgen", ".pvar", ".psam"), bed: (".bed", ".bim", ".fam")}

    def case(random):
        genotypes = random.choice([pgen, bed])
        path = genotypes.with_suffix(random.choice(suffixes[genotypes]))
        seed = path.read_bytes()
        data = mutate(random, seed) if path == genotypes else edit_text(random, seed.decode(), BITS)
        try:
            _saved(path, data)
            assert _build_and_read(folder, genotypes, unphased="as_written") or data != seed
        finally:
            _saved(path, seed)

    return case


def references(folder):
    """What is read is letters, as many as were asked for."""
    seed = ">1 first\nACGTTGCAAGGC\r\nTTACacgt\n\n>X:3-10\nACGTNNRY"

    def case(random):
        data = edit_text(random, seed, BITS)
        path = _saved(folder / "case.fa", random.choice([data, gzip.compress(data, mtime=0)]))
        try:
            found = rb.genomics.open(path, REGIONS, LENGTH, encoding="bytes")[:]["sequence"]
        except rb.Error:
            assert data != seed.encode()
        else:
            assert found.shape == (len(REGIONS), LENGTH)
            assert found.tobytes().isalpha()

    return case


REGION_TABLES = {
    "case.bed": "track name=a\n1\t0\t16\tA\t0\t-\nX\t1\t3\tB\t1\t+\n",
    "case.narrowPeak": "1\t0\t16\tA\t0\t.\t1.5\t-1\t-1\t4\n",
    "case.csv": 'seqnames,start,end,width,strand,note\n1,1,16,16,+,"a,b"\nX,2,3,2,-,\n',
}
TARGET_TABLE = "chrom\tstart\tend\tlevel\n1\t0\t16\t0.5\n1\t16\t32\t1\nX\t0\t8\t2\n"


def region_tables(folder):
    """Tables of regions, and those of targets, which are matched to regions."""
    reference, seeds = _reference(folder), REGION_TABLES | {"targets.tsv": TARGET_TABLE}

    def case(random):
        name, seed = random.choice(list(seeds.items()))
        path = _saved(folder / name, data := edit_text(random, seed, BITS))
        regions, targets = (path, None) if name in REGION_TABLES else (REGIONS, path)
        try:
            dataset = rb.genomics.open(reference, regions, LENGTH, targets=targets)
        except rb.Error:
            assert data != seed.encode()
        else:
            assert dataset[:]["sequence"].shape == (len(dataset), LENGTH, 4)

    return case


ANNOTATIONS = {
    "case.gtf": "".join(
        f'1\tme\t{kind}\t{start}\t{start + 3}\t.\t-\t0\tgene_id "A"; transcript_id "A.1";\n'
        for kind in ("exon", "CDS")
        for start in (1, 9)
    ),
    "case.gff3": "##gff-version 3\n1\tme\tmRNA\t1\t12\t.\t+\t.\tID=t%2C1;Parent=g\n"
    + "".join(f"1\tme\t{kind}\t2\t7\t.\t+\t0\tParent=t%2C1\n" for kind in ("exon", "CDS")),
    "case.bed": "1\t0\t16\tA\t0\t+\t2\t14\t0\t2\t4,6,\t0,10,\n",
}


def annotations(folder):
    """Every transcript that opens can be read."""
    reference = _reference(folder)

    def case(random):
        name, seed = random.choice(list(ANNOTATIONS.items()))
        path = _saved(folder / name, data := edit_text(random, seed, BITS))
        feature = random.choice(["exon", "CDS"])
        try:
            dataset = rb.genomics.transcripts(reference, path, feature=feature, encoding="bytes")
        except rb.Error:
            assert data != seed.encode()
        else:
            assert len(dataset[:]["sequence"]) == len(dataset)

    return case


def bigwigs(folder):
    """The headers and the trees. Damage within a block does not get past zlib's checksum."""
    from genomics.cohorts import write_bigwig

    reference, sizes = _reference(folder), {name: len(each) for name, each in CONTIGS.items()}
    intervals = [("1", 2, 9, 1.0), ("1", 20, 21, 2.0), ("X", 0, 8, 3.0)]
    seed = write_bigwig(folder / "seed.bw", sizes, intervals).read_bytes()

    def case(random):
        data = random.choice([seed, mutate(random, seed), *[overwrite(random, seed)] * 8])
        tracks = rb.genomics.Tracks([_saved(folder / "case.bw", data)], bin=1)
        try:
            found = rb.genomics.open(reference, REGIONS, LENGTH, tracks=tracks)[:]["track"]
        except rb.Error:
            assert data != seed
        else:
            assert np.isin(found, [0, 1, 2, 3]).all()

    return case
