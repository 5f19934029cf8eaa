"""Small cohorts to test with, and bcftools as the judge of what they should give."""

import random

import numpy as np
import pytest

import ragbag as rb

pysam = pytest.importorskip("pysam")
bcftools = pytest.importorskip("pysam.bcftools")

HEADER = """##fileformat=VCFv4.2
##FILTER=<ID=q,Description="">
##INFO=<ID=END,Number=1,Type=Integer,Description="">
##INFO=<ID=SVLEN,Number=.,Type=Integer,Description="">
##INFO=<ID=SVCLAIM,Number=A,Type=String,Description="">
##FORMAT=<ID=LEN,Number=1,Type=Integer,Description="">
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">
"""
COMPLEMENT = str.maketrans("ACGTRYKMBVDHacgt", "TGCAYRMKVBHDtgca")


def reverse_complement(letters):
    return letters.translate(COMPLEMENT)[::-1]


def text(letters):
    """Letters as a string, or a list of them for each haplotype."""
    return letters.tobytes().decode() if letters.ndim == 1 else [text(row) for row in letters]


def write_fasta(path, contigs):
    path.write_text("".join(f">{name}\n{bases}\n" for name, bases in contigs.items()))
    return path


def write_vcf(path, contigs, records, samples=None):
    """Each record is "CHROM POS REF ALT GT...", with END=, SVLEN= or FILTER= anywhere in it."""
    lines = []
    for record in records:
        extras = dict(word.split("=") for word in record.split() if "=" in word)
        contig, position, ref, alt, *calls = (word for word in record.split() if "=" not in word)
        info = (
            ";".join(f"{key}={extras[key]}" for key in ("END", "SVLEN", "SVCLAIM") if key in extras)
            or "."
        )
        fixed = [".", ref, alt, ".", extras.get("FILTER", "."), info, extras.get("FORMAT", "GT")]
        lines.append("\t".join([contig, position, *fixed, *calls]))
        samples = samples or [f"s{number}" for number in range(len(calls))]
    columns = ["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *(samples or ["s0"])]
    declared = "".join(f"##contig=<ID={name}>\n" for name in contigs)
    path.write_text(HEADER + declared + "\n".join(["\t".join(columns), *lines, ""]))
    return path


class Cohort:
    def __init__(self, folder, contigs, records, **options):
        folder.mkdir(exist_ok=True)
        self.contigs = {"1": contigs} if isinstance(contigs, str) else contigs
        self.fasta = write_fasta(folder / "ref.fa", self.contigs)
        self.vcf = write_vcf(folder / "calls.vcf", self.contigs, records)
        self.store = folder / "store"
        self.report = rb.genomics.build(self.vcf, self.fasta, self.store, **options)

    def open(self, regions, length=None, **options):
        return rb.genomics.open(self.store, regions, length, **{"encoding": "bytes"} | options)

    def read(self, start, length, **options):
        """The first sample's haplotypes, from `start` of the first contig."""
        region = (next(iter(self.contigs)), start, start + length)
        return text(self.open([region], **options)[0]["haplotypes"])


class Consensus:
    """`bcftools consensus` on one VCF."""

    def __init__(self, folder, vcf, kind="z"):
        self.folder, self.vcf = folder, str(folder / "oracle")
        bcftools.view("--no-version", f"-O{kind}", "-o", self.vcf, str(vcf), catch_stdout=False)
        bcftools.index("-f", self.vcf)

    def of_file(self, fasta, sample, haplotype, *options):
        out = self.folder / "consensus.fa"
        chosen = ["-s", sample, "-H", str(haplotype + 1), *options]
        bcftools.consensus("-f", str(fasta), "-o", str(out), *chosen, self.vcf, catch_stdout=False)
        entries = out.read_text().split(">")[1:]
        return ["".join(entry.split("\n")[1:]).upper() for entry in entries]

    def from_position(self, contig, bases, start, sample, haplotype, *options):
        """The haplotype from `start` to the end of `bases`."""
        extract = {f"{contig}:{start + 1}-{len(bases)}": bases[start:]}
        fasta = write_fasta(self.folder / "extract.fa", extract)
        return self.of_file(fasta, sample, haplotype, *options)[0]


def as_bcf(vcf, kind="b"):
    path = vcf.with_suffix(".bcf" if kind in "bu" else ".vcf.gz")
    bcftools.view(f"-O{kind}", "-o", str(path), str(vcf), catch_stdout=False)
    return path


def random_bases(rng, count):
    return "".join(rng.choices("ACGT", k=count))


def random_alt(rng, ref):
    kind = rng.randrange(6)
    if kind == 0:
        return ref[: rng.randint(1, len(ref))]
    if kind == 1:
        cut = rng.randint(1, len(ref))
        return ref[:cut] + random_bases(rng, rng.choice([1, 2, 5, 90])) + ref[cut:]
    if kind == 2:
        return random_bases(rng, rng.randint(1, 5))
    if kind == 3:
        return random_bases(rng, len(ref))
    return rng.choice("ACGT") + ref[1:]


def dense_cohort(seed, size=1500, samples=6, sites=500):
    """A contig and records that often overlap, in orders on which bcftools and ragbag agree."""
    rng = random.Random(seed)
    bases, records = random_bases(rng, size), []
    for position in rng.choices(range(1, size - 320), k=sites):
        ref, extra = bases[position : position + rng.choice([1, 1, 1, 1, 2, 3, 8])], ""
        alts = sorted({random_alt(rng, ref) for _ in range(rng.choice([1, 1, 2, 3]))} - {ref})
        if rng.random() < 0.02:
            ref, alts, extra = ref[0], ["<DEL>"], f"END={position + rng.choice([2, 9, 200])}"
        share = rng.choice([0.02, 0.02, 0.1, 0.5])

        def allele(count=len(alts), share=share):  # noqa: B008
            if rng.random() < 0.01:
                return "."
            return str(rng.randint(1, count)) if count and rng.random() < share else "0"

        calls = " ".join(f"{allele()}|{allele()}" for _ in range(samples))
        # An SNV after an insertion at one position is where ragbag departs: keep clear of it.
        has_snv = len(ref) == 1 and any(len(alt) == 1 for alt in alts)
        if has_snv and any(known[:2] == (position, False) for known in records):
            continue
        line = f"1 {position + 1} {ref} {','.join(alts) or '.'} {calls} {extra}"
        records.append((position, not has_snv, line))
    return bases, [line for *_, line in sorted(records, key=lambda record: record[:2])]


def everyone(store, regions, length=None, **options):
    """Both haplotypes of every record, as text."""
    ds = rb.genomics.open(store, regions, length, **{"encoding": "bytes"} | options)
    return text(ds[:]["haplotypes"])


def write_bigwig(path, sizes, intervals):
    pytest.importorskip("pybigtools").open(str(path), "w").write(sizes, iter(intervals))
    return path


def one_hot(letters, alphabet="ACGT", unknown=0.0):
    hot = letters[..., None] == np.frombuffer(alphabet.encode(), np.uint8)
    return np.where(hot.any(-1, keepdims=True), hot, unknown)
