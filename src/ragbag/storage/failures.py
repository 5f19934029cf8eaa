"""What goes wrong with disks and servers."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from ragbag.errors import Error, place

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What Python raises when JSON or YAML does not have the form that the code takes apart."""


class StorageError(Error, OSError):
    """A disk or server failed, or refused."""


class RefusedError(StorageError):
    """A server will not do this for these credentials, so asking again would not help."""


@contextlib.contextmanager
def explained(name: object, remedy: str) -> Iterator[None]:
    """Give the system's errors a place and a remedy."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error) or not error.errno:
            raise
        worded = StorageError(f"{place(name)}: {error.strerror}. {remedy}")
        worded.errno = error.errno
        raise worded from None
