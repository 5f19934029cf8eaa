"""Files behind URLs. fsspec moves the bytes, and a file is read from its copy in the cache."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote, unquote, urlsplit

from ragbag.errors import NotFoundError, UsageError, place
from ragbag.schema.dtypes import Array
from ragbag.storage.cache import Entry, cached, refuse_oversized
from ragbag.storage.client import Client, without_credentials
from ragbag.storage.failures import StorageError
from ragbag.storage.files import File
from ragbag.storage.location import Listing, Location
from ragbag.storage.publish import PendingFile, exists
from ragbag.storage.threads import TRANSFERS, in_parallel

VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "sha256",
    "blob_id",
    "Last-Modified",
    "mtime",
    "created",
)
"""What the services call the mark that changes with an object's content, best first."""

PIECE_BYTES = 16 * 2**20
ONE_STREAM_BYTES = 2**30
"""Shards are fetched side by side. Only a file larger than this is split among threads too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemoteFile(File):
    location: RemoteLocation = dataclasses.field(repr=False)
    key: str = dataclasses.field(repr=False, kw_only=False)

    is_remote: ClassVar[bool] = True

    def map(self) -> Array:
        refuse_oversized(self.size, self.name)
        return cached(self.key, "download", self._download, lambda data: len(data) == self.size)

    def _download(self, entry: Entry) -> None:
        entry.reserve(self.size)
        client, path = self.location.client, self.location.path
        if client.is_web:  # not every web server honours a range
            client.call(self.name, functools.partial(self._download_whole, entry))
        else:
            starts = range(0, self.size, PIECE_BYTES)
            fetch = functools.partial(self.read, size=PIECE_BYTES)
            at_once = TRANSFERS if self.size > ONE_STREAM_BYTES else 1
            for first in range(0, len(starts), at_once):
                for piece in in_parallel(fetch, starts[first : first + at_once], remote=True):
                    entry.write(piece)
        # A shard is about to be held against its manifest's digest, which needs no request.
        if self.version and not (self.format and self.summary and self.summary.facts):
            info = client.call(self.name, lambda system: system.info(path))
            if _version(info) != self.version:
                raise self.changed()

    def _download_whole(self, entry: Entry, system: Any) -> None:
        system.get_file(self.location.path, str(entry.path))
        if (size := os.fstat(entry.fileno()).st_size) != self.size:
            raise ConnectionError(f"got {size} of its {self.size} bytes")

    def read(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)
        if start >= stop:
            return b""

        def attempt(system: Any) -> bytes:
            data: bytes = system.cat_file(self.location.path, start=start, end=stop)
            if len(data) == self.size:  # the server ignored the range
                return data[start:stop]
            if len(data) != stop - start:
                raise self.changed()
            return data

        return self.location.client.call(self.name, attempt)

    def refreshed(self) -> Self:
        """A download checks the version anyway, so no request is spent here."""
        return self


def _version(info: dict[str, Any]) -> str:
    mark = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    # A listing and a look at one file may give the same time in different types.
    return str(mark.timestamp() if isinstance(mark, datetime.datetime) else mark).strip('"')


def remote_location(url: str, options: Mapping[str, Any] | None) -> RemoteLocation:
    client = Client(url, options)
    return RemoteLocation(client, client.connect())


class RemoteLocation(Location):
    def __init__(self, client: Client, path: str) -> None:
        self.client, self.path = client, path
        self.name = without_credentials(client.url_of(path))

    @property
    def parent(self) -> RemoteLocation:
        above = self.path.rstrip("/").rpartition("/")[0]
        return RemoteLocation(self.client, f"{above}/" if self.client.is_web else above)

    def __truediv__(self, name: str) -> RemoteLocation:
        part = quote(name) if self.client.is_web else name
        return RemoteLocation(self.client, f"{self.path.rstrip('/')}/{part}")

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self.client.call(self.name, lambda fs: getattr(fs, method)(*arguments, **options))

    def file(self) -> File:
        info = self._call("info", self.path)
        if info["type"] == "directory":
            raise NotFoundError(f"{place(self.name)} is a folder. End its URL with a slash.")
        return self._file(info)

    def _file(self, info: dict[str, Any]) -> File:
        if info.get("size") is None:
            raise StorageError(
                f"{place(self.name)}: the server does not give this file's size. "
                "Download it, and open the copy."
            )
        version = _version(info)
        # With no version, a copy from an earlier run could be out of date.
        key = f"{self.client.url_of(self.path)}|{info['size']}|{version or secrets.token_hex()}"
        key += f"|{info.get('LastModified')}"  # an object that was put back has its old ETag
        return RemoteFile(self.name, info["size"], key, version, location=self)

    def listing(self) -> Listing | None:
        if self.client.is_web:
            return self._links() if self.path.endswith("/") else None
        try:
            infos = self._call("ls", self.path, detail=True)
        except NotFoundError:
            return None
        files, folders = {}, []
        for info in infos:
            if info["name"].strip("/") == self.path.strip("/"):
                if info["type"] == "file" and info["size"]:
                    return None
                continue  # the empty object that stands for a folder
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                folders.append(name)
            else:
                files[name] = (self / name)._file(info)
        return Listing(files, folders)

    def _links(self) -> Listing:
        """A web server's folder is the page that links to its files."""
        links = [urlsplit(link) for link in self._call("ls", self.path, detail=False)]
        base = urlsplit(self.path).path
        names = {unquote(link.path[len(base) :]) for link in links if link.path.startswith(base)}
        names = {name for name in names if name.strip("./") and "/" not in name[:-1]}
        leaves = [name for name in names if not name.endswith("/")]
        files = in_parallel(lambda name: (self / name).file(), leaves, remote=True)
        folders = [name[:-1] for name in names if name.endswith("/")]
        return Listing(dict(zip(leaves, files, strict=True)), folders)

    def workplace(self) -> Path:
        if self.client.is_web:
            raise UsageError(
                f"{place(self.name)}: web URLs are read-only. Write to s3:// or gs://."
            )
        return Path(tempfile.gettempdir())

    def put(self, pending: PendingFile, *, overwrite: bool) -> None:
        try:
            if not overwrite:
                self.refuse_existing()
            mode = "overwrite" if overwrite else "create"

            def upload(system: Any) -> None:
                try:
                    system.put_file(str(pending.path), self.path, mode=mode)
                except FileExistsError:
                    raise exists(self.name) from None

            self.client.call(self.name, upload)
        finally:
            pending.discard()

    def refuse_existing(self) -> None:
        try:
            self._call("info", self.path)
        except NotFoundError:
            return
        raise exists(self.name)

    def delete(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            try:
                self._call("rm_file", (self / name).path)
            except NotFoundError:
                return

        list(in_parallel(remove, list(names), remote=True))
