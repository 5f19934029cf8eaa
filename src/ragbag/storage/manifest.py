"""The names in a folder of shards, and the manifest that commits one job's shards to it."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import re
import secrets
import zlib
from collections.abc import Callable, Set
from typing import Any, TypeVar

from ragbag.errors import CorruptFileError, Error, place, quoted
from ragbag.storage.failures import MALFORMED
from ragbag.storage.files import File, Summary
from ragbag.storage.retry import with_fresh_copies

VERSION = 2
MAX_COUNT = 2**48

_JOB = r"(?P<job>\d{8}T\d{12}-[0-9a-f]{8})"
_SHARD = rf"part-{_JOB}(-[0-9a-f]+)+\.(arrow|parquet|tfrecord(\.gz|\.zlib)?)"
SHARD = re.compile(_SHARD)
HIDDEN_SHARD = re.compile(rf"\.{_SHARD}\.tmp")
MANIFEST = re.compile(rf"_manifest-{_JOB}\.json")
MARKER = re.compile(rf"_unfinished-{_JOB}")
COMMIT_LOCK = "_committing"

Parsed = TypeVar("Parsed")


def new_job() -> str:
    """Jobs sort by when they began, so shards keep their order even without their manifests."""
    return f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"


def job_of(name: str, *patterns: re.Pattern[str]) -> str | None:
    return next((match["job"] for each in patterns if (match := each.fullmatch(name))), None)


def hidden_name(shard: str) -> str:
    return f".{shard}.tmp"


def manifest_name(job: str) -> str:
    return f"_manifest-{job}.json"


def marker_name(job: str) -> str:
    return f"_unfinished-{job}"


@dataclasses.dataclass(frozen=True)
class ListedFile:
    name: str
    size: int
    summary: Summary


@dataclasses.dataclass(frozen=True)
class History:
    """What a job's commit left in the folder, so that the next job need not read each manifest."""

    last: str
    running: list[str]
    """This describes the jobs that began no later than `last`, other than these."""

    digest: str
    """Of those jobs' names. It differs once manifests have been moved in or out."""

    fields: dict[str, str]
    """The fields of all their records together."""

    @classmethod
    def of(cls, jobs: Set[str], running: Set[str], fields: dict[str, str]) -> History:
        return cls(max(jobs), sorted(running - jobs), _digest(jobs), fields)

    def described(self, jobs: Set[str]) -> set[str]:
        """Those of a folder's jobs that this describes. It is none of them if it is out of date."""
        earlier = {job for job in jobs if job <= self.last}.difference(self.running)
        return earlier if _digest(earlier) == self.digest else set()


def _digest(jobs: Set[str]) -> str:
    return hashlib.sha256(" ".join(sorted(jobs)).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Manifest:
    job: str
    sequence: int
    """One more than that of the last manifest when this one was committed."""

    replaces: list[str] | None
    """In an overwrite, the jobs that it replaces."""

    format: str
    fields: dict[str, str]
    metadata: dict[str, Any]
    shards: list[ListedFile]

    split: str | None
    """In an append, the split that the names of the folder's other files gave."""

    history: History | None
    """Version 1 has neither this nor `split`."""

    @property
    def is_version_1(self) -> bool:
        return self.history is None

    @property
    def has_records(self) -> bool:
        return any(shard.summary.count for shard in self.shards)

    def encode(self) -> bytes:
        body = vars(self) | {"history": vars(self.history)} | encode_entries(self.shards)
        return encode(body, VERSION)

    @classmethod
    def read(cls, file: File) -> Manifest:
        remedy = "Fetch it again, or delete it to read the shards without it."
        return decode(file, cls._parse, remedy, VERSION)

    @classmethod
    def _parse(cls, body: dict[str, Any]) -> Manifest:
        if any(job_of(row["name"], SHARD) != body["job"] for row in body["shards"]):
            raise ValueError("it lists another job's shards")
        history = None
        if (told := body.get("history")) is not None:
            running = list(map(str, told["running"]))
            history = History(str(told["last"]), running, str(told["digest"]), dict(told["fields"]))
        return cls(
            str(body["job"]),
            int(body["sequence"]),
            None if body["replaces"] is None else list(map(str, body["replaces"])),
            str(body["format"]),
            dict(body["fields"]),
            dict(body["metadata"]),
            decode_entries(body),
            None if body.get("split") is None else str(body["split"]),
            history,
        )


def encode_entries(entries: list[ListedFile]) -> dict[str, Any]:
    """Shards with the same facts share them."""
    distinct: dict[str, int] = {}
    rows = [
        {
            "name": entry.name,
            "bytes": entry.size,
            "records": entry.summary.count,
            "digest": entry.summary.digest,
            "decoded_bytes": entry.summary.size,
            "facts": distinct.setdefault(json.dumps(entry.summary.facts), len(distinct)),
        }
        for entry in entries
    ]
    return {"shards": rows, "facts": list(map(json.loads, distinct))}


def decode_entries(body: dict[str, Any]) -> list[ListedFile]:
    facts = [dict(each) for each in body["facts"]]
    entries = []
    for row in body["shards"]:
        count, size = int(row["records"]), int(row["decoded_bytes"])
        if not (0 <= count < MAX_COUNT and 0 <= size < MAX_COUNT):
            raise ValueError("a count is out of range")
        summary = Summary(count, str(row["digest"]), size, facts[row["facts"]])
        entries.append(ListedFile(str(row["name"]), int(row["bytes"]), summary))
    return entries


def _checksum(body: Any) -> int:
    """Of the values, so that a tool that changes only spacing or line ends does no harm."""
    return zlib.crc32(json.dumps(body).encode())


def encode(body: dict[str, Any], version: int = 1) -> bytes:
    return json.dumps({"ragbag": version, "crc32": _checksum(body), **body}).encode() + b"\n"


def decode(
    file: File, parse: Callable[[dict[str, Any]], Parsed], remedy: str, version: int = 1
) -> Parsed:
    return with_fresh_copies(file, lambda file: _decode(file, parse, remedy, version))


def _decode(
    file: File, parse: Callable[[dict[str, Any]], Parsed], remedy: str, version: int
) -> Parsed:
    text = file.read(0, file.size)
    try:
        body = json.loads(text)
        if body.pop("ragbag") > version:
            raise Error(f"{place(file.name)}: a newer ragbag wrote this. Upgrade ragbag.")
        if body.pop("crc32") != _checksum(body):
            raise ValueError("it does not match its checksum")
        return parse(body)
    except MALFORMED as error:
        raise CorruptFileError(
            f"{place(file.name)} is damaged ({quoted(error)}). {remedy}"
        ) from None
