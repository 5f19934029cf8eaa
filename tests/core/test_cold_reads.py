"""Files that are not in memory, and first reads that check blocks while they copy them."""

import gc
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ragbag as rb
from ragbag.reader import cold_reads
from ragbag.reader.checking import verify

RECORDS, RECORD_BYTES = 8000, 8000


def bytes_from_disk():
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["read_bytes"])


def make_cold(path):
    gc.collect()
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of reads")
@pytest.mark.parametrize("name", ["fixed.arrow", "ragged.arrow", "fixed.tfrecord", "fixed.npy"])
def test_scattered_reads_of_a_cold_file_take_little_from_disk(tmp_path, name):
    path, values = tmp_path / name, np.arange(RECORDS, dtype=np.int64).repeat(RECORD_BYTES // 8)
    ragged = rb.Ragged(values, np.arange(RECORDS + 1) * (RECORD_BYTES // 8))
    if path.suffix == ".npy":
        np.save(path, values.reshape(RECORDS, -1))
    else:
        rb.write(path, {"x": ragged if "ragged" in name else values.reshape(RECORDS, -1)})
    indices = np.random.default_rng(0).choice(RECORDS, 200, replace=False)
    rb.open(path)[indices]  # so that no kernel is loaded from disk below
    make_cold(path)

    ds = rb.open(path)
    before = bytes_from_disk()
    [column] = ds[indices].values()
    read = bytes_from_disk() - before

    assert [int(row[-1]) for row in column] == indices.tolist()
    if not read:
        pytest.skip("this file system keeps its files in memory")
    assert read < 4 * len(indices) * RECORD_BYTES


class Disk:
    """Stands in for the system, and notes which positions were asked for."""

    def __init__(self, monkeypatch, *, is_cold, size=10**9):
        self.asked, self.is_cold = [], is_cold
        monkeypatch.setattr(cold_reads, "_blocks_read", lambda: self.is_cold * len(self.asked))
        monkeypatch.setattr(cold_reads, "usable_memory", lambda: 10**10)
        self.reads = cold_reads.ColdReads()
        self.reads.add(100_000, size)

    def read(self, indices):
        self.asked.clear()
        self.reads.before_reading(indices, lambda *ends: self.asked.extend(range(*ends)))
        return len(self.asked)


SCATTERED = np.random.default_rng(0).permutation(100_000)[:1000]


def test_warm_files_are_only_probed_and_then_left_alone_for_a_while(monkeypatch):
    disk, ticks = Disk(monkeypatch, is_cold=False), iter(range(10))
    monkeypatch.setattr(cold_reads, "thread_time", lambda: next(ticks))
    monkeypatch.setattr(cold_reads, "monotonic", lambda: 0)
    assert disk.read(SCATTERED) == cold_reads.PROBED_RECORDS
    assert not disk.reads.may_be_cold()
    monkeypatch.setattr(cold_reads, "monotonic", lambda: cold_reads.MAX_PAUSE_SECONDS)
    assert disk.reads.may_be_cold()


def test_reads_in_order_or_in_an_announced_window_are_left_to_read_ahead(monkeypatch):
    disk = Disk(monkeypatch, is_cold=True)
    assert disk.read(np.arange(5000, 6000)) == 0
    assert disk.read(np.array([6000])) == 0
    assert disk.read(np.array([50_000])) == 1
    disk.reads.expect(np.arange(0, 20_000, 50))
    assert disk.read(SCATTERED % 20_000) == 0
    assert disk.read(SCATTERED) == len(SCATTERED)


@pytest.mark.parametrize(
    ("size", "is_in_epoch", "reads"), [(10**9, True, 8), (10**9, False, 17), (10**11, True, 30)]
)
def test_asking_ends_only_if_the_files_fit_in_memory_and_sooner_in_an_epoch(
    monkeypatch, size, is_in_epoch, reads
):
    disk = Disk(monkeypatch, is_cold=True, size=size)
    disk.reads.is_in_epoch = is_in_epoch
    assert [disk.read(SCATTERED) for _ in range(30)] == [1000] * reads + [0] * (30 - reads)


@pytest.mark.parametrize("width", [1, 96, 768, 4096, 5000, 30_001])
def test_a_first_read_gives_each_value_or_refuses_its_damaged_block(tmp_path, width):
    rng, path = np.random.default_rng(width), tmp_path / "a.arrow"
    values = rng.integers(256, size=(300_000 // width, width), dtype=np.uint8)
    rb.write(path, {"x": values})
    order = rng.permutation(len(values))
    for indices in (order, np.sort(order), np.sort(order[::2])):
        assert np.array_equal(rb.open(path)[indices]["x"], values[indices])

    content = path.read_bytes()
    start = content.index(values.tobytes()[:64])
    for number, offset in enumerate([0, values.size - 1, *rng.integers(values.size, size=6)]):
        damaged = bytearray(content)
        damaged[start + offset] ^= 1
        (path := tmp_path / f"{number}.arrow").write_bytes(damaged)
        ds, row = rb.open(path), int(offset // width)
        for indices in (order, [row], order, slice(None)):  # a failed check is not remembered
            with pytest.raises(rb.CorruptFileError, match="checksum"):
                ds[indices]
        far = order[abs(order - row) * width >= 4096 + width]
        assert np.array_equal(ds[far]["x"], values[far])


@pytest.mark.parametrize("is_ragged", [False, True])
def test_the_largest_buffer_of_each_later_batch_starts_on_a_page(tmp_path, is_ragged):
    rng, path = np.random.default_rng(0), tmp_path / "a.arrow"
    values = rng.integers(256, size=(2100, 2051), dtype=np.uint8)
    with rb.Writer(path) as writer:
        for count in (2100, 2099, 2050):
            offsets = np.arange(count + 1) * 2051
            x = rb.Ragged(values[:count].ravel(), offsets) if is_ragged else values[:count]
            writer.extend({"n": np.arange(count), "x": x})
    mapped = pa.memory_map(str(path)).read_buffer()
    batches = [batch for batch in pa.ipc.open_file(mapped).read_all().to_batches() if len(batch)]
    starts = [batch["x"].buffers()[-1].address - mapped.address for batch in batches[1:]]
    assert starts and all(start % 4096 == 0 for start in starts)
    assert np.array_equal(rb.open(path)[-1]["x"], values[2049])
    assert not list(verify(rb.open(path).source))
