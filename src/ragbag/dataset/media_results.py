"""Pictures and sounds that have been through a map, as files to be written."""

from __future__ import annotations

from typing import Any

from ragbag.audio.encode import encode_sound
from ragbag.batch.columns import field_of
from ragbag.dataset.deferred import Deferred, value_of
from ragbag.dataset.results import as_column
from ragbag.errors import BadValueError, SchemaError, place
from ragbag.images.encode import encode_image
from ragbag.schema import Audio, Image
from ragbag.schema.media import Media
from ragbag.schema.merge import widen


def as_files(name: str, field: Media, column: Any) -> list[Any]:
    """The stored files, or new ones if the function has changed what it left alone in a sample."""
    if type(column) is Deferred and column.read_stored and column.has_stored_form():
        return list(column.read_stored())
    column = as_column(name, value_of(column))
    try:
        if widen(field.delivered, field_of(column)) != field.delivered:
            raise BadValueError(f"it gives {field_of(column)}.")
        return [_exact_file(field, value) for value in column]
    except BadValueError as error:
        raise SchemaError(
            f"{place(field=name)}: the map function leaves it alone in the first records but not "
            f"in all, and it cannot be stored as {field}: {error} To store arrays instead, have "
            "the function return a copy of it for every batch."
        ) from None


def _exact_file(field: Media, value: Any) -> bytes:
    if isinstance(field, Audio):
        return encode_sound(field.replace(format="wav"), value)
    if not isinstance(field, Image) or field.crop:
        raise BadValueError("reading it back would change it.")
    return encode_image(field.replace(format="png", quality=Image.quality, max_side=None), value)
