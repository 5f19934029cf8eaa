"""What a model should predict: values for each region and sample, and BigWig tracks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.tensors import to_numpy
from ragbag.errors import CorruptFileError, SchemaError, UsageError, import_extra, place
from ragbag.genomics.inputs.arguments import ContigNames, existing_file, some
from ragbag.genomics.kernels.assemble import NOWHERE
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Array, Int64Array

FLOAT32 = np.dtype(np.float32)
MAX_OPEN_TRACKS = 256


class Table:
    """An array whose first axes are region and sample. One in a .npy file pickles as its path."""

    def __init__(self, name: str, values: Any, regions: int, samples: int) -> None:
        is_file = isinstance(values, str | os.PathLike)
        self._given = existing_file(values, ".npy file") if is_file else to_numpy(values)
        shape = self._values.shape
        if shape[:2] != (regions, samples):
            raise SchemaError(
                f"{place(field=name)}: expected an array of shape ({regions}, {samples}, ...) for "
                f"{regions} regions and {samples} samples, found {shape}."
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
        self._paths = [existing_file(file, "BigWig file") for file in files]
        self._contigs = contigs
        for path in self._paths:
            known = _open(path)[1]
            if all(known.find(contig) is None for contig in contigs.values()):
                raise UsageError(
                    f"{place(path)}: it has none of the regions' contigs, "
                    f"{some(contigs.values())}. It has {some(known.names)}."
                )

    def read(self, contigs: Array, samples: Int64Array, rows: Array, length: int) -> Array:
        """The values along the reference, for each row's window."""
        out = buffers.empty((len(rows), length), FLOAT32)
        starts = (rows["anchor"] - rows["left"]).tolist()
        facts = zip(contigs.tolist(), samples.tolist(), starts, rows["is_reversed"], strict=True)
        for target, (contig, sample, start, is_reversed) in zip(out, facts, strict=True):
            values = self._values(contig, sample, start, start + length)
            target[:] = values[::-1] if is_reversed else values
        return out

    def read_aligned(self, contigs: Array, samples: Int64Array, coordinates: Array) -> Array:
        """The value of the reference base that each output base came from; 0 if there is none."""
        out = buffers.empty(coordinates.shape, FLOAT32)
        facts = zip(out, contigs.tolist(), samples.tolist(), coordinates, strict=True)
        for target, contig, sample, positions in facts:
            end = int(positions.max()) + 1
            start = int(positions.min(initial=end, where=positions != NOWHERE))
            values = np.concatenate([[0], self._values(contig, sample, start, end)], dtype=FLOAT32)
            values.take(positions - (start - 1), out=target, mode="clip")
            target[positions == NOWHERE] = 0
        return out

    def _values(self, contig: int, sample: int, start: int, end: int) -> Array:
        """0 wherever the file has nothing."""
        path = self._paths[sample % len(self._paths)]
        file, known, sizes = _open(path)
        values = np.zeros(end - start)
        if (number := known.find(self._contigs[contig])) is not None:
            low, high = max(start, 0), min(end, sizes[number])
            if low < high:
                try:
                    inside = values[low - start : high - start]
                    file.values(known.names[number], low, high, fillna=0, arr=inside)
                except Exception as error:
                    raise CorruptFileError(f"{place(path)}: cannot read it ({error}).") from error
        return values


def _open(path: Path) -> tuple[Any, ContigNames, list[int]]:
    # An open file has one read position, so no other thread or forked process may share it.
    return _open_for(path, path.stat().st_mtime_ns, os.getpid(), threading.get_ident())


@functools.lru_cache(MAX_OPEN_TRACKS)
def _open_for(path: Path, *owner: int) -> tuple[Any, ContigNames, list[int]]:
    pybigtools = import_extra("pybigtools", "genomics")
    try:
        file = pybigtools.open(str(path))
        sizes = file.chroms()
    except Exception as error:
        raise CorruptFileError(f"{place(path)}: cannot read it as BigWig ({error}).") from error
    return file, ContigNames(sizes), list(sizes.values())
