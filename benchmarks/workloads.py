"""The five workloads, made up from a seed. Peers' interpreters import this, so ragbag is lazy."""

from __future__ import annotations

import dataclasses
import math
import sysconfig
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import scaled

BATCH = 256
WRITE_BATCH = 8192
VOCABULARY = 50_000
FLOAT_FEATURES, INT_FEATURES = 13, 26


def source_text(rng: np.random.Generator) -> Callable[[int], str]:
    """Gives texts of about so many letters, from the source of Python's standard library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*/*.py"))
    letters = "".join(file.read_text(errors="ignore") for file in sources)

    def text(size: int) -> str:
        start = rng.integers(len(letters) - 2 * size)
        return letters[start : start + rng.integers(size // 5, 9 * size // 5)]

    return text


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

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            start, stop, _ = key.indices(len(self))
            values = self.values[self.offsets[start] : self.offsets[stop]]
            return Varying(values, self.lengths[key], self.fixed)
        return self.values[self.offsets[key] : self.offsets[key + 1]].reshape(*self.fixed, -1)

    def ragged(self) -> Any:
        from ragbag import Ragged

        return Ragged(self.values, self.offsets, record_shape=self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Workload:
    """Columns, each an array, a Varying or a list of str. `workload[i]` is a record."""

    name: str
    columns: dict[str, Any]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}

    @cached_property
    def nbytes(self) -> int:
        columns = self.columns.values()
        return sum(sum(map(len, c)) if isinstance(c, list) else c.nbytes for c in columns)

    @property
    def record_bytes(self) -> float:
        return self.nbytes / len(self)

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Varying) for column in self.columns.values())

    @property
    def fields(self) -> dict[str, Any]:
        from ragbag import Tensor, Text

        return {
            name: Text() if isinstance(column, list) else Tensor(column.dtype, column.shape[1:])
            for name, column in self.columns.items()
        }

    def part(self, start: int, stop: int) -> Workload:
        return Workload(self.name, {name: c[start:stop] for name, c in self.columns.items()})

    def parts(self, size: int) -> Iterator[Workload]:
        return (self.part(start, start + size) for start in range(0, len(self), size))

    def records(self, count: int | None = None) -> Iterator[dict[str, Any]]:
        return (self[row] for row in range(min(len(self), count or len(self))))

    def batches(self, size: int = WRITE_BATCH) -> Iterator[dict[str, Any]]:
        """Every record, as the batches that `Writer.extend` takes."""
        for part in self.parts(size):
            columns = part.columns.items()
            yield {name: c.ragged() if isinstance(c, Varying) else c for name, c in columns}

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
