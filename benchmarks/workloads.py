"""The five workloads, made up from a seed. Peers' interpreters import this, so ragbag is lazy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from benchmarks.harness import scaled

BATCH = 256
VOCABULARY = 50_000
FLOAT_FEATURES, INT_FEATURES = 13, 26


@dataclasses.dataclass(frozen=True)
class Varying:
    """A column of arrays, end to end, whose last axis varies. `fixed` holds the other axes."""

    values: Any
    lengths: Any
    fixed: tuple[int, ...] = ()

    @cached_property
    def offsets(self) -> Any:
        return np.concatenate([[0], np.cumsum(self.lengths * math.prod(self.fixed))])

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self.lengths), *self.fixed, None)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes)

    def __getitem__(self, row: int) -> Any:
        return self.values[self.offsets[row] : self.offsets[row + 1]].reshape(*self.fixed, -1)

    def rows(self, start: int, stop: int) -> Any:
        from ragbag import Ragged

        offsets = self.offsets[start : stop + 1]
        values = self.values[offsets[0] : offsets[-1]]
        return Ragged(values, offsets - offsets[0], record_shape=self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Workload:
    """Columns of records. It is also a dataset: `len(workload)`, and `workload[i]` is a dict."""

    name: str
    columns: dict[str, Any]

    def __len__(self) -> int:
        return int(next(iter(self.columns.values())).shape[0])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Varying) for column in self.columns.values())

    @property
    def fields(self) -> dict[str, Any]:
        from ragbag import Tensor

        return {name: Tensor(c.dtype, c.shape[1:]) for name, c in self.columns.items()}

    def records(self, count: int | None = None) -> Iterator[dict[str, Any]]:
        return (self[row] for row in range(min(len(self), count or len(self))))

    def batches(self, size: int = 8192) -> Iterator[dict[str, Any]]:
        """Every record, as the batches that `Writer.extend` takes."""
        for start in range(0, len(self), size):
            stop = min(start + size, len(self))
            yield {
                name: column.rows(start, stop)
                if isinstance(column, Varying)
                else column[start:stop]
                for name, column in self.columns.items()
            }

    def write(self, path: Any, **options: Any) -> int:
        """Have ragbag write it, the fast way. Returns the number of records."""
        from ragbag import Writer

        with Writer(path, **({"fields": self.fields} | options)) as writer:
            for batch in self.batches():
                writer.extend(batch)
        return len(self)


def lognormal_lengths(rng: Any, count: int, low: int, high: int, median: int = 200) -> Any:
    return rng.lognormal(math.log(median), 0.8, count).astype(np.int64).clip(low, high)


def _protein(rng: Any, count: int) -> dict[str, Any]:
    return {"tokens": rng.integers(20, size=(count, 56)), "label": rng.random((count, 1), "f4")}


def _tabular(rng: Any, count: int) -> dict[str, Any]:
    """Like a click log: counts as floats, categories of very different sizes, and a label."""
    categories = np.geomspace(4, 10**7, INT_FEATURES).astype(np.int64)
    return {
        "dense": rng.random((count, FLOAT_FEATURES), "f4"),
        "sparse": rng.integers(2**31, size=(count, INT_FEATURES)) % categories,
        "label": rng.integers(2, size=count),
    }


def _tokens(rng: Any, count: int) -> dict[str, Any]:
    lengths = lognormal_lengths(rng, count, 8, 2048)
    return {"tokens": Varying(rng.integers(VOCABULARY, size=lengths.sum()), lengths)}


def _genotypes(rng: Any, count: int) -> dict[str, Any]:
    lengths = lognormal_lengths(rng, count, 1, 4096)
    return {
        "genotypes": Varying(rng.integers(4, size=2 * lengths.sum(), dtype="i1"), lengths, (2,)),
        "positions": Varying(rng.integers(2**28, size=lengths.sum(), dtype="u8"), lengths),
    }


def _half(rng: Any, count: int) -> dict[str, Any]:
    bits = rng.bit_generator.random_raw((count, 512)).view(np.uint16)
    bits &= 0xBFFF  # below 2 in size, so never NaN
    return {"embedding": bits.view(np.float16)}


_RECIPES: dict[str, tuple[Callable[[Any, int], dict[str, Any]], int]] = {
    "protein": (_protein, 1_000_000),
    "tabular": (_tabular, 500_000),
    "tokens": (_tokens, 200_000),
    "genotypes": (_genotypes, 200_000),
    "half": (_half, 200_000),
}
NAMES = tuple(_RECIPES)


def make(name: str, *, scalars: bool = False) -> Workload:
    """A workload at the current scale. With `scalars`, tabular has 40 fields, as in TFRecord."""
    recipe, count = _RECIPES[name]
    columns = recipe(np.random.default_rng(NAMES.index(name)), scaled(count))
    if scalars and name == "tabular":
        split = {
            f"{group}_{number}": np.ascontiguousarray(values)
            for group in ("dense", "sparse")
            for number, values in enumerate(columns[group].T)
        }
        columns = split | {"label": columns["label"]}
    return Workload(name, columns)
