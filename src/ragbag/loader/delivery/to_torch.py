"""Batches of torch tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ragbag.batch.columns import Batch, map_arrays, map_column
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import is_tensor, load_torch, to_torch, torch_can_share
from ragbag.loader.delivery.base import Delivery


class ToTorch(Delivery):
    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        return [map_arrays(batch, to_torch) for batch in batches]


class ToTorchWhenTaken(ToTorch):
    """For batches that no map has made, so that those of one read are alike in all but length.

    Making a tensor needs the GIL in any thread. It takes half as long in the consumer's, which has
    just freed the tensors of the batch before.
    """

    def prepare(self, batches: list[Batch], first: int) -> list[Any]:
        return batches

    def hand_over(self, prepared: list[Any]) -> Iterator[Batch]:
        converters = [*map(_converter_for, prepared[0].values())] if prepared else []
        for batch in prepared:
            yield dict(zip(batch, map(operator.call, converters, batch.values()), strict=True))


def _converter_for(column: Any) -> Callable[[Any], Any]:
    if torch_can_share(column):
        from_numpy: Callable[[Any], Any] = load_torch().from_numpy
        return from_numpy
    return functools.partial(map_column, function=to_torch)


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
