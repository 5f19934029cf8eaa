"""Hugging Face's Image and Audio columns, which are structs of a file's bytes and its path.

The bytes are the column's field. The path is a field too, but only if it is asked for by name.
"""

from __future__ import annotations

from ragbag.errors import SchemaError, place
from ragbag.schema import Audio, Field, Image
from ragbag.schema.fields import leaf_of, with_leaf

# These stand as the types' names, so that they reach a file's summary. A rate may follow the first.
FILE_BYTES, FILE_PATH = "file bytes ", "file path"
PATH_SUFFIX = "/path"


def as_natively_read(stored: Field, type_name: str, wanted: Field | None) -> Field:
    """Hugging Face turns pictures upright, and resamples sounds to the rate of their feature."""
    leaf = wanted and leaf_of(wanted)
    if isinstance(leaf, Audio):
        rate = type_name.removeprefix(FILE_BYTES)
        return with_leaf(stored, Audio(int(rate) if rate.isdecimal() else None))
    return with_leaf(stored, Image(orient=True)) if isinstance(leaf, Image) else stored


def only_paths(file: str, name: str, count: int) -> SchemaError:
    """The paths are not followed, since data could then make ragbag read any file of the user's."""
    return SchemaError(
        f"{place(file, field=name)}: {count:,} value(s) have no bytes, and may hold only the path "
        "of a file. Embed the files with Hugging Face's save_to_disk() or with rb.write(path, "
        f"hugging_face_dataset), or read the paths with fields=[{name + PATH_SUFFIX!r}]. If the "
        "values are simply missing, declare a default=."
    )
