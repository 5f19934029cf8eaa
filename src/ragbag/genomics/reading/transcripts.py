"""`transcripts`: spliced exons or coding sequences, which differ in length."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.columns import Batch
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, offsets_of, runs
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError
from ragbag.genomics.inputs.annotations import Annotation, read_annotation
from ragbag.genomics.inputs.arguments import PathLike, choice
from ragbag.genomics.inputs.regions import RegionTable
from ragbag.genomics.kernels import splicing as kernels
from ragbag.genomics.reading.anchors import place_windows
from ragbag.genomics.reading.genome import Genome, open_genome, warn_of_unknown_places
from ragbag.genomics.reading.region_source import (
    SEQUENCE,
    RegionSource,
    by_name,
    refuse_cohort_options,
)
from ragbag.genomics.reading.sequences import LETTER_OPTIONS, SequenceOptions, no_calls
from ragbag.kernels.memory import address_of
from ragbag.schema import List, Schema, Tensor
from ragbag.schema.dtypes import Array, Int64Array

_CALL_OPTIONS = ("haplotypes", "reference", "snvs_only", "missing")


def transcripts(
    path: PathLike,
    annotation: PathLike,
    feature: str = "exon",
    *,
    samples: PathLike | Iterable[str] | None = None,
    haploid: str = "copy",
    targets: Any = None,
    **options: Any,
) -> Dataset:
    r"""Each transcript from 5' to 3': a reference's "sequence", or each sample's "haplotypes".

    Records are numbered as in `open`, with a transcript for each region.

    Args:
        path: a FASTA file, or a store that `build` made.
        annotation: a GTF, GFF3 or BED12 file.
        feature: the parts to join: "exon", "CDS", or any other feature that a GTF file has.
        samples: names in the order wanted, or a file with one a line.
        haploid: as for `open`.
        targets: as for `open`, by transcript and sample.
        options: as for `open`: `encoding`, `dtype`, `channels`, `alphabet`, `unknown`,
            `soft_mask`, `haplotypes` (but not "mean"), `reference`, `snvs_only` and `missing`.

    Examples:
        >>> exon = 'chr1\tme\texon\t{}\t{}\t.\t+\t.\ttranscript_id "A";\n'
        >>> _ = Path("genes.gtf").write_text(exon.format(1, 3) + exon.format(7, 9))
        >>> bytes(rb.genomics.transcripts("ref.fa", "genes.gtf", encoding="bytes")[0]["sequence"])
        b'ACGCAA'
    """
    genome = open_genome(path)
    calls = {name: options[name] for name in _CALL_OPTIONS if name in options}
    refuse_cohort_options(genome, samples=samples, haploid=haploid, **calls)
    form = SequenceOptions.from_options(1, options, LETTER_OPTIONS + _CALL_OPTIONS, "transcripts")
    if form.haplotypes == "mean":
        raise UsageError('two transcripts can differ in length, so they have no "mean".')
    found = read_annotation(annotation, feature, genome.reference.contigs)
    marks_haploid = bool(choice("haploid", haploid, ("copy", "N")))
    source = TranscriptSource(genome, found, samples, form, marks_haploid)
    exons = source.exons
    warn_of_unknown_places(genome, exons["contig"], exons["start"], exons["end"], "exon")
    for name, values in by_name(targets, "target").items():
        source.add_target(name, values)
    return Dataset(source)


class TranscriptSource(RegionSource):
    def __init__(
        self,
        genome: Genome,
        found: Annotation,
        samples: Any,
        form: SequenceOptions,
        marks_haploid: bool,
    ) -> None:
        super().__init__(genome, found.transcripts, samples, form, marks_haploid=marks_haploid)
        self._firsts = found.firsts
        self.exons = found.transcripts.rows.repeat(np.diff(found.firsts))
        self.exons["start"], self.exons["end"] = found.exons.T
        one: Any = form.of_reference.schema["haplotypes"]
        shape = tuple(None if size == form.length else size for size in one.shape)
        self._field = Tensor(one.dtype, shape)

    @cached_property
    def _rows(self) -> Array:
        rows = place_windows(RegionTable(self.exons), self.genome.rows, "start", 0)
        rows["length"] = self.exons["end"] - self.exons["start"]
        return self.store.with_blocks(rows) if self.store else rows

    def fingerprint(self) -> str:
        return hashlib.sha256(super().fingerprint().encode() + self.exons.tobytes()).hexdigest()

    def _own_schema(self) -> Schema:
        if not self.store:
            return {SEQUENCE: self._field} | self._labels_schema()
        schema: Schema = {"haplotypes": self._field if self._picks_haplotype else List(self._field)}
        if self.format.reference:
            schema["reference"] = self._field
        picked = {"haplotype": Tensor("int64")} if self._picks_haplotype else {}
        return schema | self._labels_schema() | picked

    def _read_own(
        self, regions: Int64Array, samples: Int64Array, labels: Batch, bits: Int64Array | None
    ) -> Batch:
        if not self.store:
            return {SEQUENCE: self._spliced(regions, None)} | labels
        first = 2 * self.samples[samples]
        if bits is None:
            both = self._spliced(regions.repeat(2), np.stack([first, first + 1], 1).ravel())
            batch: Batch = {"haplotypes": Nested(both, 2 * np.arange(len(regions) + 1))}
        else:
            rows, spans = self._rows[self._firsts[regions]], self.regions.rows[regions]
            rows["haplotype"] = first
            picked = self._pick_haplotypes(rows, spans["start"], spans["end"], bits)
            batch = {"haplotypes": self._spliced(regions, first + picked)}
            labels = labels | {"haplotype": picked}
        if self.format.reference:
            batch["reference"] = self._spliced(regions, None)
        return batch | labels

    def _spliced(self, regions: Int64Array, haplotypes: Int64Array | None) -> Ragged:
        """Each transcript on one haplotype, or on the reference."""
        counts = self._firsts[regions + 1] - self._firsts[regions]
        exons, groups = runs(self._firsts[regions], counts), offsets_of(counts)
        rows = self._rows.take(exons)
        if haplotypes is None:
            calls, bounds = no_calls(slice(0, len(rows)))
        else:
            rows["haplotype"] = haplotypes.repeat(counts)
            calls, bounds = self._find_calls(rows, self.exons["contig"][exons], 1)
        ends = np.empty(len(rows), np.int64)
        edits = address_of(calls), address_of(bounds), address_of(ends)
        form, reference = self.format, self.genome.reference

        def measure(job: int) -> None:
            kernels.measure_exons(job, address_of(rows), len(rows), *edits)

        form.run(measure, reference, 0, streams=False)
        bases = offsets_of(rows["length"])[groups]
        offsets = bases * (4 if form.encoding == "onehot" else 1)
        values = buffers.empty((int(offsets[-1]),), self._field.dtype)

        def splice(job: int) -> None:
            kernels.splice(
                job, address_of(rows), address_of(groups), len(regions), *edits, address_of(values)
            )

        form.run(splice, reference, int(np.diff(bases).max(initial=0)), streams=False)
        return Ragged.unchecked(values, offsets, None, self._field.shape)
