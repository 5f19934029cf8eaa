"""Data frames and Arrow streams, into `rb.write` and out of a dataset."""

import datetime
import decimal
import io

import numpy as np
import pyarrow as pa
import pytest
from support import assert_records, assert_same, run_python

import ragbag as rb
from ragbag.schema.dtypes import DTYPES

COLUMNS = {
    "n": np.array([1, 2, 3], "int16"),
    "flag": np.array([True, False, True]),
    "text": ["a", "é" * 20, ""],
    "blob": [b"\0", b"", b"b"],
    "tokens": [[1, 2], [], [3]],
    "words": [["a"], [], ["b", "c"]],
    "chat": [[{"role": "user", "turn": 0}], [], [{"role": "bot", "turn": 1}]],
}
SCHEMA = {
    "n": rb.Tensor("int16"),
    "flag": rb.Tensor("bool"),
    "text": rb.Text(),
    "blob": rb.Bytes(),
    "tokens": rb.Tensor("int64", (None,)),
    "words": rb.List(rb.Text()),
    "chat": rb.Json(),
}


@pytest.fixture
def copy(tmp_path):
    def write(records, fields=None, **options):
        rb.write(tmp_path / "a.arrow", records, fields, overwrite=True, **options)
        return rb.open(tmp_path / "a.arrow")

    return write


class BareStream:
    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


def frame_of(library, columns):
    table = pa.table(columns)
    if library in ("pyarrow", "stream"):  # in several chunks, which begin inside their buffers
        table = pa.concat_tables([table.slice(0, 1), table.slice(1)])
        return table if library == "pyarrow" else BareStream(table)
    module = pytest.importorskip(library)
    if library == "datasets":
        return module.Dataset(table.take([2, 0, 1])).select([1, 2, 0])
    return module.DataFrame(columns if library == "pandas" else table)


def png(mode, shade):
    pytest.importorskip("PIL.Image").new(mode, (3, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


LIBRARIES = ["pyarrow", "stream", "pandas", "polars", "datasets"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_is_written_with_its_types(copy, library):
    ds = copy(frame_of(library, COLUMNS))
    assert ds.schema == SCHEMA
    batch = ds[:]
    assert_same(batch | {"tokens": [row.tolist() for row in batch["tokens"]]}, COLUMNS)


@pytest.mark.parametrize("library", LIBRARIES)
def test_nulls_become_the_default_or_nan(copy, library):
    columns = {"t": [None, "a", None], "x": [0.5, None, 1.5], "y": [None, 2.5, 3.5]}
    ds = copy(
        frame_of(library, columns), {"t": rb.Text(default="?"), "y": rb.Tensor("f2", default=0)}
    )
    assert ds[:]["t"] == ["?", "a", "?"]
    np.testing.assert_array_equal(ds[:]["x"], [0.5, np.nan, 1.5])
    assert_same(ds[:]["y"], np.array([0, 2.5, 3.5], "f2"))


def test_a_frame_may_be_the_first_thing_that_a_program_writes(tmp_path):
    code = (
        "import sys, pyarrow as pa, ragbag; print(ragbag.write(sys.argv[1], pa.table({'x': [1]})))"
    )
    assert run_python(code, tmp_path / "a.tfrecord") == "1\n"


def test_null_integers_and_lists_need_a_declaration(copy):
    table = pa.table({"n": pa.array([1, 200, None], "uint8"), "l": [[1], None, [2, 3]]})
    with pytest.raises(rb.SchemaError, match=r"record 2, field 'n'.*default=0"):
        copy(table)
    fields = {"n": rb.Tensor("int16", default=-1)}
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'l'.*rb.Json"):
        copy(table, fields)
    batch = copy(table, fields | {"l": rb.Json()})[:]
    assert_same(batch, {"n": np.array([1, 200, -1], "int16"), "l": [[1], None, [2, 3]]})
    batch = copy(table, fields | {"l": rb.Tensor("int8", (None,), default=[])})[:]
    assert batch["l"].lengths.tolist() == [1, 0, 2]


GRID = np.arange(12, dtype="float32").reshape(2, 2, 3)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
        (pa.array(["a" * 30, "b"], pa.string_view()), ["a" * 30, "b"]),
        (pa.array([b"ab", b"cd"], pa.binary(2)), [b"ab", b"cd"]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]), ["a", "a", "b"]),
        (pa.array([datetime.date(1970, 1, 3)]), [np.int32(2)]),
        (pa.array([5], pa.timestamp("ms", "UTC")), [np.int64(5)]),
        (pa.array(np.array([0.1], "f2")), [np.float16(0.1)]),
        (pa.array(['{"a": 1}', "2"], pa.json_()), [{"a": 1}, 2]),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), [{"k": 1}]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), list(GRID)),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(GRID.swapaxes(1, 2)),
            list(GRID.swapaxes(1, 2)),
        ),
        (pa.array([[1], [2, 3]], pa.list_view(pa.int8())), [np.int8([1]), np.int8([2, 3])]),
        (pa.array([[], [[1, 2]]]), [np.empty((0, 2), int), np.array([[1, 2]])]),
        (pa.array([[[1], [2, 3]]]), [[np.array([1]), np.array([2, 3])]]),
        (pa.array([{"bytes": b"a", "path": None}]), [b"a"]),
    ],
)
def test_each_arrow_type_keeps_its_values(copy, array, expected):
    assert_records(copy(pa.table({"x": array})), [{"x": value} for value in expected])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"x": [decimal.Decimal("1.5")]}), "field 'x'.*decimal128.*Cast"),
        (pa.table([[1], [2]], ["x", "x"]), "field 'x': 2 columns"),
        (pa.table({"x": [{"bytes": None, "path": "a.png"}]}), "record 0, field 'x'.*path"),
        (pa.table({"x": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8()))}), "field 'x'.*keys"),
    ],
)
def test_what_cannot_be_kept_is_refused(copy, table, message):
    with pytest.raises(rb.SchemaError, match=message):
        copy(table)


def test_structs_that_json_cannot_hold_are_split_as_in_files(copy):
    ds = copy(pa.table({"s": [{"a": b"x", "b": {"c": 1}}], "l": [[{"a": b"y", "n": 2}]]}))
    expected = {"s/a": b"x", "s/b": {"c": 1}, "l/a": [b"y"], "l/n": np.array([2])}
    assert_records(ds, [expected])


def test_an_empty_table_keeps_its_fields(copy):
    ds = copy(pa.table(COLUMNS).slice(0, 0))
    assert (len(ds), ds.schema) == (0, SCHEMA)


def test_pandas_keeps_its_objects_and_a_named_index(copy):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({0: list(GRID), "note": [{"a": 1}, {"b": 2}]}, index=[7, 5])
    frame["when"], frame["kind"] = (
        pandas.to_datetime([1, 2], unit="ns"),
        pandas.Categorical(["a", "b"]),
    )
    expected = {
        "0": GRID,
        "note": [{"a": 1}, {"b": 2}],
        "when": np.array([1, 2]),
        "kind": ["a", "b"],
    }
    assert_same(copy(frame)[:], expected)
    assert copy(frame.rename_axis("id"))[:]["id"].tolist() == [7, 5]
    assert list(copy(pa.table(frame[["kind"]])).schema) == ["kind"]


def test_a_series_is_a_column_and_a_writer_takes_frames(tmp_path):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"t": ["a", "b"], "n": [1, 2]}, {"t": polars.Categorical, "n": int})
    with rb.Writer(tmp_path / "a.arrow") as writer:
        writer.extend(frame)
        writer.extend(frame.to_dict())
    assert rb.open(tmp_path / "a.arrow")[:]["t"] == ["a", "b"] * 2
    assert rb.write(tmp_path / "b.arrow", frame["n"], ["x"]) == 2
    with pytest.raises(rb.Error, match="collect_batches"):
        rb.write(tmp_path / "c.arrow", frame.lazy())
    assert rb.write(tmp_path / "c.arrow", frame.lazy().collect_batches()) == 2


def test_hugging_face_pictures_keep_their_bytes_and_channels(copy, tmp_path):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "b.png").write_bytes(png("L", 9))
    columns = {"image": [{"bytes": png("L", 8), "path": None}, str(tmp_path / "b.png")]}
    features = datasets.Features({"image": datasets.Image(), "x": datasets.Value("float64")})
    source = datasets.Dataset.from_dict(columns | {"x": [0.1, 0.2]}, features)
    ds = copy(source, {"x": rb.Tensor("float32")})
    assert_same(ds[1]["image"], np.full((2, 3, 1), 9, "uint8"))
    assert_same(ds[:]["x"], np.array([0.1, 0.2], "float32"))
    assert rb.open(tmp_path / "a.arrow", {"image": rb.Bytes()})[0]["image"] == png("L", 8)
    doubled = source.with_transform(lambda batch: {"y": [2 * x for x in batch["x"]]})
    assert copy(doubled)[:]["y"].tolist() == [0.2, 0.4]
    widths = copy(source, transform=lambda batch: {"w": [each.width for each in batch["image"]]})
    assert widths[:]["w"].tolist() == [3, 3]


def test_a_transform_gets_a_frames_rows_as_a_batch_of_its_own(copy):
    def fill(batch):
        batch["tokens"].values[:] += 1
        return {"tokens": batch["tokens"], "n": [n or 0 for n in batch["n"]]}

    table = pa.table({"tokens": [[1], [2], [3, 4]], "n": [None, 5, 6]})
    batch = copy(table, transform=fill, batch_size=2)[:]
    assert (batch["tokens"].values.tolist(), batch["n"].tolist()) == ([2, 3, 4, 5], [0, 5, 6])
    assert table["tokens"].to_pylist() == [[1], [2], [3, 4]]


def test_each_library_takes_a_dataset(copy):
    ds = copy({name: COLUMNS[name] for name in list(COLUMNS)[:-1]} | {"grid": np.ones((3, 2, 2))})
    expected = pa.table(COLUMNS).drop_columns("chat").to_pydict() | {"grid": [[[1, 1]] * 2] * 3}
    assert pa.table(ds).to_pydict() == expected
    assert pytest.importorskip("polars").DataFrame(ds).to_dict(as_series=False) == expected
    assert pa.table(ds.select([2, 0])).to_pandas()["text"].tolist() == ["", "a"]
    assert pytest.importorskip("datasets").Dataset(pa.table(ds)).to_dict() == expected
    assert pa.table(ds.select([])).schema == pa.table(ds).schema


def test_json_and_pictures_are_given_as_hugging_face_has_them(copy):
    fields = {"image": rb.Image(), "frames": rb.List(rb.Image()), "note": rb.Json()}
    picture = png("RGB", (1, 2, 3))
    ds = copy([{"image": picture, "frames": [picture], "note": {"a": [1]}}], fields)
    record = pytest.importorskip("datasets").Dataset(pa.table(ds))[0]
    assert record["image"].getpixel((0, 0)) == record["frames"][0].getpixel((0, 0)) == (1, 2, 3)
    assert record["note"] == {"a": [1]}
    frame = pytest.importorskip("polars").DataFrame(ds)
    assert frame["note"].to_list() == ['{"a": [1]}']
    assert frame["image"].to_list() == [{"bytes": picture, "path": None}]


def test_every_field_comes_back_through_a_table(copy):
    shapes = [(), (3, 2), (0,), (2, 0), (None,), (2, None), (None, 2), (None, 0), (None, 3, None)]
    fields = {f"{dtype}{shape}": rb.Tensor(dtype, shape) for dtype in DTYPES for shape in shapes}
    rng = np.random.default_rng(0)

    def value(field):
        shape = [rng.integers(3) if size is None else size for size in field.shape]
        return np.array(2 ** rng.integers(3, size=shape)).astype(field.dtype)

    records = [{name: value(field) for name, field in fields.items()} for _ in range(6)]
    table = pa.table(copy(records, fields, metadata={"by": "test"}))
    assert table["bfloat16()"].to_pylist() == [float(each["bfloat16()"]) for each in records]
    ds = copy(table)
    assert (ds.schema, ds.metadata) == (fields, {"by": "test"})
    assert_records(ds, records)


def test_what_a_map_returns_gets_plain_types(copy):
    def tokenize(batch):
        sizes = batch["n"].tolist()
        padded = np.ones((len(sizes), max(sizes)), "int8")
        return {"ids": [[7] * n for n in sizes], "half": [n / 2 for n in sizes], "padded": padded}

    ds = copy({"n": np.arange(9)})
    table = pa.table(ds.map(tokenize))
    assert table["ids"].to_pylist() == [[7] * n for n in range(9)]
    assert table["half"].to_pylist() == [n / 2 for n in range(9)]
    assert table["padded"][8].as_py() == [1] * 8
    with pytest.raises(pa.ArrowException, match=r"record 5, field 'n'.*float64"):
        pa.table(ds.map(lambda batch: {"n": batch["n"] * (1.0 if batch["n"].max() > 5 else 1)}))


def test_times_of_another_unit_are_refused(tmp_path):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    frame = pandas.DataFrame({"t": np.array([1000], "M8[ms]")})
    with rb.Writer(tmp_path / "a.arrow") as writer:
        writer.extend(pa.table(frame))
        writer.extend({"t": polars.from_pandas(frame)["t"]})
        with pytest.raises(rb.SchemaError, match=r"record 2, field 't'.*'s', but earlier.*'ms'"):
            writer.extend(frame.astype("M8[s]"))
    assert rb.open(tmp_path / "a.arrow")["t"].tolist() == [1000, 1000]


@pytest.mark.parametrize("first_other", [1, 2, 30])
def test_times_of_another_unit_are_refused_from_workers(tmp_path, first_other):
    def as_times(batch):
        unit = "ms" if batch["n"][0] < first_other else "s"
        return {"t": pa.array(batch["n"], pa.timestamp(unit))}

    options = {"transform": as_times, "batch_size": 1, "workers": 2}
    with pytest.raises(rb.SchemaError, match=rf"record {first_other}, field 't'.*'s', but.*'ms'"):
        rb.write(tmp_path / "a.arrow", {"n": np.arange(200)}, **options)


def test_a_map_within_an_extension_type_is_a_dict(copy):
    maps = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))

    class Counts(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls(storage, "counts")

    column = pa.ExtensionArray.from_storage(Counts(maps.type, "counts"), maps)
    assert copy({"counts": column})[0]["counts"] == {"a": 1}


def test_small_batches_with_dictionaries_of_their_own_are_joined(copy):
    words, kind = [f"w{n}" for n in range(300)], pa.dictionary(pa.int8(), pa.string())
    chunks = [pa.array(words[start : start + 100], kind) for start in (0, 100, 200)]
    assert copy(pa.table({"word": pa.chunked_array(chunks)}))["word"] == words


def test_the_rarer_types_of_pandas_and_polars(copy):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    assert copy(pandas.DataFrame({"x": pandas.interval_range(0, 1)}))["x"] == [
        {"left": 0, "right": 1}
    ]
    with pytest.raises(rb.SchemaError, match="Cast that column"):
        copy(polars.DataFrame({"x": [1]}, {"x": polars.Int128}))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_workers_shrink_the_pictures_of_a_frame(tmp_path, library):
    frame = frame_of(library, {"image": [png("RGB", 9)] * 3, "tags": [["a"], [], ["b", "c"]]})
    rb.write(tmp_path / "a.arrow", frame, {"image": rb.Image(max_side=2)}, workers=2)
    ds = rb.open(tmp_path / "a.arrow")
    assert ds["tags"] == [["a"], [], ["b", "c"]] and ds[2]["image"].shape[1] == 2
