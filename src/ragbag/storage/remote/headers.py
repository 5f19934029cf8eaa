"""What the headers of an HTTP reply say about its body."""

from __future__ import annotations

import contextlib
import dataclasses
import email.utils
import re
from collections.abc import Mapping

from ragbag.storage.remote.checksums import DIGEST_BYTES, Checksum, best_of, guessed_from

PARTIAL_CONTENT, PRECONDITION_FAILED = 206, 412
GZIP = "gzip"
ENCODINGS = (GZIP, "deflate", "br", "zstd", "compress")
"""Stores send back whatever an uploader called the encoding, such as "utf-8" or "aws-chunked"."""

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_DIGEST_HEADERS = ("digest", "repr-digest", "content-digest", "x-goog-hash")


@dataclasses.dataclass(frozen=True)
class Reply:
    """The start of a download."""

    start: int | None
    """Where in the object the body begins. None if it is the whole object."""

    size: int | None
    """Of the whole object, as it is being sent."""

    version: str | None = None
    """None if the reply does not tell."""

    encoding: str = ""
    checksum: Checksum | None = None


def reply_of(status: int, given: Mapping[str, str]) -> Reply:
    headers: dict[str, str] = {}
    for name, value in given.items():  # GCS repeats x-goog-hash
        before = headers.get(name.lower(), value)
        headers[name.lower()] = value if before == value else f"{before},{value}"
    version, encoding = etag_in(headers.get("etag")), encoding_in(headers.get("content-encoding"))
    if status == PARTIAL_CONTENT:
        if not (part := _CONTENT_RANGE.match(headers.get("content-range", ""))):
            raise ConnectionError("the server sent a part of the file without saying which")
        return Reply(int(part[1]), _number(part[2]), version, encoding)
    # GCS may have decoded an object on the way, and still gives the stored one's checksum.
    is_as_stored = encoding_in(headers.get("x-goog-stored-content-encoding", encoding)) == encoding
    checksum = _checksum_in(headers) if is_as_stored else None
    return Reply(None, _number(headers.get("content-length", "")), version, encoding, checksum)


def range_header(start: int, stop: int | None) -> dict[str, str]:
    if not start and stop is None:
        return {}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}


def etag_in(value: str | None) -> str | None:
    """Without what proxies add when they compress a body: the weak mark, or a suffix."""
    return re.sub('^(W/)?"?|(-+gzip)?"?$', "", value or "") or None


def encoding_in(value: str | None) -> str:
    names = (name.strip().removeprefix("x-") for name in (value or "").lower().split(","))
    return ", ".join(name for name in names if name in ENCODINGS)


def time_in(value: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):  # such as a year past 9999
        if parts := email.utils.parsedate_tz(value):
            return float(email.utils.mktime_tz(parts))
    return None


def etag_may_be_md5(headers: Mapping[str, str]) -> bool:
    """S3's is not one for an object that is encrypted with a KMS key or the customer's own."""
    has_own_key = "x-amz-server-side-encryption-customer-algorithm" in headers
    return not (has_own_key or "kms" in headers.get("x-amz-server-side-encryption", ""))


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _checksum_in(headers: dict[str, str]) -> Checksum | None:
    digests = {name: headers.get(f"x-amz-checksum-{name}", "") for name in DIGEST_BYTES}
    digests["md5"] = headers.get("content-md5") or digests["md5"]
    for item in ",".join(headers.get(name, "") for name in _DIGEST_HEADERS).split(","):
        algorithm, _, digest = item.strip().partition("=")
        digests[algorithm.lower().replace("-", "")] = digest.strip(":")
    etag = etag_in(headers.get("etag")) if etag_may_be_md5(headers) else None
    return best_of(digests) or guessed_from(etag or "")
