"""`Dataset`: records by index, from any source."""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from ragbag.batch.columns import Batch, column_bytes
from ragbag.batch.record import Record, only_record, records_of
from ragbag.batch.tensors import to_numpy
from ragbag.dataset.filtering import filtered
from ragbag.dataset.mapped import Mapped
from ragbag.dataset.named import with_names
from ragbag.dataset.preview import html_table
from ragbag.dataset.split import split
from ragbag.dataset.views import Selected
from ragbag.dataset.windows import cut_windows
from ragbag.errors import SchemaError, UsageError, place
from ragbag.schema import Schema
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.merge import parse_fields, unknown_field
from ragbag.source import Request, Source, count_up_to

ITERATION_BYTES = 2**19
MAX_ITERATION_RECORDS = 1024
STREAM_BYTES = 16 * 2**20
MAX_STREAM_RECORDS = 2**18

_COLLATE = "ragbag.integrations.torch_collate"
_worker_reads = itertools.count()


def _restart_count() -> None:
    global _worker_reads
    _worker_reads = itertools.count()


os.register_at_fork(after_in_child=_restart_count)


class Dataset:
    """Records that can be read in any order. Get one from `rb.open`.

    `ds[3]` is a record; `ds[[3, 1, 4]]` and `ds[10:20]` are batches. `ds["label"]` is one field
    of every record, and `ds[["image", "label"]]` a view with those fields. It is also a map-style
    dataset for `torch.utils.data.DataLoader`.

    Args:
        source: what supplies the records. `rb.open` and the views make it for you.

    Examples:
        >>> _ = rb.write("a.arrow", {"n": [10, 11, 12], "word": ["a", "b", "c"]})
        >>> ds = rb.open("a.arrow")
        >>> ds[1]["word"]
        'b'
        >>> ds[[2, 0]]
        {'n': array([12, 10]), 'word': ['c', 'a']}
    """

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    def schema(self) -> Schema:
        """The fields by name, in order."""
        return dict(self.source.schema)

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata=` that was written, and what the format records, such as "class_names"."""
        return self.source.facts.metadata()

    @property
    def skipped(self) -> list[str]:
        """With `on_corrupt="skip"`, a message for each damaged place that was left out."""
        len(self.source)  # damage is found while files are counted
        return list(self.source.facts.skipped)

    def __len__(self) -> int:
        return len(self.source)

    @overload
    def __getitem__(self, key: list[str]) -> Dataset: ...
    @overload
    def __getitem__(self, key: Any) -> Any: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self[[key]][:][key]
        if isinstance(key, list) and key and isinstance(key[0], str):
            return self._with_names([(name, name) for name in key])
        if isinstance(key, tuple | bool | np.bool_):
            raise TypeError(
                f"a dataset has one axis, so {key!r} is no index. For several records give a list, "
                "as in ds[[1, 2]]; for a field of one, use ds[1]['name']."
            )
        if isinstance(key, list | slice | range) or np.ndim(key):
            chosen = self._choose(key)
            if isinstance(chosen, range):
                chosen = np.arange(chosen.start, chosen.stop, chosen.step)
            return self._read(chosen)
        index, count = operator.index(key), len(self.source)
        if not -count <= index < count:
            raise IndexError(f"record {index} is out of range for {count} records")
        _serve_torch()
        return only_record(self._read(np.array([index % count])))

    def __getitems__(self, indices: Sequence[int]) -> list[Record]:
        """What torch's DataLoader calls for each batch."""
        _serve_torch()
        return records_of(self[list(indices)], len(indices))

    def __iter__(self) -> Iterator[Record]:
        _serve_torch()
        for batch, count in self.batches(ITERATION_BYTES, MAX_ITERATION_RECORDS):
            yield from records_of(batch, count)

    def batches(
        self, target_bytes: int, max_records: int, *, encoded: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Every record in order, as batches of about `target_bytes` with their lengths.

        With `encoded`, images stay the bytes that are stored, for copying.
        """
        start, count = 0, 1
        while count := count_up_to(self.source, start + count) - start:
            batch = self._read(np.arange(start, start + count), encoded=encoded)
            size = sum(map(column_bytes, batch.values())) + 1
            yield batch, count
            start += count
            count = max(1, min(4 * count, max_records, target_bytes * count // size))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Arrow's stream protocol, for `pyarrow.table(ds)`, `polars.DataFrame(ds)` and the like."""
        from ragbag.dataset.arrow_stream import arrow_reader  # which imports pyarrow

        batches = self.batches(STREAM_BYTES, MAX_STREAM_RECORDS, encoded=True)
        reader = arrow_reader(self.source, (batch for batch, _ in batches))
        return reader.__arrow_c_stream__(requested_schema)

    def select(self, indices: slice | Sequence[int] | Array) -> Dataset:
        """A view of some records.

        Args:
            indices: the records to keep, in the order wanted: a list, array, range, slice or
                boolean mask.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": [10, 11, 12]})
            >>> rb.open("a.arrow").select([2, 0])["n"]
            array([12, 10])
        """
        return Dataset(Selected(self.source, self._choose(indices)))

    def split(self, sizes: Sequence[float], *, seed: int = 0) -> list[Dataset]:
        """Disjoint random parts, each of which keeps the records' order.

        Records that repeat, as in a mix, all go to one part.

        Args:
            sizes: a list with a fraction or a number of records for each part.
            seed: decides which records each part gets.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": np.arange(100)})
            >>> train, validation = rb.open("a.arrow").split([0.9, 0.1])
            >>> len(train), len(validation)
            (90, 10)
        """
        return [Dataset(part) for part in split(self.source, sizes, seed)]

    def rename(self, names: Mapping[str, str]) -> Dataset:
        """A view in which fields have other names.

        Args:
            names: the new name for each old one. Other fields keep theirs.

        Examples:
            >>> _ = rb.write("a.arrow", {"x": [1], "cls": [0]})
            >>> list(rb.open("a.arrow").rename({"cls": "label"}).schema)
            ['x', 'label']
        """
        if not isinstance(names, Mapping) or not all(map(_is_name, names.values())):
            raise UsageError(f'rename takes a dict such as {{"old": "new"}}, not {names!r}.')
        return self._with_names([(names.get(old, old), old) for old in {**self.schema, **names}])

    def _with_names(self, pairs: list[tuple[str, str]]) -> Dataset:
        schema, names = self.source.schema, {}
        for new, old in pairs:
            if not _is_name(old) or old not in schema:
                raise unknown_field(old, schema)
            if new in names:
                raise SchemaError(f"{place(field=new)}: two fields would have this name.")
            names[new] = old
        return Dataset(with_names(self.source, names))

    def filter(self, fn: Callable[..., Any], *, batched: bool = True) -> Dataset:
        """A view of the records that a function keeps, found now in one pass.

        Args:
            fn: takes a batch, and returns a boolean for each record. Only the fields that it uses
                are read.
            batched: with False, `fn` takes one record and returns one boolean.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": [1, 2, 3, 4]})
            >>> rb.open("a.arrow").filter(lambda batch: batch["n"] > 2)["n"]
            array([3, 4])
        """
        return Dataset(filtered(self.source, fn, batched=batched))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = True,
        random: bool = False,
        threads: bool = False,
    ) -> Dataset:
        """A view that passes each batch through a function.

        Args:
            fn: takes an unpadded NumPy batch, and returns a batch of as many records. A field that
                neither it nor anything after it uses is not read.
            batched: with False, `fn` takes one record and returns one.
            random: call `fn(batch, rng)`, with a NumPy generator that follows the Loader's seed.
            threads: `fn` may run in several threads at once. By default, no two of the functions
                that you give to ragbag run at the same time in one process.

        Examples:
            >>> _ = rb.write("a.arrow", {"n": [1, 2, 3]})
            >>> rb.open("a.arrow").map(lambda batch: {"square": batch["n"] ** 2})[:]
            {'square': array([1, 4, 9])}
        """
        return Dataset(Mapped(self.source, fn, batched=batched, random=random, threads=threads))

    def windows(
        self,
        fields: str | Sequence[str],
        length: int,
        *,
        stride: int | None = None,
        separator: Any = None,
        across: bool = True,
    ) -> Dataset:
        """A view whose records are windows of one length, cut along the fields' varying axis.

        Args:
            fields: a name, or several whose values are equally long in each record. The view has
                only these.
            length: the size of each window. A tail that is too short for one is left out.
            stride: the distance between the starts of two windows; `length` by default.
            separator: a number to insert after each record, or a dict with one for each field.
            across: whether records are joined end to end. With False, each window lies within
                one record.

        Examples:
            >>> _ = rb.write("a.arrow", [{"tokens": [1, 2]}, {"tokens": [3, 4, 5]}])
            >>> rb.open("a.arrow").windows("tokens", 3, separator=0)["tokens"].tolist()
            [[1, 2, 0], [3, 4, 5]]
        """
        narrow = self[list(parse_fields(fields) or ())].source
        return Dataset(cut_windows(narrow, length, stride, separator, across=across))

    def _choose(self, key: Any) -> Int64Array | range:
        """Check indices and make them count from the start, in memory that the caller lacks."""
        count = len(self.source)
        if isinstance(key, slice):
            return range(count)[key]
        if isinstance(key, range) and (not key or (0 <= key[0] < count and 0 <= key[-1] < count)):
            return key
        given = np.array(key) if type(key) is list else to_numpy(key)
        if given.dtype == bool and given.shape == (count,):
            return np.flatnonzero(given)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise IndexError(
                f"indices must be a list of integers or a mask of {count} booleans, "
                f"not {given.dtype} of shape {given.shape}"
            )
        indices = given.astype(np.int64, copy=type(key) is not list)
        if given.size and indices.view(np.uint64).max() >= count:  # true of negative ones too
            low, high = int(given.min()), int(given.max())
            if low < -count or high >= count:
                bad = high if high >= count else low
                raise IndexError(f"record {bad} is out of range for {count} records")
            indices %= count
        return indices

    def _read(self, indices: Int64Array, *, encoded: bool = False) -> Batch:
        request = Request(indices, (0, len(indices)), encoded=encoded)
        if self._is_random:
            request.seed, request.epoch = _seed_outside_loader()
        return self.source.read(request)[0]

    @functools.cached_property
    def _is_random(self) -> bool:
        return self.source.facts.is_random

    def __repr__(self) -> str:
        return f"<ragbag.Dataset of {len(self)} records: {self.source.schema}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return html_table(self.source)


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name)


def _serve_torch() -> None:
    """Register the collate function once the program has loaded torch, and never load it first."""
    if _COLLATE not in sys.modules and "torch.utils.data" in sys.modules:
        importlib.import_module(_COLLATE)


def _seed_outside_loader() -> tuple[int, int]:
    """In a torch worker, its seed and a count of reads; elsewhere, fresh entropy."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return (worker.seed, next(_worker_reads)) if worker else (secrets.randbits(63), 0)
