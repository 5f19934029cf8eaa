"""What the files behind an opened dataset say of themselves. They may be of several formats."""

from __future__ import annotations

from typing import Any

from ragbag.dataset.concatenated import Concatenated
from ragbag.dataset.dataset import Dataset
from ragbag.formats.files import FileSource


def file_sources(ds: Dataset) -> list[FileSource]:
    parts = ds.source.parts if isinstance(ds.source, Concatenated) else [ds.source]
    sources = [part for part in parts if isinstance(part, FileSource)]
    assert len(sources) == len(parts), "rb.open gives files, or files joined"
    return sources


def describe(ds: Dataset) -> list[dict[str, Any]]:
    return [file for source in file_sources(ds) for file in source.describe()]


def skipped_in(ds: Dataset) -> list[str]:
    len(ds)  # a file that has not been looked at has skipped nothing yet
    return [message for source in file_sources(ds) for message in source.skipped]
