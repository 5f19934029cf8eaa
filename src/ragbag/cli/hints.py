"""Suggesting declarations for features that a file stores as bare bytes."""

from __future__ import annotations

import contextlib
import shlex
from collections import defaultdict

from ragbag.audio.codecs import is_sound
from ragbag.cli.output import say, say_table
from ragbag.dataset.dataset import Dataset
from ragbag.errors import MissingExtraError, SchemaError
from ragbag.images.codecs import is_image
from ragbag.schema import Audio, Field, Image, Tensor, Text
from ragbag.schema.merge import Declared
from ragbag.schema.notation import format_field

SAMPLE_RECORDS, SAMPLE_BYTES = 64, 2**24
USUAL_DTYPES = ("float32", "float16", "uint8", "float64")
"""The line to paste needs one type, so it takes the first of these that fits."""


def fitting_types(ds: Dataset) -> dict[str, list[Field]]:
    """For each undeclared bytes field, the types that would fit, the likeliest first."""
    hints = ds.source.facts.files[0].list.backend.suggestions()
    samples: dict[str, list[bytes]] = {name: [] for name in hints}
    # A record that cannot be read only ends the sample.
    with contextlib.suppress(SchemaError, MissingExtraError):
        for record in ds.select(slice(SAMPLE_RECORDS if hints else 0)):
            for name, values in samples.items():
                values.append(record[name])
            if sum(len(value) for values in samples.values() for value in values) > SAMPLE_BYTES:
                break
    fitting = {
        name: _by_content(samples[name]) or sorted(filter(_holds_values, types), key=_rank)
        for name, types in hints.items()
    }
    return {name: types for name, types in fitting.items() if types}


def _holds_values(field: Field) -> bool:
    """Every dtype fits a feature that is always empty, which is no help."""
    return not isinstance(field, Tensor) or field.fixed_size > 0


def _by_content(values: list[bytes]) -> list[Field]:
    if values and all(map(is_image, values)):
        return [Image()]
    if values and all(map(is_sound, values)):
        return [Audio()]
    with contextlib.suppress(UnicodeDecodeError):
        if any(values) and all("".join(value.decode().split()).isprintable() for value in values):
            return [Text()]
    return []


def _rank(field: Field) -> int:
    name = field.dtype.name if isinstance(field, Tensor) else ""
    return USUAL_DTYPES.index(name) if name in USUAL_DTYPES else len(USUAL_DTYPES)


def say_hints(fitting: dict[str, list[Field]], declared: Declared) -> None:
    rows = []
    for name, types in fitting.items():
        by_shape = defaultdict(list)
        for field in types:
            dtype, bracket, axes = format_field(field).partition("[")
            by_shape[bracket + axes].append(dtype)
        for number, (shape, dtypes) in enumerate(by_shape.items()):
            rows.append(["", "" if number else name, " ".join(dtype + shape for dtype in dtypes)])
    say()
    say("The data does not say what these bytes are. These types would fit:")
    say_table(rows)
    say()
    say("Put in the types that they were written with, and pass one of these:")
    chosen = {name: types[0] for name, types in fitting.items()}
    say(f"  fields={declared | chosen!r}")
    options = (shlex.quote(f"{name}:{format_field(field)}") for name, field in chosen.items())
    say(f"  {' '.join(f'--field {option}' for option in options)}")
