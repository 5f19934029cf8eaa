"""`haplotypes`: sequences for users who keep genotypes and positions in records of their own."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged, offsets_of, runs
from ragbag.errors import SchemaError, UsageError, place
from ragbag.genomics.building.alleles import list_alleles
from ragbag.genomics.inputs.arguments import PathLike, choice
from ragbag.genomics.inputs.limits import CONTIG_SHIFT, MAX_POSITION
from ragbag.genomics.inputs.regions import REGION, Regions, RegionTable, read_regions
from ragbag.genomics.kernels.calls import CLAIM, KIND, UNSUPPORTED, settle
from ragbag.genomics.kernels.sites import NO_CALL, SITE
from ragbag.genomics.reading.anchors import ANCHORS, place_windows, window_length
from ragbag.genomics.reading.genome import Genome, open_genome
from ragbag.genomics.reading.sequences import SequenceOptions
from ragbag.genomics.variant_files.forms import Form
from ragbag.genomics.variant_files.opening import read_sites
from ragbag.genomics.variant_files.sites import Sites, join
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array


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

    Args:
        genome: the reference: a FASTA file, or a store's folder.
        alleles: VCF or BCF files, or rows of `(contig, position, REF, ALTs)`. Positions count from
            0, except inside a VCF.
        length: the bases in every window; by default, the regions'.
        regions: each record names its window by a `region` number among these or, without them,
            by `contig` and `start`.
        anchor: as for `open`.
        symbolic: for alleles that give no sequence, such as `<INS>`: "error" or "skip".
        options: those of `open` that shape a sequence, such as `encoding`.

    Examples:
        >>> calls = {"genotypes": [[1], [0]], "positions": [1], "contig": "chr1", "start": 0}
        >>> _ = rb.write("own.arrow", [calls])
        >>> rebuild = rb.genomics.haplotypes("ref.fa", "cohort.vcf", 4, encoding="bytes")
        >>> bytes(rb.open("own.arrow").map(rebuild)[0]["haplotypes"][0])
        b'AGGT'
    """
    if not isinstance(alleles, str | os.PathLike):
        alleles = list(alleles)
    opened = open_genome(genome)
    table = None if regions is None else read_regions(regions, opened.reference.contigs)
    return _Rebuild(opened, alleles, length, table, anchor, symbolic, options)


@dataclasses.dataclass
class _Rebuild:
    """The function that `haplotypes` gives. It holds addresses, so it pickles as its arguments."""

    genome: Genome
    alleles: Any
    length: int | None
    regions: RegionTable | None
    anchor: str
    symbolic: str
    options: dict[str, Any]

    def __post_init__(self) -> None:
        choice("anchor", self.anchor, ANCHORS)
        choice("symbolic", self.symbolic, ("error", "skip"))
        length = window_length(self.length, self.regions)
        names = [field.name for field in dataclasses.fields(SequenceOptions)]
        self._format = SequenceOptions.from_options(length, self.options, names, "haplotypes")
        if self._format.copies != 2:
            raise UsageError('this gives a sequence of both haplotypes, or of their "mean".')
        self._reference = reference = self.genome.reference
        if self.regions is not None:
            self._rows = place_windows(self.regions, reference.rows, self.anchor, length)

        by_contig: dict[int, list[Sites]] = {}
        for contig, sites in self._read_sites():
            by_contig.setdefault(contig, []).append(sites)
        if not by_contig:
            raise UsageError("the table of alleles is empty.")
        tables, keys = [], []
        for contig, parts in sorted(by_contig.items()):
            sites = join(parts)
            tables.append(list_alleles(sites, reference, contig))
            keys.append(sites.rows["position"].clip(0) + (contig << CONTIG_SHIFT))
        self._bases = [table.load_bases() for table in tables]  # the calls point into these
        self._keys = np.concatenate(keys)
        self._calls = np.concatenate([table.calls for table in tables])
        self._firsts = offsets_of(np.concatenate([np.diff(t.firsts) for t in tables]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebuild, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _read_sites(self) -> Iterator[tuple[int, Sites]]:
        contigs, rows = self._reference.contigs, self.alleles
        if not isinstance(rows, list) or (rows and isinstance(rows[0], str | os.PathLike)):
            for _, parts in read_sites(rows, contigs):
                yield from ((contig, sites) for contig, _, sites in parts)
            return
        listed: dict[int, list[tuple[int, Form]]] = {}
        for number, row in enumerate(rows):
            if isinstance(row, str) or len(row) != 4:
                raise UsageError(f"alleles[{number}]: expected (contig, position, REF, ALTs).")
            name, position, ref, alts = row
            position = whole_number(f"alleles[{number}]: position", position, 0, MAX_POSITION)
            form = Form(ref, tuple(alts.split(",") if isinstance(alts, str) else alts), len(ref))
            listed.setdefault(contigs.number(str(name), "alleles"), []).append((position, form))
        for contig, own in listed.items():
            table = np.zeros(len(own), SITE)
            table["position"], table["form"] = [position for position, _ in own], range(len(own))
            source = {0: f"alleles, {contigs.names[contig]!r}"}
            yield contig, Sites(table, [form for _, form in own], source)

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
        contigs, rows = self._windows_of(batch, len(counts))
        calls, bounds = self._calls_of(contigs, genotypes.values, positions)

        def find_calls(part: slice) -> tuple[Array, Int64Array]:
            some = bounds[2 * part.start : 2 * part.stop + 1]
            return calls[some[0] : some[-1]].copy(), some - some[0]

        return self._format.render(self._reference, rows, find_calls) | batch

    def _windows_of(self, batch: Batch, count: int) -> tuple[Array, Array]:
        """Each record's contig, and its kernel's row."""
        if self.regions is not None:
            numbers = np.zeros(count, np.int64)
            if len(self.regions) > 1 or "region" in batch:
                numbers = _whole(batch, "region", 0, len(self.regions) - 1, count)
            return self.regions.rows["contig"][numbers], self._rows[numbers]
        regions, contigs = np.zeros(count, REGION), self._reference.contigs
        regions["start"] = start = _whole(batch, "start", -MAX_POSITION, MAX_POSITION, count)
        regions["end"] = np.minimum(start + self._format.length, MAX_POSITION)
        if "contig" in batch or len(contigs.names) > 1:
            names = (
                n.decode() if isinstance(n, bytes) else str(n) for n in _field(batch, "contig")
            )
            regions["contig"] = [contigs.number(name, place(field="contig")) for name in names]
        rows = place_windows(
            RegionTable(regions), self._reference.rows, self.anchor, self._format.length
        )
        return regions["contig"], rows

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
                contig = self._reference.contigs.names[contigs[rows[column]]]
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
