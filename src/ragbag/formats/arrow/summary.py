"""Opening Arrow files, or learning just enough of them to put that off."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Sequence

from ragbag.errors import CorruptFileError
from ragbag.formats.arrow.columns import Column
from ragbag.formats.arrow.contents import Contents
from ragbag.formats.arrow.foreign import foreign_contents
from ragbag.formats.arrow.seal import sealed_contents
from ragbag.formats.shard import Unseen
from ragbag.kernels.crc import checksum
from ragbag.progress import Progress
from ragbag.schema.dtypes import Array
from ragbag.schema.notation import format_field, parse_field
from ragbag.storage.cache import Entry, cached, entry_path
from ragbag.storage.files import File, Summary
from ragbag.storage.threads import in_parallel

CRC_BYTES = 4


def contents_of(
    file: File, progress: Progress, wanted: Collection[str] | None = None
) -> tuple[Contents, bool]:
    """Also says whether the file had to be decoded into the cache."""
    data = file.map()
    contents = sealed_contents(data, file.name) or foreign_contents(data, file, progress, wanted)
    progress.advance(file.size)
    return contents, contents.data is not data


def summary_of(contents: Contents, is_decoded: bool) -> Summary:
    columns = [
        [name, column.field and format_field(column.field), column.type_name, column.compression]
        for name, column in contents.columns.items()
    ]
    facts = {
        "columns": json.dumps(columns),
        "is_decoded": is_decoded,
        "checksums": bool(contents.sums),
        "metadata": contents.metadata,
    }
    return Summary(int(contents.rows.sum()), contents.digest, len(contents.data), facts)


def columns_in(found: Contents | Summary) -> dict[str, Column]:
    """A summary's columns have their types, but no paths."""
    return found.columns if isinstance(found, Contents) else _parse(found.facts["columns"])


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> dict[str, Column]:
    return {
        name: Column(field and parse_field(field), (), type_name, compression)
        for name, field, type_name, compression in json.loads(text)
    }


def sound_files(files: Sequence[File]) -> tuple[list[File], list[str]]:
    """The files that open, and what is wrong with the others."""
    sound, problems = [], []
    for file in files:
        try:
            contents_of(file, Unseen())
            sound.append(file)
        except CorruptFileError as error:
            problems.append(str(error))
    if not sound:
        raise CorruptFileError(problems[0])
    return sound, problems


def look_at(
    files: list[File], must_wait: Callable[[File], bool], wanted: Collection[str] | None
) -> list[Contents | Summary]:
    """Each file's contents if it can stay mapped where it lies, and otherwise its summary."""

    def quickly(file: File) -> Contents | Summary | None:
        if file.summary and (must_wait(file) or file.summary.facts["is_decoded"]):
            return file.summary
        return None if must_wait(file) else sealed_contents(file.map(), file.name)

    def slowly(file: File) -> Contents | Summary:
        key = f"{file.key}|{wanted and sorted(wanted)}"
        if must_wait(file) or entry_path(key, "summary").exists():
            return _cached(key, lambda: summary_of(*contents_of(file, progress, wanted)))
        contents, is_decoded = contents_of(file, progress, wanted)
        return _cached(key, lambda: summary_of(contents, True)) if is_decoded else contents

    # Threads would only slow the first step, which is all Python.
    found = list(map(quickly, files))
    others = [file for file, each in zip(files, found, strict=True) if each is None]
    with Progress("opening", sum(file.size for file in others)) as progress:
        opened = in_parallel(slowly, others, remote=files[0].is_remote)
        whole = [each or next(opened) for each in found]
    for file, each in zip(files, whole, strict=True):
        if file.summary and file.summary.digest != each.digest:
            raise file.changed()
    return whole


def _cached(key: str, make: Callable[[], Summary]) -> Summary:
    def build(entry: Entry) -> None:
        text = json.dumps(vars(make())).encode()
        entry.write(text + checksum(text).to_bytes(CRC_BYTES))

    def is_sound(data: Array) -> bool:
        stored = data[-CRC_BYTES:].tobytes()
        return len(data) > CRC_BYTES and checksum(data[:-CRC_BYTES]) == int.from_bytes(stored)

    data = cached(key, "summary", build, is_sound)
    return Summary(**json.loads(data[:-CRC_BYTES].tobytes()))
