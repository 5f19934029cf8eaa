"""Reading a dataset with Ray tasks."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray
from ray.data.block import BlockMetadata

from ragbag.dataset.dataset import Dataset
from ragbag.dataset.open import open as open_dataset
from ragbag.ray.blocks import to_block
from ragbag.schema.merge import FieldsArgument
from ragbag.source import Placement

BLOCK_BYTES = 64 * 2**20
MAX_BLOCK_RECORDS = 2**20


class Datasource(ray.data.Datasource):
    """A source for `ray.data.read_datasource`, for when you need that function's own options.

    Args:
        dataset: any ragbag dataset or view.

    Examples:
        >>> import ray
        >>> _ = rb.write("a.arrow", {"n": [1, 2, 3]})
        >>> source = rb.ray.Datasource(rb.open("a.arrow"))
        >>> ray.data.read_datasource(source, override_num_blocks=1).take_all()
        [{'n': 1}, {'n': 2}, {'n': 3}]
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._placement = len(dataset), dataset.source.facts.placement()
        self._pickled = ray.put(ray.cloudpickle.dumps(dataset))  # type: ignore[no-untyped-call]

    def get_name(self) -> str:
        return "Ragbag"

    def estimate_inmemory_data_size(self) -> int | None:
        return int(self._placement.sizes.sum()) if self._placement else None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        size = self.estimate_inmemory_data_size()
        return [
            ray.data.ReadTask(
                functools.partial(_read, self._pickled, start, stop),
                BlockMetadata(
                    num_rows=stop - start,
                    size_bytes=size and size * (stop - start) // self._count,
                    input_files=None,
                    exec_stats=None,
                ),
                per_task_row_limit=per_task_row_limit,
            )
            for start, stop in itertools.pairwise(
                _bounds(self._count, parallelism, self._placement)
            )
        ]


def _bounds(count: int, tasks: int, placement: Placement | None) -> list[int]:
    bounds = [count * task // tasks for task in range(tasks + 1)]
    if placement and placement.room is not None:  # two machines should not both fetch a file
        bounds = placement.starts[np.searchsorted(placement.starts, bounds)].tolist()
    return sorted(set(bounds))


def _read(pickled: Any, start: int, stop: int) -> Iterator[Any]:
    dataset = _opened(ray.get(pickled))
    part, schema = dataset.select(range(start, stop)), dataset.schema
    for batch, _ in part.batches(BLOCK_BYTES, MAX_BLOCK_RECORDS):
        yield to_block(batch, schema)


@functools.lru_cache(maxsize=1)
def _opened(pickled: bytes) -> Dataset:
    """A worker opens the files once for all its tasks."""
    dataset: Dataset = pickle.loads(pickled)
    return dataset


def read(path: Any, fields: FieldsArgument = None, **options: Any) -> Any:
    """Open data as a `ray.data.Dataset`.

    Args:
        path: a ragbag dataset or view, or a path that `rb.open` takes.
        fields: with a path, the fields to read, as for `rb.open`.
        options: with a path, the other arguments of `rb.open`.

    Examples:
        >>> _ = rb.write("a.arrow", {"n": [1, 2, 3]})
        >>> rb.ray.read("a.arrow").count()
        3
    """
    dataset = path if isinstance(path, Dataset) else open_dataset(path, fields, **options)
    return ray.data.read_datasource(Datasource(dataset))
