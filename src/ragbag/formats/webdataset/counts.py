"""The numbers of records that other tools leave beside shards, which save fetching each one."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ragbag.errors import Error
from ragbag.limits import MAX_DESCRIPTION_BYTES
from ragbag.storage.failures import MALFORMED
from ragbag.storage.files import File, Summary
from ragbag.storage.threads import in_parallel

LISTS: dict[str, Callable[[Any], Iterable[tuple[str, Any]]]] = {
    "sizes.json": lambda open_clip: open_clip.items(),
    "shardindex.json": lambda wids: [(s["url"], s["nsamples"]) for s in wids["shardlist"]],
    "_info.json": lambda timm: [
        pair
        for split in timm["splits"].values()
        for pair in zip(split["filenames"], split["shard_lengths"], strict=True)
    ],
}
"""By its name, how a file that describes a folder gives each shard's name and count."""

STATS_SUFFIX = "_stats.json"
"""img2dataset writes such a file for each shard."""

MAX_COUNT = 2**32


def with_counts(files: Sequence[File]) -> list[File]:
    """Remote shards get the summaries that their counts give, but for the first, whose members
    show the fields. Local ones are indexed instead, which is quick and cannot be out of date.
    """
    folders: dict[str, list[File]] = {}
    for file in files[1:]:
        if file.is_remote and not file.summary:
            folders.setdefault(posixpath.dirname(file.name), []).append(file)
    counts = {
        file.key: count
        for shards in folders.values()
        for file, count in zip(shards, _counts_of(shards), strict=True)
        if type(count) is int and 0 <= count < MAX_COUNT
    }
    return [*files[:1], *(_summarised(file, counts.get(file.key)) for file in files[1:])]


def _summarised(file: File, count: int | None) -> File:
    if count is None or file.summary:
        return file
    return file.replace(summary=Summary(count, f"{file.size}:{file.version}", file.size, {}))


def _counts_of(shards: list[File]) -> list[Any]:
    def listed(name: str) -> Any:
        def by_name(content: Any) -> dict[str, Any]:
            return {posixpath.basename(path): count for path, count in LISTS[name](content)}

        return _read(shards[0], name, by_name)

    def successes(shard: File) -> Any:
        stem = posixpath.basename(shard.name).partition(".")[0]
        return _read(shard, f"{stem}{STATS_SUFFIX}", lambda stats: stats["successes"])

    for counts in filter(None, in_parallel(listed, list(LISTS), remote=True)):
        return [counts.get(posixpath.basename(shard.name)) for shard in shards]
    if (first := successes(shards[0])) is None:
        return [None] * len(shards)
    return [first, *in_parallel(successes, shards[1:], remote=True)]


def _read(shard: File, name: str, parse: Callable[[Any], Any]) -> Any:
    """None if the file is not there or is something else. The shards are then counted instead."""
    try:
        return parse(json.loads(shard.beside(name).read(0, MAX_DESCRIPTION_BYTES)))
    except (Error, *MALFORMED):
        return None
