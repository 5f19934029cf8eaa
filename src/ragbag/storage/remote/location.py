"""A URL, and the few things that ragbag does there."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ragbag.credentials import without_credentials
from ragbag.errors import NotFoundError, UsageError, place
from ragbag.storage.cache_folder import make_private, own_folder_in
from ragbag.storage.failures import RefusedError
from ragbag.storage.files import File
from ragbag.storage.location import Listing, Location
from ragbag.storage.publish import PendingFile, exists
from ragbag.storage.remote.client import Client
from ragbag.storage.remote.file import remote_file
from ragbag.storage.remote.headers import PRECONDITION_FAILED
from ragbag.storage.remote.retries import reply_behind
from ragbag.storage.remote.services.base import Info, Service
from ragbag.storage.remote.transfer import RemoteObject
from ragbag.storage.threads import in_parallel

UNREADABLE = Info(1, "")
"""Stands for a listed file that is missing or forbidden. It must fail if it is read, and not just
be left out."""


def remote_location(url: str, options: Mapping[str, Any] | None) -> RemoteLocation:
    client = Client(url, options)
    return RemoteLocation(client, client.path)


class RemoteLocation(Location):
    def __init__(self, client: Client, path: str) -> None:
        self.client, self.path = client, path
        url = client.url_of(path)
        self.name = without_credentials(url.partition("?")[0] if client.is_web else url)

    @property
    def parent(self) -> RemoteLocation:
        path, query = self._without_query()
        above = path.rstrip("/").rpartition("/")[0]
        return RemoteLocation(self.client, f"{above}/{query}" if self.client.is_web else above)

    def __truediv__(self, name: str) -> RemoteLocation:
        path, query = self._without_query()
        part = quote(name, errors="surrogateescape") if self.client.is_web else name
        return RemoteLocation(self.client, f"{path.rstrip('/')}/{part}{query}")

    def _without_query(self) -> tuple[str, str]:
        """The query of a web URL may be a token, which the files beside it need too."""
        path, mark, query = self.path.partition("?")
        return (path, mark + query) if self.client.is_web else (self.path, "")

    def _stat(self) -> Info:
        return self.client.call(self.name, lambda service: service.stat(self.path))

    def file(self) -> File:
        return self._file(self._stat())

    def _file(self, info: Info) -> File:
        return remote_file(RemoteObject(self.client, self.path, self.name, info))

    def listing(self) -> Listing | None:
        try:
            contents = self.client.call(self.name, lambda service: service.contents(self.path))
        except NotFoundError:
            return None
        except RefusedError:
            if not self.client.is_web and self._is_file():  # one may get what one may not list
                return None
            raise
        if contents is None:
            return None
        # An empty name is the object that stands for the folder itself, or a doubled slash.
        infos = {name: info for name, info in contents.files.items() if name}
        slow = [name for name, info in infos.items() if info is None or info.size is None]
        found = in_parallel(lambda name: (self / name)._examine(infos[name]), slow, remote=True)
        examined = dict(zip(slow, found, strict=True))
        folders = dict.fromkeys([*contents.folders, *(n for n in slow if examined[n] is None)])
        files = {}
        for name, info in infos.items():
            file = examined[name] if name in examined or not info else (self / name)._file(info)
            if file is not None and (file.size or name not in folders):
                files[name] = file
        return Listing(files, list(filter(None, folders)))

    def _examine(self, info: Info | None) -> File | None:
        """An entry that its folder's listing said too little about. None if it is a folder."""

        def stat(service: Service) -> Info | None:
            with contextlib.suppress(IsADirectoryError):
                return service.stat(self.path)
            return None

        try:
            info = info or self.client.call(self.name, stat)
            return self._file(info) if info else None
        except (NotFoundError, RefusedError):
            return self._file(UNREADABLE)

    def _is_file(self) -> bool:
        try:
            self._stat()
        except (NotFoundError, RefusedError):  # if one may not list, S3 says 403 for 404
            return False
        return True

    def workplace(self) -> Path:
        if self.client.is_web:
            raise UsageError(
                f"{place(self.name)}: web URLs are read-only. Write to s3://, gs:// or az://."
            )
        # Where files being written have names, other users must not be able to read them.
        folder = own_folder_in(Path(tempfile.gettempdir()))
        return folder if make_private(folder) else folder.parent

    def put(self, pending: PendingFile, *, overwrite: bool) -> None:
        attempts = 0

        def upload(service: Service) -> bool:
            nonlocal attempts
            attempts += 1
            try:
                service.upload(pending.path, self.path, overwrite=overwrite)
            except Exception as error:
                is_taken = reply_behind(error)[0] == PRECONDITION_FAILED
                if overwrite or not (is_taken or isinstance(error, FileExistsError)):
                    raise
                return False
            return True

        try:
            if not overwrite:
                self.refuse_existing()  # for the stores that ignore the condition
            # An earlier attempt may have succeeded, with only its answer lost.
            if not (self.client.call(self.name, upload) or (attempts > 1 and self._holds(pending))):
                raise exists(self.name)
        finally:
            pending.discard()

    def _holds(self, pending: PendingFile) -> bool:
        ours, stored = pending.map(), self.file()
        return stored.size == len(ours) and stored.map().data == ours.data

    def refuse_existing(self) -> None:
        if self._is_file():
            raise exists(self.name)

    def delete(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with contextlib.suppress(NotFoundError):
                self.client.call(self.name, lambda service: service.delete((self / name).path))

        list(in_parallel(remove, list(names), remote=True))
