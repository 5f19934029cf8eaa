"""Amazon S3 and the stores that imitate it. s3fs finds the credentials and signs the requests."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from pathlib import Path
from typing import Any, ClassVar

from ragbag.storage.remote.checksums import MD5_OF_PARTS, Checksum
from ragbag.storage.remote.headers import (
    PRECONDITION_FAILED,
    Reply,
    encoding_in,
    etag_in,
    etag_may_be_md5,
    range_header,
    reply_of,
)
from ragbag.storage.remote.retries import GaveUpError, Retries, is_transient, reply_behind
from ragbag.storage.remote.services.base import (
    UPLOAD_MARK,
    FolderEntries,
    Info,
    Receiver,
    Service,
    pass_on,
    wait,
)
from ragbag.storage.threads import in_parallel

PART_BYTES = 50 * 2**20
USUAL_PART_BYTES = [size * 2**20 for size in (8, 16, 5, 64, 100, 128)]
MOST_PARTS = 10_000
NOT_IMPLEMENTED = 501

_MULTIPART_ETAG = re.compile(r"([0-9a-f]{32})-([0-9]+)")


class S3(Service):
    is_blocking: ClassVar[bool] = False

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        super().__init__(address, options)
        self._bucket = address.partition("://")[2]
        self._system = system = self.new_file_system()
        system.retries = 1
        system.config_kwargs = {"retries": {"total_max_attempts": 1}} | system.config_kwargs

    def _object(self, path: str) -> dict[str, str]:
        key, has_version, version = path[1:].rpartition("?versionId=")
        if has_version and self._system.version_aware:
            return {"Key": key, "VersionId": version}
        return {"Key": path[1:]}

    def _request(self, method: str, **arguments: Any) -> Any:
        return self._system._call_s3(method, Bucket=self._bucket, **arguments)

    def _call(self, method: str, **arguments: Any) -> Any:
        return wait(self._request(method, **arguments))

    def _insist(self, method: str, **arguments: Any) -> Any:
        """One of an operation's many requests, whose failure should not undo the others."""
        return Retries().run(lambda: self._call(method, **arguments))

    def stat(self, path: str) -> Info:
        if not path:
            raise IsADirectoryError
        head = self._call("head_object", **self._object(path))
        encoding = encoding_in(head.get("ContentEncoding"))
        return _info(head, None if encoding else head["ContentLength"], encoding)

    def contents(self, path: str) -> FolderEntries | None:
        prefix = f"{path}/"[1:]
        files, folders, more = dict[str, Info](), list[str](), dict[str, str]()
        while True:
            page = self._insist("list_objects_v2", Prefix=prefix, Delimiter="/", **more)
            folders += [row["Prefix"][len(prefix) : -1] for row in page.get("CommonPrefixes", ())]
            for row in page.get("Contents", ()):
                files[row["Key"][len(prefix) :]] = _info(row, row["Size"])
            if not page.get("IsTruncated"):
                break
            more = {"ContinuationToken": page["NextContinuationToken"]}
        if prefix and not files and not folders:
            return None
        if self._seems_encoded(path, files):
            return FolderEntries(dict.fromkeys(files), folders)
        return FolderEntries(dict(files), folders)

    def _seems_encoded(self, path: str, files: dict[str, Info]) -> bool:
        """A listing does not give Content-Encoding, so the largest file answers for its folder."""
        largest = max(files, key=lambda name: files[name].size or 0, default="")
        with contextlib.suppress(GaveUpError):  # if it matters, reading the file will say why
            if largest:
                return bool(Retries().run(lambda: self.stat(f"{path}/{largest}")).encoding)
        return False

    def fetch(self, path: str, info: Info, start: int, stop: int | None, to: Receiver) -> None:
        async def download() -> None:
            wanted = self._object(path) | range_header(start, stop)
            result = await self._request("get_object", **wanted)
            about, body = result["ResponseMetadata"], result["Body"]
            # botocore's own stream would compute checksums on the one thread that all share.
            response = getattr(body, "raw_stream", body)
            with contextlib.closing(response):
                await pass_on(response, reply_of(about["HTTPStatusCode"], about["HTTPHeaders"]), to)

        wait(download())

    def checksum(self, path: str, info: Info, reply: Reply) -> Checksum | None:
        """Only a whole reply has checksums. For an upload in parts, the ETag covers their MD5s."""
        multipart = _MULTIPART_ETAG.fullmatch(info.version)
        if reply.checksum or (reply.start is None and not multipart):
            return reply.checksum
        asked = {"PartNumber": 1} if multipart else {"ChecksumMode": "ENABLED"}
        try:
            head = self._call("head_object", **self._object(path), **asked)
        except OSError as error:
            if is_transient(error):
                raise
            return None  # not every imitation knows of parts
        headers = head["ResponseMetadata"]["HTTPHeaders"]
        if not multipart:
            return reply_of(200, headers).checksum
        # Some imitations answer with the size of the whole object.
        for size in (head["ContentLength"] or 1, PART_BYTES, *USUAL_PART_BYTES):
            if -(-(reply.size or 0) // size) == int(multipart[2]) and etag_may_be_md5(headers):
                digest = bytes.fromhex(multipart[1])
                return Checksum(MD5_OF_PARTS, digest, is_guess=True, part_size=size)
        return None

    def upload(self, source: Path, path: str, *, overwrite: bool) -> None:
        if overwrite:
            return self._upload(source, path[1:], {}, {})
        mark = {UPLOAD_MARK: secrets.token_hex(8)}
        try:
            self._upload(source, path[1:], mark, {"IfNoneMatch": "*"})
        except OSError as error:
            status = reply_behind(error)[0]
            if status == NOT_IMPLEMENTED:  # an imitation that has no conditional writes
                return self._upload(source, path[1:], {}, {})
            if status != PRECONDITION_FAILED or not self._has(path[1:], mark):
                raise

    def _has(self, key: str, mark: dict[str, str]) -> bool:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return set(mark.values()) <= set(
                self._call("head_object", Key=key)["Metadata"].values()
            )
        return False

    def _upload(
        self, source: Path, key: str, metadata: dict[str, str], condition: dict[str, str]
    ) -> None:
        new = {"Key": key} | ({"Metadata": metadata} if metadata else {})
        size = source.stat().st_size
        if size <= 2 * PART_BYTES:
            self._call("put_object", **new, Body=source.read_bytes(), **condition)
            return
        begun = self._call("create_multipart_upload", **new)
        upload = {"Key": key, "UploadId": begun["UploadId"]}
        part_size = max(PART_BYTES, -(-size // MOST_PARTS))

        def send(number: int) -> dict[str, Any]:
            with source.open("rb") as file:
                body = os.pread(file.fileno(), part_size, (number - 1) * part_size)
            sent = self._insist("upload_part", **upload, PartNumber=number, Body=body)
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            parts = list(in_parallel(send, range(1, 1 - (-size // part_size)), remote=True))
            whole = {"MultipartUpload": {"Parts": parts}}
            self._call("complete_multipart_upload", **upload, **whole, **condition)
        except Exception:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", **upload)
            raise

    def delete(self, path: str) -> None:
        self._call("delete_object", Key=path[1:])


def _info(row: dict[str, Any], size: int | None, encoding: str = "") -> Info:
    modified = row["LastModified"].timestamp() // 1 if "LastModified" in row else None
    return Info(size, etag_in(row.get("ETag")) or "", modified, encoding)
