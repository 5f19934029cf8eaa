"""Calling fsspec: with retries, and with errors that give away no credentials."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from ragbag.errors import Error, MissingExtraError, UsageError, place
from ragbag.storage.failures import NO_SPACE, StorageError
from ragbag.storage.files import not_found

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.1
PATIENCE_SECONDS = 60.0
"""No attempt starts later than this after the first failure."""

TRANSIENT_STATUSES = (408, 429)
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
PUBLIC_OPTIONS = ("endpoint_url", "region_name", "project", "profile")

_USER = re.compile(r"(?<=://)([^/\s]*)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?([^\s'\"]*)")

Result = TypeVar("Result")


def without_credentials(text: str) -> str:
    """Take the passwords, and the queries that sign them, out of URLs."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


class Client:
    """One service. It can be pickled, and it connects afresh in each process."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self._protocol = url.partition("://")[0]
        self.is_web = self._protocol in ("http", "https")
        self._system: tuple[int, Any] = (0, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._options)

    def connect(self) -> str:
        """Returns the URL's path, as the service spells it."""
        import fsspec

        name = place(without_credentials(self._url))
        try:
            # A remembered listing would hide what other jobs have written since.
            system, path = fsspec.url_to_fs(self._url, **self._options, use_listings_cache=False)
        except ImportError as error:
            extra = EXTRAS.get(self._protocol)
            remedy = f'In your clone of ragbag, run: pip install ".[{extra}]"' if extra else error
            raise MissingExtraError(f"{name} needs a library that is missing. {remedy}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"{name}: {self._scrubbed(error)}. Check the URL and storage_options."
            ) from None
        self._system = os.getpid(), system
        return str(path)

    def url_of(self, path: str) -> str:
        return path if self.is_web else f"{self._protocol}://{path}"

    def call(self, name: str, attempt: Callable[[Any], Result]) -> Result:
        """Run `attempt(file_system)` until it works, or until it is clear that it will not."""
        if self._system[0] != os.getpid():
            self.connect()
        deadline = None
        for number in range(1, ATTEMPTS + 1):
            try:
                return attempt(self._system[1])
            except Exception as error:
                if isinstance(error, Error) or getattr(error, "errno", None) in NO_SPACE:
                    raise
                # fsspec reports any failure to reach a web server as a missing file.
                is_masked = self.is_web and isinstance(error, FileNotFoundError)
                cause = (error.__cause__ if is_masked else None) or error
            deadline = deadline or time.monotonic() + PATIENCE_SECONDS
            if not _is_transient(cause) or number == ATTEMPTS or time.monotonic() > deadline:
                break
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (number - 1) * _jitter.uniform(0.5, 1))
        # This is raised outside the handler, so that no traceback shows the original's URL.
        if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
            raise not_found(name)
        raise StorageError(
            f"{place(name)}: {self._scrubbed(cause)} (attempts: {number}). "
            "Check the connection, the credentials and storage_options."
        )

    def _scrubbed(self, error: BaseException) -> str:
        text = without_credentials(f"{type(error).__name__}: {error}")
        parts = [*_USER.findall(self._url), *(query for _, query in _QUERY.findall(self._url))]
        in_url = [word for part in parts for word in re.findall(r"[^:&=]{8,}", part)]
        secrets = [*_strings(self._options), *in_url, *map(unquote, in_url)]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return repr(text)[1:-1]


_jitter = random.SystemRandom()  # the program's own seeded generator must not move


def _strings(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _strings(value)
        elif isinstance(value, str) and len(value) > 3 and name not in PUBLIC_OPTIONS:
            yield value


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in TRANSIENT_STATUSES
    lasting = (FileNotFoundError, PermissionError, ValueError, TypeError, NotImplementedError)
    return not isinstance(error, lasting) and not re.search(
        "Credential|Validation|Profile", type(error).__name__
    )
