"""Which of a folder's files are data, and of what kind. The formats are the caller's to know."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

from ragbag.storage.files import File
from ragbag.storage.location import Listing, Location
from ragbag.storage.threads import ask_each

SAMPLES = 3
"""Files that are looked into, of those whose unknown names differ only in their numbers."""

MISSES = 16
"""A suffix is not looked into again once this many of its files were not data, and none was."""

GZIP_BITS, HEAD_BYTES = 31, 2**16

_NEVER_DATA = re.compile(
    r"\.|events\.out\.tfevents|cache-.*\.arrow\Z|_[^.]*(\.json)?\Z"
    r"|(readme|licen[cs]e|notice|thumbs\.db|desktop\.ini)\Z"
    r"|(dataset_infos?|dataset_dict|state|features|config|sizes|shardindex|[0-9]+_stats)\.json\Z",
    re.IGNORECASE,
)
"""Hidden files, TensorBoard's logs, what Hugging Face's `map` leaves, marks and descriptions."""

_NOTE = re.compile(
    r"^_(?!.*\.tfr)|_idx$|\.(idx|tfindex|index|fai|gzi|txt|md|rst|cff|ya?ml|toml|crc|md5|sha256"
    r"|spec|pbtxt|lock|tmp|log|py|sh|ipynb|html)$",
    re.IGNORECASE,
)
"""Indexes, checksums, prose and code, unless a format claims the suffix."""

COPY = re.compile(
    r"(~|\.(bak|backup|old|orig|part|partial|crdownload|gstmp|incomplete))$", re.IGNORECASE
)
"""Backups and unfinished downloads, whose content would pass for data."""

_TEXT_TABLE = re.compile(r"\.(jsonl?|csv|tsv)$", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]+")


@dataclasses.dataclass(frozen=True)
class Kind:
    """The files of one format."""

    name: str
    weight: float = 1.0
    """What each file counts for, when a folder has several kinds and the most numerous is read.

    It is less for a kind that often lies beside other data, and infinite for one that never does.
    """

    is_one_record: bool = False
    """Each file is a record, as pictures are. They are found as one `FileGroup`."""


SHARDS = Kind("ragbag's shards", math.inf)
UNKNOWN = Kind("unknown", 0.0)

Described: TypeAlias = Callable[[Location, Listing, str | None], list[File] | None]


@dataclasses.dataclass(frozen=True)
class Catalog:
    """What the formats know."""

    by_name: Callable[[str], Kind | None]
    """The kind that a file's suffix implies."""

    by_content: Callable[[File], Kind | None]
    described: Described
    """Gives a split's files if the folder is one that a format describes in its own way."""


def may_be_shard(name: str) -> bool:
    """Whether a file may hold records in a format that folders of shards are written in."""
    return not (_NEVER_DATA.match(name) or _NOTE.search(name) or _TEXT_TABLE.search(name))


def _was_unpacked(kind: Kind, packed: File, plain: File) -> bool:
    """Whether `plain`, whose name lacks the last suffix of `packed`, has the same records."""
    if kind.weight < SHARDS.weight:
        return True
    # ragbag writes both x.tfrecord and x.tfrecord.gz, so their names prove nothing. Their sizes
    # and their first bytes must agree too. gzip ends with the low 32 bits of the unpacked size.
    if packed.read(max(0, packed.size - 4), 4) != (plain.size % 2**32).to_bytes(4, "little"):
        return False
    try:
        head = zlib.decompressobj(GZIP_BITS).decompress(packed.read(0, HEAD_BYTES), HEAD_BYTES)
    except zlib.error:
        return False
    return head == plain.read(0, len(head))


class Classifier:
    """Sorts the files of one search by kind."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._misses: collections.Counter[str] = collections.Counter()
        self._hits: set[str] = set()

    def sort(self, names: list[str], files: Mapping[str, File]) -> dict[Kind, list[str]]:
        """Each kind's names, in no order. Notes and the like are left out."""
        by_suffix: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for name in names:
            if not _NEVER_DATA.match(name):
                rest, _, suffix = name.rpartition(".")
                inner = rest.rpartition(".")[2] if "." in rest else ""  # as in .jsonl.gz
                by_suffix[inner if inner.isalpha() else "", suffix].append(name)
        kinds: dict[Kind, list[str]] = collections.defaultdict(list)
        unknown: list[str] = []
        present = files if len(names) == len(files) else set(names)  # a glob may name only some
        for (inner, suffix), alike in by_suffix.items():
            kind = self._catalog.by_name(alike[0])
            if kind is None:
                for name in itertools.filterfalse(_NOTE.search, alike):
                    (kinds[UNKNOWN] if COPY.search(name) else unknown).append(name)
            elif suffix == "parquet" and ("", "tar") in by_suffix:
                # img2dataset describes each tar in a Parquet file of the same name.
                for name in alike:
                    kinds[UNKNOWN if f"{name[: -len(suffix)]}tar" in present else kind].append(name)
            elif inner or suffix == "gz":
                for name in alike:
                    plain = name.rpartition(".")[0]
                    is_copy = plain in present and _was_unpacked(kind, files[name], files[plain])
                    kinds[UNKNOWN if is_copy else kind].append(name)
            else:
                kinds[kind] += alike
        for kind, alike in self._by_content(unknown, files):
            kinds[kind] += alike
        return kinds

    def _by_content(
        self, names: list[str], files: Mapping[str, File]
    ) -> list[tuple[Kind, list[str]]]:
        """Names that differ only in their numbers share a kind, so a damaged shard still counts."""
        series: dict[str, list[str]] = collections.defaultdict(list)
        for name in names:
            series[_NUMBER.sub("0", name)].append(name)

        def look_into(shape: str) -> tuple[Kind, list[str]]:
            suffix = shape.rpartition(".")[2] if "." in shape else ""
            if suffix in self._hits or not suffix or self._misses[suffix] < MISSES:
                for name in series[shape][:SAMPLES]:
                    if files[name].size and (kind := self._catalog.by_content(files[name])):
                        self._hits.add(suffix)
                        return kind, series[shape]
                    self._misses[suffix] += 1
            return UNKNOWN, series[shape]

        is_remote = bool(names) and files[names[0]].is_remote
        return list(ask_each(look_into, list(series), remote=is_remote))
