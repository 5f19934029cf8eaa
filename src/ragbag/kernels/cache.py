"""Compiled kernels on disk.

An entry is one file, named by the digest of what was compiled, so no index can point at old code.
It starts with a checksum and appears by renaming, so a damaged or unfinished one is never used.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs

CHECKSUM_BYTES = hashlib.sha256().digest_size


class CachedKernel:
    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._name = f"{function.__module__}.{function.__name__}-{digest[:32]}.kernel"
        self._folders = _folders(function)
        self.folder: Path | None = None
        """Where it was loaded from or saved."""

    def load(self) -> bytes | None:
        """Every folder is searched, so that an image's read-only kernels serve all its users."""
        for folder in self._folders:
            with contextlib.suppress(OSError):
                stored = (folder / self._name).read_bytes()
                checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
                if checksum == self._checksum(content):
                    self.folder = folder
                    return content
        return None

    def save(self, content: bytes) -> None:
        """Write to the first folder that takes it. If none does, the next run compiles again."""
        for folder in self._folders:
            unfinished = folder / f"{self._name}.{uuid.uuid4().hex}.tmp"
            try:
                # Entries are run as code, so others may not add any, whatever the umask allows.
                folder.mkdir(0o755, parents=True, exist_ok=True)
                unfinished.touch(0o644, exist_ok=False)
                unfinished.write_bytes(self._checksum(content) + content)
                unfinished.replace(folder / self._name)
            except OSError:
                with contextlib.suppress(OSError):
                    unfinished.unlink()
            else:
                self.folder = folder
                return

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(os.fsencode(self._name) + content).digest()


def _folders(function: Callable[..., Any]) -> list[Path]:
    """The places that Numba would use, but with no part of the source's path in their names."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "ragbag")]
    folders = [Path(function.__code__.co_filename).parent / "__pycache__"]
    with contextlib.suppress(RuntimeError):  # a container's user may have no home
        folders.append(platformdirs.user_cache_path("numba") / "ragbag")
    # Code that was typed in has no folder, and older versions of platformdirs leave "~" as it is.
    return [folder for folder in folders if folder.is_absolute()]
