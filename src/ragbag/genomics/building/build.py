"""`build`: from a cohort's VCF and its reference to a store."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from ragbag.errors import UsageError
from ragbag.genomics.building.alleles import Sites, check_ref
from ragbag.genomics.building.scanning import ContigScan
from ragbag.genomics.building.vcf import Variants, variant_files
from ragbag.genomics.inputs.arguments import PathLike, choice, existing_file
from ragbag.genomics.inputs.fasta import Fasta
from ragbag.genomics.store import blocks
from ragbag.genomics.store.cohort import StoreWriter
from ragbag.genomics.store.publishing import publishing
from ragbag.genomics.store.reference import write_reference
from ragbag.genomics.store.report import Report
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array

HELD_CALLS = 2**21
HELD_ENTRIES = 2**16
HELD_CALLS_PER_HAPLOTYPE = 32
"""Calls are encoded once this many are held, so memory does not grow with the genome."""


def build(
    variants: PathLike | Iterable[PathLike],
    reference: PathLike,
    path: PathLike,
    *,
    samples: PathLike | Iterable[str] | None = None,
    unphased: str = "error",
    seed: int = 0,
    symbolic: str = "error",
    pass_only: bool = False,
    overwrite: bool = False,
) -> Report:
    """Store a cohort in the folder `path`, and count every call that was skipped or guessed.

    `variants` is a VCF or BCF file, a list of them or a pattern; they need no index and no
    normalising. `reference` is a FASTA file, plain or compressed. `samples` keeps only some.
    `unphased="as_written"` or `"random"` (from `seed`) accepts unphased heterozygous calls.
    `symbolic="skip"` accepts alleles with no sequence, such as `<INS>`. `pass_only` drops the
    records that fail a FILTER. The folder appears only once it is whole.
    """
    phasing = choice("unphased", unphased, ("error", "as_written", "random"))
    skips = bool(choice("symbolic", symbolic, ("error", "skip")))
    fasta = Fasta(existing_file(reference, "FASTA file"))
    files = Variants(variant_files(variants), samples, pass_only=pass_only)
    report = Report(samples=len(files.samples))
    haplotypes = 2 * len(files.samples)
    with publishing(Path(path), overwrite=overwrite) as folder:
        genome = write_reference(fasta, folder)
        progress = Progress("reading variants", files.record_count, "records")
        with StoreWriter(folder) as out, progress:

            def scanned(
                scan: ContigScan, chunks: Iterable[tuple[Sites, Array]]
            ) -> Iterator[blocks.Entries]:
                for sites, genotypes in chunks:
                    is_extract = genome.contigs.names[sites.contig] in fasta.extracts
                    check_ref(sites, genome, is_extract=is_extract)
                    yield scan.entries(sites, genotypes)
                    progress.advance(len(genotypes))

            chunks = files.chunks(genome.contigs, report)
            for contig, run in itertools.groupby(chunks, lambda chunk: chunk[0].contig):
                key = f"{seed} {contig}"
                scan = ContigScan(files.samples, report, phasing=phasing, key=key, skips=skips)
                for entries in _batched(scanned(scan, run), haplotypes):
                    for block in blocks.encode(entries, haplotypes):
                        out.add_block(contig, block)
                out.add_stretches(contig, scan.haploid_stretches(genome.rows[contig]["contig_end"]))
            if report.without_genotypes == report.records - report.filtered > 0:
                raise UsageError(
                    "no record has a GT field, so everyone would read as the reference. "
                    "Dosages and likelihoods are not read: call genotypes first."
                )
            out.finish(files.samples, genome, report)
    if report.extra_copies:
        warnings.warn(
            f"{report.extra_copies} calls beyond a sample's second copy were left out: "
            "a store holds two haplotypes.",
            stacklevel=2,
        )
    return report


def _batched(parts: Iterable[blocks.Entries], haplotypes: int) -> Iterator[blocks.Entries]:
    held: list[blocks.Entries] = []
    calls = entries = 0
    for part in parts:
        held.append(part)
        calls, entries = calls + len(part.carriers), entries + len(part.positions)
        if entries > HELD_ENTRIES or calls > max(HELD_CALLS, HELD_CALLS_PER_HAPLOTYPE * haplotypes):
            yield blocks.Entries.join(held)
            held, calls, entries = [], 0, 0
    if entries:
        yield blocks.Entries.join(held)
