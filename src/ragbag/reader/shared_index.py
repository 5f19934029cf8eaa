"""One small file that says what others' files hold, so that only one machine has to scan them."""

from __future__ import annotations

from collections.abc import Sequence

from ragbag.errors import NotFoundError, UndeclaredError, UsageError, place
from ragbag.progress import Progress
from ragbag.reader.backend import Backend, ReadOptions
from ragbag.storage.files import File
from ragbag.storage.location import Location
from ragbag.storage.manifest import ListedFile, decode, decode_entries, encode, encode_entries
from ragbag.storage.retry import with_fresh_copies
from ragbag.storage.threads import in_parallel

REMEDY = "If it is an index, delete it to have it built again; if not, give index= another path."


def with_summaries(
    files: list[File], backends: Sequence[Backend], options: ReadOptions, location: Location
) -> list[File]:
    """The files, each with its summary. Those that the index lacks are added to it."""
    if options.skip_corrupt:
        raise UsageError('index= describes sound files, so it cannot go with on_corrupt="skip".')
    try:
        entries = decode(location.file(), decode_entries, REMEDY)
    except NotFoundError:
        entries = []
    known = {entry.name: entry for entry in entries}
    missing = [n for n, file in enumerate(files) if not file.summary and _name(file) not in known]

    def summarise(number: int) -> ListedFile:
        file = files[number]
        try:
            found = with_fresh_copies(file, backends[number].look, progress)
        except UndeclaredError:
            raise UsageError(
                f"{place(file.name)}: its records depend on the fields that are declared, so an "
                "index cannot count them. Leave index= out."
            ) from None
        return ListedFile(_name(file), file.size, found.summary)

    with Progress("indexing", sum(files[number].size for number in missing)) as progress:
        added = list(in_parallel(summarise, missing, remote=files[0].is_remote))
    if added:
        known |= {entry.name: entry for entry in added}
        location.put_bytes(encode(encode_entries(list(known.values()))), overwrite=True)
    return [
        file.replace(summary=known[_name(file)].summary) if _name(file) in known else file
        for file in files
    ]


def _name(file: File) -> str:
    return f"{file.name}|{file.size}|{file.version}"
