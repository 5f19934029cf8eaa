"""The pass over a source that `ds.filter` makes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ragbag.batch.columns import column_bytes
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.dataset.calls import Calls
from ragbag.dataset.remade import for_every_epoch
from ragbag.dataset.views import Selected
from ragbag.errors import SchemaError
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array
from ragbag.source import Request, Source

BATCH_BYTES = 2 * 2**20
MAX_BATCH_RECORDS = 2**16
GROWTH = 4
TWICE_TRIED_RECORDS = 256


def filtered(source: Source, function: Callable[..., Any], *, batched: bool) -> Source:
    keep = functools.partial(_kept, function=function, batched=batched)
    return for_every_epoch(keep(source), source, keep)


def _kept(source: Source, function: Callable[..., Any], *, batched: bool) -> Selected:
    """The records that the function keeps. The seed is fixed, so all ranks keep the same ones."""
    calls, total = Calls(source, function, batched=batched), len(source)

    def mask_of(request: Request) -> tuple[Array, int]:
        """The mask, and the bytes that were read for it."""
        ((batch, result),) = calls.results(request)
        if not batched and isinstance(result, list):
            result = list(map(bool, result))
        size = sum(column_bytes(each.column) for each in batch.values() if each.is_read)
        return _checked_mask(result, len(request.indices)), size

    is_fetched = (placement := source.facts.placement()) and placement.room is not None
    keep, start, count = np.empty(total, bool), 0, 2
    with Progress("filtering", total, "records") as progress:
        while count := min(count, total - start):
            stop = start + count
            request = Request(np.arange(start, stop), (0, count), positions=(start,))
            keep[start:stop], size = mask_of(request)
            is_tried_twice = source.facts.is_random and start < TWICE_TRIED_RECORDS
            if is_tried_twice and (mask_of(request.replace(seed=1))[0] != keep[start:stop]).any():
                raise SchemaError(
                    "a filter chooses records once, but what it looks at is drawn anew in every "
                    "epoch. Filter before the random map or crop, or write its results first."
                )
            progress.advance(count)
            fitting = max(1, BATCH_BYTES * count // (size + 1))
            start, count = stop, min(GROWTH * count, MAX_BATCH_RECORDS, fitting)
            if is_fetched and calls.used:  # the next file or row group is got meanwhile
                calls.reader.latest.expect(np.array([min(total - 1, start + GROWTH * count)]))
    return Selected(source, np.flatnonzero(keep))


def _checked_mask(result: Any, count: int) -> Array:
    is_array = is_tensor(result) or (hasattr(result, "__array__") and not np.ma.is_masked(result))
    is_plain = isinstance(result, list | tuple) and not any(map(np.ndim, result[:1]))
    mask = to_numpy(result) if is_array else np.array(result) if is_plain else None
    if mask is None or mask.dtype != bool or mask.shape != (count,):
        found = type(result).__name__ if mask is None else f"{mask.dtype} of shape {mask.shape}"
        raise SchemaError(
            f"a filter function must give True or False for each of the {count} records that it "
            f"was given, not {found}. If it takes one record, pass batched=False."
        )
    return mask
