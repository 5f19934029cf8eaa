"""Delivering varying fields as dense arrays, always with their lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import to_numpy
from ragbag.errors import BadValueError, SchemaError, UsageError, place
from ragbag.schema.merge import unknown_field


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad a field's varying axes: to the batch's longest, or to `length`.

    The size is then rounded up to a `multiple`. A record longer than `length` is an error, unless
    `truncate` asks for it to be cut.
    """

    fill: Any = 0
    multiple: int = 1
    length: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        if self.multiple < 1 or (self.length is not None and self.length < 0):
            raise UsageError(f"{self}: multiple must be at least 1, and length not negative.")
        if self.truncate and self.length is None:
            raise UsageError(f"{self}: truncate=True needs a length to cut at.")

    def round_up(self, size: int) -> int:
        return -(-size // self.multiple) * self.multiple


_USUAL = Pad()

PadArgument: TypeAlias = bool | Pad | Mapping[str, Pad | bool]


def pad_batch(batch: Batch, pad: PadArgument) -> Batch:
    """Replace the chosen Ragged columns by an array and a `_length` or `_shape` column."""
    if isinstance(pad, Mapping):
        rules = dict(pad)
        for name in rules.keys() - batch.keys():
            raise unknown_field(name, batch)
    else:
        rules = {name: pad for name, column in batch.items() if isinstance(column, Ragged)}
    padded = {}
    for name, column in batch.items():
        rule = rules.get(name, False)
        if rule is False:
            padded[name] = column
            continue
        if not isinstance(column, Ragged) or not isinstance(rule, Pad | bool):
            raise SchemaError(
                f"{place(field=name)}: pad= takes an rb.Pad for a Tensor with a varying axis. "
                "To pad a field whose values all have one shape, declare it with None in fields=."
            )
        several = column.record_shape.count(None) > 1
        sizes_name = f"{name}_shape" if several else f"{name}_length"
        if sizes_name in batch:
            raise SchemaError(
                f"{place(field=name)}: padding adds {sizes_name!r}, which is already a field. "
                "Leave that field out with fields=, or rename it with ds.map()."
            )
        padded[name], shapes = _pad_column(name, column, _USUAL if rule is True else rule)
        axis = column.record_shape.index(None)
        padded[sizes_name] = shapes if several else np.ascontiguousarray(shapes[:, axis])
    return padded


def _pad_column(name: str, column: Ragged, rule: Pad) -> tuple[Any, Any]:
    if type(column.values) is not np.ndarray:
        column = column.apply(to_numpy)
    shapes, smallest = column.measure()
    box = list(smallest)
    for axis, size in enumerate(column.record_shape):
        if size is not None:
            continue
        if rule.length is not None and box[axis] > rule.round_up(rule.length) and not rule.truncate:
            raise BadValueError(
                f"{place(field=name)}: a record has length {box[axis]}, over Pad(length="
                f"{rule.length}). Raise the length, or ask for a cut with truncate=True.",
                int(shapes[:, axis].argmax()),
            )
        box[axis] = rule.round_up(box[axis] if rule.length is None else rule.length)
    try:
        dense = column.pad_into(tuple(box), shapes, rule.fill)
    except BadValueError as error:
        raise SchemaError(f"{place(field=name)}: as the fill, {error}") from None
    return dense, np.minimum(shapes, box) if rule.truncate else shapes
