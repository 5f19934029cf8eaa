"""BigWig files that are read as they lie: one for all samples, or one for each."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, existing_file, plain_contig_name, some
from ragbag.genomics.inputs.bigwig import open_bigwig
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.store.reference import Reference
from ragbag.schema.dtypes import Array, Int64Array

FLOAT32 = np.dtype(np.float32)


class ContigMatcher:
    """Finds the regions' contigs in BigWig files, and refuses a file of another assembly."""

    def __init__(self, reference: Reference, contigs: Sequence[int]) -> None:
        self._reference, self._wanted = reference, set(contigs)
        self._known: dict[tuple[Any, ...], dict[int, int]] = {}  # most files list the same

    def match(self, path: Path) -> dict[int, int]:
        """The file's number for each of the regions' contigs that it has."""
        with open_bigwig(path) as file:
            listed = file.contigs()
        if (key := tuple(listed.items())) not in self._known:
            self._known[key] = self._match(path, listed)
        return self._known[key]

    def _match(self, path: Path, listed: dict[str, tuple[int, int]]) -> dict[int, int]:
        reference, own, numbers = self._reference, ContigNames(listed), {}
        for contig, name in enumerate(reference.contigs.names):
            if (found := own.find(name)) is None:
                continue
            number, size = listed[own.names[found]]
            length = int(reference.rows["contig_end"][contig])
            fits = size >= length if reference.is_extract(contig) else size == length
            # hg19 and GRCh37 differ only in the mitochondrion.
            if not fits and (contig in self._wanted or plain_contig_name(name) != "m"):
                raise UsageError(
                    f"{place(path)}: its {own.names[found]!r} has {size} bases, but the "
                    f"reference's has {length}. Use a track from the reference's assembly."
                )
            if contig in self._wanted:
                numbers[contig] = number
        if not numbers:
            names = (reference.contigs.names[contig] for contig in sorted(self._wanted))
            raise UsageError(
                f"{place(path)}: it has none of the regions' contigs, {some(names)}. "
                f"It has {some(own.names)}."
            )
        return numbers


class TrackFiles:
    """A value at each base."""

    def __init__(
        self, name: str, files: Any, samples: Sequence[str] | None, matcher: ContigMatcher
    ) -> None:
        where = place(field=name)
        if isinstance(files, Mapping) and samples is not None:
            if lacking := [sample for sample in samples if sample not in files]:
                raise UsageError(f"{where}: there is no file for {some(lacking)}.")
            files = [files[sample] for sample in samples]
        elif isinstance(files, str | os.PathLike):
            files = [files]
        else:
            raise UsageError(
                f"{where}: give a BigWig path, rb.genomics.Tracks for several or, in a cohort, a "
                "dict with a path for each sample."
            )
        paths = [existing_file(file, "BigWig file") for file in files]
        self._files = [(path, matcher.match(path)) for path in paths]

    def read(self, contigs: Array, samples: Int64Array, rows: Array, length: int) -> Array:
        """The values along the reference, for each row's window."""
        out = buffers.empty((len(rows), length), FLOAT32)
        starts = rows["anchor"] - rows["left"]
        windows = self._windows(contigs, samples, starts, starts + length)
        for target, values, is_reversed in zip(out, windows, rows["is_reversed"], strict=True):
            target[:] = values[::-1] if is_reversed else values
        return out

    def read_aligned(self, contigs: Array, samples: Int64Array, coordinates: Array) -> Array:
        """The value of the reference base that each output base came from; 0 if there is none."""
        out = buffers.empty(coordinates.shape, FLOAT32)
        bases = tuple(range(1, coordinates.ndim))
        ends = coordinates.max(bases).astype(np.int64) + 1
        # Unsigned, a -1 is the greatest. One more value is read, to be the 0 that it clips to.
        starts = np.minimum(coordinates.view(np.uint32).min(bases), ends) - 1
        windows = self._windows(contigs, samples, starts, ends)
        for target, values, positions, start in zip(out, windows, coordinates, starts, strict=True):
            values[0] = 0
            values.take(positions - start, out=target, mode="clip")
        return out

    def _windows(
        self, contigs: Array, samples: Int64Array, starts: Int64Array, ends: Int64Array
    ) -> Iterator[Array]:
        """Each window's values, with 0 wherever the file has nothing."""
        held = values = None
        for window in np.stack([samples % len(self._files), contigs, starts, ends], 1).tolist():
            if values is None or window != held:  # in order, a region's samples follow one another
                held, values = window, self._values(*window)
            yield values

    def _values(self, number: int, contig: int, start: int, end: int) -> Array:
        path, contigs = self._files[number]
        if contig not in contigs or end <= 0:
            return np.zeros(end - start, np.float32)
        with open_bigwig(path) as file:
            ranges = np.array([[start, end]]).clip(0, MAX_POSITION)
            intervals = file.intervals(contigs[contig], file.blocks(contigs[contig], ranges))
        edges = (
            np.stack([intervals["start"], intervals["end"]], 1).astype(np.int64).clip(start, end)
        )
        levels = np.zeros(2 * len(intervals) + 1, np.float32)  # a gap before and after each
        levels[1::2] = np.where(np.isnan(intervals["value"]), 0, intervals["value"])
        return levels.repeat(np.diff(edges.ravel(), prepend=start, append=end))
