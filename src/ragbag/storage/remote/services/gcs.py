"""Google Cloud Storage, through its JSON API. gcsfs finds the credentials and makes the uploads."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, ClassVar

import aiohttp
from gcsfs.core import GCSFileSystem

from ragbag.storage.remote import retries
from ragbag.storage.remote.checksums import best_of
from ragbag.storage.remote.headers import encoding_in, range_header, reply_of
from ragbag.storage.remote.services.base import (
    FolderEntries,
    Info,
    Receiver,
    Service,
    pass_on,
    refuse_failure,
    wait,
)

RESUME_INCOMPLETE = 308


class _FileSystem(GCSFileSystem):  # type: ignore[misc]
    """gcsfs's default class also speaks gRPC, which crashes in a forked child. This one does not.

    Its requests follow ragbag's rule for retries, in place of gcsfs's own.
    """

    @contextlib.asynccontextmanager
    async def open_response(
        self, method: str, url: str, headers: Any, query: dict[str, Any], **options: Any
    ) -> AsyncIterator[Any]:
        session = await self._set_session()
        options |= {"params": self._get_params(query), "headers": self._get_headers(headers)}
        async with session.request(method, url, timeout=self.requests_timeout, **options) as reply:
            if reply.status != RESUME_INCOMPLETE:
                await refuse_failure(reply)
            yield reply

    async def _request(
        self, method: str, path: str, *names: str, headers: Any = None, **query: Any
    ) -> tuple[Any, ...]:
        url = self._format_path(path, names)
        data, body = query.pop("data", None), query.pop("json", None)
        attempts = retries.Retries()
        while True:
            if hasattr(data, "seek"):
                data.seek(0)
            try:
                async with self.open_response(
                    method, url, headers, query, data=data, json=body
                ) as reply:
                    return reply.status, reply.headers, reply.request_info, await reply.read()
            except Exception as error:
                # Only a piece of a long upload is repeated here, so as not to undo the others.
                if "Content-Range" not in (headers or ()):
                    raise
                await asyncio.sleep(attempts.pause_after(error))


class Gcs(Service):
    is_blocking: ClassVar[bool] = False

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._bucket = address.partition("://")[2]
        stall = retries.STALL_SECONDS
        timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
        self._system = _FileSystem(**{"requests_timeout": timeout} | options)

    def _get(self, path: str, *names: str, **query: Any) -> Any:
        return json.loads(wait(self._system._request("GET", path, *names, **query))[-1])

    def stat(self, path: str) -> Info:
        if not path:
            raise IsADirectoryError
        bucket, key, generation = self._system.split_path(self._bucket + path)
        return _info(self._get("b/{}/o/{}", bucket, key, generation=generation))

    def contents(self, path: str) -> FolderEntries | None:
        prefix, contents = f"{path}/"[1:], FolderEntries()
        query = {"prefix": prefix or None, "delimiter": "/"}
        while True:
            page = retries.Retries().run(lambda: self._get("b/{}/o", self._bucket, **query))
            contents.folders += [name[len(prefix) : -1] for name in page.get("prefixes", ())]
            for row in page.get("items", ()):
                contents.files[row["name"][len(prefix) :]] = _info(row)
            if not page.get("nextPageToken"):
                return contents if contents.files or contents.folders or not prefix else None
            query["pageToken"] = page["nextPageToken"]

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        # Unless its encoding is accepted, GCS decodes an object on the way and ignores any range.
        headers = {"Accept-Encoding": info.encoding or "identity"} | range_header(start, stop)
        url = self._system.url(self._bucket + path)

        async def download() -> None:
            request = self._system.open_response("GET", url, headers, {}, auto_decompress=False)
            async with request as response:
                reply = reply_of(response.status, response.headers)
                version = response.headers.get("x-goog-generation")
                # A server that does not name the generation is asked for it afterwards.
                version = info.version if version == info.version.partition(" ")[0] else version
                await pass_on(response, dataclasses.replace(reply, version=version), to)

        wait(download())

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        mode = "overwrite" if overwrite else "create"  # which sends ifGenerationMatch=0
        wait(self._system._put_file(str(source), self._bucket + path, mode=mode))

    def delete(self, path: str) -> None:
        wait(self._system._request("DELETE", "b/{}/o/{}", self._bucket, path[1:]))


def _info(row: dict[str, Any]) -> Info:
    encoding = encoding_in(row.get("contentEncoding"))
    checksum = best_of({"crc32c": row.get("crc32c", ""), "md5": row.get("md5Hash", "")})
    # The ETag also changes with an object's metadata, so it serves only where nothing else does.
    content = checksum.digest.hex() if checksum else row.get("etag", "")
    version = f"{row.get('generation', '')} {content}"
    return Info(None if encoding else int(row["size"]), version, None, encoding, checksum)
