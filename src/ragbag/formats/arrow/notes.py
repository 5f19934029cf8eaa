"""What an Arrow schema's own metadata says of the data as a whole."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ragbag.formats.arrow.interchange.to_arrow import noted_metadata

HUGGING_FACE_KEY = b"huggingface"
NOT_UNDERSTOOD = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def metadata_of(schema: Any) -> dict[str, Any]:
    """Hugging Face's class names, and what was given to ragbag. The values do not depend on it."""
    notes, metadata = schema.metadata or {}, {}
    with contextlib.suppress(*NOT_UNDERSTOOD):
        features = json.loads(notes[HUGGING_FACE_KEY])["info"]["features"]
        if names := dict(pair for item in features.items() for pair in _class_names(*item)):
            metadata["class_names"] = names
    return metadata | noted_metadata(schema)


def _class_names(name: str, feature: Any) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):  # the older way to write a list
        yield from _class_names(name, feature[0])
    elif not isinstance(feature.get("_type"), str):  # a struct
        for member, inner in feature.items():
            yield from _class_names(f"{name}/{member}", inner)
    elif feature["_type"] == "ClassLabel" and feature.get("names"):
        yield name, list(map(str, feature["names"]))
    elif "feature" in feature:
        yield from _class_names(name, feature["feature"])
