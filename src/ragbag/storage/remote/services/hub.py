"""Repositories on the Hugging Face Hub. huggingface_hub finds the token and makes the commits.

Reads go to the Hub's API directly, because the library's file system remembers listings for ever,
fetches far more than it is asked for, and has retries of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from ragbag.storage.remote import retries
from ragbag.storage.remote.checksums import GIT_BLOB, Checksum
from ragbag.storage.remote.headers import etag_in, range_header, reply_of
from ragbag.storage.remote.services.base import FolderEntries, Info, Receiver, Service

NO_SUCH_METHOD = (404, 405, 501)


class Hub(Service):
    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._system = self.new_file_system()

    def _resolve(self, path: str) -> Any:
        try:
            return self._system.resolve_path(self.address + path)
        except FileNotFoundError:
            self._system.invalidate_cache()  # the repository or the revision may yet be made
            raise

    @contextlib.contextmanager
    def _open(
        self, method: str, url: str, headers: dict[str, str], **options: Any
    ) -> Iterator[Any]:
        headers = build_hf_headers(token=self._system.token) | headers
        options |= {"timeout": retries.STALL_SECONDS, "follow_redirects": True}
        with get_session().stream(method, url, headers=headers, **options) as response:
            if response.status_code >= 300:
                response.read()
                text = response.headers.get("X-Error-Message") or response.text
                raise retries.StatusError(response.status_code, response.headers, text)
            yield response

    def _ask(self, method: str, url: str, **options: Any) -> tuple[Any, str | None]:
        """An answer, and the URL of its next page."""
        with self._open(method, url, {}, **options) as response:
            response.read()
            return response.json(), response.links.get("next", {}).get("url")

    def _api(self, place: Any, question: str) -> str:
        repository = f"{self._system.endpoint}/api/{place.repo_type}s/{place.repo_id}"
        return f"{repository}/{question}/{quote(place.revision, safe='')}"

    def _rows(self, place: Any, folder: str) -> Iterator[dict[str, Any]]:
        url: str | None = self._api(place, "tree") + (folder and "/" + quote(folder, safe=""))
        while url:
            rows, url = retries.Retries().run(functools.partial(self._ask, "GET", url))
            yield from rows

    def stat(self, path: str) -> Info:
        place, rows = self._resolve(path), None
        if not (name := place.path_in_repo):
            raise IsADirectoryError
        try:
            rows, _ = self._ask("POST", self._api(place, "paths-info"), data={"paths": name})
        except retries.StatusError as error:
            if error.status not in NO_SUCH_METHOD:
                raise
        if not isinstance(rows, list):  # a mirror may serve nothing but listings and files
            rows = self._rows(place, name.rpartition("/")[0])
        for row in rows:
            if row["path"] == name and row["type"] == "file":
                return _info(row)
        raise FileNotFoundError

    def contents(self, path: str) -> FolderEntries | None:
        place, contents = self._resolve(path), FolderEntries()
        for row in self._rows(place, place.path_in_repo):
            name = row["path"].rpartition("/")[2]
            if row["path"] == place.path_in_repo:
                return None
            if row["type"] == "file":
                contents.files[name] = _info(row)
            else:
                contents.folders.append(name)
        return contents

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        place = self._resolve(path)
        where = {"repo_type": place.repo_type, "revision": place.revision}
        url = hf_hub_url(place.repo_id, place.path_in_repo, endpoint=self._system.endpoint, **where)
        headers = {"Accept-Encoding": "identity"} | range_header(start, stop)
        with self._open("GET", url, headers) as response:
            # The Hub names a large file's hash as it redirects to a store, which has other ETags.
            names = ("X-Linked-Etag", "ETag")
            tags = {etag_in(r.headers.get(n)) for r in (*response.history, response) for n in names}
            version = info.version if info.version in tags else None
            reply = reply_of(response.status_code, response.headers)
            to.begin(dataclasses.replace(reply, version=version))
            for chunk in response.iter_raw():
                to.write(chunk)

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        self._system.put_file(str(source), self.address + path)

    def delete(self, path: str) -> None:
        self._system.rm_file(self.address + path)


def _info(row: dict[str, Any]) -> Info:
    if large := row.get("lfs"):
        version, checksum = large["oid"], Checksum("sha256", bytes.fromhex(large["oid"]))
        return Info(row["size"], version, checksum=checksum)
    is_sha1 = re.fullmatch("[0-9a-f]{40}", row["oid"])
    blob = Checksum(GIT_BLOB, bytes.fromhex(row["oid"]), is_guess=True) if is_sha1 else None
    return Info(row["size"], row["oid"], checksum=blob)
