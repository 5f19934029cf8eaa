"""Records whose every value follows from their number, and ways to check them."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import ragbag as rb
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


def bytes_in(folder):
    total = 0
    with taking_turns(folder):  # or an entry and the one that evicts it could both be counted
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
    return total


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
