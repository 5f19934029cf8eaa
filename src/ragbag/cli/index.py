"""`ragbag index`."""

from __future__ import annotations

from ragbag.cli.files import counted_files, describe
from ragbag.cli.opening import Opener, parse_storage_options
from ragbag.cli.output import counted, say
from ragbag.errors import NotFoundError, UsageError
from ragbag.storage.find import location_of


def index(opener: Opener) -> None:
    """Scan files in parallel, and keep their counts and fields at the path that `--index` gives.

    With that path as `index=` in `rb.open`, no machine has to fetch a shard just to count it.
    Run the command again when files are added or changed, and it scans only those.
    """
    if opener.index is None:
        raise UsageError("say where to keep the index, as in --index s3://bucket/train.index.")
    ds, _ = opener.open_or_raw()
    found = f"{counted(len(ds), 'record')} in {counted_files(describe(ds))}"
    try:
        location_of(opener.index, parse_storage_options(opener.storage)).file()
    except NotFoundError:
        say(f"No index was written, as a manifest already lists these {found}.")
    else:
        say(f"Indexed {found}.")
