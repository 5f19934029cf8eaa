"""Any other file system of fsspec's, through the methods that all of them have."""

from __future__ import annotations

import datetime
from pathlib import Path
from typing import Any

import fsspec

from ragbag.storage.remote.headers import Reply
from ragbag.storage.remote.services.base import FolderEntries, Info, Receiver, Service

VERSION_KEYS = ("ETag", "etag", "generation", "sha256", "xet_hash", "blob_id", "mtime", "created")
"""What file systems call the mark that changes with a file's content, best first."""

PIECE_BYTES = 16 * 2**20


class Generic(Service):
    """Its address is a whole URL, and its paths are as the file system spells them."""

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self.system, self.path = fsspec.url_to_fs(address, **options)

    def stat(self, path: str) -> Info:
        self.system.invalidate_cache()  # a remembered listing would hide what others have written
        details = self.system.info(path)
        if details["type"] == "directory":
            raise IsADirectoryError
        return _info(details)

    def contents(self, path: str) -> FolderEntries | None:
        self.system.invalidate_cache()
        contents = FolderEntries()
        for details in self.system.ls(path, detail=True):
            name = details["name"].rstrip("/").rpartition("/")[2]
            if details["name"].strip("/") == path.strip("/"):
                if details["type"] == "file" and details["size"]:
                    return None
            elif details["type"] == "directory":
                contents.folders.append(name)
            else:
                contents.files[name] = _info(details)
        return contents

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        if info.size is None:
            to.begin(Reply(None, None))
            to.write(self.system.cat_file(path))
            return
        to.begin(Reply(start, info.size))
        stop = info.size if stop is None else stop
        for first in range(start, stop, PIECE_BYTES):
            to.write(self.system.cat_file(path, start=first, end=min(first + PIECE_BYTES, stop)))

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        self.system.put_file(str(source), path, **{} if overwrite else {"mode": "create"})

    def delete(self, path: str) -> None:
        self.system.rm_file(path)


def _info(details: dict[str, Any]) -> Info:
    mark = next((details[key] for key in VERSION_KEYS if details.get(key)), "")
    # A listing and a look at one file may give the same time in different types.
    version = str(mark.timestamp() if isinstance(mark, datetime.datetime) else mark)
    return Info(details.get("size"), version.strip('"'))
