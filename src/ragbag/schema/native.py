"""Options that a declaration leaves to the data's own library."""

from __future__ import annotations

from ragbag.schema.audio import Audio
from ragbag.schema.fields import Field, List
from ragbag.schema.image import Image


def with_native_options(wanted: Field, native: Field | None) -> Field:
    """`wanted`, with each option that it leaves open taken from how the data is natively read."""
    if isinstance(wanted, List):
        item = native.item if isinstance(native, List) else native
        return wanted.replace(item=with_native_options(wanted.item, item))
    if isinstance(wanted, Image) and isinstance(native, Image) and wanted.orient is None:
        return wanted.replace(orient=native.orient)
    if isinstance(wanted, Audio) and isinstance(native, Audio) and wanted.rate is None:
        return wanted.replace(rate=native.rate)
    return wanted
