"""Azure Blob Storage and Data Lake Gen2. adlfs finds the credentials and sets up Azure's client."""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import Any, ClassVar

from azure.core.exceptions import ResourceExistsError

from ragbag.storage.remote import retries
from ragbag.storage.remote.checksums import Checksum
from ragbag.storage.remote.headers import Reply, encoding_in, etag_in
from ragbag.storage.remote.services.base import (
    UPLOAD_MARK,
    FolderEntries,
    Info,
    Receiver,
    Service,
    wait,
)

PIECE_BYTES = 8 * 2**20
"""Azure's client gives nothing of a reply until all of it has come."""

ONE_REQUEST_BYTES = 64 * 2**20
"""Azure's client uploads a larger file in blocks."""

BLOCKS_AT_ONCE = 4
FOLDER_MARKS = ("hdi_isfolder", "is_directory")


class Azure(Service):
    is_blocking: ClassVar[bool] = False

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._system = self.new_file_system()
        self._host = address.partition("://")[2]
        names = ("connection_timeout", "read_timeout")
        self._timeouts = {name: options.get(name, retries.STALL_SECONDS) for name in names}
        self._once = {"retry_total": 0, **self._timeouts}

    def _split(self, path: str) -> tuple[str, str]:
        """The container and the name. A URL's host is a container, an account, or both."""
        container, has_account, _ = self._host.partition("@")
        if "." in container and not has_account:
            container, _, name = path[1:].partition("/")
            return container, name
        return container, path[1:]

    def _blob(self, path: str) -> Any:
        path, has_version, version = path.partition("?versionid=")
        container, name = self._split(path)
        if not name:
            raise IsADirectoryError
        client = self._system.service_client
        return client.get_blob_client(container, name, version_id=version if has_version else None)

    def stat(self, path: str) -> Info:
        properties = wait(self._blob(path).get_blob_properties(**self._once))
        if _is_folder(properties):
            raise IsADirectoryError
        return _info(properties)

    def contents(self, path: str) -> FolderEntries | None:
        container, name = self._split(path)
        prefix, contents = name and f"{name}/", FolderEntries()
        client = self._system.service_client.get_container_client(container)

        async def walk() -> None:
            async for row in client.walk_blobs(prefix or None, ["metadata"], **self._once):
                name = row.name[len(prefix) :]
                if name.endswith("/") or _is_folder(row):
                    contents.folders.append(name.rstrip("/"))
                else:
                    contents.files[name] = _info(row)

        wait(walk())
        return contents if contents.files or contents.folders or not prefix else None

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        blob = self._blob(path)
        while True:
            length = PIECE_BYTES if stop is None else min(PIECE_BYTES, stop - start)
            piece = wait(blob.download_blob(start, length, decompress=False, **self._once))
            size = int(piece.properties.content_range.rpartition("/")[2])
            to.begin(Reply(start, size, etag_in(piece.properties.etag), info.encoding))
            to.write(wait(piece.readall()))
            start += length
            if start >= (size if stop is None else stop):
                return

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        blob, size = self._blob(path), source.stat().st_size
        mark = {} if overwrite else {UPLOAD_MARK: secrets.token_hex(8)}
        # For an upload in blocks the client's own retries stay on, as they repeat just one block.
        options = {"metadata": mark, "max_concurrency": BLOCKS_AT_ONCE}
        options |= self._once if size <= ONE_REQUEST_BYTES else self._timeouts
        with source.open("rb") as file:
            try:
                wait(blob.upload_blob(file, length=size, overwrite=overwrite, **options))
            except ResourceExistsError:  # which stands for any conflict, such as a lease
                if overwrite:
                    raise
                if wait(blob.get_blob_properties(**self._once)).metadata != mark:
                    raise FileExistsError from None

    def delete(self, path: str) -> None:
        wait(self._blob(path).delete_blob(**self._once))


def _is_folder(properties: Any) -> bool:
    metadata = {name.lower(): value for name, value in (properties.metadata or {}).items()}
    return any(metadata.get(mark) == "true" for mark in FOLDER_MARKS)


def _info(properties: Any) -> Info:
    settings = properties.content_settings
    encoding = encoding_in(settings.content_encoding)
    checksum = Checksum("md5", bytes(settings.content_md5)) if settings.content_md5 else None
    size = None if encoding else properties.size
    return Info(size, etag_in(properties.etag) or "", None, encoding, checksum)
