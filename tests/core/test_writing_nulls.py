"""None in Text, Bytes and Json."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import assert_records

import ragbag as rb
from ragbag.writing import collector

GOLDEN = Path(__file__).parents[1] / "formats/data/golden/v2/nulls.arrow"
RECORDS = [
    {"text": None, "blob": b"", "note": None, "words": ["a", None], "never": None},
    {"text": "", "blob": None, "note": None, "words": [], "never": None},
    {"text": "é" * 50, "blob": b"\0" * 99, "note": {"a": None}, "words": [None, ""], "never": None},
    {"text": None, "blob": None, "note": None, "words": [None], "never": None},
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.arrow", {}),
        ("a.arrow", {"compression": "zstd"}),
        ("a.arrow", {"workers": 2}),
        ("a.parquet", {}),
        ("arrow/", {"shard_size": 1}),
        ("parquet/", {"shard_size": 1, "format": "parquet"}),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [2, 2**20])
def test_none_comes_back_wherever_it_stands(tmp_path, monkeypatch, name, options, chunk_bytes):
    for limit in ("CHUNK_BYTES", "MAX_CHUNK_BYTES"):
        monkeypatch.setattr(collector, limit, chunk_bytes)
    path = f"{tmp_path}/{name}"
    rb.write(path, RECORDS, **options)
    ds = rb.open(path)
    assert_records(ds, RECORDS)
    assert (ds.schema["text"], ds.schema["note"]) == (rb.Text(), rb.Json())
    for copied in (ds, ds[:], pa.table(ds)):
        rb.write(tmp_path / "copy.arrow", copied, overwrite=True)
        assert_records(rb.open(tmp_path / "copy.arrow"), RECORDS)


def test_others_see_nulls_and_a_reader_may_fill_them(tmp_path):
    rb.write(tmp_path / "a.arrow", RECORDS)
    assert pa.ipc.open_file(tmp_path / "a.arrow").read_all()["text"].null_count == 2
    filled = rb.open(tmp_path / "a.arrow", {"text": rb.Text(default="?")})
    assert filled[:]["text"] == ["?", "", "é" * 50, "?"]


def test_none_is_refused_where_it_has_no_place(tmp_path):
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*TFRecord has no nulls"):
        rb.write(tmp_path / "a.tfrecord", {"x": ["a", None]})
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*None.*default="):
        rb.write(tmp_path / "a.arrow", {"x": [None, 1]})
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'y'.*missing"):
        rb.write(tmp_path / "a.arrow", [{"x": "a", "y": "b"}, {"x": "a"}])


def test_the_bytes_that_a_null_hides_are_not_written(tmp_path):
    shown = pa.array(["open", "secret"])
    validity = pa.py_buffer(np.packbits([1, 0], bitorder="little"))
    hidden = pa.Array.from_buffers(pa.string(), 2, [validity, *shown.buffers()[1:]])
    rb.write(tmp_path / "a.arrow", pa.table({"x": hidden}))
    assert b"secret" not in (tmp_path / "a.arrow").read_bytes()


def test_a_stored_file_of_version_2_opens_and_its_marks_for_nulls_are_checked(tmp_path):
    assert_records(rb.open(GOLDEN), RECORDS)
    path = Path(shutil.copy(GOLDEN, tmp_path))
    data = pa.py_buffer(content := bytearray(path.read_bytes()))
    bitmap = pa.ipc.open_file(data).get_batch(0)["text"].buffers()[0]
    content[bitmap.address - data.address] ^= 1
    path.write_bytes(content)
    with pytest.raises(rb.CorruptFileError, match="nulls"):
        rb.open(path)[:]
