"""A record store and data loader for machine learning.

`open` reads files as a `Dataset`, `write` stores records, and `Loader` makes batches for training.
"""

import importlib
from typing import TYPE_CHECKING

from ragbag.batch.nested import Nested
from ragbag.batch.pad import Pad
from ragbag.batch.ragged import Ragged
from ragbag.dataset.combine import concat, mix
from ragbag.dataset.combine import side_by_side as zip
from ragbag.dataset.dataset import Dataset
from ragbag.dataset.open import open
from ragbag.errors import CorruptFileError, Error, SchemaError
from ragbag.loader import Budget, Loader, Pack
from ragbag.reader.format import Format, Spans, Strided
from ragbag.schema import Audio, Bytes, Image, Json, List, Tensor, Text, Video
from ragbag.writing import Writer, write

__version__ = "0.1.0"

__all__ = [
    "Audio",
    "Budget",
    "Bytes",
    "CorruptFileError",
    "Dataset",
    "Error",
    "Format",
    "Image",
    "Json",
    "List",
    "Loader",
    "Nested",
    "Pack",
    "Pad",
    "Ragged",
    "SchemaError",
    "Spans",
    "Strided",
    "Tensor",
    "Text",
    "Video",
    "Writer",
    "concat",
    "mix",
    "open",
    "write",
    "zip",
]

if TYPE_CHECKING:
    from ragbag import genomics as genomics
    from ragbag import ray as ray
    from ragbag import transformers as transformers
else:

    def __getattr__(name):
        """The extras' modules load at first use."""
        if name in ("genomics", "ray", "transformers"):
            return importlib.import_module(f"ragbag.{name}")
        raise AttributeError(f"module 'ragbag' has no attribute {name!r}")
