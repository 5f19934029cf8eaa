"""What the fuzzing has found, each in its smallest form."""

import json
import lzma
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import ragbag as rb
from ragbag.storage import manifest
from ragbag.storage.remote.headers import time_in
from ragbag.storage.remote.services.web import _linked_from


def test_one_zero_in_a_beton_table_does_not_empty_every_array(tmp_path):
    packed = Path(__file__).parents[1] / "formats/data/beton/mixed.beton.xz"
    data = bytearray(lzma.decompress(packed.read_bytes()))
    (table,) = struct.unpack_from("<Q", data, 16)
    size_of_half = table + 3 * 24 + 16  # the fourth blob of the first record
    assert struct.unpack_from("<q", data, size_of_half) == (12,)
    struct.pack_into("<q", data, size_of_half, 0)
    (tmp_path / "a.beton").write_bytes(data)
    with pytest.raises(rb.CorruptFileError, match=r"field 'half'.*cannot take 0 bytes"):
        rb.open(tmp_path / "a.beton")


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_a_frame_shorter_than_its_value_is_not_filled_up_with_stray_memory(tmp_path, codec):
    metadata = {"ragbag.type": "bytes", "ragbag.compression": codec}
    schema = pa.schema([pa.field("x", pa.large_binary(), metadata=metadata)])
    frame = pa.compress(np.ones(100, np.uint8), codec, asbytes=True)
    values = [struct.pack("<q", size) + frame for size in (100, 4000)]
    with pa.ipc.new_file(tmp_path / "a.arrow", schema) as writer:
        writer.write_table(pa.table([values], schema=schema))
    dataset = rb.open(tmp_path / "a.arrow")
    assert dataset[0]["x"] == b"\1" * 100
    with pytest.raises(rb.CorruptFileError, match="record 1, field 'x'"):
        dataset[1]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_negative_size_in_a_stored_shape_is_not_replaced_with_a_guess(tmp_path, is_packed):
    shapes, metadata = [[0, 5], [0, -1]], {"ragbag.type": "int8[?,?]"}
    if is_packed:
        metadata["ragbag.compression"] = "zstd"
        column = pa.array([struct.pack("<3q", 0, *shape) for shape in shapes], pa.large_binary())
    else:
        kind = pa.struct({"data": pa.large_list(pa.int8()), "shape": pa.list_(pa.int64(), 2)})
        column = pa.array([{"data": [], "shape": shape} for shape in shapes], kind)
    schema = pa.schema([pa.field("x", column.type, metadata=metadata)])
    with pa.ipc.new_file(tmp_path / "a.arrow", schema) as writer:
        writer.write_table(pa.table([column], schema=schema))
    dataset = rb.open(tmp_path / "a.arrow")
    assert dataset[0]["x"].shape == (0, 5)
    with pytest.raises(rb.CorruptFileError, match="record 1, field 'x'"):
        dataset[1]


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        (b"\x1c\x15\x04\x19", b"\x1c\x15\x00\x19"),  # the chunk's type: INT64 to BOOLEAN
        (b"\x19\x26\x00\x06\x00", b"\x19\x16\x86\x00\x00"),  # two definition levels to one
        (b"\x18\x08\x01" + bytes(7) + b"\x11", b"\x18\x01\x01" + b"\x11" * 8),  # a short minimum
    ],
)
def test_a_damaged_parquet_chunk_does_not_abort_the_process(tmp_path, sound, damaged):
    parquet.write_table(pa.table({"n": [1, 2, 3]}), path := tmp_path / "a.parquet")
    before, found, after = path.read_bytes().rpartition(sound)
    assert found
    path.write_bytes(before + damaged + after)
    with pytest.raises(rb.CorruptFileError, match=r"a\.parquet"):
        rb.open(path)[:]


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"NUMPY\1\0", b"NUMPY\1\7"), (b"'<U1', ", b"'1<U1',"), (b"a\0\0\0", b"a\0\0\x7f")],
)
def test_a_npy_file_that_numpy_could_not_have_written_is_refused(tmp_path, sound, damaged):
    np.save(path := tmp_path / "a.npy", np.array(["a"]))
    path.write_bytes(path.read_bytes().replace(sound, damaged))
    with pytest.raises(rb.CorruptFileError, match=r"a\.npy"):
        rb.open(path)


@pytest.mark.parametrize("rows", [-1, 0, 2])
def test_an_index_whose_row_groups_do_not_add_up_is_refused(tmp_path, rows):
    parquet.write_table(pa.table({"n": [1, 2, 3]}), path := tmp_path / "a.parquet")
    rb.open(path, index=(index := tmp_path / "index"))
    body = json.loads(index.read_text())
    body["facts"][0]["row_groups"][0][0] = rows
    index.write_bytes(manifest.encode({key: body[key] for key in ("shards", "facts")}))
    with pytest.raises(rb.CorruptFileError, match="manifest or index"):
        rb.open(path, index=index)


def test_odd_markup_in_a_folders_page_is_skipped():
    page = '<![odd]><a href="a.tar">a</a><![ <b><a href="b.tar">b</a>'
    assert list(_linked_from("http://127.0.0.1/data/", page).files) == ["a.tar", "b.tar"]


@pytest.mark.parametrize("year", ["20015", "9" * 30])
def test_a_date_that_cannot_be_is_ignored(year):
    assert time_in(f"Wed, 21 Oct {year} 07:28:00 GMT") is None
