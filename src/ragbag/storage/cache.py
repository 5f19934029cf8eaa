"""The cache: indexes, and local copies of files that cannot be mapped where they lie."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from ragbag.schema.dtypes import Array
from ragbag.storage.mapping import map_file
from ragbag.storage.publish import PendingFile


def cache_folder() -> Path:
    import platformdirs

    return Path(
        os.environ.get("RAGBAG_CACHE") or platformdirs.user_cache_dir("ragbag")
    ).expanduser()


def entry_path(key: str, kind: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.{kind}"


def cached(
    key: str,
    kind: str,
    build: Callable[[PendingFile], None],
    is_sound: Callable[[Array], bool] = lambda data: True,
) -> Array:
    """Map the entry for `key`. If it is absent or unsound, one process builds it for all."""
    path = entry_path(key, kind)
    if (data := _load(path, is_sound)) is not None:
        return data
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        pending = PendingFile(path.parent)
    except OSError:  # there is nowhere to keep it
        return uncached(build)
    with FileLock(f"{path}.lock"):
        data = _load(path, is_sound)
        return _build(pending, build, path) if data is None else data


def uncached(build: Callable[[PendingFile], None]) -> Array:
    """Build an entry for this process alone."""
    return _build(PendingFile(Path(tempfile.gettempdir())), build, None)


def _load(path: Path, is_sound: Callable[[Array], bool]) -> Array | None:
    try:
        data = map_file(path)
    except OSError:
        return None
    return data if is_sound(data) else None


def _build(pending: PendingFile, build: Callable[[PendingFile], None], path: Path | None) -> Array:
    try:
        build(pending)
        data = map_file(pending.path)
        if path is not None:
            pending.publish(path, overwrite=True, durable=False)
        return data
    finally:
        pending.discard()
