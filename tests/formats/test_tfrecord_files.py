"""Framing, compression, damage and the index."""

import gzip
import os
import shutil
import zlib

import numpy as np
import pytest
from support import crc32c, example, frame, write_payloads

import ragbag as rb
from ragbag.formats.tfrecord import quick_start, scanner
from ragbag.reader import checking

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

FRAMES = [frame(example({"id": [n], "blob": bytes([n]) * 20})) for n in range(6)]
WHOLE, SIZE = b"".join(FRAMES), len(FRAMES[0])


@pytest.fixture
def file(tmp_path):
    def write(data, name="data.tfrecord"):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def ids(dataset):
    return dataset[:]["id"].tolist()


def flipped(data, position, bit=1):
    return data[:position] + bytes([data[position] ^ bit]) + data[position + 1 :]


def test_known_vectors(file):
    empty = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
    assert frame(b"123456789").endswith(bytes.fromhex("e5b08ac7"))
    assert rb.open(file(empty + frame(b"123456789")), raw=True)[:] == {
        "record": [b"", b"123456789"]
    }
    assert len(rb.open(file(b""))) == 0


def test_any_flipped_bit_names_file_record_and_offset(file):
    before, after = file(WHOLE, "1"), file(WHOLE, "3")
    for position in range(2 * SIZE, 3 * SIZE):
        damaged = file(flipped(WHOLE, position, 1 << position % 8), "2")
        with pytest.raises(rb.CorruptFileError, match=rf"/2', record 2, offset {2 * SIZE}:"):
            rb.open([before, damaged, after])[:]


def test_any_cut_is_an_error(file):
    for kept in [*range(1, SIZE), *range(SIZE + 1, 2 * SIZE)]:
        with pytest.raises(rb.CorruptFileError, match=rf"record {kept // SIZE}, offset"):
            rb.open(file(WHOLE[:kept]))


@pytest.mark.parametrize("position", [SIZE, SIZE + 9, SIZE + 30, 2 * SIZE - 1])
def test_checksums_are_checked_on_every_read(file, position):
    path = file(WHOLE)
    dataset = rb.open(path, ["id"])
    assert ids(dataset) == list(range(6))
    with path.open("r+b") as opened:
        opened.write(flipped(WHOLE, position))
    with pytest.raises(rb.CorruptFileError, match=f"record 1, offset {SIZE}"):
        dataset[1]


@pytest.mark.parametrize(
    ("data", "kept"),
    [
        (flipped(WHOLE, SIZE + 30), [0, 2, 3, 4, 5]),
        (flipped(WHOLE, 2), [1, 2, 3, 4, 5]),
        (WHOLE[: 2 * SIZE] + b"junk" * 99 + WHOLE[2 * SIZE :], [0, 1, 2, 3, 4, 5]),
        (WHOLE[: SIZE + 20] + WHOLE[2 * SIZE :], [0, 2, 3, 4, 5]),
        (WHOLE[:-3], [0, 1, 2, 3, 4]),
    ],
)
def test_skipping_is_opt_in_and_reported(file, data, kept, capsys):
    path = file(data)
    dataset = rb.open(path, on_corrupt="skip")
    assert ids(dataset) == kept
    (report,) = dataset.skipped
    assert "data.tfrecord" in report and "skipped" in report
    assert list(checking.verify(dataset.source)) == [report]
    with pytest.raises(rb.CorruptFileError, match="on_corrupt"):
        rb.open(path)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(WHOLE),
        zlib.compress(WHOLE),
        gzip.compress(WHOLE[:70]) + gzip.compress(b"") + gzip.compress(WHOLE[70:]),
        zlib.compress(WHOLE[:SIZE]) + zlib.compress(WHOLE[SIZE:]),
    ],
)
def test_compression_is_told_by_content(file, data):
    assert ids(rb.open(file(data))) == list(range(6))
    assert ids(rb.open(file(WHOLE, "plain.gz"))) == list(range(6))


@pytest.mark.parametrize("length", [0x9C78, 0x088B1F])
def test_a_plain_file_that_begins_like_a_compressed_one(file, length):
    assert len(rb.open(file(frame(bytes(length))), raw=True)[0]["record"]) == length


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_damaged_compressed_files(file, compress):
    data = compress(WHOLE)
    for damaged in (
        data[:-1],
        data[: len(data) // 2],
        flipped(data, len(data) - 2),
        data + b"more bytes",
    ):
        with pytest.raises(rb.CorruptFileError, match=r"data.tfrecord', record \d, offset"):
            rb.open(file(damaged))
    salvaged = rb.open(file(data[:-30]), on_corrupt="skip")
    assert 0 < len(salvaged) < 6 and salvaged.skipped
    assert ids(salvaged) == list(range(len(salvaged)))


@pytest.mark.parametrize(
    ("name", "kind"), [("data.tfrecord.gz", "GZIP"), ("data.tfrecord.zlib", "ZLIB")]
)
def test_tensorflow_reads_compressed_files(tf, tmp_path, name, kind):
    rb.write(tmp_path / name, {"id": np.arange(200_000)})
    (records,) = tf.data.TFRecordDataset(str(tmp_path / name), kind).batch(10**6)
    parsed = tf.io.parse_example(records, {"id": tf.io.FixedLenFeature((), tf.int64)})
    assert parsed["id"].numpy().tolist() == ids(rb.open(tmp_path / name)) == list(range(200_000))


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that have been scanned."""
    names, facts = [], scanner.Scanner.facts

    def counting(self):
        if self.position > 2 * SIZE:
            names.append(self._file.rpartition("/")[2])
        return facts(self)

    monkeypatch.setattr(scanner.Scanner, "facts", counting)
    return names


def test_the_index_is_cached_away_from_the_data(file, cache, scans, tmp_path):
    path = file(WHOLE)
    assert ids(rb.open(path)) == ids(rb.open(path, ["id"]))
    assert len(scans) == 1
    assert list(tmp_path.iterdir()) == [path]
    assert list(cache.rglob("*.index"))


def test_a_file_replaced_with_its_size_and_time_kept_is_indexed_again(file):
    path, other = file(WHOLE), file(frame(b"x" * (len(WHOLE) - 16)), "other")
    rb.open(path)
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    shutil.copy2(other, path)
    assert len(rb.open(path, raw=True)) == 1


def test_a_damaged_index_is_built_again(file, cache):
    path = file(gzip.compress(WHOLE))
    rb.open(path)
    (index,) = cache.rglob("*.index")
    sound = index.read_bytes()
    for damaged in (b"", sound[:-9], flipped(sound, 8), flipped(sound, len(sound) - 30)):
        index.unlink()
        index.write_bytes(damaged)
        assert ids(rb.open(path)) == list(range(6))


def test_reading_works_with_no_cache_folder(file, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE", str(file(b"", "in the way") / "cache"))
    assert ids(rb.open(file(gzip.compress(WHOLE)))) == list(range(6))


def test_declared_fields_start_before_later_files_are_indexed(file, scans):
    paths = [file(WHOLE, f"{n}") for n in range(200)]
    dataset = rb.open(paths, {"id": rb.Tensor("int64")})
    batches = iter(rb.Loader(dataset, 2))
    first = next(batches)
    assert len(scans) < 100
    assert (
        np.concatenate([first["id"], *(b["id"] for b in batches)]).tolist() == list(range(6)) * 200
    )


def test_stored_fields_start_early_only_if_the_files_agree(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(quick_start, "WORTH_PEEKING_BYTES", 0)
    paths = [tmp_path / f"{n}.tfrecord" for n in range(4)]
    for path in paths:
        rb.write(path, {"x": np.ones((9, 3), "int8")})
    assert rb.open(paths).schema == {"x": rb.Tensor("int8", (3,))}
    assert scans == ["0.tfrecord"]
    rb.write(tmp_path / "wider.tfrecord", {"x": np.ones((9, 4), "int8")})
    with paths[2].open("ab") as third:
        third.write((tmp_path / "wider.tfrecord").read_bytes() * 9)
    assert rb.open(paths).schema == {"x": rb.Tensor("int8", (None,))}


@pytest.mark.parametrize("content", [b"", gzip.compress(b"")], ids=["plain", "gzip"])
def test_an_empty_file_has_the_fields_that_are_declared(file, content):
    fields = {"id": rb.Tensor("int64"), "x": rb.Tensor("float32", (None,)), "name": rb.Text()}
    ds = rb.open(file(content), fields)
    assert (len(ds), ds.schema) == (0, fields)
    assert (ds[:]["id"].shape, len(ds[:]["x"]), ds[:]["name"]) == ((0,), 0, [])


def test_a_text_file_is_not_taken_for_records(tmp_path):
    (tmp_path / "notes.md").write_text("Some notes.\n" * 10)
    with pytest.raises(rb.CorruptFileError, match="not a file that ragbag reads"):
        rb.open(tmp_path / "notes.md")
    assert len(rb.open(write_payloads(tmp_path / "records.csv", [b""]))) == 1


@pytest.mark.parametrize("facts", [b"not JSON", b"{}", b"[]"])
def test_an_index_that_is_wrong_under_a_sound_checksum_is_built_again(file, cache, facts):
    path = file(WHOLE)
    rb.open(path)
    (index,) = cache.rglob("*.index")
    body = bytes(56) + facts + len(facts).to_bytes(8, "little")
    index.unlink()
    index.write_bytes(body + crc32c(body).to_bytes(8, "little"))
    assert ids(rb.open(path)) == list(range(6))


def test_many_small_files_leave_no_indexes_but_compressed_ones_do(file, cache):
    paths = [file(WHOLE, f"{n}") for n in range(100)]
    assert ids(rb.open(paths)) == list(range(6)) * 100
    assert not list(cache.rglob("*.index"))
    assert ids(rb.open([*paths, file(gzip.compress(WHOLE))])) == list(range(6)) * 101
    assert len(list(cache.rglob("*.index"))) == 1
    paths[70].write_bytes(flipped(WHOLE, SIZE + 14))
    with pytest.raises(rb.CorruptFileError, match=f"70', record 1, offset {SIZE}"):
        rb.open(paths)


def test_fields_that_change_after_an_early_start_fit_at_the_next_open(tmp_path, monkeypatch):
    monkeypatch.setattr(quick_start, "WORTH_PEEKING_BYTES", 0)
    for name, width in (("narrow", 3), ("wide", 4)):
        rb.write(tmp_path / f"{name}.tfrecord", {"x": np.ones((1, width), "int8")})
    narrow, wide = ((tmp_path / f"{name}.tfrecord").read_bytes() for name in ("narrow", "wide"))
    paths = [tmp_path / f"{n}" for n in range(100)]
    for number, path in enumerate(paths):
        path.write_bytes(narrow + wide * (number == 90) + narrow)
    with pytest.raises(rb.SchemaError, match="open them again"):
        len(rb.open(paths))
    assert rb.open(paths).schema == {"x": rb.Tensor("int8", (None,))}
