"""SFTP, through paramiko."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from stat import S_ISDIR, S_ISLNK
from typing import Any

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

from ragbag.storage.publish import pending_name
from ragbag.storage.remote import retries
from ragbag.storage.remote.headers import Reply
from ragbag.storage.remote.services.base import Connections, FolderEntries, Info, Receiver, Service

PIECE_BYTES = 2**15
"""The most that every server gives for one request."""

PIECES_IN_FLIGHT = 128


class _FileSystem(SFTPFileSystem):  # type: ignore[misc]
    """fsspec's own never reads known_hosts, so it sends the password to any host that answers."""

    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        with contextlib.suppress(paramiko.hostkeys.InvalidHostKey):  # as for @cert-authority
            self.client.load_system_host_keys()
        policy = getattr(self, "host_key_policy", paramiko.AutoAddPolicy())  # new in fsspec
        self.client.set_missing_host_key_policy(policy)
        self.client.connect(self.host, **self.ssh_kwargs)
        self.ftp = self.client.open_sftp()


class Sftp(Service):
    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._connections = Connections(self._connect, lambda system: system.client.close())

    def _connect(self) -> Any:
        in_url = _FileSystem._get_kwargs_from_urls(self.address)
        options = {"timeout": retries.STALL_SECONDS} | in_url | self.options
        system = _FileSystem(**options, skip_instance_cache=True)
        system.ftp.get_channel().settimeout(self.options.get("timeout", retries.STALL_SECONDS))
        return system

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with self._connections.take() as system:
            yield system.ftp

    def stat(self, path: str) -> Info:
        with self._client() as client:
            attributes = client.stat(path or "/")
        if S_ISDIR(attributes.st_mode):
            raise IsADirectoryError
        return _info(attributes)

    def contents(self, path: str) -> FolderEntries | None:
        contents = FolderEntries()
        with self._client() as client:
            if not S_ISDIR(client.stat(path or "/").st_mode):
                return None
            for entry in client.listdir_attr(path or "/"):
                if S_ISDIR(entry.st_mode):
                    contents.folders.append(entry.filename)
                else:
                    is_link = S_ISLNK(entry.st_mode)
                    contents.files[entry.filename] = None if is_link else _info(entry)
        return contents

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        with self._client() as client, client.open(path, "rb") as file:
            size = file.stat().st_size
            to.begin(Reply(start, size))
            stop, step = size if stop is None else stop, PIECE_BYTES * PIECES_IN_FLIGHT
            for first in range(start, stop, step):
                starts = range(first, min(first + step, stop), PIECE_BYTES)
                for piece in file.readv([(at, min(PIECE_BYTES, stop - at)) for at in starts]):
                    to.write(piece)

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        """Under a hidden name first. SFTP's own rename refuses a name that is taken."""
        folder = PurePosixPath(path).parent
        hidden = str(folder / pending_name())
        with self._client() as client:
            _make_folder(client, folder)
            try:
                client.put(str(source), hidden)
                (client.posix_rename if overwrite else client.rename)(hidden, path)
            except OSError:
                with contextlib.suppress(FileNotFoundError):
                    client.remove(hidden)
                if not overwrite and _exists(client, path):
                    raise FileExistsError from None
                raise

    def delete(self, path: str) -> None:
        with self._client() as client:
            client.remove(path)


def _info(attributes: Any) -> Info:
    modified = attributes.st_mtime
    return Info(attributes.st_size, str(float(modified)), settles_at=modified + 1)


def _exists(client: Any, path: str) -> bool:
    try:
        client.stat(path)
    except FileNotFoundError:
        return False
    return True


def _make_folder(client: Any, folder: PurePosixPath) -> None:
    if folder.name and not _exists(client, str(folder)):
        _make_folder(client, folder.parent)
        try:
            client.mkdir(str(folder))
        except OSError:
            if not _exists(client, str(folder)):  # or else another writer has just made it
                raise
