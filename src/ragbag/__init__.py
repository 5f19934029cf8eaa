"""ragbag: write any array, get exactly that array back, and load it fast."""

import importlib
from typing import Any

from ragbag.batch.nested import Nested
from ragbag.batch.pad import Pad
from ragbag.batch.ragged import Ragged
from ragbag.dataset.dataset import Dataset
from ragbag.errors import CorruptFileError, Error, SchemaError
from ragbag.schema import Bytes, Json, List, Tensor, Text

__version__ = "0.1.0"

__all__ = [
    "Bytes",
    "CorruptFileError",
    "Dataset",
    "Error",
    "Json",
    "List",
    "Nested",
    "Pad",
    "Ragged",
    "SchemaError",
    "Tensor",
    "Text",
]

_MODULES = {
    "open": "dataset.open",
    "write": "writing",
    "Writer": "writing",
    "Loader": "loader",
    "Budget": "loader",
    "Pack": "loader",
    "concat": "dataset.combine",
    "mix": "dataset.combine",
    "Image": "schema",
    "Video": "schema",
}


def __getattr__(name: str) -> Any:
    if name in ("genomics", "ray"):
        return importlib.import_module(f"ragbag.{name}")
    if name in _MODULES:
        return getattr(importlib.import_module(f"ragbag.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'ragbag' has no attribute {name!r}")
