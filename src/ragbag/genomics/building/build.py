"""`build`: from a cohort's variant files and its reference to a store."""

from __future__ import annotations

import itertools
import numbers
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ragbag.arguments import whole_number
from ragbag.cpus import usable_cpus
from ragbag.errors import UsageError
from ragbag.genomics.building import planning, selection
from ragbag.genomics.building.boundaries import Boundary, ploidy
from ragbag.genomics.building.parts import BuildTask, BuiltPart, PartBuilder
from ragbag.genomics.building.running import ON_RAY, build_parts
from ragbag.genomics.building.samples import Samples, is_of_one_sex
from ragbag.genomics.building.settings import Settings
from ragbag.genomics.inputs.arguments import PathLike, choice, existing_file
from ragbag.genomics.inputs.fasta import FastaBases
from ragbag.genomics.inputs.ranges import NO_RANGES, merged_by_contig
from ragbag.genomics.inputs.regions import Regions, read_regions
from ragbag.genomics.store.cohort import Coverage, StoreWriter
from ragbag.genomics.store.publishing import publishing
from ragbag.genomics.store.reference import Reference, write_reference
from ragbag.genomics.store.report import Report
from ragbag.genomics.variant_files.opening import open_variant_file, variant_paths
from ragbag.progress import Progress
from ragbag.workers import MAX_WORKERS


def build(
    variants: PathLike | Iterable[PathLike],
    reference: PathLike,
    path: PathLike,
    *,
    samples: PathLike | Iterable[str] | None = None,
    regions: Regions | None = None,
    min_af: float = 0,
    unphased: str = "error",
    seed: int = 0,
    symbolic: str = "error",
    pass_only: bool = False,
    workers: int | str | None = None,
    overwrite: bool = False,
) -> Report:
    """Store a cohort, and count every call that was skipped or guessed.

    The folder appears only once it is whole. If the build is killed, the same call resumes it.

    Args:
        variants: a sorted VCF, BCF, PGEN or PLINK 1 `.bed` file, a list of them, or a pattern.
            They need no index and no normalising, and several may share a contig.
        reference: a FASTA file, plain or compressed.
        path: the folder to make.
        samples: the names to keep, or a file with one a line.
        regions: keep only the variants that windows within these regions can show.
        min_af: leave out each ALT that is rarer than this among the samples that are kept.
        unphased: for unphased heterozygous calls: "error", "as_written" or "random".
        seed: seeds `unphased="random"`.
        symbolic: for carried alleles that give no sequence, such as `<INS>`: "error" or "skip".
        pass_only: drop the records that fail a FILTER.
        workers: a number of processes, by default one for each CPU; or "ray" for a Ray cluster.
        overwrite: replace a store that exists.

    Examples:
        >>> rb.genomics.build("cohort.vcf", "ref.fa", "ann", samples=["ann"]).samples
        1
    """
    phasing = choice("unphased", unphased, ("error", "as_written", "random"))
    skips = bool(choice("symbolic", symbolic, ("error", "skip")))
    if not isinstance(min_af, numbers.Real) or not 0 <= min_af <= 1:
        raise UsageError(f"min_af must be a frequency from 0 to 1, not {min_af!r}.")
    if workers is None:
        workers = usable_cpus()
    elif workers != ON_RAY:
        workers = whole_number(f"workers, unless it is {ON_RAY!r},", workers, 0, MAX_WORKERS)
    fasta = FastaBases(existing_file(reference, "FASTA file"))
    files = [open_variant_file(each) for each in variant_paths(variants)]
    people = Samples(files, samples)
    settings = Settings(people.names, phasing, seed, skips, bool(pass_only), float(min_af))

    with publishing(Path(path), overwrite=overwrite) as folders:
        genome = write_reference(fasta, folders.store)
        ranges = None
        if regions is not None:
            table = read_regions(regions, genome.contigs).rows
            ranges = merged_by_contig(table["contig"], table["start"], table["end"])
        size = planning.part_bytes(files, len(people.names))
        contigs = planning.survey(files, people, genome, size, folders.scratch)
        if ranges is not None:
            for contig in contigs:
                selection.restrict(contig, files, ranges.get(contig.number, NO_RANGES))
        by_number = {contig.number: contig for contig in contigs}
        builder = PartBuilder(
            files, by_number, settings, folders.store, genome.checksum, folders.parts
        )
        tasks = build_parts(builder, planning.divide(contigs, size), workers)
        absent = {contig.number: contig.absent for contig in contigs if len(contig.absent)}
        coverage = Coverage(sorted(by_number), absent, ranges)
        report = _write_store(builder, tasks, genome, coverage)
    if report.extra_copies:
        warnings.warn(
            f"{report.extra_copies} calls beyond a sample's second copy were left out: "
            "a store holds two haplotypes.",
            stacklevel=2,
        )
    if report.without_genotypes:
        warnings.warn(
            f"{report.without_genotypes} records have no GT field, so everyone will read as the "
            "reference there. Dosages and likelihoods are not read.",
            stacklevel=2,
        )
    return report


def _write_store(
    builder: PartBuilder, tasks: list[BuildTask], genome: Reference, coverage: Coverage
) -> Report:
    samples = builder.settings.samples
    report = Report(samples=len(samples))
    with (
        StoreWriter(builder.store) as out,
        Progress("joining parts", len(tasks), "parts") as progress,
    ):

        def copied() -> Iterator[tuple[int, Boundary]]:
            for task in tasks:
                part = BuiltPart(builder.path(task))
                report.add(part.report)
                for number, stretch in enumerate(task.stretches):
                    for block in part.blocks(number):
                        out.add_block(stretch.contig, *block)
                    yield stretch.contig, part.boundary(number)
                progress.advance(1)

        for contig, run in itertools.groupby(copied(), lambda each: each[0]):
            boundaries, end = (each for _, each in run), genome.rows[contig]["contig_end"]
            stretches, is_called = ploidy(boundaries, len(samples), end)
            out.add_stretches(contig, stretches)
            # A file that has everyone gives the females only missing calls on chrY.
            if is_of_one_sex(genome.contigs.names[contig]) and 0 < is_called.sum() < len(samples):
                known = coverage.absent.get(contig, np.zeros(0, np.int64))
                coverage.absent[contig] = np.union1d(known, np.flatnonzero(~is_called))
        if report.without_genotypes == report.records - report.filtered > 0:
            raise UsageError(
                "no record has a GT field, so everyone would read as the reference. "
                "Dosages and likelihoods are not read: call genotypes first."
            )
        out.finish(samples, genome, coverage, report)
    return report
