"""Deciding whether reading can begin before every file has been indexed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.errors import Error
from ragbag.formats.tfrecord.compression import compression_of
from ragbag.formats.tfrecord.feature_stats import FeatureStats
from ragbag.formats.tfrecord.scanner import Scanner
from ragbag.reader.compression import DamagedStreamError, inflate
from ragbag.schema import Field, Schema, Tensor
from ragbag.schema.fields import UNTYPED, leaf_of
from ragbag.storage.files import File

WORTH_PEEKING_BYTES, PEEKS_FOR_THAT = 32 * 2**20, 64
"""Scanning less than this is as quick as peeking at that many files."""

HEAD_BYTES = 2**16
TAIL_BYTES = 4096


def is_complete(field: Field | None) -> bool:
    """Whether a declaration leaves nothing to be learned from the records."""
    leaf = field and leaf_of(field)
    return leaf is not None and not (
        isinstance(leaf, Tensor) and leaf.shape_feature and not leaf.shape
    )


def later_files_agree(first: FeatureStats, schema: Schema, files: Sequence[File]) -> bool:
    """Whether ragbag wrote all the files with the first one's fields, as far as their ends show."""
    is_uniform = len(first.tags) == 1 and first.tagged == first.records
    is_local = not any(file.is_remote for file in files)
    least = WORTH_PEEKING_BYTES * max(1, len(files) / PEEKS_FOR_THAT)
    if not (is_uniform and is_local) or sum(file.size for file in files) < least:
        return False
    may_widen = any(map(_may_widen, schema.values()))
    return all(_agrees(file, first, may_widen=may_widen) for file in files[1:])


def _may_widen(field: Field) -> bool:
    leaf = leaf_of(field)
    return field == UNTYPED or (isinstance(leaf, Tensor) and any(n is not None for n in leaf.shape))


def _agrees(file: File, first: FeatureStats, *, may_widen: bool) -> bool:
    head = file.read(0, HEAD_BYTES)
    compression = compression_of(head)
    (tag,) = first.tags
    # A writer only ever widens its fields, and the tag ends each record.
    tail_start = max(0, file.size - len(tag) - TAIL_BYTES)
    if may_widen and (compression or tag not in file.read(tail_start, file.size)):
        return False
    facts = _first_record(file, compression)
    keys = {(name, space) for name, space, _ in facts.get("keys", ())}
    return facts.get("tags") == [tag.decode("latin-1")] and keys == first.usages.keys()


def _first_record(file: File, compression: str | None) -> dict[str, Any]:
    scanner, data = Scanner(file.name, lambda offsets: None, skip=False), file.map()
    try:
        if compression:
            data = np.frombuffer(next(inflate(data[:HEAD_BYTES], compression)), np.uint8)
        scanner.advance(data, is_whole=False, limit=1)
    except (Error, DamagedStreamError):
        return {}
    return scanner.facts()
