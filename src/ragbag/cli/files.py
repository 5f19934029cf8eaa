"""What the files behind an opened dataset say of themselves. They may be of several formats."""

from __future__ import annotations

from typing import Any

from ragbag.dataset.dataset import Dataset
from ragbag.reader import checking
from ragbag.reader.file_source import FileSource


def file_sources(ds: Dataset) -> list[FileSource]:
    return list(ds.source.facts.files)


def describe(ds: Dataset) -> list[dict[str, Any]]:
    return [file for source in file_sources(ds) for file in checking.describe(source)]
