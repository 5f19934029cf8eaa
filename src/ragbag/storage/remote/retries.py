"""Which failures are worth another attempt, and when. The libraries' own retries are turned off."""

from __future__ import annotations

import ftplib
import random
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any, TypeVar

from ragbag.errors import Error
from ragbag.storage.failures import NO_SPACE
from ragbag.storage.remote.headers import time_in
from ragbag.storage.threads import pause

STALL_SECONDS = 20.0
"""A connection that is silent for this long has failed."""

PATIENCE_SECONDS = 60.0
"""Attempts go on until this long has passed without progress."""

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 8.0
LONGEST_ASKED_PAUSE_SECONDS = 600.0
"""The Hub's rate limits last five minutes."""

FEWEST_ATTEMPTS = 3

TRANSIENT_STATUSES = (408, 425, 429)
LASTING_SERVER_STATUSES = (501, 505)
TRANSIENT_S3_CODES = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
)
"""S3 sends these with the status 400 or 409, and documents them as worth another attempt."""

LASTING_ERRORS = (
    AttributeError,
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    LookupError,
    NotADirectoryError,
    NotImplementedError,
    PermissionError,
    TypeError,
    ValueError,
    ftplib.error_perm,
    ssl.SSLCertVerificationError,
)
_LASTING_NAMES = re.compile(
    "Authentication|Certificate|Credentials?(?!Retrieval)|HostKey|Offline|Profile|Refresh|SSO|Token"
    "|TooManyRedirects|Validation"
)
"""For the errors of libraries that may not be installed."""

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # the program's own seeded generator must not move


class StatusError(Exception):
    """An HTTP reply that is not a success."""

    def __init__(self, status: int, headers: Mapping[str, str], text: str) -> None:
        super().__init__(f"{status} {' '.join(text.split())[:300]}")
        self.status, self.headers = status, headers


class GaveUpError(Exception):
    """A request's last failure. No enclosing loop repeats it."""

    def __init__(self, cause: BaseException, attempts: int) -> None:
        self.cause, self.attempts = cause, attempts


class Retries:
    """The attempts at one request."""

    def __init__(self) -> None:
        self.begin_again()

    def begin_again(self) -> None:
        """Note that the request has made progress."""
        self._attempts, self._deadline = 0, monotonic() + PATIENCE_SECONDS

    def pause_after(self, error: Exception) -> float:
        """The seconds to wait before the next attempt. It raises if there is to be none."""
        if isinstance(error, Error | GaveUpError) or getattr(error, "errno", None) in NO_SPACE:
            raise error
        self._attempts += 1
        left, asked = self._deadline - monotonic(), _asked_pause(error)
        is_over = left <= 0 and self._attempts >= FEWEST_ATTEMPTS
        if is_over or asked > LONGEST_ASKED_PAUSE_SECONDS or not is_transient(error):
            raise GaveUpError(error, self._attempts) from None
        usual = min(FIRST_PAUSE_SECONDS * 2 ** min(self._attempts - 1, 20), LONGEST_PAUSE_SECONDS)
        return max(asked, min(usual * _jitter.uniform(0.5, 1), left))

    def run(self, attempt: Callable[[], Result]) -> Result:
        while True:
            try:
                return attempt()
            except Exception as error:
                seconds = self.pause_after(error)
            pause(seconds)


def is_transient(error: BaseException) -> bool:
    status, _, code = reply_behind(error)
    if status >= 500:
        return status not in LASTING_SERVER_STATUSES
    if status >= 300:
        return status in TRANSIENT_STATUSES or code in TRANSIENT_S3_CODES
    return not any(map(_is_lasting, _causes(error)))


def _is_lasting(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_NONAME
    if getattr(error, "retryable", False):  # as google-auth marks a token server's bad moment
        return False
    return isinstance(error, LASTING_ERRORS) or bool(_LASTING_NAMES.search(type(error).__name__))


def reply_behind(error: BaseException) -> tuple[int, dict[str, str], str]:
    """The HTTP status (or 0), the headers and S3's code, from any library's error."""
    for each in _causes(error):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            about, code = response.get("ResponseMetadata", {}), response.get("Error", {})
            return about.get("HTTPStatusCode", 0), about.get("HTTPHeaders", {}), code.get("Code")
        reply = each if response is None else response  # Azure and the Hub, or aiohttp and ours
        status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
        # aiohttp makes up the status 400 for a reply that it cannot parse.
        is_made_up = type(each).__name__ == "ClientResponseError" and each.__cause__
        if isinstance(status, int) and not is_made_up:
            headers = getattr(reply, "headers", None) or {}
            return status, {name.lower(): value for name, value in headers.items()}, ""
    return 0, {}, ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)


def _asked_pause(error: BaseException) -> float:
    _, headers, _ = reply_behind(error)
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    if until := time_in(asked):
        return until - (time_in(headers.get("date", "")) or time.time())
    # The Hub says that no request remains, and for how long.
    spent = re.search(r"r=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0.0
