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
    metadata = {}
    with contextlib.suppress(*NOT_UNDERSTOOD):
        labels = _features(schema, "ClassLabel").items()
        if names := {name: list(map(str, f["names"])) for name, f in labels if f.get("names")}:
            metadata["class_names"] = names
    return metadata | noted_metadata(schema)


def sampling_rates(schema: Any) -> dict[str, int]:
    """Of each of Hugging Face's Audio features that names one."""
    rates = {name: each.get("sampling_rate") for name, each in _features(schema, "Audio").items()}
    return {name: rate for name, rate in rates.items() if type(rate) is int and rate > 0}


def _features(schema: Any, kind: str) -> dict[str, dict[str, Any]]:
    """Hugging Face's features of one kind, by the names of their fields."""
    with contextlib.suppress(*NOT_UNDERSTOOD):
        features = json.loads((schema.metadata or {})[HUGGING_FACE_KEY])["info"]["features"]
        leaves = (leaf for item in features.items() for leaf in _leaves(*item))
        return {name: feature for name, feature in leaves if feature["_type"] == kind}
    return {}


def _leaves(name: str, feature: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(feature, list):  # the older way to write a list
        yield from _leaves(name, feature[0])
    elif not isinstance(feature.get("_type"), str):  # a struct
        for member, inner in feature.items():
            yield from _leaves(f"{name}/{member}", inner)
    elif "feature" in feature:
        yield from _leaves(name, feature["feature"])
    else:
        yield name, feature
