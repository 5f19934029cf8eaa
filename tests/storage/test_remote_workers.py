"""Worker processes share their parent's cache of remote files."""

import numpy as np
import pytest

import ragbag as rb
from storage.records import bytes_in, checked_ids, ids_in, wide

COUNT = 4000


@pytest.fixture
def total(s3, monkeypatch):
    """The bytes of a remote folder that is five times the cache."""
    rb.write(s3.folder, wide(COUNT), shard_size="50kB", **s3.options)
    size = s3.direct.du(s3.folder)
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", str(size // 5))
    return size


def downloaded(s3):
    return sum(size for _, size in s3.downloads())


@pytest.mark.parametrize("shuffle", ["window", False])
def test_a_loaders_workers_stream_within_the_cache(s3, total, cache, shuffle):
    loader = rb.Loader(rb.open(s3.folder, **s3.options).map(dict), 20, shuffle=shuffle, workers=3)
    for _ in range(2):
        seen, peak = [], 0
        for batch in loader:
            seen += checked_ids(batch)
            peak = max(peak, bytes_in(cache))
        assert sorted(seen) == list(range(COUNT))
        assert peak <= total // 5
    assert downloaded(s3) <= 2.3 * total


def test_a_transforms_workers_fetch_each_file_about_once(s3, total, tmp_path):
    def keep_even(batch):
        return {name: column[batch["id"] % 2 == 0] for name, column in batch.items()}

    ds = rb.open(s3.folder, **s3.options)
    rb.write(tmp_path / "a.arrow", ds, transform=keep_even, batch_size=20, workers=3)
    assert np.array_equal(ids_in(tmp_path / "a.arrow"), np.arange(0, COUNT, 2))
    assert downloaded(s3) <= 1.3 * total
