"""Parquet is read by its footers, and then a few row groups at a time."""

import datetime
import itertools
import os
import pickle

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ragbag as rb
from ragbag.formats.arrow import decoded
from ragbag.formats.parquet import backend, footer, row_groups
from ragbag.loader import window_shuffle
from ragbag.storage.files import local_file
from ragbag.storage.remote.file import RemoteFile

ROWS, GROUP = 4000, 100


def table_of(count=ROWS):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(2**31, size=n % 300) for n in range(count)]
    return pa.table({"id": range(count), "a.b": list(map(str, range(count))), "tokens": tokens})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / "a.parquet"
    parquet.write_table(table_of(), path, GROUP)
    return path


@pytest.fixture
def decodes(monkeypatch):
    """The row groups and the columns of each decoding, with each row group a part."""
    calls, decode = [], row_groups.decode

    def counting(file, footer, numbers, names):
        calls.append((list(numbers), names))
        return decode(file, footer, numbers, names)

    monkeypatch.setattr(row_groups, "decode", counting)
    monkeypatch.setattr(backend, "PART_BYTES", 1)
    monkeypatch.setattr(backend, "NULL_SEARCH_BYTES", 0)
    return calls


def test_only_what_is_needed_is_decoded(path, decodes, cache):
    ds = rb.open(path, ["a.b", "id"])
    assert (len(ds), list(ds.schema), decodes) == (ROWS, ["a.b", "id"], [])
    assert ds[250] == {"a.b": "250", "id": 250}
    assert decodes == [([2], ["id", "a.b"])]
    assert not list(cache.rglob("*.data"))


@pytest.mark.parametrize("memory", [0, 10**6, 10**9])
def test_values_equal_pyarrows_in_memory_and_in_the_cache(path, cache, monkeypatch, memory):
    monkeypatch.setattr(decoded, "MEMORY_BYTES", memory)
    order = np.random.default_rng(0).permutation(ROWS)
    batch, expected = pickle.loads(pickle.dumps(rb.open(path)))[order], table_of().take(order)
    assert batch["a.b"] == expected["a.b"].to_pylist()
    assert [row.tolist() for row in batch["tokens"]] == expected["tokens"].to_pylist()
    assert bool(list(cache.rglob("*.data"))) == (memory < 10**9)


def test_an_epoch_begins_with_a_small_window(path, decodes, monkeypatch):
    monkeypatch.setattr(window_shuffle, "FIRST_WINDOW_BYTES", 400_000)
    ids = np.concatenate([b["id"] for b in rb.Loader(rb.open(path), 50, shuffle="window")])
    assert sorted(ids) == list(range(ROWS)) and len(decodes) == ROWS // GROUP
    assert 2 <= len(set(ids[:50] // GROUP)) <= 4
    assert len(set(ids[2000:2050] // GROUP)) >= 8


def test_remote_files_are_read_by_ranges(path, decodes, cache, monkeypatch):
    fetched, fetch = [], RemoteFile._fetch
    monkeypatch.setattr(RemoteFile, "_fetch", lambda *a: fetched.append(a[2] - a[1]) or fetch(*a))
    monkeypatch.setattr(RemoteFile, "map", None)
    fsspec.filesystem("memory").put(str(path), url := f"memory://{cache.name}/a.parquet")
    ds = rb.open(url, ["id"])
    assert len(ds) == ROWS and sum(fetched) <= 2**16
    assert ds[:]["id"].tolist() == list(range(ROWS))
    assert sum(fetched) < path.stat().st_size // 20
    fetched.clear()
    assert rb.open(url, ["id"])[:]["id"].tolist() == list(range(ROWS))
    assert not fetched


@pytest.mark.parametrize("through", [lambda ds: ds, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_a_file_replaced_while_open_is_never_blended(tmp_path, through):
    parquet.write_table(pa.table({"x": [1, 2, 3]}), tmp_path / "a.parquet")
    ds = rb.open(tmp_path / "a.parquet")
    parquet.write_table(pa.table({"x": [1, 3, 2]}), tmp_path / "new")
    os.replace(tmp_path / "new", tmp_path / "a.parquet")  # noqa: PTH105
    with pytest.raises(rb.CorruptFileError, match="changed since"):
        through(ds)[:]


def test_a_damaged_row_group_is_named_or_left_out(tmp_path, decodes):
    parquet.write_table(
        table_of(300), path := tmp_path / "a.parquet", GROUP, write_page_checksum=True
    )
    chunk, data = parquet.read_metadata(path).row_group(1).column(2), bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + 1000] ^= 1
    path.write_bytes(data)
    with pytest.raises(rb.CorruptFileError, match=r"a\.parquet.*CRC"):
        rb.open(path)[150]
    with pytest.warns(UserWarning, match="Skipped 100 record"):
        assert rb.open(path, on_corrupt="skip")[:]["id"].tolist() == [*range(100), *range(200, 300)]


@pytest.mark.parametrize("wrap", [lambda time: time, lambda time: [{"at": time}]])
def test_int96_times_never_wrap(tmp_path, wrap):
    def opened(year):
        table = pa.table({"t": [wrap(datetime.datetime(each, 1, 1)) for each in (1970, year)]})
        parquet.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
        return np.ravel(*rb.open(tmp_path / "a.parquet")[1].values()).tolist()

    assert opened(1971) == [365 * 86_400 * 10**9]
    for year in (1, 9999):
        with pytest.raises(rb.SchemaError, match="field 't': an INT96 time lies outside"):
            opened(year)


def test_partitions_are_fields(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [9, 10, 10], "zip": ["01", "a/b", None]})
    parquet.write_to_dataset(table, tmp_path, ["year", "zip"])
    ds = rb.open(tmp_path)
    assert sorted(ds, key=lambda record: record["x"]) == table.to_pylist()
    assert ds.schema["year"] == rb.Tensor("int64")
    narrow = rb.open(tmp_path / "year=*/*/*.parquet", {"year": rb.Text(), "x": None})
    assert list(narrow[0].items()) == [("year", "9"), ("x", 1)]
    assert rb.open(tmp_path, ["year"])[:]["year"].tolist() == [9, 10, 10]
    with pytest.raises(rb.SchemaError, match=r"field 'zip'.*(null|no int8)"):
        rb.open(tmp_path, {"zip": rb.Tensor("int8")})


def test_listed_files_and_folders_have_their_partitions(tmp_path):
    table = pa.table({"x": [1, 2], "year": [9, 10], "zip": ["a", "a"]})
    parquet.write_to_dataset(table, root := tmp_path / "run=1" / "news", ["year", "zip"])
    files = sorted(root.rglob("*.parquet"), reverse=True)
    for paths in (files, [root / "year=9", root / "year=10"], [f.with_name("*") for f in files]):
        assert list(rb.open(paths)) == table.to_pylist()
    assert list(rb.open(files[:1])) == table.to_pylist()[:1]


def test_a_stored_column_is_read_in_place_of_a_partition(tmp_path):
    (tmp_path / "day=monday").mkdir()
    parquet.write_table(pa.table({"day": [7]}), path := tmp_path / "day=monday" / "a.parquet")
    for paths, fields in itertools.product((tmp_path, [path]), (None, ["day"])):
        assert list(rb.open(paths, fields)) == [{"day": 7}]


def test_small_row_groups_with_dictionaries_are_decoded_as_one_batch(tmp_path):
    table = pa.table({"n": range(50), "word": pa.array(list("abcde") * 10).dictionary_encode()})
    parquet.write_table(table, path := tmp_path / "a.parquet", 2)
    found = footer.Footer(file := local_file(path))
    (batch,) = row_groups.decode(file, found, range(25), table.column_names)[1]
    assert batch.to_pydict() == table.to_pydict()


def test_threads_share_one_reading_of_a_footer(path, cache, monkeypatch):
    fsspec.filesystem("memory").put(str(path), url := f"memory://{cache.name}/a.parquet")
    rb.open(url)
    reads, read = [], footer._read_footer
    monkeypatch.setattr(backend, "PART_BYTES", 1)
    monkeypatch.setattr(footer, "_read_footer", lambda file: reads.append(file) or read(file))
    assert rb.open(url)[::GROUP]["id"].tolist() == list(range(0, ROWS, GROUP))
    assert len(reads) == 1


def test_a_footers_numbers_are_those_that_pyarrow_reads(tmp_path):
    table = table_of(40).append_column(
        "s", pa.array([None, {"a": 0.5, "b": None}] * 20, pa.struct({"a": "f8", "b": "i1"}))
    )
    options = {"write_statistics": ["id", "s.a", "s.b"], "use_dictionary": ["a.b"]}
    sorting = [parquet.SortingColumn(0)]
    parquet.write_table(table, tmp_path / "a.parquet", 2, sorting_columns=sorting, **options)
    found = footer.Footer(local_file(tmp_path / "a.parquet"))
    assert found.null_counts == [0, None, None, 20, 40]
    for (group, leaf), ours in np.ndenumerate(found.chunks):
        theirs = found.metadata.row_group(group).column(leaf).to_dict()
        for name in ours.dtype.names[:-1]:
            assert ours[name] == (footer.ABSENT if theirs[name] is None else theirs[name])


def test_hugging_faces_class_names_are_metadata(tmp_path):
    datasets = pytest.importorskip("datasets")
    labels = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(
        {"y": labels, "tags": datasets.Sequence(labels), "o": {"c": labels}}
    )
    data = datasets.Dataset.from_dict({"y": [1], "tags": [[0]], "o": [{"c": 0}]}, features)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        names = rb.open(tmp_path / name).metadata["class_names"]
        assert names == {key: ["no", "yes"] for key in ("y", "tags", "o/c")}
