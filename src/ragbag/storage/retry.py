"""Trying once more when the damage may lie in a copy of a file, and not in the file itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ragbag.errors import CorruptFileError
from ragbag.storage.files import File

Result = TypeVar("Result")


def with_fresh_copies(file: File, read: Callable[..., Result], *arguments: Any) -> Result:
    """`read(file, *arguments)`. A copy that it finds damaged does not stay in the cache."""
    may_retry = True
    while True:
        try:
            return read(file, *arguments)
        except CorruptFileError:
            if not (file.discard_copies() and may_retry):
                raise
            may_retry = False
