"""Making a file's copy in the cache: fetching it, checking it, and undoing its Content-Encoding."""

from __future__ import annotations

import contextlib
import functools
import gzip
import zlib
from collections.abc import Callable

import pyarrow

from ragbag.errors import CorruptFileError, Error, UsageError, place
from ragbag.storage.cache import Entry
from ragbag.storage.remote.headers import GZIP, Reply
from ragbag.storage.remote.transfer import RemoteObject, Transfer, WholeOnlyError
from ragbag.storage.threads import TRANSFERS, in_parallel

ONE_STREAM_BYTES = 2**30
"""Shards are fetched side by side. Only a file larger than this is split among threads too."""

DOWNLOADS = 3
DECODED_BYTES = 4 * 2**20
GZIP_MAGIC = b"\x1f\x8b"
GZIP_SUFFIXES = (".gz", ".tgz", ".bgz")


def download(
    origin: RemoteObject, entry: Entry, changed: Callable[[], Error], *, checks_itself: bool
) -> None:
    """A file that `checks_itself` has checksums of its own, so no time is spent on the store's."""
    info, digests = origin.info, list[bytes]()
    if info.size == 0:
        return
    entry.reserve(info.size or 0)
    for _ in range(DOWNLOADS):
        reply = _fetch(origin, entry, changed)
        if checks_itself or _is_as_stored(origin, entry, reply, digests):
            with contextlib.suppress(_BadEncodingError):
                if reply.encoding:
                    _decode(origin, entry, reply.encoding)
                if info.size not in (None, entry.size):
                    raise changed()
                return
    raise CorruptFileError(
        f"{place(origin.name)}: none of {DOWNLOADS} downloads matched the checksum that the server "
        "gives. Check the connection and any proxy, or upload the file again."
    )


def _fetch(origin: RemoteObject, entry: Entry, changed: Callable[[], Error]) -> Reply:
    transfer = functools.partial(Transfer, origin, changed, entry.write_at)
    size = origin.info.size or 0
    if size > ONE_STREAM_BYTES and origin.info.version:
        step = -(-size // TRANSFERS)
        parts = [transfer(start, min(start + step, size)) for start in range(0, size, step)]
        with contextlib.suppress(WholeOnlyError):
            replies = list(in_parallel(Transfer.run, parts, remote=True))
            entry.resize(size)
            return replies[0]
    whole = transfer()
    reply = whole.run()
    entry.resize(whole.position)
    return reply


def _is_as_stored(origin: RemoteObject, entry: Entry, reply: Reply, earlier: list[bytes]) -> bool:
    """`earlier` collects the digests of this file's downloads that did not match."""
    client, path, info = origin.client, origin.path, origin.info
    checksum = client.call(origin.name, lambda service: service.checksum(path, info, reply))
    wrong_guesses = client.service().wrong_guesses
    if checksum is None or (checksum.is_guess and checksum.algorithm in wrong_guesses):
        return True
    digest = checksum.of(entry.map())
    if checksum.is_guess and digest in earlier:  # two downloads agree, so the guess was wrong
        wrong_guesses.add(checksum.algorithm)
        return True
    earlier.append(digest)
    return digest == checksum.digest


class _BadEncodingError(Exception):
    """The body is not the gzip that it is said to be."""


def _decode(origin: RemoteObject, entry: Entry, encoding: str) -> None:
    if encoding != GZIP:
        raise UsageError(
            f"{place(origin.name)} is sent with Content-Encoding: {encoding}, and ragbag undoes "
            "only gzip. Store it without that encoding, or download it and open the copy."
        )
    # The decoded bytes are added after the encoded ones, so that both lie on the cache's disk.
    encoded_size = entry.size
    try:
        with gzip.open(pyarrow.BufferReader(entry.map().data)) as stream:
            # Servers often say this of a .gz file that they send as it is.
            is_packed = origin.name.lower().endswith(GZIP_SUFFIXES)
            if is_packed and not stream.peek(2).startswith(GZIP_MAGIC):
                return
            while piece := stream.read(DECODED_BYTES):
                entry.write(piece)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _BadEncodingError from None
    decoded = entry.map()[encoded_size:]
    for start in range(0, len(decoded), DECODED_BYTES):
        entry.write_at(start, decoded[start : start + DECODED_BYTES].tobytes())
    entry.resize(len(decoded))
    if origin.info.size == encoded_size != entry.size:
        raise UsageError(
            f"{place(origin.name)} is stored with Content-Encoding: gzip, unlike the largest file "
            "in its folder. Store them all alike, or give a list of the files' URLs."
        )
