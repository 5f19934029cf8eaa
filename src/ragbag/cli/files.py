"""What the files behind an opened dataset say of themselves. They may be of several formats."""

from __future__ import annotations

import contextlib
import random
from typing import Any

from rich.filesize import decimal

from ragbag.cli.output import counted
from ragbag.dataset.dataset import Dataset
from ragbag.errors import Error
from ragbag.reader import checking
from ragbag.storage.find import FileGroup

SIZED_FILES = 2000
"""A folder may hold millions of pictures or sounds, so its size is estimated from this many."""


def describe(ds: Dataset) -> list[dict[str, Any]]:
    """Facts about each file, as plain JSON. A folder of pictures or sounds has one entry."""
    return [
        facts | _totals_of(file) if isinstance(file, FileGroup) else facts
        for source in ds.source.facts.files
        for file, facts in zip(source.files, checking.describe(source), strict=True)
    ]


def _totals_of(group: FileGroup) -> dict[str, Any]:
    count, size = len(group.paths), 0
    sample = random.Random(0).sample(range(count), min(count, SIZED_FILES))
    for index in sample:
        with contextlib.suppress(Error):  # a broken link is reported when it is read
            size += group.member(index).size
    return {"files": count, "bytes": size * count // len(sample), "estimated": len(sample) < count}


def counted_files(files: list[dict[str, Any]]) -> str:
    return counted(sum(file.get("files", 1) for file in files), "file")


def total_size(files: list[dict[str, Any]]) -> str:
    about = "about " if any(file.get("estimated") for file in files) else ""
    return about + decimal(sum(file["bytes"] for file in files))
