"""The names in a folder of shards, and the manifest that commits one job's shards to it."""

from __future__ import annotations

import dataclasses
import datetime
import json
import re
import secrets
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from ragbag.errors import CorruptFileError, Error, place
from ragbag.storage.files import File, Summary

VERSION = 1
MAX_COUNT = 2**48

_JOB = r"(?P<job>\d{8}T\d{12}-[0-9a-f]{8})"
_SHARD = rf"part-{_JOB}(-[0-9a-f]+)+\.(arrow|tfrecord(\.gz|\.zlib)?)"
SHARD = re.compile(_SHARD)
HIDDEN_SHARD = re.compile(rf"\.{_SHARD}\.tmp")
MANIFEST = re.compile(rf"_manifest-{_JOB}\.json")
MARKER = re.compile(rf"_unfinished-{_JOB}")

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
class Entry:
    name: str
    size: int
    summary: Summary


@dataclasses.dataclass(frozen=True)
class Manifest:
    job: str
    sequence: int
    """One more than that of the last manifest when this one was committed."""

    replaces: list[str] | None
    """In an overwrite, the jobs whose shards it found. It also replaces every earlier manifest."""

    format: str
    fields: dict[str, str]
    metadata: dict[str, Any]
    shards: list[Entry]

    def encode(self) -> bytes:
        return encode(vars(self) | encode_entries(self.shards))

    @classmethod
    def read(cls, file: File) -> Manifest:
        def parse(body: dict[str, Any]) -> Manifest:
            if any(job_of(row["name"], SHARD) != body["job"] for row in body["shards"]):
                raise ValueError("it lists another job's shards")
            replaces = None if body["replaces"] is None else list(map(str, body["replaces"]))
            return cls(
                str(body["job"]),
                int(body["sequence"]),
                replaces,
                str(body["format"]),
                dict(body["fields"]),
                dict(body["metadata"]),
                decode_entries(body),
            )

        return decode(file, parse, "Fetch it again, or delete it to read the shards without it.")


def encode_entries(entries: list[Entry]) -> dict[str, Any]:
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


def decode_entries(body: dict[str, Any]) -> list[Entry]:
    facts = [dict(each) for each in body["facts"]]
    entries = []
    for row in body["shards"]:
        count, size = int(row["records"]), int(row["decoded_bytes"])
        if not (0 <= count < MAX_COUNT and 0 <= size < MAX_COUNT):
            raise ValueError("a count is out of range")
        summary = Summary(count, str(row["digest"]), size, facts[row["facts"]])
        entries.append(Entry(str(row["name"]), int(row["bytes"]), summary))
    return entries


def _checksum(body: Any) -> int:
    """Of the values, so that a tool that changes only spacing or line ends does no harm."""
    return zlib.crc32(json.dumps(body).encode())


def encode(body: dict[str, Any]) -> bytes:
    return json.dumps({"ragbag": VERSION, "crc32": _checksum(body), **body}).encode() + b"\n"


def decode(file: File, parse: Callable[[dict[str, Any]], Parsed], remedy: str) -> Parsed:
    text = file.read(0, file.size)
    try:
        body = json.loads(text)
        if body.pop("ragbag") > VERSION:
            raise Error(f"{place(file.name)}: a newer ragbag wrote this. Upgrade ragbag.")
        if body.pop("crc32") != _checksum(body):
            raise ValueError("it does not match its checksum")
        return parse(body)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        raise CorruptFileError(f"{place(file.name)} is damaged ({e!r}). {remedy}") from None
