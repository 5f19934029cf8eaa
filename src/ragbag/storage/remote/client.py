"""Reaching the service behind a URL: with retries, and with errors that give away no secrets."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fsspec.utils import tokenize

from ragbag.credentials import scrubbed
from ragbag.errors import Error, MissingExtraError, NotFoundError, UsageError, how_to_install, place
from ragbag.storage.failures import RefusedError, StorageError
from ragbag.storage.files import not_found
from ragbag.storage.remote.retries import GaveUpError, Retries, is_transient, reply_behind
from ragbag.storage.remote.services.base import Service
from ragbag.storage.remote.services.generic import Generic
from ragbag.storage.threads import run_blocking

SERVICES = {
    "s3|s3a": ("S3", "s3"),
    "gs|gcs": ("Gcs", "gcs"),
    "az|abfs|abfss": ("Azure", "azure"),
    "hf(?!://buckets/)": ("Hub", "hub"),
    "http|https": ("Web", "http"),
    "sftp|ssh": ("Sftp", "sftp"),
    "ftp": ("Ftp", ""),
}
"""For the protocols that have one, the class in `services` and the extra that it needs."""

NOT_FOUND_STATUSES = (404, 410)

_CHAINED = re.compile(r"^[^/]*::[^/]*://|::[a-z][a-z0-9]*://")
"""fsspec's way to stack file systems. Any other "::" is part of a name."""

_BROKEN_PASSWORD = re.compile(r"[^/?#@\[:]*:(?![0-9]*[/?#])[^/?#@]*[/?#].*@")
"""After the protocol: a colon that no port follows, and the end of the host before the last "@"."""

Result = TypeVar("Result")

# A forked child keeps its parent's, since to finalise one would close the parent's connections.
_services: dict[tuple[int, str, str], Service] = {}


class Client:
    """One service. It can be pickled, and it connects afresh in each process."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self._protocol, _, rest = url.partition("://")
        known = (each for key, each in SERVICES.items() if re.match(f"({key})://", url))
        self._kind, self._extra = ("", "") if _CHAINED.search(url) else next(known, ("", ""))
        self._address = f"{self._protocol}://{rest.partition('/')[0]}"
        self.is_web = self._kind == "Web"
        self._connected: tuple[int, Service] | None = None
        # Such a secret would pass for a part of the path, and so appear in every message.
        if self._kind and _BROKEN_PASSWORD.match(rest):
            raise UsageError(
                f"this {self._protocol}:// URL seems to hold a password with '/', '?' or '#' in "
                "it. Give the password in storage_options or, in a web URL, percent-encode it."
            )
        if self._kind == "Azure" and re.search("[?&]sig=", rest):
            raise UsageError(
                f"this {self._protocol}:// URL holds a SAS token. Give the token as sas_token in "
                "storage_options, or open the file's https:// URL."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._options)

    @functools.cached_property
    def path(self) -> str:
        """The URL's path, as the service takes it."""
        if isinstance(service := self.service(), Generic):
            return str(service.path)
        path = self._url.removeprefix(self._address)
        return (path.partition("#")[0] or "/") if self.is_web else path.rstrip("/")

    def url_of(self, path: str) -> str:
        return self._address + path if self._kind else f"{self._protocol}://{path}"

    def identity_of(self, path: str) -> str:
        """Unlike `url_of`, it keeps any host or archive that fsspec leaves out of its paths."""
        context = "" if self._kind else self._url.replace(self.path.strip("/"), "", 1).rstrip("/")
        return context + self.url_of(path)

    def service(self) -> Service:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connected = os.getpid(), self._connect()
        return self._connected[1]

    def _connect(self) -> Service:
        name = place(self._url)
        try:
            if not self._kind:
                return Generic(self._url, self._options)
            key = os.getpid(), self._address, tokenize(self._options)
            if key not in _services:
                module = importlib.import_module(f"{__package__}.services.{self._kind.lower()}")
                _services.setdefault(key, getattr(module, self._kind)(self._address, self._options))
            return _services[key]
        except ImportError as error:
            remedy = how_to_install(self._extra) if self._extra else error
            raise MissingExtraError(f"{name} needs a library that is missing. {remedy}") from None
        except Exception as error:  # the libraries' own messages may hold the URL or a secret
            is_absent = isinstance(error, FileNotFoundError)
            problem = self._worded(error)
        message = f"{name}: {problem}. Check the URL and storage_options."
        raise NotFoundError(message) if is_absent else UsageError(message)

    def call(
        self, name: str, attempt: Callable[[Service], Result], retries: Retries | None = None
    ) -> Result:
        """Run `attempt(service)` until it works, or until it is clear that it will not."""
        service = self.service()
        once: Callable[[], Result] = functools.partial(attempt, service)
        if service.is_blocking:
            once = functools.partial(run_blocking, once)
        try:
            return (retries or Retries()).run(once)
        except GaveUpError as failure:
            error = self._explained(name, failure)
        raise error  # outside the handler, so that no traceback shows the original's URL

    def _explained(self, name: str, failure: GaveUpError) -> Error:
        cause = failure.cause
        status = reply_behind(cause)[0]
        is_absent = isinstance(cause, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        if status in NOT_FOUND_STATUSES or (is_absent and not status):
            return not_found(name)
        problem = f"{place(name)}: {self._worded(cause)} (attempts: {failure.attempts})."
        if is_transient(cause):
            return StorageError(f"{problem} Check the connection, or try again later.")
        return RefusedError(f"{problem} Check the URL, the credentials and storage_options.")

    def _worded(self, error: BaseException) -> str:
        return scrubbed(f"{type(error).__name__}: {error}", self._url, self._options)
