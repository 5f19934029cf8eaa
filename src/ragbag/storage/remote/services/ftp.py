"""FTP, through ftplib."""

from __future__ import annotations

import calendar
import contextlib
import ftplib
import re
import ssl
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ragbag.storage.publish import pending_name
from ragbag.storage.remote import retries
from ragbag.storage.remote.headers import Reply
from ragbag.storage.remote.services.base import Connections, FolderEntries, Info, Receiver, Service

PIECE_BYTES = 2**20
NO_SUCH_FILE = "550"
_DENIED = re.compile("permission|denied|privilege", re.IGNORECASE)
"""FTP has one code for a file that is missing and for one that is forbidden."""


class Ftp(Service):
    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._connections = Connections(
            lambda: self.new_file_system(timeout=retries.STALL_SECONDS),
            lambda system: system.ftp.close(),
        )

    @contextlib.contextmanager
    def _client(self) -> Iterator[ftplib.FTP]:
        with self._connections.take() as system:
            system.ftp.voidcmd("TYPE I")  # a listing leaves it sending text
            yield system.ftp

    def stat(self, path: str) -> Info:
        with self._client() as client:
            try:
                size = client.size(path or "/")
            except ftplib.error_perm as error:
                if _is_folder(client, path):
                    raise IsADirectoryError from None
                if str(error).startswith(NO_SUCH_FILE) and not _DENIED.search(str(error)):
                    raise FileNotFoundError from None
                raise
            with contextlib.suppress(ftplib.error_perm):
                return _info(size, client.voidcmd(f"MDTM {path}").split()[1])
            return Info(size, "")

    def contents(self, path: str) -> FolderEntries | None:
        contents = FolderEntries()
        with self._client() as client:
            if not _is_folder(client, path):  # which also enters it
                return None
            try:
                rows = list(client.mlsd())
            except ftplib.error_perm:  # vsftpd has no MLSD, and no standard says what LIST gives
                return FolderEntries(dict.fromkeys(client.nlst()))
        for name, facts in rows:
            kind = facts.get("type", "").lower()
            if kind == "dir":
                contents.folders.append(name)
            elif kind == "file" and facts.keys() >= {"size", "modify"}:
                contents.files[name] = _info(int(facts["size"]), facts["modify"])
            elif kind not in ("cdir", "pdir"):
                contents.files[name] = None
        return contents

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        with self._client() as client:
            to.begin(Reply(start, client.size(path)))
            with client.transfercmd(f"RETR {path}", start or None) as data:
                while start != stop:
                    piece = data.recv(
                        PIECE_BYTES if stop is None else min(PIECE_BYTES, stop - start)
                    )
                    if not piece:
                        if isinstance(data, ssl.SSLSocket):
                            data.unwrap()
                        break
                    to.write(piece)
                    start += len(piece)
            with contextlib.suppress(ftplib.error_temp):  # hanging up is how a range ends
                client.voidresp()

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        """Under a hidden name first. FTP has no rename that refuses a name that is taken."""
        folder = PurePosixPath(path).parent
        hidden = folder / pending_name()
        with self._client() as client, source.open("rb") as file:
            if not _is_folder(client, str(folder)):
                for each in (*reversed(folder.parents), folder):
                    with contextlib.suppress(ftplib.error_perm):  # it exists
                        client.mkd(str(each))
            client.storbinary(f"STOR {hidden}", file, PIECE_BYTES)
            with contextlib.suppress(ftplib.error_perm):
                if not overwrite and client.size(path) is not None:
                    client.delete(str(hidden))
                    raise FileExistsError
            client.rename(str(hidden), path)

    def delete(self, path: str) -> None:
        self.stat(path)  # to tell a missing file from a refusal
        with self._client() as client:
            client.delete(path)


def _is_folder(client: ftplib.FTP, path: str) -> bool:
    try:
        client.cwd(path or "/")
    except ftplib.error_perm:
        return False
    return True


def _info(size: int | None, modified: str) -> Info:
    seconds = calendar.timegm(time.strptime(modified.partition(".")[0], "%Y%m%d%H%M%S"))
    return Info(size, str(seconds), settles_at=seconds + 1)
