"""What a model should predict: values for each region, or for each region and sample."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.batch.tensors import to_numpy
from ragbag.errors import CorruptFileError, SchemaError, UsageError, place
from ragbag.genomics.inputs import tables
from ragbag.genomics.inputs.arguments import ContigNames, existing_file, swapped_order
from ragbag.genomics.inputs.regions import RegionTable
from ragbag.genomics.reading import labels
from ragbag.schema import Tensor
from ragbag.schema.dtypes import Array, Int64Array

_TEXT_FILE = re.compile(r"(?i)\.(csv|tsv|txt|bed)(\.b?gz)?$")


@dataclasses.dataclass(frozen=True)
class Along:
    """Declares that a target runs along its window, so that it is reversed with it.

    Args:
        values: an array or `.npy` file, as for any target. The axis after those of region and
            sample runs along the plus strand. To go with `jitter`, it needs a value for each base,
            and `jitter` more at each end.
        pairs: `(plus, minus)` places on the last axis, which swap when a window is reversed.

    Examples:
        >>> depth = rb.genomics.Along(np.array([[1, 2, 3, 4]]))
        >>> rb.genomics.open("ref.fa", [("chr1", 0, 4, "-")], targets={"depth": depth})[0]["depth"]
        array([4, 3, 2, 1])
    """

    values: Any
    pairs: Iterable[tuple[int, int]] | None = None


class TargetArray:
    """An array by region and, in a cohort, by sample. One in a .npy file pickles as its path."""

    def __init__(
        self,
        name: str,
        values: Any,
        regions: RegionTable,
        contigs: ContigNames,
        samples: Sequence[str] | None,
    ) -> None:
        where = place(field=name)
        self.columns: list[str] | None = None
        """The names along the last axis, if a table gave them."""
        if isinstance(values, str | os.PathLike):
            self._given: Array | Path = existing_file(values, "table or .npy file")
            if _TEXT_FILE.search(self._given.name):
                table = tables.read_text(values, "table of targets")
                self._given, self.columns = labels.from_table(table, regions, contigs, samples)
        elif _has_other_labels(values):
            raise UsageError(f"{where}: to have its labels matched, give it as a data frame.")
        elif tables.is_frame(values) or hasattr(values, "to_frame"):
            self._given, self.columns = labels.from_frame(values, where, regions, contigs, samples)
        else:
            self._given = _as_array(values, where)
        shape = self._values.shape
        first = (len(regions),) if samples is None else (len(regions), len(samples))
        if shape[: len(first)] != first:
            counts = f"{len(regions)} regions" + (f" and {len(samples)} samples" if samples else "")
            raise SchemaError(
                f"{where}: expected an array of shape ({', '.join(map(str, first))}, ...) for "
                f"{counts}, found {shape}."
            )
        self._has_samples = samples is not None
        self.field = Tensor(self._values.dtype, shape[len(first) :])

    @cached_property
    def _values(self) -> Array:
        if not isinstance(self._given, Path):
            return self._given
        try:
            return np.asarray(np.lib.format.open_memmap(self._given, "r"))
        except (ValueError, EOFError) as error:
            raise CorruptFileError(f"{place(self._given)}: not a .npy array ({error}).") from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_values"}

    def read(self, regions: Int64Array, samples: Int64Array) -> Array:
        values = self._values[regions, samples] if self._has_samples else self._values[regions]
        return np.ascontiguousarray(values, self.field.dtype)


def _has_other_labels(values: Any) -> bool:
    """Whether it is from xarray or AnnData, or a list of pandas Series."""
    is_list_of_series = isinstance(values, list | tuple) and any(hasattr(v, "iloc") for v in values)
    return is_list_of_series or hasattr(values, "coords") or hasattr(values, "obs_names")


def _as_array(values: Any, where: str) -> Array:
    if np.ma.isMaskedArray(values) and values.mask.any():
        raise SchemaError(f"{where}: its mask would be lost. Pass `values.filled(np.nan)`.")
    try:
        array = to_numpy(values)
    except ValueError as error:
        raise SchemaError(f"{where}: cannot make one array of it ({error}).") from error
    if array.dtype.kind in "OSTU":
        raise SchemaError(f"{where}: it must hold numbers. Put text in a column of the regions.")
    return array


class Profile:
    """A target that was declared with `Along`."""

    def __init__(
        self, name: str, target: TargetArray, pairs: Any, length: int, jitter: int
    ) -> None:
        where, shape = place(field=name), target.field.shape
        if len(shape) < (1 if pairs is None else 2):
            wanted = "an axis along the window" + ("" if pairs is None else " and one for pairs")
            raise SchemaError(f"{where}: each value needs {wanted}, but has the shape {shape}.")
        if jitter and shape[0] != length + 2 * jitter:
            raise UsageError(
                f"{where}: jitter would move the window but not these {shape[0]} values. Give "
                f"{length + 2 * jitter}, one for each base that a window can reach, or use Tracks."
            )
        self._target, self._jitter = target, jitter
        self._order = slice(None) if pairs is None else swapped_order(pairs, shape[-1] or 0)
        self.field = Tensor(target.field.dtype, (length, *shape[1:]) if jitter else shape)

    def read(
        self,
        regions: Int64Array,
        samples: Int64Array,
        shifts: Int64Array | None,
        is_reversed: Array,
    ) -> Array:
        values = self._target.read(regions, samples)
        if shifts is not None:
            bases = np.arange(values.shape[1] - 2 * self._jitter) + (self._jitter + shifts)[:, None]
            values = values[np.arange(len(values))[:, None], bases]
        turned = np.flatnonzero(is_reversed)
        values[turned] = values[turned, ::-1][..., self._order]
        return values
