"""Several sources, interleaved in fixed proportions."""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.dataset.concatenated import Concatenated, rebuilt_alike
from ragbag.dataset.kernels.route import SHARE, choose_records, interleave
from ragbag.dataset.views import View
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Change, Facts, Placement, Source

FILES_IN_STRETCH = 2
"""For each part, on average. Longer stretches mix worse; shorter ones fetch more files twice."""
SAMPLES_FOR_EACH_PART = 64


class Interleaving:
    """`counts[k]` draws from part `k`, such that any stretch has them in proportion."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.size = list(counts), sum(counts)
        self._parts = np.flatnonzero(counts)
        self._before = np.zeros(len(self._parts), np.int64)
        self._halve([count for count in counts if count], 0, len(self._parts))

    def _halve(self, counts: list[int], low: int, high: int) -> None:
        if high - low > 1:
            middle = (low + high) // 2
            self._before[middle] = _fraction_up(sum(counts[low:middle]), sum(counts[low:high]))
            self._halve(counts, low, middle)
            self._halve(counts, middle, high)

    def draws_at(self, positions: Int64Array) -> tuple[Int64Array, Int64Array]:
        """The part at each position, and how many draws from that part came before."""
        positions = np.ascontiguousarray(positions, np.int64)
        parts, draws = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
        interleave(
            address_of(positions),
            len(positions),
            address_of(self._before),
            len(self._before),
            address_of(parts),
            address_of(draws),
        )
        return parts if len(self._parts) == len(self.counts) else self._parts[parts], draws


class Mixed(View):
    """`counts[k]` records from dataset `k`: whole passes over it, and then a sample of it.

    Its parts are the datasets that give any records. `joined` is those end to end.
    """

    def __init__(
        self,
        datasets: Sequence[Source],
        counts: Sequence[int],
        epoch: int = 0,
        joined: Concatenated | None = None,
    ) -> None:
        self.datasets, self.counts, self._epoch = list(datasets), list(counts), epoch
        self.used = [number for number, count in enumerate(counts) if count]
        """The number of each part among the datasets."""
        self.joined = joined or Concatenated([datasets[number] for number in self.used])
        super().__init__(self.joined)
        for number, part in zip(self.used, self.joined.parts, strict=True):
            self.datasets[number] = part
        self.interleaving = Interleaving([counts[number] for number in self.used])

    @cached_property
    def _shares(self) -> Any:
        rows, bounds = [], itertools.pairwise(self.joined.starts.tolist())
        for (start, stop), count in zip(bounds, self.interleaving.counts, strict=True):
            size = stop - start
            sampled = count % size
            stride, extra = divmod(size, max(sampled, 1))
            share = {
                "start": start,
                "size": size,
                "whole": count - sampled,
                "stride": stride,
                "stride_fraction": _fraction_up(extra, max(sampled, 1)),
                "density": _signed((sampled << 64) // size),
                "shift": self._epoch % size,
            }
            rows.append(tuple(share[name] for name in SHARE.names or ()))
        return np.array(rows, SHARE)

    def translate(self, indices: Int64Array) -> Int64Array:
        parts, draws = self.interleaving.draws_at(indices)
        shares = self._shares
        choose_records(address_of(parts), address_of(draws), len(draws), address_of(shares))
        return draws

    def __len__(self) -> int:
        return self.interleaving.size

    def rebuilt(self, change: Change) -> Source:
        if change.mixes:
            return change.mixes(self)
        if change.epoch:
            return self._in_epoch(change.epoch)
        # A dataset that gives no records changes too, as a saved state may have drawn from it.
        names, datasets = self.schema.keys(), self.datasets.copy()
        alike = {n: each for n, each in enumerate(datasets) if each.schema.keys() == names}
        for number, dataset in zip(alike, rebuilt_alike([*alike.values()], change), strict=True):
            datasets[number] = dataset
        if datasets == self.datasets:
            return self
        mix = copy.copy(self)  # which keeps the draws, whatever a subclass has made of them
        mix.inner = mix.joined = self.joined.with_parts([datasets[n] for n in self.used])
        mix.datasets = datasets
        vars(mix).pop("_placement", None)
        return mix

    def _in_epoch(self, epoch: int) -> Mixed:
        """The mix as that epoch of a Loader reads it. Itself, if that has the same records."""
        pairs = list(zip(map(len, self.joined.parts), self.interleaving.counts, strict=True))
        # A part that is itself a mix moves on once all of its records have come.
        joined = self.parts_in([epoch // -(-size // count) for size, count in pairs])
        has_moved = any(count % size and epoch % size for size, count in pairs)
        if joined is self.joined and not has_moved:
            return self
        return Mixed(self.datasets, self.counts, epoch, joined)

    def parts_in(self, epochs: Sequence[int]) -> Concatenated:
        """The parts end to end, each as it is in an epoch of its own."""
        return self.joined.with_parts(list(map(source_in_epoch, self.joined.parts, epochs)))

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(
            fingerprint=self._fingerprint,
            placement=lambda: self._placement,
            is_sample=inner.is_sample or self._leaves_records_out,
        )

    @cached_property
    def _leaves_records_out(self) -> bool:
        return bool((np.diff(self.joined.starts) > self.interleaving.counts).any())

    def _fingerprint(self) -> str:
        parts = self.inner.facts.fingerprint()
        return hashlib.sha256(f"{parts} {self.interleaving.counts}".encode()).hexdigest()

    @cached_property
    def _placement(self) -> Placement | None:
        """A stretch of the mix reads a few files of each part, and stands for one file here."""
        whole = self.inner.facts.placement()
        if whole is None:
            return None
        is_local = whole.room is None or whole.sizes.sum() <= whole.room
        total = one_of_each = 0
        for part, count in zip(self.joined.parts, self.interleaving.counts, strict=True):
            own = part.facts.placement()
            if own and (is_local or own.room is not None):
                total += int(own.sizes.sum()) * max(count, len(part)) // len(part)
                one_of_each += int(own.sizes.mean())
        if is_local:
            return Placement(np.array([0, len(self)]), np.array([total]), None)
        stretches = min(len(self), -(-total // (FILES_IN_STRETCH * one_of_each)))
        starts = np.array([len(self) * number // stretches for number in range(stretches + 1)])
        sizes = np.full(stretches, total // stretches + one_of_each)
        return Placement(starts, sizes, whole.room, SAMPLES_FOR_EACH_PART * len(self.used))


def source_in_epoch(source: Source, epoch: int) -> Source:
    """A source as that epoch of a Loader reads it, with each mix gone on to other records."""
    return source.rebuilt(Change(epoch=epoch))


def whole_mix(source: Source) -> Mixed | None:
    """The mix that a source is, under any views that keep its records in their places."""
    found: list[Mixed] = []

    def note(mix: Mixed) -> Mixed:
        found.append(mix)
        return mix

    source.rebuilt(Change(mixes=note))
    return found[0] if len(found) == 1 and len(found[0]) == len(source) else None


def _fraction_up(above: int, below: int) -> int:
    """`above / below`, which is under 1, rounded up to the kernels' form."""
    return _signed(-(-(above << 64) // below))


def _signed(unsigned: int) -> int:
    return unsigned - (unsigned >> 63 << 64)
