"""The cache's limit, and files that pass through it."""

import bz2
import gzip
import lzma
import struct
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ragbag as rb
from ragbag.formats.tfrecord.kernels.framing import masked
from ragbag.kernels.crc import checksum
from ragbag.reader import page_hints, residency
from ragbag.storage import mapping
from ragbag.storage.page_advice import is_in_memory
from storage.records import bytes_in, checked_ids, entries_in, epoch, ids_in, wide

GZIP = {"format": "tfrecord", "compression": "gzip"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def limit(cache, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "1 MB")
    return 10**6


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("xz", lzma), ("BZ2", bz2)])
def test_small_compressed_text_is_parsed_into_the_cache(tmp_path, cache, suffix, codec):
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(codec.compress(b'{"n": 7}\n' * 50_000))
    assert rb.open(path)["n"].tolist() == [7] * 50_000
    assert bytes_in(cache) > 8 * 50_000


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    rb.write(tmp_path / "a.tfrecord.gz", wide(10))
    monkeypatch.setenv("RAGBAG_CACHE", str(tmp_path / "a.tfrecord.gz" / "cache"))
    assert ids_in(tmp_path / "a.tfrecord.gz") == list(range(10))


@pytest.fixture(params=["gzip", "parquet"])
def oversized(request, tmp_path):
    """6,000 records that take several times `limit` once they are decoded."""
    for first in range(0, 6000, 100):
        batch = wide(100, 512, first)
        if request.param == "gzip":
            rb.write(tmp_path / f"{first}.tfrecord.gz", batch)
        else:
            x = pa.FixedSizeListArray.from_arrays(batch["x"].ravel(), 64)
            parquet.write_table(pa.table(batch | {"x": x}), tmp_path / f"{first}.parquet")
    return tmp_path


def test_compressed_data_larger_than_the_cache(oversized, cache, limit):
    ds = rb.open(oversized)
    assert ds.source.facts.placement().sizes.sum() > 1.2 * limit
    scattered = np.random.default_rng(0).permutation(6000)
    assert checked_ids(ds[scattered]) == scattered.tolist()
    assert [int(record["id"]) for record in ds] == list(range(6000))
    seen = []
    for batch in rb.Loader(ds, 50, shuffle="window"):
        seen += checked_ids(batch)
        assert bytes_in(cache) <= limit
    assert sorted(seen) == list(range(6000))


def test_an_idle_dataset_gives_way(tmp_path, cache, limit, monkeypatch):
    monkeypatch.setattr(residency, "IDLE_SECONDS", 0)
    for name in "ab":
        rb.write(tmp_path / name, wide(1800), shard_size="100kB", **GZIP)
    first, second = rb.open(tmp_path / "a"), rb.open(tmp_path / "b")
    for ds in (first, second, first):
        assert ds.source.facts.placement().sizes.sum() > limit // 2
        assert checked_ids(ds[:]) == list(range(1800))
        assert bytes_in(cache) <= limit


@pytest.mark.parametrize("name", ["a.tfrecord.gz", "a.parquet"])
def test_a_file_that_expands_past_the_limit_is_refused(tmp_path, cache, limit, name):
    if name.endswith("gz"):
        rb.write(tmp_path / name, {"x": np.zeros((3000, 1000), np.uint8)})
    else:
        parquet.write_table(pa.table({"x": np.zeros(10**6)}), tmp_path / name)
    with pytest.raises(rb.Error, match=f"{name}.*Raise RAGBAG_CACHE_LIMIT"):
        rb.open(tmp_path / name)
    assert not entries_in(cache)


@pytest.mark.parametrize(
    ("start", "message"),
    [(2**40, "past the cache's limit"), (None, "not a file that ragbag reads")],
)
def test_a_gzip_bomb_is_refused_at_its_start(tmp_path, cache, start, message):
    """It would expand to 128 GiB."""
    length = struct.pack("<Q", start or 0)
    header = length + struct.pack("<I", masked(checksum(length)) if start else 0)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(header) + gzip.compress(bytes(2**26)) * 2048)
    with pytest.raises(rb.Error, match=message):
        rb.open(tmp_path / "bomb.gz")
    assert not entries_in(cache)


@linux_only
@pytest.mark.parametrize("format", ["arrow", "tfrecord"])
def test_more_files_than_may_be_mapped(tmp_path, monkeypatch, format):
    monkeypatch.setattr(mapping, "_mapped", set())
    monkeypatch.setattr(mapping, "COPIED_FILE_BYTES", 0)
    for module in (mapping, residency):
        monkeypatch.setattr(module, "most_mapped_files", lambda: 4)
    rb.write(tmp_path, wide(120), shard_size=2000, format=format)
    ds = rb.open(tmp_path)
    assert ds.source.facts.placement().room is None
    assert sorted(epoch(rb.Loader(ds, 32, shuffle=True))) == list(range(120))
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        assert 0 < maps.read().count(str(tmp_path)) <= 12


@linux_only
def test_all_datasets_share_one_budget_of_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_mapped", set())
    monkeypatch.setattr(mapping, "COPIED_FILE_BYTES", 0)
    for module in (mapping, residency):
        monkeypatch.setattr(module, "most_mapped_files", lambda: 4)
    folders = [f"{tmp_path}/{number}/" for number in range(6)]
    for folder, format in zip(folders, ["arrow", "tfrecord"] * 3, strict=True):
        rb.write(folder, wide(30), shard_size=2000, format=format)
    datasets = [rb.open(folder) for folder in folders]
    for ds in datasets * 2:
        assert len(ds.source.files) > 12
        assert sorted(epoch(rb.Loader(ds, 8, shuffle=True))) == list(range(30))
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            # A dataset keeps the file that it read last, whatever the budget.
            assert 0 < maps.read().count(str(tmp_path)) <= 12 + len(datasets)


@linux_only
@pytest.mark.parametrize("name", ["a.arrow", "a.tfrecord"])
def test_hints_read_just_the_cold_records_named(tmp_path, monkeypatch, name):
    lengths = np.arange(1, 4001)  # so that a record's place does not follow from its number
    values = np.ones(lengths.sum(), np.float32)
    rb.write(tmp_path / name, {"x": rb.Ragged(values, np.append(0, lengths.cumsum()))})
    source = rb.open(tmp_path / name).source
    shard, hinted = source.shards.get(0), []
    (start, size), (last, _) = source.spans("x", np.array([2000, 2100])) - [
        shard.data.ctypes.data,
        0,
    ]
    monkeypatch.setattr(page_hints._hinting, "submit", lambda method, *args: method(*args))
    monkeypatch.setattr(page_hints, "read_soon", lambda data, extents: hinted.extend(extents))
    indices = np.arange(2000, 2101, 10)

    assert is_in_memory(shard.data, 0, len(shard.data))
    source.expect(indices)
    assert not hinted
    monkeypatch.setattr(page_hints, "is_in_memory", lambda *extent: False)
    source.expect(indices)
    assert any(low <= start and last + size <= high for low, high in hinted)
    assert sum(high - low for low, high in hinted) < 1.2 * (last - start)
