"""Batches of torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ragbag.batch.columns import Batch, map_arrays
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import is_tensor, to_torch
from ragbag.loader.delivery.base import Delivery


class ToTorch(Delivery):
    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        return [map_arrays(batch, to_torch) for batch in batches]


class ToOtherDevice(ToTorch):
    """A plain copy by the consumer, as not every backend can be used from several threads."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        for batch in prepared:
            yield map_tensors(batch, lambda tensor: tensor.to(self._device))


def map_tensors(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    """The batch with each tensor, inside Ragged and Nested too, passed to `function`."""
    mapped = batch.copy()
    for name, column in batch.items():
        if isinstance(column, Ragged | Nested):
            mapped[name] = column.apply(function)
        elif is_tensor(column):
            mapped[name] = function(column)
    return mapped
