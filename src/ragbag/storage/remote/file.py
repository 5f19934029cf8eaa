"""A remote file, which is read from its copy in the cache or by ranges."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import secrets
from typing import ClassVar, Self

from ragbag.schema.dtypes import Array
from ragbag.storage.cache import Entry, cache_limit, cached, load, refuse_oversized
from ragbag.storage.cache_folder import END_OF_FILE_KEY
from ragbag.storage.files import File
from ragbag.storage.remote.download import download
from ragbag.storage.remote.transfer import RemoteObject, Transfer, WholeOnlyError

CACHED_RANGE_BYTES = 2**20
"""Heads and footers are kept, so that a second open fetches nothing. Larger ranges are data, of
which the reader keeps what it decodes."""

SHARE_OF_CACHE = 8
"""A file that would take more than this fraction is not fetched whole for a part's sake."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemoteFile(File):
    origin: RemoteObject = dataclasses.field(repr=False)

    is_remote: ClassVar[bool] = True

    def beside(self, name: str) -> File:
        from ragbag.storage.remote.location import RemoteLocation  # which makes these files

        return (RemoteLocation(self.origin.client, self.origin.path).parent / name).file()

    def map(self) -> Array:
        refuse_oversized(self.size, self.name)
        data = self._copy()
        if len(data) != self.size:
            raise self.changed()
        return data

    def _copy(self) -> Array:
        def build(entry: Entry) -> None:
            checks_itself = bool(self.format and self.summary and self.summary.facts)
            download(self.origin, entry, self.changed, checks_itself=checks_itself)

        return cached(self.key, "download", build)

    def read(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)
        if start >= stop:
            return b""
        whole = load(self.key, "download")
        if whole is None and not self._is_better_whole(stop - start):
            with contextlib.suppress(WholeOnlyError):
                if stop - start > CACHED_RANGE_BYTES:
                    return self._fetch(start, stop)

                def build(entry: Entry) -> None:
                    entry.write(self._fetch(start, stop))

                return cached(f"{self.key}{start}-{stop}", "range", build).tobytes()
        return (self.map() if whole is None else whole)[start:stop].tobytes()

    def _is_better_whole(self, wanted: int) -> bool:
        """Only a whole file can be checked, and only a version shows that two parts are of one."""
        info = self.origin.info
        is_preferred = 2 * wanted >= self.size or not info.version
        return info.size is None or (is_preferred and self.size <= cache_limit() // SHARE_OF_CACHE)

    def _fetch(self, start: int, stop: int) -> bytes:
        pieces: list[bytes] = []

        def store(position: int, data: bytes) -> None:
            if position == start:
                pieces.clear()
            pieces.append(data)

        Transfer(self.origin, self.changed, store, start, stop).run()
        return b"".join(pieces)

    def refreshed(self) -> Self:
        """Every request checks the version anyway, so none is spent here."""
        return self


def remote_file(origin: RemoteObject) -> RemoteFile:
    info = origin.info
    # With no version, a copy from an earlier open could be out of date.
    version = info.version or secrets.token_hex()
    modified = None if origin.client.is_web else info.modified
    identity = f"{origin.client.identity_of(origin.path)}|{info.size}|{version}|{modified}"
    key = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest() + END_OF_FILE_KEY
    file = RemoteFile(origin.name, info.size or 0, key, info.version, origin=origin)
    if info.size is not None:
        return file

    def measure(entry: Entry) -> None:
        entry.write(b"%d" % len(file._copy()))

    return file.replace(size=int(cached(key, "size", measure).tobytes()))
