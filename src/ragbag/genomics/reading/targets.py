"""What a model should predict: values for each region and sample, and BigWig tracks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.tensors import to_numpy
from ragbag.errors import CorruptFileError, SchemaError, UsageError, import_extra, place
from ragbag.genomics.inputs.arguments import ContigNames, existing_file, some
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Array, Int64Array

_Contigs: TypeAlias = dict[int, tuple[str, int]]
"""What a file calls each contig that it has, and its size there."""

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
MAX_OPEN_TRACKS = 16
"""An open file keeps up to 60 MB of the blocks that it has read, and reopening one is quick."""


class Table:
    """An array whose first axes are region and sample. One in a .npy file pickles as its path."""

    def __init__(self, name: str, values: Any, regions: int, samples: list[str]) -> None:
        # A data frame names its samples, so their order in it must not matter.
        headings = {str(heading): heading for heading in getattr(values, "columns", ())}
        if not headings.keys().isdisjoint(samples):
            if lacking := [sample for sample in samples if sample not in headings]:
                raise UsageError(f"{place(field=name)}: there is no column for {some(lacking)}.")
            values = values[[headings[sample] for sample in samples]]
        is_file = isinstance(values, str | os.PathLike)
        self._given = existing_file(values, ".npy file") if is_file else to_numpy(values)
        shape = self._values.shape
        if shape[:2] != (regions, len(samples)):
            raise SchemaError(
                f"{place(field=name)}: expected an array of shape ({regions}, {len(samples)}, ...) "
                f"for {regions} regions and {len(samples)} samples, found {shape}."
            )
        self.field = Tensor(self._values.dtype, shape[2:])

    @cached_property
    def _values(self) -> Array:
        if not isinstance(self._given, Path):
            return self._given
        try:
            return np.asarray(np.lib.format.open_memmap(self._given, "r"))
        except (ValueError, EOFError) as error:
            raise CorruptFileError(f"{place(self._given)}: not a .npy array ({error}).") from error

    def __getstate__(self) -> dict[str, Any]:
        return {"_given": self._given, "field": self.field}

    def read(self, regions: Int64Array, samples: Int64Array) -> Array:
        return np.ascontiguousarray(self._values[regions, samples], self.field.dtype)


class Track:
    """A BigWig file's value at each base: one file for all samples, or a file for each."""

    def __init__(
        self, name: str, files: Any, samples: Sequence[str], contigs: Mapping[int, str]
    ) -> None:
        """`contigs` names those that regions lie on."""
        if isinstance(files, Mapping):
            if lacking := [sample for sample in samples if sample not in files]:
                raise UsageError(f"{place(field=name)}: there is no file for {some(lacking)}.")
            files = [files[sample] for sample in samples]
        elif isinstance(files, str | os.PathLike):
            files = [files]
        else:
            raise UsageError(f"{place(field=name)}: give a BigWig path, or a dict of one a sample.")
        paths = [existing_file(file, "BigWig file") for file in files]
        self._files: list[tuple[Path, _Contigs]] = []
        known: dict[tuple[tuple[str, int], ...], _Contigs] = {}  # most files list the same
        for path in paths:
            listed = tuple(_open(path).chroms().items())
            if listed not in known:
                known[listed] = _match_contigs(path, dict(listed), contigs)
            self._files.append((path, known[listed]))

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
        for target, window, positions, start in zip(out, windows, coordinates, starts, strict=True):
            values = buffers.empty(window.shape, FLOAT32)
            values[0], values[1:] = 0, window[1:]
            values.take(positions - start, out=target, mode="clip")
        return out

    def _windows(
        self, contigs: Array, samples: Int64Array, starts: Int64Array, ends: Int64Array
    ) -> Iterator[Array]:
        """Each window's values, valid until the next. 0 wherever the file has nothing."""
        room = buffers.empty((int((ends - starts).max(initial=0)),), FLOAT64)
        windows = np.stack([samples % len(self._files), contigs, starts, ends], 1).tolist()
        file: Any = None
        held = None
        for window in windows:
            number, contig, start, end = window
            values = room[: end - start]
            if window != held:  # in order, a region's samples follow one another
                path, known = self._files[number]
                if held is None or number != held[0]:
                    file = _open(path)
                name, size = known.get(contig, ("", 0))
                low, high = max(start, 0), min(end, size)
                if (low, high) != (start, end):
                    values[:] = 0
                if low < high:
                    inside = values[low - start : high - start]
                    try:
                        file.values(name, low, high, fillna=0, arr=inside)
                    except Exception as error:
                        raise _unreadable(path, error) from error
                held = window
            yield values


def _match_contigs(path: Path, sizes: dict[str, int], contigs: Mapping[int, str]) -> _Contigs:
    known = ContigNames(sizes)
    numbers = {contig: known.find(name) for contig, name in contigs.items()}
    names = {contig: known.names[n] for contig, n in numbers.items() if n is not None}
    if not names:
        raise UsageError(
            f"{place(path)}: it has none of the regions' contigs, {some(contigs.values())}. "
            f"It has {some(known.names)}."
        )
    return {contig: (name, sizes[name]) for contig, name in names.items()}


def _open(path: Path) -> Any:
    # An open file has one read position, so no other thread or forked process may share it.
    return _open_for(path, path.stat().st_mtime_ns, os.getpid(), threading.get_ident())


@functools.lru_cache(MAX_OPEN_TRACKS)
def _open_for(path: Path, *owner: int) -> Any:
    pybigtools = import_extra("pybigtools", "genomics")
    try:
        return pybigtools.open(str(path))
    except Exception as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> CorruptFileError:
    return CorruptFileError(f"{place(path)}: cannot read it as BigWig ({error}).")
