"""One suite for every format that ragbag writes."""

import copy
import itertools
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import assert_records, assert_same

import ragbag as rb
from ragbag.batch import buffers
from ragbag.schema.dtypes import DTYPES
from ragbag.writing import collector

FORMATS = {
    "arrow": ("data.arrow", {}),
    "arrow-zstd": ("data.arrow", {"compression": "zstd"}),
    "arrow-lz4": ("data.arrow", {"compression": "lz4"}),
    "parquet": ("data.parquet", {}),
    "tfrecord": ("data.tfrecord", {}),
    "tfrecord-gzip": ("data.tfrecord.gz", {}),
    "tfrecord-zlib": ("data.tfrecord", {"compression": "zlib"}),
}


@pytest.fixture(params=FORMATS)
def store(request, tmp_path):
    """Writes records in one format, and returns the path."""
    name, options = FORMATS[request.param]
    numbers = itertools.count()

    def write(records, fields=None):
        path = tmp_path / f"{next(numbers)}-{name}"
        rb.write(path, records, fields, **options)
        return path

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few records fill a chunk, as millions otherwise must."""
    for limit in ("CHUNK_BYTES", "MAX_CHUNK_BYTES"):
        monkeypatch.setattr(collector, limit, 100)


def random_array(rng, dtype, shape):
    size = int(np.prod(shape)) * DTYPES[dtype].itemsize
    bits = rng.integers(2 if dtype == "bool" else 256, size=size, dtype=np.uint8)
    return bits.view(dtype).reshape(shape)


def mixed_records(count):
    rng = np.random.default_rng(0)
    return [
        {
            "id": np.int64(n),
            "flag": np.bool_(n % 3 == 0),
            "fixed": random_array(rng, "bfloat16", (2, 50)),
            "tokens": random_array(rng, "int64", (n % 7 * 9,)),
            "boxes": random_array(rng, "float64", (n % 4, n % 3 * 8)),
            "blob": b"\0" * (n % 5) * 40,
            "text": "é世\0" * (n % 4),
            "json": {"n": n, "more": [None, 1.5, "x"]},
            "words": ["w" * k for k in range(1 + n % 3)],
            "arrays": [random_array(rng, "int16", (k, 2 - k % 2)) for k in range(2 + n % 2)],
        }
        for n in range(count)
    ]


def records_in(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def test_every_dtype_and_shape_comes_back_to_the_bit(store):
    rng = np.random.default_rng(1)
    shapes = [(), (1,), (3, 2), (0,), (2, 0), (None,), (2, None), (None, 0), (None, 3, None)]
    fields = {f"{dtype}{shape}": rb.Tensor(dtype, shape) for dtype in DTYPES for shape in shapes}
    records = [
        {
            name: random_array(
                rng, field.dtype.name, [rng.integers(4) if n is None else n for n in field.shape]
            )
            for name, field in fields.items()
        }
        for _ in range(12)
    ]
    dataset = rb.open(store(records, fields))
    assert list(dataset.schema.items()) == list(fields.items())
    assert_records(dataset, records)


def test_every_way_of_reading_agrees(store):
    records = mixed_records(40)
    dataset = rb.open(store(records))
    assert_records(dataset, records)
    assert_same([dict(dataset[n]) for n in range(-40, 0)], records)
    assert_same(records_in(dataset[[7, 3, 7, 39]]), [records[n] for n in (7, 3, 7, 39)])
    assert_same(records_in(dataset[30:10:-3]), records[30:10:-3])
    assert records_in(dataset[[]]) == []
    batches = list(rb.Loader(dataset, 3, shuffle=True))  # all are kept while later ones are read
    loaded = [record for batch in batches for record in records_in(batch)]
    assert_same(sorted(loaded, key=lambda record: record["id"]), records)
    assert_records(pickle.loads(pickle.dumps(dataset)), records)
    assert_records(copy.deepcopy(dataset), records)


def test_single_records_of_simple_fields_are_the_callers_own(store):
    records = mixed_records(20)
    names = ["id", "flag", "fixed", "tokens", "blob", "text"]
    dataset = rb.open(store(records), names)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(dataset.__getitem__, list(range(20)) * 50))
    assert_same(list(map(dict, found)), [{name: r[name] for name in names} for r in records] * 50)
    assert found[1]["tokens"].flags.writeable


def test_batches_written_with_extend_equal_records(store, small_chunks):
    records = mixed_records(30)
    first = rb.open(store(records))
    assert_records(rb.open(store(first)), records)
    assert_records(rb.open(store(first[:])), records)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_all_16_bit_patterns_survive_on_every_path(store, torch, dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(64, -1)
    dataset = rb.open(store({"x": bits.view(dtype)}))
    assert_same(dataset[:]["x"], bits.view(dtype))
    assert_same(dataset[63]["x"], bits[63].view(dtype))
    for loader in (rb.Loader(dataset, 64, to="torch"), torch.utils.data.DataLoader(dataset, 64)):
        (batch,) = loader
        assert batch["x"].dtype == getattr(torch, np.dtype(dtype).name)
        assert_same(batch["x"].view(torch.uint16).numpy(), bits)


def test_float64_is_not_narrowed(store, torch):
    values = [np.pi, 1e300, 0.620390625]
    dataset = rb.open(store({"x": value} for value in values))
    assert_same(dataset[:]["x"], np.array(values))
    assert next(iter(rb.Loader(dataset, 3, to="torch")))["x"].tolist() == values


def test_the_form_of_a_batch_follows_the_schema(store):
    fields = {"x": rb.Tensor("int8", (None,))}
    dataset = rb.open(store([np.zeros(2, "int8")] * 3, fields))
    assert dataset.schema == fields
    assert isinstance(dataset[:]["x"], rb.Ragged)


def test_writing_to_a_batch_harms_nothing(store):
    dataset = rb.open(store({"x": np.ones((64, 4096), "float32")}))
    for batch in rb.Loader(dataset, 8):
        batch["x"][:] = 0
    dataset[0]["x"][:] = 0
    assert dataset[:]["x"].all()


@pytest.mark.parametrize("join_at_once", [0, 2**20])
def test_axes_widen_however_late(store, small_chunks, monkeypatch, join_at_once):
    monkeypatch.setattr("ragbag.formats.rewriting_sink.REWRITE_AT_ONCE_BYTES", join_at_once)
    shapes = [(2, 3)] * 20 + [(2, 5)] * 20 + [(4, 5)] + [(2, 3)] * 20
    records = [{"x": np.full(shape, n, "float16"), "t": str(n)} for n, shape in enumerate(shapes)]
    dataset = rb.open(store(records))
    assert dataset.schema["x"] == rb.Tensor("float16", (None, None))
    assert_records(dataset, records)


@pytest.mark.parametrize(
    "late", [np.arange(3, dtype="int8"), np.ones((2, 3), "float32"), ["a", "b"]]
)
def test_empty_lists_set_no_type_however_many(store, small_chunks, late):
    dataset = rb.open(store([{"x": []}] * 50 + [{"x": late}, {"x": []}]))
    empty = [] if isinstance(late, list) else late[:0]
    assert_records(dataset, [{"x": empty}] * 50 + [{"x": late}, {"x": empty}])


def test_lists_that_are_all_empty_come_back_empty(store):
    assert_records(rb.open(store([{"x": []}] * 2)), [{"x": []}] * 2)


def test_lists_of_bytes_come_back_whole(store):
    records = [{"x": value} for value in ([], [b"a\0"], [b"", b"b", b"\0\0"])]
    assert_records(rb.open(store(records)), records)


def test_lists_of_lists_keep_their_boundaries(store):
    records = [{"x": value} for value in ([["a"], [], ["b", ""]], [], [[]])]
    assert_records(rb.open(store(records, {"x": rb.List(rb.List(rb.Text()))})), records)


def test_several_varying_axes_batch_flat_and_padded(store):
    arrays = [np.full(shape, 1.0, "float32") for shape in [(8, 5, 7), (8, 3, 2), (8, 0, 4)]]
    dataset = rb.open(store({"x": array} for array in arrays))
    assert_same(list(dataset[:]["x"]), arrays)
    (batch,) = rb.Loader(dataset, 3, pad=True)
    assert batch["x_shape"].tolist() == [list(array.shape) for array in arrays]
    assert batch["x"].sum(axis=(1, 2, 3)).tolist() == [array.size for array in arrays]
    assert batch["x"][1, :, :3, :2].all()


def test_no_records(store):
    fields = {"x": rb.Tensor("int8", (None,)), "t": rb.Text()}
    dataset = rb.open(store([], fields), fields)
    assert (len(dataset), dataset.schema, list(rb.Loader(dataset, 4))) == (0, fields, [])
    assert len(dataset[:]["x"]) == 0
    assert len(rb.open(store([]))) == 0


def test_fields_select_in_the_order_given(store):
    path = store(mixed_records(3))
    assert list(rb.open(path, ["text", "id"])[0]) == ["text", "id"]
    assert rb.open(path, rb.open(path).schema).schema == rb.open(path).schema
    with pytest.raises(rb.SchemaError, match=r"'txet'.*no such field.*'text'"):
        rb.open(path, ["txet"])


def test_declared_dtypes_convert_exactly_or_not_at_all(store):
    path = store([{"x": np.array([1, 2], "uint64")}, {"x": np.array([2**63], "uint64")}])
    dataset = rb.open(path, {"x": rb.Tensor("int64", (None,))})
    assert_same(dataset[0]["x"], np.array([1, 2]))
    with pytest.raises(rb.SchemaError, match=rf"{path.name}', record 1, field 'x'.*{2**63}"):
        dataset[:]
    assert_same(rb.open(path, {"x": rb.Tensor("float64", (None,))})[0]["x"], np.array([1.0, 2.0]))
    with pytest.raises(rb.SchemaError, match=f"{2**53 + 1} does not fit"):
        rb.open(store([{"x": np.uint64(2**53 + 1)}]), {"x": rb.Tensor("float64")})


def test_declared_shapes_are_checked(store):
    path = store([{"x": np.zeros((2, 3), "int8")}, {"x": np.zeros((3, 2), "int8")}])
    dataset = rb.open(path, {"x": rb.Tensor("int8", (2, None))})
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*\(3, 2\)"):
        dataset[1]


def test_a_default_fills_a_field_that_is_not_there(store):
    fields = {"id": None, "w": rb.Tensor("float16", (2,), default=0.1), "t": rb.Text(default="-")}
    expected = {"id": np.int64(1), "w": np.full(2, 0.1, "float16"), "t": "-"}
    assert_records(rb.open(store([{"id": 1}]), fields), [expected])


def test_files_of_different_shapes_open_as_one(store):
    records = [{"x": np.ones(shape, "int16")} for shape in [(2, 3), (2, 3), (4, 1)]]
    paths = [store(records[:2]), store([], {"x": rb.Tensor("int16", (2, 3))}), store(records[2:])]
    assert_records(rb.open(paths), records)
    with pytest.raises(rb.SchemaError, match=r"'x'.*\(6,\).*int16"):
        rb.open([*paths, store([{"x": np.ones(6, "int16")}])])


def test_a_file_copied_alone_under_any_name_opens(store, tmp_path):
    records = mixed_records(3)
    assert_records(rb.open(shutil.copy(store(records), tmp_path / "no suffix [1]")), records)


def test_text_that_is_not_utf8_is_an_error(store):
    dataset = rb.open(store([{"x": [b"a"]}, {"x": [b"b", b"\xff"]}]), {"x": rb.List(rb.Text())})
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*UTF-8"):
        dataset[:]
    with pytest.raises(rb.SchemaError, match=r"record 0, field 'x'.*UTF-8"):
        rb.open(store([{"x": b"\xff"}]), {"x": rb.Text()})[0]


def test_lengths_are_measured_without_reading_batches(store):
    records = mixed_records(20)
    lengths = rb.open(store(records)).source.lengths("tokens", np.arange(20)[::-1].copy())
    assert lengths.tolist() == [len(record["tokens"]) for record in records[::-1]]


def test_many_fields_and_a_large_record(store):
    record = {f"a/long/shared/prefix/{n}/and/suffix": np.int64(n) for n in range(1000)}
    record["large"] = np.arange(3_000_000)
    assert_records(rb.open(store([record] * 2)), [record] * 2)


def test_a_pickled_dataset_refuses_a_file_that_was_replaced(store):
    path = store([{"x": 1}])
    dataset = rb.open(path)
    assert dataset[0]["x"] == 1
    pickled = pickle.dumps(dataset)
    store([{"x": 2}]).replace(path)
    assert dataset[0]["x"] == 1
    with pytest.raises(rb.Error, match="changed"):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("count", [0, 1, 16, 1000])
def test_many_small_fields_of_one_type(store, count):
    rng = np.random.default_rng(0)
    kinds = [("int8", ()), ("float32", ()), ("int64", ()), ("float16", (3,)), ("int64", (0,))]
    columns = {
        f"x{number}": random_array(rng, dtype, (3000, *shape))
        for number, (dtype, shape) in enumerate(kinds * 9)
    }
    indices = rng.integers(3000, size=count).tolist()
    batch = rb.open(store(columns))[indices]
    assert_same(batch, {name: column[indices] for name, column in columns.items()})
    assert all(column.flags.owndata for column in batch.values())  # so that one keeps no other


@pytest.mark.parametrize(
    "pad",
    [True, rb.Pad(fill=1, multiple=4), rb.Pad(length=5, truncate=True), {"grid": True, "n": False}],
)
@pytest.mark.parametrize("longest", [9, 9000])
def test_padding_from_the_file_is_padding_of_the_batch(store, pad, longest):
    rng = np.random.default_rng(0)
    records = [
        {
            "n": n,
            "ids": rng.integers(-9, 300, n),
            "pairs": random_array(rng, "int8", (2, n)),
            "grid": random_array(rng, "float16", (n % 3, n % 7, 2)),
            "flags": random_array(rng, "bool", (n,)),
        }
        for n in (longest * rng.random(60) ** 6).astype(int).tolist()
    ]
    whole = rb.open(store(records))
    for ds in (whole, rb.concat([whole, whole]).select(slice(None, None, -3))):
        direct, apart = (rb.Loader(each, 7, shuffle=True, pad=pad) for each in (ds, ds.map(dict)))
        for found, expected in zip(direct, apart, strict=True):
            assert list(found) == list(expected)
            for name, column in expected.items():
                assert_same(list(found[name]), list(column))


def test_a_large_read_does_not_make_later_small_ones_take_its_memory(store):
    ds = rb.open(store({"words": [["a"] * 1000] * 500}))
    assert ds[:]["words"] == [["a"] * 1000] * 500
    buffers._idle.clear()
    tracemalloc.start()
    assert ds[[3]]["words"] == [["a"] * 1000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21
