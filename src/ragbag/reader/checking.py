"""Reading whole files to find what is damaged: to report it, or to leave it out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ragbag.batch.columns import Batch
from ragbag.errors import CorruptFileError, Error, SchemaError
from ragbag.progress import Progress
from ragbag.reader.decode import damage_in
from ragbag.reader.file_list import for_each
from ragbag.reader.file_source import FileSource
from ragbag.reader.measuring import PASS_BYTES
from ragbag.schema.dtypes import Int64Array
from ragbag.schema.fields import leaf_of
from ragbag.schema.media import Media
from ragbag.source import Request
from ragbag.storage.files import File
from ragbag.storage.threads import in_parallel

MEDIA_AT_ONCE = 64


def describe(source: FileSource) -> list[dict[str, Any]]:
    """Facts about each file, as plain JSON."""
    len(source)
    return [
        {"file": file.name, "format": source.format, "records": summary.count, "bytes": file.size}
        | source.list.backend.describe(summary)
        for file, summary in zip(source.files, source.list.summaries, strict=True)
    ]


def verify(source: FileSource) -> Iterator[str]:
    """Read everything afresh, and say where each damaged place is."""
    len(source)
    parts: dict[int, list[int]] = {}
    for number, entry in enumerate(source.shards.entries):
        parts.setdefault(id(entry.file), []).append(number)

    def problems_in(file: File) -> list[str]:
        numbers = parts[id(file)]
        summary = source.shards.entries[numbers[0]].summary
        try:
            return source.list.backend.problems(file, summary, _read_through(source, numbers))
        except Error as error:
            return [str(error)]
        finally:
            progress.advance(file.size)

    with Progress("verifying", sum(file.size for file in source.files)) as progress:
        for problems in for_each(problems_in, source.files):
            yield from problems


def _read_through(source: FileSource, numbers: list[int]) -> Iterator[str]:
    def problems_in(indices: Int64Array) -> list[str]:
        try:
            source.read(Request.for_batch(indices))
        except Error as error:
            # A read stops at its first bad picture or sound, and each must be named.
            if not _media_in(source):
                return [str(error)]
            damaged = [problem for _, problem in _damaged(source, number, indices)]
            if damaged or len(indices) == 1:
                return damaged or [str(error)]
            # Sounds of different rates fail only when they are read together, which is no damage.
            return next(filter(None, map(problems_in, indices[:, None])), [])
        return []

    for number in numbers:
        steps = list(_steps_through(source, number))
        # Several files are checked side by side already.
        for problems in (in_parallel if len(source.files) == 1 else map)(problems_in, steps):
            yield from problems


def _steps_through(source: FileSource, number: int) -> Iterator[Int64Array]:
    """One part's records, a few megabytes at a time."""
    first, stop = source.shards.starts[number : number + 2].tolist()
    step = 1 + PASS_BYTES * (stop - first) // (source.shards.entries[number].part.size + 1)
    if _media_in(source):  # these grow when they are decoded
        step = min(step, MEDIA_AT_ONCE)
    return (np.arange(start, min(start + step, stop)) for start in range(first, stop, step))


def sound_records(source: FileSource) -> Int64Array | None:
    """The records that can be read, or None for all. Each loss is added to the source's skipped."""
    if not (source.list.backend.checks_lazily or _media_in(source)):
        return None
    is_sound = np.ones(len(source), bool)
    for number in range(len(source.shards.entries)):
        stretches: list[tuple[str, list[int]]] = []
        for index, problem in _damage_in_part(source, number):
            if not stretches or stretches[-1][1][-1] != index - 1:
                stretches.append((problem, []))
            stretches[-1][1].append(index)
        for problem, lost in stretches:
            is_sound[lost] = False
            source.list.skipped.append(f"{problem} Skipped {len(lost)} record(s) from here on.")
    return None if is_sound.all() else np.flatnonzero(is_sound)


def _damage_in_part(source: FileSource, number: int) -> Iterator[tuple[int, str]]:
    first, stop = source.shards.starts[number : number + 2].tolist()
    try:
        _held = first < stop and source.shards.get(number)
    except CorruptFileError as error:
        problem = str(error)
        yield from ((index, problem) for index in range(first, stop))
        return
    steps = list(_steps_through(source, number))
    for found in in_parallel(lambda indices: list(_damaged(source, number, indices)), steps):
        yield from found


def _damaged(source: FileSource, number: int, indices: Int64Array) -> Iterator[tuple[int, str]]:
    media, is_strict = _media_in(source), source.list.backend.bad_values_are_damage
    try:
        if media or is_strict:
            batch = source.read(Request(indices, (0, len(indices)), encoded=True))[0]
            yield from _bad_media(source, media, batch, indices)
        else:
            source.gather(source.shards.entries[number].locator, indices)
        return
    except CorruptFileError as error:
        problem = str(error)
    except SchemaError as error:
        if not (media or is_strict) or (len(indices) == 1 and not is_strict):
            return  # that is no damage, and reading will report it
        problem = str(error)
    if len(indices) == 1:
        yield int(indices[0]), problem
    else:
        for half in np.array_split(indices, 2):
            yield from _damaged(source, number, half)


def _media_in(source: FileSource) -> dict[str, Media]:
    leaves = {name: leaf_of(field) for name, field in source.schema.items()}
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Media)}


def _bad_media(
    source: FileSource, media: dict[str, Media], stored: Batch, indices: Int64Array
) -> Iterator[tuple[int, str]]:
    """No checksum shows that a picture or a sound was bad when it was stored. Decoding does."""
    for row, index in enumerate(indices.tolist()):
        for name, field in media.items():
            if problem := damage_in(field, stored[name][row]):
                yield index, f"{source.where(index, name)}: {problem}"
                break
