"""Arrow, Feather and Parquet that other programs wrote."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from support import assert_records, assert_same, run_python

import ragbag as rb

COLUMNS = {
    "id": [1, 2, 3],
    "flag": [True, False, True],
    "flags": [[True], [], [False, True] * 5],
    "text": ["", "short", "long enough not to be inside its view"],
    "tokens": [[1.5], [], [2.5, 3.5]],
    "words": [["a"], ["b", "c" * 20], []],
    "nested": [[[1], [2, 3]], [], [[]]],
    "point": [{"x": 1, "name": "a"}, {"x": 2, "name": "b"}, {"x": 3, "name": "c"}],
}
EXPECTED = [
    {
        "id": np.int64(COLUMNS["id"][n]),
        "flag": np.bool_(COLUMNS["flag"][n]),
        "flags": np.array(COLUMNS["flags"][n], bool),
        "text": COLUMNS["text"][n],
        "tokens": np.array(COLUMNS["tokens"][n]),
        "words": COLUMNS["words"][n],
        "nested": [np.array(inner, "int64") for inner in COLUMNS["nested"][n]],
        "point/x": np.int64(n + 1),
        "point/name": "abc"[n],
    }
    for n in range(3)
]


@pytest.fixture
def file(tmp_path):
    def write(columns, new=pa.ipc.new_file):
        table, path = pa.table(columns), tmp_path / "data.arrow"
        with new(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
        return path

    return write


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_files_and_streams_are_read_in_place(file, new, cache):
    assert_records(rb.open(file(COLUMNS, new)), EXPECTED)
    assert not list(cache.rglob("*.data"))


def test_polars_in_place(tmp_path, cache):
    polars = pytest.importorskip("polars")
    polars.DataFrame(COLUMNS).write_ipc(tmp_path / "data.arrow")
    assert_records(rb.open(tmp_path / "data.arrow"), EXPECTED)
    assert not list(cache.rglob("*.data"))
    polars.DataFrame({"kind": polars.Series(["b", "a", "b"], dtype=polars.Categorical)}).write_ipc(
        tmp_path / "kinds"
    )
    assert rb.open(tmp_path / "kinds")[:] == {"kind": ["b", "a", "b"]}


@pytest.mark.parametrize("write", [feather.write_feather, parquet.write_table])
def test_compressed_feather_and_parquet(tmp_path, write):
    kinds = pa.array(["b", "a", "b"]).dictionary_encode()
    write(pa.table(COLUMNS | {"kind": kinds}), tmp_path / "data")
    assert_records(
        rb.open(tmp_path / "data"), [r | {"kind": k} for r, k in zip(EXPECTED, "bab", strict=True)]
    )


def test_hugging_face(tmp_path):
    datasets = pytest.importorskip("datasets")
    grids = [np.arange(3 * n, dtype="float32").reshape(n, 3) for n in (2, 0, 1)]
    features = datasets.Dataset.from_dict(COLUMNS).features
    features["grid"] = datasets.Array2D((None, 3), "float32")
    features["square"] = datasets.Array2D((2, 2), "int8")
    extra = {"grid": grids, "square": [np.eye(2, dtype="int8")] * 3}
    datasets.Dataset.from_dict(COLUMNS | extra, features).save_to_disk(
        tmp_path / "saved", num_shards=2
    )
    expected = [
        r | {"grid": g, "square": extra["square"][0]} for r, g in zip(EXPECTED, grids, strict=True)
    ]
    assert_records(rb.open(tmp_path / "saved"), expected)


def table_with_a_damaged_type():
    note = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": "[[1, 1], 5]",
    }
    column = pa.array([[[1]]])
    return pa.table([column], schema=pa.schema([pa.field("square", column.type, metadata=note)]))


@pytest.mark.parametrize("write", [feather.write_feather, parquet.write_table])
def test_a_damaged_type_that_an_imported_library_builds_is_an_error(tmp_path, write):
    pytest.importorskip("datasets")
    write(table_with_a_damaged_type(), tmp_path / "data")
    with pytest.raises(rb.CorruptFileError, match="malformed extension type"):
        rb.open(tmp_path / "data")


def test_a_damaged_type_is_an_error_if_its_library_is_imported_after_opening(tmp_path):
    pytest.importorskip("datasets")
    parquet.write_table(table_with_a_damaged_type(), tmp_path / "data")
    script = f"""
import ragbag as rb
dataset = rb.open({str(tmp_path / "data")!r})
import datasets
try:
    dataset[0]
except rb.CorruptFileError as error:
    print(error)
"""
    assert "malformed extension type" in run_python(script)


def test_a_stream_cut_between_batches_is_an_error(file):
    path = file(COLUMNS, pa.ipc.new_stream)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(rb.CorruptFileError, match="end marker"):
        rb.open(path)


@pytest.mark.parametrize(
    ("values", "field", "filled"),
    [
        ([1, None, 3], rb.Tensor("int64", default=-1), np.int64(-1)),
        ([True, None, True], rb.Tensor("bool", default=False), np.bool_(False)),
        ([[1], None, [3]], rb.Tensor("int64", (None,), default=[]), np.array([], int)),
        ([[1], [2, None], [3]], rb.Tensor("int64", (None,), default=9), np.array([2, 9])),
        ([["a"], None, []], rb.List(rb.Text(), default=[]), []),
        (
            pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
            rb.Tensor("int8", (2,), default=7),
            np.full(2, 7, "int8"),
        ),
    ],
)
def test_nulls_are_an_error_that_points_to_default(file, values, field, filled):
    path = file({"x": values})
    with pytest.raises(rb.SchemaError, match=r"field 'x': 1 value is missing.*default="):
        rb.open(path)
    assert_same(rb.open(path, {"x": field})[1]["x"], filled)


def test_a_null_struct_hides_its_members(file):
    with pytest.raises(rb.SchemaError, match=r"field 'p/x': 1 value is missing"):
        rb.open(file({"p": [{"x": 1}, None]}))


def test_lists_of_lists_become_one_array_only_if_even(file):
    path = file({"x": [[[1, 2, 3], [4, 5, 6]], [], [[1, 2], [3, 4, 5, 6]], [[1, 2]] * 3]})
    for shape in [(None, 3), (None, None)]:
        dataset = rb.open(path, {"x": rb.Tensor("int64", shape)})
        assert dataset[0]["x"].tolist() == [[1, 2, 3], [4, 5, 6]]
        assert dataset[1]["x"].shape == (0, shape[1] or 0)
        with pytest.raises(rb.SchemaError, match=r"record 2.*differ in length"):
            dataset[2]
    with pytest.raises(rb.SchemaError, match=r"record 3.*\(3, 2\)"):
        rb.open(path, {"x": rb.Tensor("int64", (None, 3))})[3]


def test_tensor_extension_types(tmp_path):
    values = np.arange(24, dtype="float32").reshape(2, 3, 4)
    storage = pa.struct([("data", pa.list_(pa.int8())), ("shape", pa.list_(pa.int32(), 2))])
    name = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": "{}"}
    varying = pa.array([{"data": [1, 2], "shape": [2, 1]}, {"data": [], "shape": [0, 5]}], storage)
    fixed = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    schema = pa.schema([("fixed", fixed.type), pa.field("varying", storage, metadata=name)])
    feather.write_feather(
        pa.table([fixed, varying], schema=schema), tmp_path / "data", "uncompressed"
    )
    batch = rb.open(tmp_path / "data")[:]
    assert_same(batch["fixed"], values)
    assert_same(list(batch["varying"]), [np.array([[1], [2]], "int8"), np.empty((0, 5), "int8")])


def test_a_type_that_cannot_be_read_can_be_left_out(file):
    path = file({"price": [decimal.Decimal("1.5")], "day": [datetime.date(1970, 1, 3)]})
    with pytest.raises(rb.SchemaError, match=r"'price'.*decimal.*fields="):
        rb.open(path)
    assert_records(rb.open(path, ["day"]), [{"day": np.int32(2)}])


def test_offsets_that_point_outside_are_an_error(file):
    path = file({"x": pa.array([[1] * 77, [2]], pa.list_(pa.int8()))})
    path.write_bytes(
        path.read_bytes().replace(
            np.int32([0, 77, 78]).tobytes(), np.int32([0, 10**9, 78]).tobytes()
        )
    )
    with pytest.raises(rb.CorruptFileError, match="record 0, field 'x'"):
        rb.open(path)[0]


def test_a_list_that_claims_billions_of_items_takes_no_memory(file):
    path = file({"x": [["a"] * 77, ["b"]]})
    sound, forged = np.int32([0, 77, 78]).tobytes(), np.int32([0, 2**31 - 1, 78]).tobytes()
    path.write_bytes(path.read_bytes().replace(sound, forged))
    with pytest.raises(rb.CorruptFileError, match="record 0, field 'x'"):
        rb.open(path)[0]


def test_streams_end_to_end_are_not_cut_to_the_first(file):
    path = file(COLUMNS, pa.ipc.new_stream)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(rb.Error, match="end to end"):
        rb.open(path)


def test_what_would_be_misread_is_refused(file):
    transposed = np.arange(6).reshape(1, 2, 3).transpose(0, 2, 1)
    with pytest.raises(rb.SchemaError, match="permuted"):
        rb.open(file({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(transposed)}))
    with pytest.raises(rb.SchemaError, match="stored as"):
        rb.open(file({"x": ["0.25"]}), {"x": rb.Tensor("float32")})
    with pytest.raises(rb.SchemaError, match="missing"):
        rb.open(file({"x": [[None], []]}))[0]


def test_files_whose_times_have_other_units_do_not_join(tmp_path):
    for unit in ("s", "ms"):
        feather.write_feather(pa.table({"t": pa.array([1], pa.timestamp(unit))}), tmp_path / unit)
    with pytest.raises(rb.SchemaError, match=r"timestamp\[s\].*timestamp\[ms\]"):
        rb.open(tmp_path)


def test_a_negative_list_size_in_the_schema_is_damage(file):
    path = file({"x": pa.array([], pa.list_(pa.int8(), 0x01020304))}, pa.ipc.new_stream)
    path.write_bytes(path.read_bytes().replace(b"\x04\x03\x02\x01", b"\x04\x03\x02\x81"))
    with pytest.raises(rb.CorruptFileError):
        rb.open(path)


def test_only_the_wanted_columns_of_parquet_are_decoded(tmp_path, cache):
    path, noise = tmp_path / "wide.parquet", np.random.default_rng(0).bytes(10**6)
    parquet.write_table(pa.table(COLUMNS | {"blob": [noise] * 3, "point.x": [7, 8, 9]}), path)
    for names in (["point/x", "id"], ["text"], ["point.x"]):
        expected = [{"point.x": np.int64(7 + n)} | record for n, record in enumerate(EXPECTED)]
        assert_records(rb.open(path, names), [{n: each[n] for n in names} for each in expected])
    assert sum(entry.stat().st_size for entry in cache.glob("*/*")) < 10**5
    assert rb.open(path, {"new": rb.Tensor("int8", default=5)})[2]["new"] == 5
    with pytest.raises(rb.SchemaError, match="the data has 'id', 'flag'"):
        rb.open(path, ["id", "txet"])


def test_each_batch_of_a_stream_may_have_its_own_dictionary(tmp_path):
    batches = [pa.record_batch({"w": pa.array(list(w)).dictionary_encode()}) for w in ("ab", "cd")]
    with pa.ipc.new_stream(tmp_path / "words.arrow", batches[0].schema) as writer:
        for number in (0, 0, 1, 0):
            writer.write_batch(batches[number])
    assert rb.open(tmp_path / "words.arrow")[:]["w"] == list("ababcdab")


def test_a_state_is_refused_once_the_middle_of_a_file_has_changed(tmp_path):
    values, path = np.arange(200_000), tmp_path / "ids.arrow"
    feather.write_feather(pa.table({"id": values}), path, "uncompressed")
    state = rb.Loader(rb.open(path), 8).state_dict()
    values[50_000:100_000] = 0
    path.unlink()
    feather.write_feather(pa.table({"id": values}), path, "uncompressed")
    with pytest.raises(rb.Error, match="dataset="):
        rb.Loader(rb.open(path), 8).load_state_dict(state)


def test_a_file_that_is_decoded_whole_is_cached_once(tmp_path, cache):
    table = pa.table({"a": range(1000), "b": range(1000)})
    feather.write_feather(table, tmp_path / "t.feather", "zstd")
    for fields in (None, ["a"]):
        assert rb.open(tmp_path / "t.feather", fields)[999]["a"] == 999
    assert len(list(cache.rglob("*.data"))) == 1
