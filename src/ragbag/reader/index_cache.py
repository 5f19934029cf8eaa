"""What was learned by scanning a file, kept in the cache so that it is scanned once.

An entry is a table of int64 words, then the file's Summary as JSON, then the JSON's size.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ragbag.kernels.memory import WORD
from ragbag.schema.dtypes import Array, Int64Array
from ragbag.storage.cache import Entry, cached
from ragbag.storage.cache_folder import entry_path
from ragbag.storage.files import File, Summary

KIND = "index"
COPIED_BYTES = 2**16
"""An index this small is copied into memory, which spares a mapping."""

Emit = Callable[[bytes | memoryview], object]
Scan = Callable[[Emit], Summary]
"""Passes the words to its argument as it finds them, so that they need not all be in memory."""


class Scanned(NamedTuple):
    words: Int64Array
    summary: Summary


def is_cached(file: File, variant: str) -> bool:
    return entry_path(f"{file.key}|{variant}", KIND).exists()


def cached_scan(
    file: File, variant: str, scan: Scan, check: Callable[[Scanned], None] = lambda scanned: None
) -> Scanned:
    """`variant` names all but the file that the result depends on. `check` may raise ValueError."""
    found: list[Scanned] = []

    def is_sound(entry: Array) -> bool:
        try:
            check(scanned := _parse(entry))
        except (ValueError, TypeError, LookupError, RecursionError):
            return False
        found.append(scanned)
        return True

    def build(entry: Entry) -> None:
        text = json.dumps(vars(scan(entry.write))).encode()
        entry.write(text + len(text).to_bytes(WORD, "little"))

    entry = cached(f"{file.key}|{variant}", KIND, build, is_sound)
    return found[0] if found else _parse(entry)


def scan_in_memory(scan: Scan) -> Scanned:
    """For a small file, which is quicker to scan than to look up."""
    words = bytearray()
    summary = scan(words.extend)
    return Scanned(np.frombuffer(words, np.int64), summary)


def _parse(entry: Array) -> Scanned:
    entry = entry.copy() if len(entry) <= COPIED_BYTES else entry
    end = len(entry) - WORD
    start = end - int.from_bytes(entry[end:].tobytes(), "little")
    return Scanned(entry[:start].view(np.int64), Summary(**json.loads(entry[start:end].tobytes())))
