"""A global shuffle of one Arrow file that is half as large again as the machine's memory, with
default settings. Records hold about 2 kB of tokens and a label. The disk's own rate is that of
`fio`, reading as many pages at a time as a record lies in, past the page cache, with a queue of 128
for each CPU. The start is timed on a cold file. Once memory is full, a part of the records comes
from it, so the last row counts only the bytes from the disk."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ragbag as rb
from benchmarks.cold import IO_COUNTS, bytes_from_disk, drop_pages
from benchmarks.harness import CPUS, SCALE, Row, drain, scratch, wanted
from benchmarks.workloads import BATCH, VOCABULARY

TITLE = "A file larger than memory"

PEER = "fio, random reads"
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
FILE_BYTES = int(1.5 * MEMORY_BYTES * SCALE)
SPARE_DISK_BYTES = 4 * 2**30
WRITTEN_AT_ONCE = 32_768
TIMED_SECONDS = max(1, 8 * SCALE)


def run() -> Iterator[Row]:
    if not (wanted("larger than memory") and IO_COUNTS.exists() and shutil.which("fio")):
        return
    with scratch() as folder:
        if shutil.disk_usage(folder).free < FILE_BYTES + SPARE_DISK_BYTES:
            return
        path = _write(folder / "large.arrow")
        reads, read_bytes = _disk_rates(path)
        drop_pages(path)
        ds, before = rb.open(path), bytes_from_disk()
        batches = iter(rb.Loader(ds, BATCH, shuffle=True))

        records, seconds = drain(batches, BATCH, len(ds), TIMED_SECONDS)
        yield Row("larger than memory, the start", records / seconds, PEER, reads, target=0.7)

        for _ in batches:
            if bytes_from_disk() - before > MEMORY_BYTES:
                break
        before, began = bytes_from_disk(), time.perf_counter()
        records, seconds = drain(batches, BATCH, len(ds), TIMED_SECONDS)
        if records:
            case = "larger than memory, once memory is full"
            rate = (bytes_from_disk() - before) / (time.perf_counter() - began)
            yield Row(case, records / seconds, PEER, reads, target=0.7)
            yield Row(f"{case}, from the disk", rate, PEER, read_bytes, "B/s")


def _write(path: Path) -> Path:
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(200, 826, WRITTEN_AT_ONCE).cumsum())
    tokens = rb.Ragged(rng.integers(VOCABULARY, size=offsets[-1], dtype=np.int32), offsets)
    with rb.Writer(path) as writer:
        for _ in range(1 + FILE_BYTES // tokens.values.nbytes):
            writer.extend({"tokens": tokens, "label": np.arange(WRITTEN_AT_ONCE)})
    return path


def _disk_rates(path: Path) -> tuple[float, float]:
    """Reads and bytes a second. Half of the records lie in one page, and half in two."""
    command = (
        "fio --name=random --readonly --rw=randread --bssplit=4k/50:8k/50 --direct=1 --norandommap "
        f"--ioengine=libaio --iodepth=128 --numjobs={CPUS} --runtime={TIMED_SECONDS:.0f} "
        "--time_based --group_reporting --output-format=json"
    )
    arguments = [*command.split(), f"--filename={path}"]
    report = subprocess.run(arguments, capture_output=True, check=True).stdout
    read = json.loads(report)["jobs"][0]["read"]
    return read["iops"], read["bw_bytes"]
