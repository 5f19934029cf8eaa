"""Reading the small files that describe a folder's data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ragbag.errors import CorruptFileError, LimitError, UsageError, place, quoted
from ragbag.limits import MAX_DESCRIPTION_BYTES
from ragbag.storage.failures import MALFORMED
from ragbag.storage.files import File


def content(file: File) -> bytes:
    if file.size > MAX_DESCRIPTION_BYTES:
        raise LimitError(f"{place(file.name)} is past the limit of {MAX_DESCRIPTION_BYTES} bytes.")
    return file.read(0, file.size)


@contextlib.contextmanager
def understanding(file: File, remedy: str) -> Iterator[None]:
    """Whatever goes wrong in taking a description apart is that file's fault."""
    try:
        yield
    except MALFORMED as error:
        if isinstance(error, UsageError | LimitError):
            raise
        file.discard_copies()  # it may only have been a bad download
        raise CorruptFileError(
            f"{place(file.name)} cannot be understood ({quoted(error)}). {remedy}"
        ) from None
