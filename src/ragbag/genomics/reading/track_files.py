"""BigWig files that are read as they lie: one for all samples, or one for each."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import ContigNames, existing_file, plain_contig_name, some
from ragbag.genomics.inputs.bigwig import INTERVAL, open_bigwig
from ragbag.genomics.inputs.limits import MAX_POSITION
from ragbag.genomics.kernels.intervals import fill_window, look_up
from ragbag.genomics.store.reference import Reference
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Array, Int64Array

FLOAT32 = np.dtype(np.float32)
_NO_INTERVALS = np.zeros(0, INTERVAL)


class ContigMatcher:
    """Finds the regions' contigs in BigWig files, and refuses a file of another assembly."""

    def __init__(self, reference: Reference, contigs: Sequence[int]) -> None:
        self._reference, self._wanted = reference, set(contigs)
        self._known: dict[tuple[Any, ...], dict[int, int]] = {}  # most files list the same
        self._incomplete: dict[Path, dict[int, int]] = {}

    def match(self, path: Path) -> dict[int, int]:
        """The file's number for each of the regions' contigs that it has."""
        with open_bigwig(path) as file:
            listed = file.contigs()
        if (key := tuple(listed.items())) not in self._known:
            self._known[key] = self._match(path, listed)
        if len(self._known[key]) < len(self._wanted):
            self._incomplete[path] = self._known[key]
        return self._known[key]

    def warn_of_missing_contigs(self) -> None:
        """One warning for all the files that were matched."""
        if self._incomplete:
            in_every_file = self._wanted.intersection(*self._incomplete.values())
            names = (self._reference.contigs.names[n] for n in sorted(self._wanted - in_every_file))
            warnings.warn(
                f"{some(path.name for path in self._incomplete)}: there is no {some(names)} in one "
                "or more of these files, so their tracks will read as 0 there.",
                stacklevel=3,
            )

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
        starts, is_reversed = rows["anchor"] - rows["left"], rows["is_reversed"].tolist()
        for row, intervals in self._intervals(contigs, samples, starts, starts + length):
            _fill(out[row], intervals, int(starts[row]), bool(is_reversed[row]))
        return out

    def read_aligned(self, contigs: Array, samples: Int64Array, coordinates: Array) -> Array:
        """The value of the reference base that each output base came from; 0 if there is none."""
        out = buffers.empty(coordinates.shape, FLOAT32)
        bases = tuple(range(1, coordinates.ndim))
        ends = coordinates.max(bases).astype(np.int64) + 1
        # As unsigned numbers, the -1s of inserted bases are the greatest, so `min` passes them by.
        starts = np.minimum(coordinates.view(np.uint32).min(bases), ends)
        room = buffers.empty((int((ends - starts).max(initial=0)),), FLOAT32)
        for row, intervals in self._intervals(contigs, samples, starts, ends):
            start, positions = int(starts[row]), coordinates[row]
            _fill(room[: ends[row] - start], intervals, start, False)
            look_up(
                address_of(room), start, address_of(positions), positions.size, address_of(out[row])
            )
        return out

    def _intervals(
        self, contigs: Array, samples: Int64Array, starts: Int64Array, ends: Int64Array
    ) -> Iterator[tuple[int, Array]]:
        """Each row with the intervals near its window. Each file is opened once."""
        windows = np.stack([contigs, starts.clip(0), ends.clip(0, MAX_POSITION)], 1).tolist()
        rows_of_window: dict[int, dict[tuple[int, ...], list[int]]] = {}  # by file
        for row, number in enumerate((samples % len(self._files)).tolist()):
            rows_of_window.setdefault(number, {}).setdefault(tuple(windows[row]), []).append(row)
        for number, own in rows_of_window.items():
            path, in_file = self._files[number]
            with open_bigwig(path) as file:
                for (contig, start, end), rows in own.items():
                    intervals = _NO_INTERVALS
                    if contig in in_file:
                        blocks = file.blocks(in_file[contig], np.array([[start, end]]))
                        intervals = file.intervals(in_file[contig], blocks)
                    for row in rows:
                        yield row, intervals


def _fill(target: Array, intervals: Array, start: int, is_reversed: bool) -> None:
    source = address_of(intervals)
    fill_window(source, len(intervals), start, len(target), is_reversed, address_of(target))
