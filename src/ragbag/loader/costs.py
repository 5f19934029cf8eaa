"""What each record costs in a budget or a packed row, kept for as long as it stays true."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from ragbag.dataset.mixed import whole_mix
from ragbag.errors import SchemaError
from ragbag.loader.cursor import PACK, Batching
from ragbag.loader.grouping import padded_lengths
from ragbag.loader.lengths import read_lengths
from ragbag.schema.dtypes import Array
from ragbag.source import Change, Source, where


class Costs(NamedTuple):
    lengths: Array
    """Every record's length as it is padded. None is over the limit."""
    digest: str


class CostCache:
    """Each entry is kept with the source that it is true of, as a mix may change every epoch."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._lengths: dict[tuple[str, int], tuple[Source, Array]] = {}
        self._costs: dict[tuple[Batching, int], tuple[Source, Costs]] = {}

    def costs(self, source: Source, batching: Batching, version: int) -> Costs:
        """`version` is that of the state in which the epoch began."""
        key = batching._replace(ranks=1, partitions=1), version
        if key not in self._costs or self._costs[key][0] is not source:
            lengths = self._lengths_of(source, batching.field, version)
            padded = padded_lengths(lengths, batching)
            _refuse_too_long(source, batching, lengths, padded)
            self._costs[key] = source, Costs(padded, hashlib.sha256(padded.data).hexdigest()[:16])
        return self._costs[key][1]

    def _lengths_of(self, source: Source, name: str, version: int) -> Array:
        mix = whole_mix(source) if version > 1 else None
        if mix is None or len(mix.joined) > len(mix):
            return self._read(source, source, name, version)
        # Measuring the mix's datasets is no more work, and serves every epoch.
        unmixed = source.rebuilt(Change(mixes=lambda mix: mix.joined))
        return self._read(mix.joined, unmixed, name, version)[mix.translate(np.arange(len(mix)))]

    def _read(self, owner: Source, source: Source, name: str, version: int) -> Array:
        key = name, version
        if key not in self._lengths or self._lengths[key][0] is not owner:
            self._lengths[key] = owner, read_lengths(source, name, version, self._workers)
        return self._lengths[key][1]


def _refuse_too_long(source: Source, batching: Batching, lengths: Array, costs: Array) -> None:
    if costs.max(initial=0) <= batching.tokens:
        return
    index, over = int(costs.argmax()), np.count_nonzero(costs > batching.tokens)
    drawn = " in some draws" if source.facts.has_map and source.facts.is_random else ""
    padded = f", padded to {costs[index]}," if costs[index] != lengths[index] else ""
    limit = "a row's length" if batching.kind == PACK else "the budget"
    raise SchemaError(
        f"{where(source, index, batching.field)}: its length of {lengths[index]}{drawn}{padded} is "
        f"over {limit} of {batching.tokens} ({over} of {len(costs)} records are). Raise that "
        "limit, cut long records with ds.map(), or leave them out with ds.select()."
    )
