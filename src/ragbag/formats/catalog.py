"""What the search for files has to know of the formats."""

from __future__ import annotations

from ragbag.formats.registry import Registered, format_by_content, format_by_name
from ragbag.formats.tfds.folder import tfds_files
from ragbag.storage.find import Catalog, Kind


def _kind(format: Registered | None) -> Kind | None:
    return format and Kind((format.also_reads or format).name, format.weight, format.is_one_record)


CATALOG = Catalog(
    lambda name: _kind(format_by_name(name)),
    lambda file: _kind(format_by_content(file)),
    tfds_files,
)
