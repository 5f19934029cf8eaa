"""Where the cache lies, and the names that prove a file in it to be ragbag's."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import warnings
import zlib
from pathlib import Path
from stat import S_IMODE, S_ISDIR

from ragbag.errors import place

FOLDER_PREFIX = "ragbag-cache-"
PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600
CLAIM_SUFFIX, RECEIPT_SUFFIX = ".claim", ".checked"

END_OF_FILE_KEY = "\0"
"""Ends a File's key, so that the entries whose keys begin with it can be found together."""

_NAME = re.compile(r"([0-9a-f]{16}-[0-9a-f]{32})-([0-9a-f]{8})\.([^.]+)(\.claim|\.checked)?")


def cache_folder() -> Path:
    return _cache_folder(os.environ.get("RAGBAG_CACHE"))


@functools.lru_cache(maxsize=1)
def _cache_folder(chosen: str | None) -> Path:
    import platformdirs

    return own_folder_in(Path(chosen or platformdirs.user_cache_dir("ragbag")).expanduser())


def own_folder_in(parent: Path) -> Path:
    """The parent may hold the user's own files, and may be shared with other users."""
    return parent / f"{FOLDER_PREFIX}{os.geteuid()}"


def make_private(folder: Path) -> bool:
    """Make a folder that only this user can enter. False if another owns the name."""
    try:
        stat = folder.lstat()
    except FileNotFoundError:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        stat = folder.lstat()
    if not S_ISDIR(stat.st_mode) or stat.st_uid != os.geteuid():
        warnings.warn(
            f"{place(folder)} is not a folder that this user owns, so ragbag keeps nothing in it. "
            "Remove it, or set RAGBAG_CACHE to another folder.",
            stacklevel=1,
        )
        return False
    if S_IMODE(stat.st_mode) != PRIVATE_FOLDER:
        with contextlib.suppress(OSError):  # some file systems have no modes
            folder.chmod(PRIVATE_FOLDER)
    return True


def entry_path(key: str, kind: str) -> Path:
    stem = group_of(key) + _digest(key)[:32]
    return cache_folder() / f"{stem}-{_proof(stem, kind)}.{kind}"


def group_of(key: str) -> str:
    """How the names of all entries that were made from one file begin."""
    return _digest(key.partition(END_OF_FILE_KEY)[0])[:16] + "-"


def is_ours(name: str) -> bool:
    """Whether this names an entry, its claim or its receipt. No other name has their checksum."""
    match = _NAME.fullmatch(name)
    return match is not None and match[2] == _proof(match[1], match[3])


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _proof(stem: str, kind: str) -> str:
    return f"{zlib.crc32(os.fsencode(stem + kind)):08x}"
