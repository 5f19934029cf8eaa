"""ragbag's own Arrow files: other readers, checksums and size."""

import numpy as np
import pyarrow as pa
import pytest
from support import assert_records, assert_same

import ragbag as rb
from ragbag.reader import checking
from ragbag.schema.dtypes import DTYPES

RECORDS = [
    {
        "id": np.int64(n),
        "flag": np.bool_(n % 2),
        "x": np.full((2, n), n, "float16"),
        "grid": np.ones((n, n + 1), "int8"),
        "words": ["é" * n] * n,
    }
    for n in range(1, 4)
]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_pyarrow_polars_and_pandas_open_every_type(tmp_path, compression):
    polars, pandas = pytest.importorskip("polars"), pytest.importorskip("pandas")
    shapes = [(), (0,), (2, 3), (None,), (None, None)]
    fields = {f"{dtype}{shape}": rb.Tensor(dtype, shape) for dtype in DTYPES for shape in shapes}
    record = {
        name: np.ones([2 if n is None else n for n in f.shape], f.dtype)
        for name, f in fields.items()
    }
    path = tmp_path / "data.arrow"
    rb.write(
        path, [record | RECORDS[1] | {"json": {}, "none": []}] * 3, fields, compression=compression
    )
    table = pa.ipc.open_file(path).read_all()
    table.validate(full=True)
    assert table.shape == polars.read_ipc(path).shape == pandas.read_feather(path).shape
    assert table["id"].to_pylist() == polars.read_ipc(path)["id"].to_list() == [2] * 3


def test_a_copy_that_pyarrow_made_keeps_its_fields_while_they_are_true(tmp_path):
    rb.write(tmp_path / "data.arrow", RECORDS)
    table = pa.ipc.open_file(tmp_path / "data.arrow").read_all().slice(1)
    wider = table.schema.field("id").with_type(pa.float64())
    table = table.set_column(0, wider, table["id"].cast(pa.float64()))
    with pa.ipc.new_file(tmp_path / "copy.arrow", table.schema) as writer:
        writer.write_table(table)
    assert_records(
        rb.open(tmp_path / "copy.arrow"), [r | {"id": np.float64(r["id"])} for r in RECORDS[1:]]
    )


def test_metadata(tmp_path):
    metadata = {"classes": ["é", "b"], "scale": 0.5}
    rb.write(tmp_path / "data.arrow", RECORDS, metadata=metadata)
    assert rb.open(tmp_path / "data.arrow").select([0]).metadata == metadata
    rb.write(tmp_path / "copy.arrow", rb.open(tmp_path / "data.arrow"))
    assert rb.open(tmp_path / "copy.arrow").metadata == metadata
    with pytest.raises(rb.Error, match="JSON"):
        rb.write(tmp_path / "bad.arrow", RECORDS, metadata={"x": np.ones(1)})


def test_any_flipped_byte_gives_an_error_or_the_right_data(tmp_path):
    rb.write(tmp_path / "data.arrow", RECORDS)
    sound, path = (tmp_path / "data.arrow").read_bytes(), tmp_path / "flipped.arrow"
    for position in range(len(sound)):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << position % 8
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        try:
            dataset = rb.open(path)
            assert_records(dataset, RECORDS)
        except rb.CorruptFileError as error:
            assert "flipped.arrow" in str(error)
        else:
            assert list(checking.verify(dataset.source)), position


def test_any_cut_is_an_error(tmp_path):
    rb.write(tmp_path / "data.arrow", RECORDS)
    sound = (tmp_path / "data.arrow").read_bytes()
    for kept in [*range(0, len(sound), 97), len(sound) - 1]:
        (tmp_path / f"{kept}.arrow").write_bytes(sound[:kept])
        with pytest.raises(rb.CorruptFileError):
            rb.open(tmp_path / f"{kept}.arrow")


def test_a_read_touches_only_its_own_fields_and_blocks(tmp_path):
    path, large = tmp_path / "data.arrow", np.arange(100 * 4096).reshape(100, -1)
    rb.write(path, {"id": np.arange(100), "large": large})
    data = bytearray(path.read_bytes())
    offset = data.index(large[50].tobytes())
    data[offset] ^= 1
    path.write_bytes(data)
    assert rb.open(path, ["id"])[:]["id"].tolist() == list(range(100))
    dataset = rb.open(path)
    assert_same(dataset[[49, 51]]["large"], large[[49, 51]])
    for _ in range(2):
        with pytest.raises(rb.CorruptFileError, match=f"record 50, field 'large', offset {offset}"):
            dataset[[1, 50]]
    (report,) = checking.verify(dataset.source)
    assert f"field 'large', offset {offset}" in report


def test_size(tmp_path):
    values = np.random.default_rng(0).integers(4, size=(2000, 1000), dtype="int32")
    sizes = {}
    for codec in (None, "zstd", "lz4"):
        path = tmp_path / f"{codec}.arrow"
        rb.write(path, {"x": values, "y": values[:, 0]}, compression={"x": codec})
        assert_same(rb.open(path)[[1999, 3]]["x"], values[[1999, 3]])
        sizes[codec] = path.stat().st_size
    assert sizes["zstd"] < sizes["lz4"] < 0.7 * sizes[None] < 0.7 * 1.01 * values.nbytes
    with pytest.raises(rb.SchemaError, match="no such field"):
        rb.write(tmp_path / "typo.arrow", {"x": values}, compression={"z": "zstd"})


def test_shards_may_differ_in_compression(tmp_path):
    paths = [tmp_path / f"{codec}.arrow" for codec in (None, "zstd", "lz4")]
    records = [{"x": np.full(100, n)} for n in range(3)]
    for path, record, codec in zip(paths, records, (None, "zstd", "lz4"), strict=True):
        rb.write(path, [record], compression=codec)
    assert_records(rb.open(paths).select([2, 0, 1]), [records[2], records[0], records[1]])


@pytest.mark.large
def test_a_column_past_4_gib(tmp_path):
    size = 150 * 2**20 + 1
    value = np.zeros(size, np.uint8)
    with rb.Writer(tmp_path / "data.arrow", {"x": rb.Tensor("uint8", (None,))}) as writer:
        for n in range(29):
            value[[0, -1]] = n
            writer.extend({"x": rb.Ragged(value, [0, size])})
    dataset = rb.open(tmp_path / "data.arrow")
    for n in (13, 14, 27, 28):  # either side of 2**31 and of 2**32
        value[[0, -1]] = n
        assert np.array_equal(dataset[n]["x"], value)
    (tmp_path / "data.arrow").unlink()
