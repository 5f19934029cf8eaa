"""What the search for files has to know of the formats."""

from __future__ import annotations

import math

from ragbag.formats.registry import ARROW, FORMATS, HEAD_BYTES, format_by_name
from ragbag.formats.tfds.folder import tfds_files
from ragbag.storage.files import File
from ragbag.storage.find import Catalog, Kind


def _by_name(name: str) -> Kind | None:
    if name.lower().endswith(".parquet"):
        return Kind(ARROW.name, math.inf)
    known = format_by_name(name)
    return Kind(known.name, math.inf) if known else None


def _by_content(file: File) -> Kind | None:
    head = file.read(0, HEAD_BYTES)
    return next((Kind(f.name, math.inf) for f in FORMATS if f.recognises(head, file)), None)


CATALOG = Catalog(_by_name, _by_content, tfds_files)
