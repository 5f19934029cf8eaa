"""`to="transformers"`: batches with the names, dtypes and masks that `model(**batch)` needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.batch.nested import Nested
from ragbag.batch.pad import Pad, PadArgument, pad_batches, rule_for
from ragbag.batch.ragged import Ragged
from ragbag.batch.tensors import to_numpy
from ragbag.errors import MisfitError, SchemaError, place
from ragbag.integrations.packed_models import PACKING_INPUTS, boundary_inputs
from ragbag.loader.packing import pack_batches
from ragbag.loader.schedule import Rows
from ragbag.loader.sizes import Pack
from ragbag.schema.dtypes import INT64, NOT_NUMBERS, Array, convert, is_integer

IGNORED_LABEL = -100
MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
"""The first of these that a batch has is the one that the attention mask describes."""

TOKEN_FIELDS = (
    *("input_ids", "labels", "attention_mask", "token_type_ids", "position_ids"),
    *("decoder_input_ids", "decoder_attention_mask", "start_positions", "end_positions"),
)
"""Models want these as int64, whatever they are stored as."""


def padded_inputs(batch: Batch, pad: PadArgument) -> Batch:
    """Every varying field padded, with an attention mask and no loss on the padding."""
    inputs = _numbers_of(batch)
    main = next((name for name in MAIN_INPUTS if name in inputs), MAIN_INPUTS[0])
    padded, rules = _padded(inputs, pad, main)
    if main in rules:
        column, is_left = inputs[main], rules[main].side == "left"
        width = padded[main].shape[1 + column.field.varying_axes[0]]
        cells = np.arange(width)[::-1] if is_left else np.arange(width)
        mask = (cells < column.lengths[:, None]).astype(INT64)
        padded.setdefault("attention_mask", mask)
        if is_left:
            padded.setdefault("position_ids", (mask.cumsum(1) - 1).clip(0))
    elif "input_ids" in padded and "attention_mask" not in padded:
        padded["attention_mask"] = np.ones_like(padded["input_ids"])
    if "labels" in rules and rules["labels"].side == "left":
        _ignore_first_labels(padded["labels"], inputs, main)
    return padded


def _ignore_first_labels(labels: Array, inputs: Batch, main: str) -> None:
    """A language model predicts each label from the position before it, which here is padding."""
    lengths, width = inputs["labels"].lengths, labels.shape[1]
    is_different = lengths != getattr(inputs.get(main), "lengths", lengths)
    if is_different.any():
        raise MisfitError(
            f"{place(field='labels')}: its length is not that of {main!r}, so it cannot be padded "
            "on the left. Pad the labels of an encoder-decoder on the right.",
            int(is_different.argmax()),
        )
    rows = np.flatnonzero(np.minimum(lengths, width))
    labels[rows, (width - lengths[rows]).clip(0)] = IGNORED_LABEL


def packed_inputs(
    batches: list[Batch], bounds: list[int], pack: Pack, rows: Rows, pad: PadArgument
) -> list[Batch]:
    """Rows in which no record attends to another, or is trained to predict another's start."""
    if "input_ids" not in pack.fields:
        raise SchemaError(
            f'to="transformers" packs the field "input_ids", not {list(pack.fields)}. '
            f'Use ds.rename({{{pack.fields[0]!r}: "input_ids"}}).'
        )
    inputs = [_ready_to_pack(_numbers_of(batch)) for batch in batches]
    others = [name for name in ("labels", "token_type_ids") if name in inputs[0]]
    names = [name for name in dict.fromkeys([*pack.fields, *others]) if name != "attention_mask"]
    fills = {
        name: fill for name, fill in zip(pack.fields, pack.fills, strict=True) if name in names
    }
    pack_batches(inputs, bounds, Pack(names, pack.length, pack.rows, fill=fills), rows)
    return [_with_boundaries(batch, names[0], pad) for batch in inputs]


def _ready_to_pack(inputs: Batch) -> Batch:
    # transformers finds the records' boundaries in position_ids only if it gets no attention mask.
    mask = inputs.pop("attention_mask", np.ones(0))
    if not (mask.values if isinstance(mask, Ragged) else mask).all():
        raise SchemaError(
            f"{place(field='attention_mask')}: it has zeros, so these records are padded already "
            "and cannot be packed. Tokenize them without padding."
        )
    for name in inputs.keys() & set(PACKING_INPUTS):
        raise SchemaError(
            f"{place(field=name)}: packing makes this field. Leave the stored one out."
        )
    if "input_ids" in inputs:
        inputs.setdefault("labels", inputs["input_ids"])
    return inputs


def _with_boundaries(packed: Batch, lead: str, pad: PadArgument) -> Batch:
    segments, positions, lengths, _ = (
        packed.pop(f"{lead}_{part}") for part in ("segment", "position", "length", "row")
    )
    packed["labels"][positions == 0] = IGNORED_LABEL  # each record's start, and the padding
    # The padding counts as further records, none longer than a real one that the model must take.
    longest = max(1, int(lengths.max()))
    is_padding = segments == 0
    positions = np.where(is_padding, (is_padding.cumsum(1, INT64) - 1) % longest, positions)
    return _padded(packed, pad, lead)[0] | boundary_inputs(positions)


def _padded(inputs: Batch, pad: PadArgument, main: str) -> tuple[Batch, dict[str, Pad]]:
    """The padded batch, less the sizes that padding adds, and the rule of each padded field."""
    named = pad if isinstance(pad, Mapping) else {}
    rules = {}
    for name, column in inputs.items():
        if isinstance(column, Ragged) and isinstance(named.get(name, True), Pad | bool):
            follows_main = name in TOKEN_FIELDS and name not in named
            rule = rule_for(main if follows_main else name, pad)
            keeps_fill = name in (main, "decoder_input_ids") or name in named
            fill = IGNORED_LABEL if name == "labels" else rule.fill if keeps_fill else 0
            rules[name] = dataclasses.replace(rule, fill=fill)
    padded = pad_batches([inputs], {**named, **rules})[0]
    return {name: padded[name] for name in inputs}, rules


def _numbers_of(batch: Batch) -> Batch:
    """The fields that a model could take. As in transformers' collators, "label" is "labels"."""
    inputs = {}
    for name, column in batch.items():
        if name in ("label", "label_ids") and "labels" not in batch:
            name = "labels"
        if name in TOKEN_FIELDS:
            inputs[name] = _in_model_dtype(name, _as_arrays(name, column))
        elif not isinstance(column, list | Nested):
            inputs[name] = column
    return inputs


def _as_arrays(name: str, column: Any) -> Any:
    """JSON and tokenizers give lists of Python numbers."""
    if isinstance(column, Ragged):
        return column.apply(to_numpy)
    if not isinstance(column, list | Nested):
        return to_numpy(column)
    try:
        rows = [np.asarray(row) for row in column]
        dtype = np.result_type(*{row.dtype for row in rows if row.size} or {INT64})
        if dtype.kind not in NOT_NUMBERS:
            rows = [row.astype(dtype) for row in rows]
            return Ragged.from_arrays(rows) if rows[0].ndim else np.array(rows)
    except (TypeError, ValueError):
        pass
    raise SchemaError(
        f"{place(field=name)}: a model takes a number or an array here, not values such as "
        f"{column[0]!r:.60}. Convert them with ds.map()."
    )


def _in_model_dtype(name: str, column: Any) -> Any:
    values = column.values if isinstance(column, Ragged) else column
    if is_integer(values.dtype):
        values = convert(values, INT64)
    elif name == "labels" and values.dtype == np.float64:  # a model's loss takes no doubles
        values = values.astype(np.float32)
    return column.with_values(values) if isinstance(column, Ragged) else values
