"""`haplotypes`: sequences for users who keep genotypes and positions in records of their own."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged, offsets_of, runs
from ragbag.errors import SchemaError, UsageError, place
from ragbag.genomics.building.alleles import Sites, check_ref, list_alleles
from ragbag.genomics.building.vcf import records_of, variant_files
from ragbag.genomics.inputs.arguments import PathLike, choice, existing_file
from ragbag.genomics.inputs.fasta import Fasta
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.inputs.regions import REGION, Regions, read_regions
from ragbag.genomics.kernels.calls import CLAIM, KIND, NO_CALL, UNSUPPORTED, settle
from ragbag.genomics.reading.sequences import Format
from ragbag.genomics.reading.windows import ANCHORS, place_windows, window_length
from ragbag.genomics.store.cohort import Store
from ragbag.genomics.store.reference import load_reference
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

CONTIG_SHIFT = 32
"""A site's key is its contig's number above its position."""


def haplotypes(
    genome: PathLike,
    alleles: PathLike | Iterable[Sequence[Any]],
    length: int | None = None,
    *,
    regions: Regions | None = None,
    anchor: str = "start",
    symbolic: str = "error",
    **options: Any,
) -> Callable[[Batch], Batch]:
    """A function for `ds.map` that turns `genotypes` (2, L) and `positions` (L,) into sequences.

    `genome` is the reference: a store's folder or a FASTA file. `alleles` is a VCF or BCF file,
    or rows of `(contig, position, REF, ALTs)`. Positions count from 0, except inside a VCF. Each
    record names its window by a `region` number among `regions` or, without those, by `contig`
    and `start`. `options` are those of `open` that shape a sequence, such as `encoding`.
    """
    if not isinstance(alleles, str | os.PathLike):
        alleles = list(alleles)
    if not isinstance(regions, str | os.PathLike | None):
        regions = list(regions.to_numpy() if hasattr(regions, "to_numpy") else regions)
    return _Rebuild(genome, alleles, length, regions, anchor, symbolic, options)


@dataclasses.dataclass
class _Rebuild:
    """It holds addresses, so it pickles as its arguments."""

    genome: PathLike
    alleles: Any
    length: int | None
    regions: Any
    anchor: str
    symbolic: str
    options: dict[str, Any]

    def __post_init__(self) -> None:
        choice("anchor", self.anchor, ANCHORS)
        choice("symbolic", self.symbolic, ("error", "skip"))
        allowed = [field.name for field in dataclasses.fields(Format)]
        for name in self.options:
            choice("an option of haplotypes()", name, allowed)
        extracts: set[str] = set()
        if (folder := Path(self.genome).expanduser()).is_dir():
            self._genome = genome = Store(folder).reference
        else:
            fasta = Fasta(existing_file(self.genome, "FASTA file or genome store"))
            self._genome = genome = load_reference(fasta)
            extracts = fasta.extracts
        self._regions = None if self.regions is None else read_regions(self.regions, genome.contigs)
        self._format = Format(window_length(self.length, self._regions), **self.options)
        if self._format.encoding == "genotypes" or self._format.copies != 2:
            raise UsageError('this gives a sequence of both haplotypes, or of their "mean".')

        tables, keys = [], []
        for sites in self._read_sites():
            check_ref(sites, genome, is_extract=genome.contigs.names[sites.contig] in extracts)
            tables.append(list_alleles(sites))
            keys.append(np.array(sites.positions) + (sites.contig << CONTIG_SHIFT))
        if not keys:
            raise UsageError("the table of alleles is empty.")
        self._keys = np.concatenate(keys)
        self._calls = np.concatenate([table.calls for table in tables])
        self._firsts = offsets_of(np.concatenate([np.diff(t.firsts) for t in tables]))
        self._bases = [table.bases for table in tables]  # the calls point into these

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebuild, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _read_sites(self) -> Iterator[Sites]:
        by_contig: dict[int, Sites] = {}
        for source, name, *record in self._read_rows():
            contig = self._genome.contigs.number(name, source)
            if contig not in by_contig:
                by_contig[contig] = Sites(f"{source}, {name!r}", contig)
            by_contig[contig].add(*record)
        for _, sites in sorted(by_contig.items()):
            order = np.argsort(sites.positions, kind="stable")
            sites.positions = np.array(sites.positions)[order].tolist()
            sites.form_numbers = np.array(sites.form_numbers)[order].tolist()
            yield sites

    def _read_rows(self) -> Iterator[tuple[Any, ...]]:
        if isinstance(self.alleles, list):
            for number, row in enumerate(self.alleles):
                if isinstance(row, str) or len(row) != 4:
                    raise UsageError(f"alleles[{number}]: expected (contig, position, REF, ALTs).")
                contig, position, ref, alts = row
                position = whole_number(f"alleles[{number}]: position", position, 0, MAX_POSITION)
                alts = alts.split(",") if isinstance(alts, str) else list(alts)
                yield "alleles", str(contig), position, position + len(ref), ref, alts
            return
        for path in variant_files(self.alleles):
            source = place(path)
            yield from ((source, *record[:-1]) for record in records_of(path, []))

    def __call__(self, batch: Batch) -> Batch:
        batch = dict(batch)
        genotypes, positions = _take(batch, "genotypes"), _take(batch, "positions")
        counts = np.diff(positions.offsets)
        if (
            len(positions.record_shape) != 1
            or not np.array_equal(genotypes.shapes, np.stack([np.full_like(counts, 2), counts], 1))
            or not {genotypes.dtype.kind, positions.dtype.kind} <= {"i", "u"}
        ):
            raise SchemaError("each record needs whole `genotypes` (2, L) and `positions` (L,).")
        regions = self._regions_of(batch, len(counts))
        calls, bounds = self._calls_of(regions["contig"], genotypes.values, positions)
        rows = place_windows(regions, self._genome.rows, self.anchor, self._format.length)

        def find_calls(part: slice) -> tuple[Array, Int64Array]:
            some = bounds[2 * part.start : 2 * part.stop + 1]
            return calls[some[0] : some[-1]].copy(), some - some[0]

        return self._format.render(self._genome, rows, find_calls) | batch

    def _regions_of(self, batch: Batch, count: int) -> Array:
        if self._regions is not None:
            if len(self._regions) == 1 and "region" not in batch:
                return self._regions.repeat(count)
            return self._regions[_whole(batch, "region", 0, len(self._regions) - 1, count)]
        regions, contigs = np.zeros(count, REGION), self._genome.contigs
        regions["start"] = start = _whole(batch, "start", -MAX_POSITION, MAX_POSITION, count)
        regions["end"] = np.minimum(start + self._format.length, MAX_POSITION)
        if "contig" in batch or len(contigs.names) > 1:
            names = (
                n.decode() if isinstance(n, bytes) else str(n) for n in _field(batch, "contig")
            )
            regions["contig"] = [contigs.number(name, place(field="contig")) for name in names]
        return regions

    def _calls_of(
        self, contigs: Array, genotypes: Array, positions: Ragged
    ) -> tuple[Array, Int64Array]:
        counts = np.diff(positions.offsets)
        rows = np.repeat(np.arange(len(counts)), counts)
        places = positions.values.astype(np.int64).clip(-1, MAX_POSITION)
        keys = (contigs.astype(np.int64)[rows] << CONTIG_SHIFT) + places
        # The k-th column with some position is the k-th record with it.
        in_order = (rows << CONTIG_SHIFT) + places
        if (np.diff(in_order) < 0).any():
            raise SchemaError(f"{place(field='positions')}: they must rise within each record.")
        ranks = np.arange(len(keys)) - in_order.searchsorted(in_order)
        sites = self._keys.searchsorted(keys) + ranks

        def refuse(is_bad: Array, columns: Int64Array, problem: str) -> None:
            if is_bad.any():
                column = columns[is_bad.argmax()]
                contig = self._genome.contigs.names[contigs[rows[column]]]
                raise SchemaError(f"{contig!r} position {positions.values[column]}: {problem}.")

        is_unknown = (sites >= len(self._keys)) | (self._keys.take(sites, mode="clip") != keys)
        unknown = "the table of alleles lacks this site. Positions count from 0: VCF's POS less 1"
        refuse(is_unknown, np.arange(len(keys)), unknown)
        cells = np.flatnonzero(genotypes)
        columns = runs(np.repeat(positions.offsets[:-1], 2), np.repeat(counts, 2))[cells]
        alleles, first = genotypes[cells].astype(np.int64), self._firsts[sites[columns]]
        is_unknown = (alleles < NO_CALL) | (alleles >= self._firsts[sites[columns] + 1] - first)
        refuse(is_unknown, columns, "a genotype is neither -1 nor one of this site's alleles")
        calls = self._calls[first + np.maximum(alleles, 0)]
        if self.symbolic == "error":
            symbolic = 'an allele has no sequence. To leave it out, pass symbolic="skip"'
            refuse(calls["kind"] & KIND == UNSUPPORTED, columns, symbolic)
        bounds, claim = cells.searchsorted(offsets_of(np.repeat(counts, 2))), np.empty(1, CLAIM)
        settle(address_of(calls), address_of(bounds), len(bounds) - 1, address_of(claim))
        return calls, bounds


def _field(batch: Batch, name: str) -> Any:
    if name not in batch:
        raise SchemaError(
            f"{place(field=name)} is missing. Records need genotypes, positions, and either "
            "region (with regions=) or contig and start."
        )
    return batch[name]


def _take(batch: Batch, name: str) -> Ragged:
    """Remove a field from the batch, as a Ragged even if all records have one length."""
    column = _field(batch, name)
    del batch[name]
    if isinstance(column, Ragged):
        return column
    array = np.asarray(column)
    shapes = np.tile(array.shape[1:], (len(array), 1))
    return Ragged(array.ravel(), offsets_of(shapes.prod(1)), shapes)


def _whole(batch: Batch, name: str, low: int, high: int, count: int) -> Int64Array:
    values = np.asarray(_field(batch, name))
    if (
        values.dtype.kind not in "iu"
        or values.size != count
        or ((values < low) | (values > high)).any()
    ):
        raise SchemaError(f"{place(field=name)}: expected one whole number from {low} to {high}.")
    return values.reshape(count).astype(np.int64)
