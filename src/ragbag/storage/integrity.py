"""Noticing that an entry of the cache has been damaged.

Each entry ends with a CRC32C of its name and content. A small one is checked whenever it is loaded.
To check a large one would make opening slow, so a receipt beside it says that it was found sound.
The receipt lapses when anything touches the entry, at a restart (entries are not flushed to the
disk, so a power cut can spoil them), and after a day (disks can spoil them too).
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path

from ragbag.kernels.crc import checksum
from ragbag.schema.dtypes import Array
from ragbag.storage.cache_folder import PRIVATE_FILE, RECEIPT_SUFFIX

TRAILER_BYTES = 4
ALWAYS_CHECKED_BYTES = 2**20
RECEIPT_SECONDS = 24 * 3600
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def trailer_of(path: Path, content: Array) -> bytes:
    return checksum(content, checksum(path.name.encode())).to_bytes(TRAILER_BYTES, "little")


def is_intact(path: Path, stored: Array, stat: os.stat_result) -> bool:
    """`stored` is an entry with its trailer."""
    if len(stored) > ALWAYS_CHECKED_BYTES and _has_receipt(path, stat):
        return True
    if trailer_of(path, stored[:-TRAILER_BYTES]) != stored[-TRAILER_BYTES:].tobytes():
        return False
    write_receipt(path, stat)
    return True


def note_use(path: Path, size: int) -> None:
    """Put off an entry's eviction. To touch a large entry itself would void its receipt."""
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(receipt_path(path) if size > ALWAYS_CHECKED_BYTES else path)


def receipt_path(entry: Path) -> Path:
    return entry.with_name(entry.name + RECEIPT_SUFFIX)


def write_receipt(path: Path, stat: os.stat_result) -> None:
    if stat.st_size > ALWAYS_CHECKED_BYTES:
        opener = functools.partial(os.open, mode=PRIVATE_FILE)
        with contextlib.suppress(OSError), open(receipt_path(path), "w", opener=opener) as receipt:
            receipt.write(f"{_state(stat)} {int(time.time())}")


def _has_receipt(path: Path, stat: os.stat_result) -> bool:
    try:
        state, _, written = receipt_path(path).read_text().rpartition(" ")
        return state == _state(stat) and abs(time.time() - int(written)) < RECEIPT_SECONDS
    except (OSError, ValueError):
        return False


def _state(stat: os.stat_result) -> str:
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {_this_boot()}"


@functools.cache
def _this_boot() -> str:
    if BOOT_ID.exists():
        return BOOT_ID.read_text().strip()
    # Elsewhere the time of the boot serves, in minutes. A drift only costs another check.
    return str(int(time.time() - time.clock_gettime(time.CLOCK_MONOTONIC)) // 60)
