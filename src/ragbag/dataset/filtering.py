"""The pass over a source that `ds.filter` makes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ragbag.batch.columns import column_bytes
from ragbag.batch.tensors import is_tensor, to_numpy
from ragbag.cpus import usable_cpus
from ragbag.dataset.calls import Calls
from ragbag.dataset.remade import for_every_epoch
from ragbag.dataset.views import Selected
from ragbag.errors import SchemaError, UsageError
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.schema.media import Media
from ragbag.source import Request, Source
from ragbag.turns import on_behalf

BATCH_BYTES = 2 * 2**20
MAX_BATCH_RECORDS = 2**16
GROWTH = 4
TWICE_TRIED_RECORDS = 256


def filtered(source: Source, function: Callable[..., Any], *, batched: bool) -> Source:
    keep = functools.partial(_kept, function=function, batched=batched)
    kept = keep(source)
    if not (source.facts.is_sample and len(kept)):
        return Selected(source, kept)
    tried = Selected(source, range(min(len(source), kept[0] + TWICE_TRIED_RECORDS)))
    again = functools.partial(_filtered_again, keep, tried, kept[kept < len(tried)])
    again(Selected(source, range(0)))  # to refuse such a function now, and not in the next epoch
    return for_every_epoch(Selected(source, kept), source, again)


def _filtered_again(
    keep: Callable[[Source], Int64Array], tried: Source, kept: Int64Array, later: Source
) -> Source:
    """A later epoch of a mix, filtered by a function that must still keep what it kept before."""
    if not np.array_equal(keep(tried), kept):
        raise UsageError(
            "this mix goes on to other records in each epoch, so its filter must run again, but "
            "the function now keeps other records than it did. Filter the datasets first and "
            "then mix them or, to keep this sample, filter mixed.select(slice(None))."
        )
    return Selected(later, keep(later))


def _kept(source: Source, function: Callable[..., Any], *, batched: bool) -> Int64Array:
    """The indices that the function keeps. The seed is fixed, so all ranks keep the same ones.

    The function gets the batches in their order, as it may remember what it has seen.
    """
    calls, total, threads = Calls(source, function, batched=batched), len(source), usable_cpus()
    is_fetched = (placement := source.facts.placement()) and placement.room is not None
    keep, start, count = np.empty(total, bool), 0, 2
    pending: collections.deque[tuple[Request, Callable[[], Any]]] = collections.deque()
    with Progress("filtering", total, "records") as progress, ThreadPoolExecutor(threads) as pool:
        while start < total or pending:
            # Only decoding gains from threads. Any other reading would wait for the function's GIL.
            decodes = any(isinstance(source.schema.get(name), Media) for name in calls.used)
            while start < total and len(pending) <= threads * decodes:
                indices = np.arange(start, min(total, start + count))
                request = Request.for_batch(indices).replace(positions=(start,))
                read = functools.partial(calls.read, request)
                pending.append((request, pool.submit(on_behalf(read)).result if decodes else read))
                start += len(indices)
            request, batches = pending.popleft()
            first, (mask, size) = request.positions[0], _mask_of(calls, request, batches())
            keep[first : first + len(mask)] = mask
            if first < TWICE_TRIED_RECORDS and source.facts.is_random:
                _refuse_chance(calls, request, mask)
            progress.advance(len(mask))
            fitting = max(1, BATCH_BYTES * len(mask) // (size + 1))
            count = min(GROWTH * len(mask), MAX_BATCH_RECORDS, fitting)
            if is_fetched and calls.used:  # the next file or row group is got meanwhile
                calls.reader.latest.expect(np.array([min(total - 1, start + GROWTH * count)]))
    return np.flatnonzero(keep)


def _mask_of(calls: Calls, request: Request, batches: Any) -> tuple[Array, int]:
    """The mask, and the bytes that were read for it."""
    ((batch, result),) = calls.results_for(request, batches)
    if not calls.is_batched and isinstance(result, list):
        result = list(map(bool, result))
    size = sum(column_bytes(each.column) for each in batch.values() if each.is_read)
    return _checked_mask(result, len(request.indices)), size


def _refuse_chance(calls: Calls, request: Request, mask: Array) -> None:
    again = request.replace(seed=1)
    if (_mask_of(calls, again, calls.read(again))[0] != mask).any():
        raise SchemaError(
            "a filter chooses records once, but what it looks at is drawn anew in every epoch. "
            "Filter before the random map or crop, or write its results first."
        )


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
