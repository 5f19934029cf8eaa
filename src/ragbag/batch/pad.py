"""Delivering varying fields as dense arrays, always with their lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch.columns import Batch, split_column
from ragbag.batch.padding import Measured
from ragbag.batch.ragged import Ragged, measure_columns
from ragbag.errors import BadValueError, MisfitError, SchemaError, UsageError, place
from ragbag.schema.dtypes import NOT_NUMBERS, Array
from ragbag.schema.merge import unknown_field


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad a field's varying axes: to the batch's longest, or to `length`.

    Args:
        fill: the number to pad with.
        multiple: the size is rounded up to a multiple of this.
        length: one size for every batch. A longer record is an error.
        truncate: cut a longer record instead, keeping its start.
        side: where the fill goes. "left" puts it before the values, as generating text needs.

    Examples:
        >>> _ = rb.write("a.arrow", [{"x": [1, 2, 3]}, {"x": [4]}])
        >>> (batch,) = rb.Loader(rb.open("a.arrow"), 2, pad=rb.Pad(-1, multiple=4))
        >>> batch["x"].tolist(), batch["x_length"].tolist()
        ([[1, 2, 3, -1], [4, -1, -1, -1]], [3, 1])
    """

    fill: Any = 0
    multiple: int = 1
    length: int | None = None
    truncate: bool = False
    side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        whole_number("a Pad's multiple", self.multiple, 1)
        if self.length is not None:
            whole_number("a Pad's length", self.length, 0)
        check_fill(self.fill)
        if self.side not in ("right", "left"):
            raise UsageError(f'a Pad\'s side must be "right" or "left", not {self.side!r}.')
        if self.truncate and self.length is None:
            raise UsageError(f"{self}: truncate=True needs a length to cut at.")

    def round_up(self, size: int) -> int:
        """The smallest multiple of `multiple` that is at least `size`."""
        return -(-size // self.multiple) * self.multiple


def check_fill(fill: Any, name: str = "fill") -> None:
    if np.ndim(fill) or (type(fill) is not int and np.asarray(fill).dtype.kind in NOT_NUMBERS):
        raise UsageError(f"{name} must be one number, not {fill!r}.")


_USUAL = Pad()

PadArgument: TypeAlias = bool | Pad | Mapping[str, Pad | bool]


def pad_batches(batches: list[Batch], pad: PadArgument) -> list[Batch]:
    """Replace the chosen Ragged columns by an array and a `_length` or `_shape` column."""
    if pad is False:
        return batches
    if len(batches) > 1 and len({*map(_form_of, batches)}) > 1:
        return [pad_batches([batch], pad)[0] for batch in batches]
    return pad_columns({name: [batch[name] for batch in batches] for name in batches[0]}, pad)


def is_chosen(name: str, pad: PadArgument) -> bool:
    """Whether a field is to be padded, if it varies."""
    return _asked_for(name, pad) is not False


def rule_for(name: str, pad: PadArgument) -> Pad:
    rule = _asked_for(name, pad)
    return rule if isinstance(rule, Pad) else _USUAL


def _asked_for(name: str, pad: PadArgument) -> Pad | bool:
    return pad if isinstance(pad, bool | Pad) else pad.get(name, False)


def pad_columns(fields: dict[str, list[Any] | Measured], pad: PadArgument) -> list[Batch]:
    """Padded batches, from each field's column in every batch, or from where its values lie."""
    named = {} if isinstance(pad, bool | Pad) else pad
    for name, rule in named.items():
        if name not in fields:
            raise unknown_field(name, fields)
        if not isinstance(rule, Pad | bool):
            raise SchemaError(
                f"{place(field=name)}: pad= takes an rb.Pad, such as rb.Pad(fill=0), not {rule!r}."
            )
    padded: dict[str, list[Any]] = {}
    for name, columns in fields.items():
        if isinstance(columns, list):
            if not (isinstance(columns[0], Ragged) and is_chosen(name, pad)):
                if named.get(name):
                    raise SchemaError(
                        f"{place(field=name)}: only a Tensor with a varying axis can be padded. "
                        "Declare it with None in fields= or, in a map, return a list of arrays."
                    )
                padded[name] = columns
                continue
            columns = measure_columns(columns)
        sizes_name = f"{name}_shape" if len(columns.field.varying_axes) > 1 else f"{name}_length"
        if sizes_name in fields:
            raise SchemaError(
                f"{place(field=name)}: padding adds {sizes_name!r}, which is already a field. "
                "Leave that field out with fields=, or rename it with ds.rename()."
            )
        padded[name], padded[sizes_name] = _pad_measured(name, columns, rule_for(name, pad))
    return [dict(zip(padded, row, strict=True)) for row in zip(*padded.values(), strict=True)]


def fill_boxes(
    name: str, measured: Measured, boxes: list[list[int]], fill: Any, *, is_left: bool = False
) -> list[Array]:
    try:
        return measured.padded(boxes, fill, is_left=is_left)
    except BadValueError as error:
        raise SchemaError(f"{place(field=name)}: as the fill, {error}") from None


def _form_of(batch: Batch) -> tuple[Any, ...]:
    """Only a map function can make this differ between batches."""
    return *batch, *[
        isinstance(column, Ragged) and (column.values.dtype, column.record_shape)
        for column in batch.values()
    ]


def _pad_measured(name: str, measured: Measured, rule: Pad) -> tuple[list[Array], list[Array]]:
    shapes, boxes, varying = measured.shapes, measured.boxes, measured.field.varying_axes
    for axis in varying:
        if rule.length is None:
            if rule.multiple > 1:
                boxes[:, axis] += -boxes[:, axis] % rule.multiple
            continue
        width, longest = rule.round_up(rule.length), boxes[:, axis].max()
        if longest > width and not rule.truncate:
            raise MisfitError(
                f"{place(field=name)}: a record has length {longest}, over Pad(length="
                f"{rule.length}). Raise the length, or ask for a cut with truncate=True.",
                int(shapes[:, axis].argmax()),
            )
        boxes[:, axis] = width
    dense = fill_boxes(name, measured, boxes.tolist(), rule.fill, is_left=rule.side == "left")
    if rule.truncate:
        shapes = np.minimum(shapes, boxes[0])
    sizes = shapes if len(varying) > 1 else np.ascontiguousarray(shapes[:, varying[0]])
    return dense, split_column(sizes, measured.bounds)
