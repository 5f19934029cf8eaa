"""Memory for batches, which no lock guards and which must be right without the GIL too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ragbag as rb
from ragbag.batch import buffers, objects

THREADS = 4


def test_threads_never_hold_one_block_at_once():
    def churn(mark):
        for _ in range(5000):
            array = buffers.empty((buffers.SMALLEST_POOLED,), np.dtype(np.uint8))
            view = array[::4096]
            del array
            view[:] = mark
            if (view != mark).any():
                return False
        return True

    with ThreadPoolExecutor(THREADS) as pool:
        assert all(pool.map(churn, range(THREADS)))


def test_threads_read_strings_from_one_dataset(tmp_path):
    names = [f"name {number}" for number in range(100)]
    rb.write(tmp_path / "names.arrow", [{"name": name} for name in names])
    ds = rb.open(tmp_path / "names.arrow")
    with ThreadPoolExecutor(THREADS) as pool:
        found = pool.map(lambda _: [ds[n % 100]["name"] for n in range(2000)], range(THREADS))
    assert list(found) == [names * 20] * THREADS


def test_large_bytes_are_filled_without_the_gil(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "LARGE_LIST_BYTES", 100)
    monkeypatch.setattr(objects, "LARGE_VALUE_BYTES", 10)
    values = [b"a" * 300, b"", b"b", bytes(range(256))]
    rb.write(tmp_path / "blobs.arrow", [{"blob": value} for value in values])
    assert rb.open(tmp_path / "blobs.arrow")[:]["blob"] == values
