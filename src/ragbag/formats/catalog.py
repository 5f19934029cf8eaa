"""What the search for files has to know of the formats."""

from __future__ import annotations

from ragbag.errors import UsageError
from ragbag.formats.registry import Registered, format_by_content, format_by_name
from ragbag.formats.tfds.folder import tfds_files
from ragbag.storage.files import File
from ragbag.storage.find import Catalog, Kind


def _kind(format: Registered | None) -> Kind | None:
    if format is None:
        return None
    return Kind((format.also_reads or format).name, format.weight, format.is_one_record)


def _by_content(file: File) -> Kind | None:
    try:
        return _kind(format_by_content(file))
    except UsageError:  # a Git LFS pointer, which matters only if it is to be read
        return None


CATALOG = Catalog(lambda name: _kind(format_by_name(name)), _by_content, tfds_files)
