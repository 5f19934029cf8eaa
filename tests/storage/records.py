"""Records whose every value follows from their number, and ways to check them."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import ragbag as rb
from ragbag.storage.cache_folder import own_folder_in
from ragbag.storage.eviction import TALLY_NAME
from ragbag.storage.locks import taking_turns

TESTS = Path(__file__).parents[1]


def record(number):
    return {"id": number, "x": np.full(1 + number % 5, number, np.int32), "name": f"n{number}"}


def records(first, stop=None):
    return [record(number) for number in (range(first) if stop is None else range(first, stop))]


def wide(count, width=1024, first=0):
    """One batch of records of about `width` bytes."""
    ids = np.arange(first, first + count)
    return {"id": ids, "x": ids[:, None] + np.arange(width // 8)}


def checked_ids(batch):
    ids = batch["id"]
    if isinstance(batch["x"], rb.Ragged):
        assert np.array_equal(batch["x"].values, np.repeat(ids, 1 + ids % 5))
        assert batch["name"] == [f"n{number}" for number in ids]
    else:
        assert np.array_equal(batch["x"], ids[:, None] + np.arange(batch["x"].shape[1]))
    return ids.tolist()


def ids_in(path, **options):
    return checked_ids(rb.open(path, **options)[:])


def epoch(loader):
    return [number for batch in loader for number in checked_ids(batch)]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def shards_in(folder):
    return sorted(folder.glob("part-*"))


def entries_in(cache):
    """The names of the entries and claims in the folder that RAGBAG_CACHE names."""
    names = (path.name for path in own_folder_in(cache).glob("*"))
    return sorted(name for name in names if name != TALLY_NAME and not name.endswith(".checked"))


def bytes_in(cache):
    total, folder = 0, own_folder_in(cache)
    if not folder.exists():
        return 0
    with taking_turns(folder):  # or an entry and the one that evicts it could both be counted
        for name in entries_in(cache):
            with contextlib.suppress(FileNotFoundError):
                total += (folder / name).stat().st_size
    return total


def flip_byte(path, position=None):
    """Damage a file in place, and put its modification time back."""
    before = path.stat()
    position = before.st_size // 2 if position is None else position
    with path.open("r+b", buffering=0) as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def start_python(code, *arguments, prefix=(), **environment):
    """A new interpreter that has `rb`, `np`, `sys`, `os` and these helpers."""
    preamble = f"import sys; sys.path.append({str(TESTS)!r}); from storage.records import *\n"
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", preamble + textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.strip()


def run_python(code, *arguments, **options):
    return output_of(start_python(code, *arguments, **options))
