"""The step after gathering, for fields that are not delivered as they are stored."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import jiter
import numpy as np

from ragbag.audio.decode import decode_sounds
from ragbag.batch import buffers
from ragbag.batch.columns import grouped, ungrouped
from ragbag.batch.nested import Nested
from ragbag.batch.ragged import Ragged, row_holding
from ragbag.errors import BadValueError, UndecodableError
from ragbag.images.crops import draw_numbers
from ragbag.images.decode import decode_images
from ragbag.schema import Audio, Bytes, Field, Image, Json, List, Tensor, Video
from ragbag.schema.dtypes import DType, convert
from ragbag.schema.fields import leaf_of
from ragbag.schema.media import Media
from ragbag.source import Request

Decoder: TypeAlias = Callable[[Any, Request], Any]
"""From a gathered column to the delivered one. It may raise BadValueError with a row."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """How one field is read."""

    field: Field
    """What the user gets."""

    gathered: Field
    """What the kernels gather: a Tensor, Bytes, Text or List of those."""

    decode: Decoder | None = None


def takes_views(reading: Reading) -> bool:
    """Whether the decoder can read the stored bytes where they lie, and keeps none of them."""
    is_picture = getattr(reading.decode, "func", None) is _decode_images
    return is_picture and isinstance(reading.gathered, Bytes)


def is_decoded_last(field: Field) -> bool:
    """Whether decoding needs whole batches, to draw random numbers or to compare sounds' rates."""
    return field.is_random or (isinstance(leaf := leaf_of(field), Audio) and leaf.needs_one_rate)


def reading(field: Field, gathered: Field) -> Reading:
    return Reading(field, gathered, decoder(field, gathered))


def decoder(field: Field, gathered: Field) -> Decoder | None:
    if isinstance(field, Image):
        return functools.partial(_decode_images, field)
    if isinstance(field, Audio):
        return functools.partial(_decode_sounds, field)
    if isinstance(field, Video):
        return functools.partial(_decode_videos, field)
    if isinstance(gathered, List):
        if isinstance(field, Tensor):
            items = decoder(field, gathered.item)
            return functools.partial(_stack, field, items and functools.partial(each_item, items))
        assert isinstance(field, List)
        items = decoder(field.item, gathered.item)
        return items and functools.partial(each_item, items)
    if isinstance(field, Json):
        return _parse_json
    if isinstance(field, Tensor) and isinstance(gathered, Tensor) and field.dtype != gathered.dtype:
        return functools.partial(_convert, field.dtype)
    return None


def _convert(dtype: DType, column: Any, request: Request) -> Any:
    is_ragged = isinstance(column, Ragged)
    try:
        values = convert(column.values if is_ragged else column, dtype, empty=buffers.empty)
        return column.with_values(values) if is_ragged else values
    except BadValueError as error:
        item = error.row
        error.row = row_holding(column.offsets, item) if is_ragged else item // column[0].size
        raise


def _json_value(text: str) -> Any:
    """jiter is three times as fast, but refuses deep nesting and halves of surrogate pairs."""
    try:
        return jiter.from_json(text.encode(), cache_mode="keys")
    except ValueError:
        return json.loads(text)


def _parse_json(column: list[str], request: Request) -> list[Any]:
    values = []
    try:
        for text in column:
            values.append(_json_value(text))
    except (ValueError, RecursionError) as error:
        raise BadValueError(f"it is not JSON ({error}). Declare rb.Text().", len(values)) from None
    return values


def _decode_images(field: Image, column: list[Any], request: Request) -> Any:
    if request.encoded:
        return column
    return decode_images(field, column, draw_numbers(field, request))


def _decode_sounds(field: Audio, column: list[Any], request: Request) -> Any:
    return column if request.encoded else decode_sounds(field, column)


def _decode_videos(field: Video, column: list[Any], request: Request) -> Any:
    if request.encoded:
        return column
    draws = np.repeat(draw_numbers(field.item, request), list(map(len, column)), axis=0)
    frames = each_item(lambda items, _: decode_images(field.item, items, draws), column, request)
    return _stack(field, None, frames, request)


def damage_in(field: Media, stored: Any) -> str | None:
    """What is wrong with a stored file, or with one in a list of them, whatever the options."""
    if isinstance(stored, list):
        return next(filter(None, (damage_in(field, each) for each in stored)), None)
    try:
        if isinstance(field, Image):
            # A crop could miss the damage, so the whole picture is decoded, and then shrunk.
            whole = Image(
                1, nearest=field.holds_numbers, channels=field.channels, dtype=field.dtype
            )
            decode_images(whole, [stored], np.empty((1, 0)))
        elif isinstance(field, Audio):
            decode_sounds(Audio(), [stored])
    except UndecodableError as error:
        return str(error)
    except BadValueError:  # the file is sound, and reading will say how to declare it
        return None
    return None


def each_item(decode: Decoder, column: Any, request: Request) -> Any:
    items, offsets = ungrouped(column)
    request = dataclasses.replace(request, bounds=offsets[list(request.bounds)].tolist())
    try:
        items = decode(items, request)
    except BadValueError as error:
        error.row = row_holding(offsets, error.row)
        raise
    return grouped(items, offsets)


def _stack(wanted: Tensor | Video, decode: Decoder | None, steps: Nested, request: Request) -> Any:
    """Make each record's list of arrays one array with a leading axis, copying nothing."""
    field = wanted.delivered if isinstance(wanted, Video) else wanted
    if decode is not None:
        steps = decode(steps, request)
    counts, items = steps.lengths, steps.items
    if field.shape[0] is not None and (counts != field.shape[0]).any():
        row = int(np.argmax(counts != field.shape[0]))
        problem = f"found {counts[row]} steps, but {wanted} has {field.shape[0]}."
        raise BadValueError(f"{problem} Declare None for the first axis.", row)
    if not field.varying_axes:
        return items.reshape(len(steps), *field.shape)

    shapes = None
    if field.needs_shapes:
        shapes = np.tile([size or 0 for size in field.shape], (len(steps), 1))
        shapes[:, 0] = counts
    if not isinstance(items, Ragged):
        offsets = steps.offsets * field.fixed_size
        return Ragged.unchecked(items.reshape(-1), offsets, shapes, field.shape)

    step_shapes, firsts = items.shapes, steps.offsets[:-1]
    uneven = (step_shapes != step_shapes[np.repeat(firsts, counts)]).any(axis=1)
    if uneven.any():
        step = field.replace(shape=field.shape[1:], steps=False)
        as_list = List(wanted.item if isinstance(wanted, Video) else step)
        raise BadValueError(
            f"its steps differ in shape, so they do not make one array. Declare {as_list}.",
            row_holding(steps.offsets, int(uneven.argmax())),
        )
    if shapes is not None:
        shapes[counts > 0, 1:] = step_shapes[firsts[counts > 0]]
    return Ragged.unchecked(items.values, items.offsets[steps.offsets], shapes, field.shape)


def is_measured_by_spans(reading: Reading) -> bool:
    """Whether a field's lengths follow from the sizes of what is gathered, with no decoding."""
    field, gathered = reading.field.delivered, reading.gathered
    if not isinstance(field, Tensor):
        return isinstance(gathered, List) or reading.decode is None
    if isinstance(gathered, List):
        return field.varying_axes == (0,)
    return isinstance(gathered, Tensor) and len(field.varying_axes) == 1
