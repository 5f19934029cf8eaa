"""Several sources, interleaved in fixed proportions."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ragbag.dataset.concatenated import Concatenated
from ragbag.dataset.kernels.route import SHARE, interleave
from ragbag.dataset.views import View
from ragbag.kernels.memory import address_of
from ragbag.schema.dtypes import Int64Array
from ragbag.source import Facts, Placement, Source

FILES_IN_STRETCH = 2
"""For each part, on average. Longer stretches mix worse; shorter ones fetch more files twice."""
SAMPLES_FOR_EACH_PART = 64


class Mixed(View):
    """`counts[k]` records from part `k`, in its own order, starting again when it runs out."""

    def __init__(self, parts: Sequence[Source], counts: Sequence[int]) -> None:
        self._joined = Concatenated(parts)
        super().__init__(self._joined)
        self._counts, self._count = list(counts), sum(counts)
        rows = []
        for start, part, count in zip(self._joined.starts, parts, counts, strict=False):
            rest = count % len(part)
            stride, extra = divmod(len(part), max(rest, 1))
            rows.append((0, start, len(part), count - rest, stride, _fraction(extra, max(rest, 1))))
        self._shares = np.array(rows, SHARE)
        self._halve(0, len(parts))

    def _halve(self, low: int, high: int) -> None:
        if high - low > 1:
            middle, counts = (low + high) // 2, self._counts
            self._shares["before"][middle] = _fraction(
                sum(counts[low:middle]), sum(counts[low:high])
            )
            self._halve(low, middle)
            self._halve(middle, high)

    def translate(self, indices: Int64Array) -> Int64Array:
        indices, found = np.ascontiguousarray(indices, np.int64), np.empty(len(indices), np.int64)
        shares = address_of(self._shares)
        interleave(address_of(indices), len(found), shares, len(self._counts), address_of(found))
        return found

    def __len__(self) -> int:
        return self._count

    @property
    def facts(self) -> Facts:
        inner = self.inner.facts
        return inner.replace(fingerprint=self._fingerprint, placement=lambda: self._placement)

    def narrowed(self, names: Sequence[str]) -> Source:
        parts = [part.narrowed(names) for part in self._joined.parts]
        is_narrow = all(len(part.schema) == len(names) for part in parts)
        return Mixed(parts, self._counts) if is_narrow else self

    def _fingerprint(self) -> str:
        parts = self.inner.facts.fingerprint()
        return hashlib.sha256(f"{parts} {self._counts}".encode()).hexdigest()

    @cached_property
    def _placement(self) -> Placement | None:
        """A stretch of the mix reads a few files of each part, and stands for one file here."""
        whole = self.inner.facts.placement()
        if whole is None:
            return None
        is_local = whole.room is None or whole.sizes.sum() <= whole.room
        total = one_of_each = 0
        for part, count in zip(self._joined.parts, self._counts, strict=True):
            own = part.facts.placement()
            if own and (is_local or own.room is not None):
                total += int(own.sizes.sum()) * max(count, len(part)) // len(part)
                one_of_each += int(own.sizes.mean())
        if is_local:
            return Placement(np.array([0, len(self)]), np.array([total]), None)
        stretches = min(len(self), -(-total // (FILES_IN_STRETCH * one_of_each)))
        starts = np.array([len(self) * number // stretches for number in range(stretches + 1)])
        sizes = np.full(stretches, total // stretches + one_of_each)
        return Placement(starts, sizes, whole.room, SAMPLES_FOR_EACH_PART * len(self._counts))


def _fraction(above: int, below: int) -> int:
    """`above / below`, which is under 1, rounded up to the kernels' form."""
    unsigned = -(-(above << 64) // below)
    return unsigned - (unsigned >> 63 << 64)
