"""`Nested`: a batch of lists of arrays, with no Python object for each array."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import as_tensor


class Nested:
    """The batch of a `List(Tensor)` field, such as steps that differ in length.

    Args:
        items: every record's items in order, as an array, a Ragged or another Nested.
        offsets: record `i` is the list of `items[offsets[i]:offsets[i + 1]]`.

    Examples:
        >>> nested = rb.Nested(rb.Ragged([1, 2, 3, 4], [0, 1, 3, 4]), [0, 2, 3])
        >>> nested[0]
        [array([1]), array([2, 3])]
    """

    __slots__ = ("items", "offsets")

    def __init__(self, items: Any, offsets: Any) -> None:
        self.items = items
        self.offsets: Any = np.array(offsets) if isinstance(offsets, list | tuple) else offsets

    @property
    def lengths(self) -> Any:
        """The number of items in each record."""
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[list[Any]]:
        items = list(self.items)
        return (items[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return Nested(self.items[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        row = range(len(self))[operator.index(key)]
        return list(self.items[int(self.offsets[row]) : int(self.offsets[row + 1])])

    def apply(self, function: Callable[[Any], Any]) -> Nested:
        """A Nested with the same records in another array library, or on another device.

        Args:
            function: converts one array. It is called for the offsets too.

        Examples:
            >>> import torch
            >>> rb.Nested(np.arange(3), [0, 2, 3]).apply(torch.from_numpy).items
            tensor([0, 1, 2])
        """
        items = self.items
        moved = items.apply(function) if isinstance(items, Ragged | Nested) else function(items)
        return Nested(moved, function(self.offsets))

    def to(self, *target: Any, **options: Any) -> Nested:
        """As torch tensors, moved like `torch.Tensor.to`. A dtype applies to the values alone.

        Args:
            target: a device, a dtype or both.
            options: those of `torch.Tensor.to`, such as `non_blocking`.

        Examples:
            >>> rb.Nested(np.arange(3), [0, 2, 3]).to("cpu").items
            tensor([0, 1, 2])
        """
        items = self.items if isinstance(self.items, Ragged | Nested) else as_tensor(self.items)
        items = items.to(*target, **options)
        device = (items.offsets if isinstance(items, Ragged | Nested) else items).device
        non_blocking = options.get("non_blocking", False)
        return Nested(items, as_tensor(self.offsets).to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Nested:
        """As torch tensors in pinned memory. torch's DataLoader calls this for `pin_memory=True`.

        Examples:
            >>> import torch
            >>> nested = rb.Nested(np.arange(3), [0, 2, 3])
            >>> if torch.cuda.is_available():
            ...     nested = nested.pin_memory().to("cuda", non_blocking=True)
        """
        return self.apply(lambda part: as_tensor(part).pin_memory())

    def __repr__(self) -> str:
        return f"Nested({len(self)} records, {len(self.items)} items)"
