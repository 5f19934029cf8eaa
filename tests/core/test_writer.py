import collections
import errno
import gc
import os
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from support import assert_records, assert_same

import ragbag as rb


@pytest.fixture(params=["data.arrow", "data.parquet", "data.tfrecord"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_an_existing_file_is_replaced_only_on_request(path):
    rb.write(path, [{"x": 1}])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rb.write(path, [{"x": 2}])
    assert rb.open(path)[0]["x"] == 1
    rb.write(path, [{"x": 3}], overwrite=True)
    assert rb.open(path)[0]["x"] == 3


def test_a_file_that_appears_meanwhile_is_not_replaced(path):
    writer = rb.Writer(path)
    rb.write(path, [{"x": 1}])
    with pytest.raises(rb.Error, match="exists"):
        writer.close()
    assert len(rb.open(path)) == 1


def test_an_exception_publishes_nothing(path):
    def records():
        yield {"x": 2}
        raise KeyboardInterrupt

    rb.write(path, [{"x": 1}])
    with pytest.raises(KeyboardInterrupt):
        rb.write(path, records(), overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert rb.open(path)[0]["x"] == 1


def test_a_writer_that_is_never_closed_says_so(path):
    with pytest.warns(RuntimeWarning, match="never closed"):
        rb.Writer(path).append({"x": 1})
        gc.collect()
    assert not list(path.parent.iterdir())


def test_a_closed_writer_refuses_records(path):
    with rb.Writer(path) as writer:
        writer.append({"x": 1})
    with pytest.raises(rb.Error, match="closed"):
        writer.append({"x": 2})


def test_a_dataset_can_be_rewritten_onto_itself(path):
    rb.write(path, [{"x": n} for n in range(5)])
    rb.write(path, rb.open(path).select([4, 0]), overwrite=True)
    assert rb.open(path)[:]["x"].tolist() == [4, 0]


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(rb.Error, match=r"\.arrow"):
        rb.write(tmp_path / "data.bin", [{"x": 1}])


def test_values_are_copied_when_they_are_given(path):
    reused = np.zeros((2, 3))
    with rb.Writer(path) as writer:
        for n in range(3):
            reused[:] = n
            writer.append({"x": reused[0]})
            writer.extend({"x": reused})
    assert rb.open(path)[:]["x"][:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_refused_record_or_batch_leaves_no_trace(path):
    with rb.Writer(path) as writer:
        with pytest.raises(rb.SchemaError):
            writer.append({"a": "text", "b": object()})
        writer.append({"a": [1, 2], "b": ["x"]})
        with pytest.raises(rb.SchemaError, match="record 1, field 'b'"):
            writer.append({"a": [1, 2, 3], "b": ["y", 5]})
        with pytest.raises(rb.SchemaError, match="record 2, field 'b'"):
            writer.extend({"a": np.ones((2, 9), int), "b": [["y"], [5]]})
        writer.append({"a": [3, 4], "b": []})
    assert rb.open(path).schema["a"] == rb.Tensor("int64", (2,))
    assert_records(
        rb.open(path), [{"a": np.array([1, 2]), "b": ["x"]}, {"a": np.array([3, 4]), "b": []}]
    )


@pytest.mark.parametrize(
    "second", [np.ones(2, "float64"), np.ones((2, 1), "float32"), [1.0, 2.0], "x", None]
)
def test_a_change_of_dtype_or_rank_points_to_fields(path, second):
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*(fields=|default=)"):
        rb.write(path, [{"x": np.ones(2, "float32")}, {"x": second}])


def test_missing_and_unexpected_fields(path):
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'y'.*missing"):
        rb.write(path, [{"x": 1, "y": 1}, {"x": 1}])
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'y'.*first record"):
        rb.write(path, [{"x": 1}, {"x": 1, "y": 1}])
    fields = {
        "y": rb.Tensor("int8", default=-1),
        "j": rb.Json(default={}),
        "t": rb.Text(default="?"),
    }
    with rb.Writer(path, fields) as writer:
        writer.append({"x": 1, "y": None, "j": None})
        writer.extend({"x": [2]})
    assert_same(
        rb.open(path)[:],
        {"y": np.full(2, -1, "int8"), "j": [None, {}], "t": ["?"] * 2, "x": np.array([1, 2])},
    )


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("float32", 0.1, np.float32(0.1)),
        ("float16", [0.1, 3], np.array([0.1, 3], "float16")),
        ("float32", float("inf"), np.float32("inf")),
        ("float32", np.array([0.5, np.nan]), np.array([0.5, np.nan], "float32")),
        ("uint8", [0, 255], np.array([0, 255], "uint8")),
        ("uint64", [1, 2**64 - 1], np.array([1, 2**64 - 1], "uint64")),
        ("int32", np.array([1, 2], ">i4"), np.array([1, 2], "int32")),
        ("int8", np.arange(6).reshape(2, 3).T, np.arange(6, dtype="int8").reshape(2, 3).T),
        ("bool", 1, np.bool_(True)),
        ("complex64", 0.1 + 2j, np.complex64(0.1 + 2j)),
    ],
)
def test_conversions_that_are_allowed(path, dtype, value, stored):
    rb.write(path, [{"x": value}], {"x": rb.Tensor(dtype, stored.shape)})
    assert_same(rb.open(path)[0]["x"], stored)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", np.array(0.1)),
        ("float32", 1e300),
        ("float16", 70000.0),
        ("float16", 2049),
        ("float8_e4m3fn", 1000.0),
        ("float64", 2**53 + 1),
        ("float64", np.array(2**63 - 1)),
        ("float64", 1j),
        ("float64", [0.5, 2**53 + 1]),
        ("uint8", 256),
        ("uint8", np.array(-1, "int8")),
        ("uint64", -1),
        ("int64", 2**63),
        ("int64", 2**70),
        ("int64", 1.5),
        ("int64", float("nan")),
        ("int64", np.array(2.0**63)),
        ("bool", 2),
        ("int64", "1"),
        ("int64", np.ma.masked_array([1], [True])),
    ],
)
def test_conversions_that_would_change_a_value(path, dtype, value):
    with pytest.raises(rb.SchemaError, match="record 0, field 'x'"):
        rb.write(path, [{"x": value}], {"x": rb.Tensor(dtype, np.shape(value))})


def test_a_bad_row_of_a_batch_is_named(path):
    values = np.zeros((5, 2), int)
    values[3, 1] = 300
    with pytest.raises(rb.SchemaError, match=r"record 3, field 'x'.*300"):
        rb.write(path, {"x": values}, {"x": rb.Tensor("uint8", (2,))})
    ragged = rb.Ragged(values.ravel(), [0, 1, 1, 10])
    with pytest.raises(rb.SchemaError, match=r"record 2, field 'x'.*300"):
        rb.write(path, {"x": ragged}, {"x": rb.Tensor("uint8", (None,))})


@pytest.mark.parametrize("batch", [{"x": [1], "y": [1, 2]}, {"x": 1}, {"x": "text"}, [{"x": 1}]])
def test_extend_refuses_what_is_not_a_batch(path, batch):
    with pytest.raises(rb.SchemaError, match=r"append\(\)"), rb.Writer(path) as writer:
        writer.extend(batch)


def test_tuples_match_by_position_and_a_bare_array_is_one_field(path):
    fields = {"a": rb.Tensor("int64"), "b": rb.Tensor("int64")}
    with pytest.raises(rb.SchemaError, match="1 value"):
        rb.write(path, [np.array([1, 2])], fields)
    rb.write(path, [(1, 2)], fields)
    assert_records(rb.open(path), [{"a": np.int64(1), "b": np.int64(2)}])
    rb.write(path, [collections.namedtuple("Pair", "b a")(1, 2)], overwrite=True)
    assert_records(rb.open(path), [{"a": np.int64(2), "b": np.int64(1)}])


def test_torch_tensors_keep_their_dtype(path, torch):
    tensor = torch.tensor([[1.5, -2]], dtype=torch.bfloat16, requires_grad=True)
    with rb.Writer(path) as writer:
        writer.append({"x": tensor[0]})
        writer.extend({"x": tensor})
    assert_same(rb.open(path)[:]["x"], np.array([[1.5, -2]] * 2, "bfloat16"))


def test_json_refuses_what_it_would_change(path):
    with pytest.raises(rb.SchemaError, match="keys must be strings"):
        rb.write(path, [{"j": {"a": [{1: 2}]}}])


def test_threads_can_share_a_writer(path):
    with rb.Writer(path) as writer:

        def add(start):
            for n in range(start, start + 5000):
                writer.append({"a": n, "b": str(n)})

        threads = [threading.Thread(target=add, args=(start,)) for start in (0, 5000, 10000)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    batch = rb.open(path)[:]
    assert sorted(batch["a"]) == list(range(15000))
    assert batch["b"] == list(map(str, batch["a"]))


def test_a_named_tuple_matches_by_its_names(path):
    rb.write(path, [collections.namedtuple("Point", "x y")(1, 2)], ["y", "x"])
    assert rb.open(path)[0] == {"y": 2, "x": 1}


@pytest.mark.parametrize("fields", [{"a", "b"}, rb.Text(), True, [["a"]], ["\ud800"]])
def test_fields_that_are_no_list_or_dict_of_names(path, fields):
    with pytest.raises(rb.SchemaError):
        rb.write(path, [(1, 2)], fields)


@pytest.mark.parametrize(
    "value", [[np.uint64(2**63 + 1), np.int64(-1)], [2**60 + 1, 1j], pa.array([2**60 + 1, None])]
)
def test_integers_that_numpy_would_round_are_refused(path, value):
    with pytest.raises(rb.SchemaError, match="record 0, field 'x'"):
        rb.write(path, [{"x": value}])


def test_a_batch_may_have_the_columns_of_tables(path):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(
        {"t": ["u", "v"], "n": [1, 2], "x": [np.ones(2, "f2"), np.ones(3, "f2")]}
    )
    for records in ("text", None):
        with pytest.raises(rb.Error, match="records"):
            rb.write(path, records, ["t"])
    with pytest.raises(rb.SchemaError, match="nulls"):
        rb.write(path, {"n": pandas.Series([1, None], dtype="Int64")})
    rb.write(path, dict(table.items()) | {"a": pa.array([3, 4], pa.int8())})
    assert_same(
        dict(rb.open(path)[1]), {"t": "v", "n": np.int64(2), "x": np.ones(3, "f2"), "a": np.int8(4)}
    )


def test_what_follows_an_empty_list_settles_it_unless_it_is_refused(path):
    with rb.Writer(path) as writer:
        writer.append({"boxes": [], "words": np.array([], str), "n": 1})
        with pytest.raises(rb.SchemaError):
            writer.append({"boxes": [1.5], "words": [], "n": "x"})
        writer.append({"boxes": [{"x": 1}], "words": np.array(["a"]), "n": 2})
    assert rb.open(path, ["boxes", "words"])[:] == {"boxes": [[], [{"x": 1}]], "words": [[], ["a"]]}


def test_overwriting_keeps_a_private_file_private(path):
    rb.write(path, [{"x": 1}])
    path.chmod(0o600)
    rb.write(path, [{"x": 2}], overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failed_write_of_the_last_piece_publishes_nothing(path, monkeypatch):
    def pwrite(descriptor, data, position):
        if len(data) > 2**18:
            raise OSError(errno.ENOSPC, "No space left on device")
        return sound(descriptor, data, position)

    sound = os.pwrite
    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(rb.Error, match="No space"):
        rb.write(path, {"x": [np.random.default_rng(0).bytes(2**20)]})
    assert not list(path.parent.iterdir())


def test_what_a_map_makes_is_inferred_from_all_its_records(path):
    def tokenize(batch):
        sizes = batch["n"].tolist()
        return {"tokens": [[1] * n for n in sizes], "words": [["w"] * (n // 3) for n in sizes]}

    rb.write(path, {"n": np.arange(5)})
    rb.write(path, rb.open(path).map(tokenize), overwrite=True)
    assert rb.open(path).schema == {
        "tokens": rb.Tensor("int64", (None,)),
        "words": rb.List(rb.Text()),
    }
    with pytest.raises(rb.Error, match="batches"):
        rb.write(path, rb.Loader(rb.open(path), 2), overwrite=True)


def test_a_torch_shape_is_a_list_of_integers(path, torch):
    rb.write(path, [{"shape": torch.ones(1, 2).shape}])
    assert rb.open(path)[0]["shape"].tolist() == [1, 2]


def test_a_source_may_have_attributes_named_like_a_table_or_a_loader(path):
    class Source(list):
        columns, batch_size = ("n",), 32

    assert rb.write(path, Source([{"n": 1}, {"n": 2}])) == 2
    with pytest.raises(rb.Error, match="a loader gives batches"):
        rb.write(path, rb.Loader(rb.open(path), 1), overwrite=True)


def test_appended_arrays_may_be_strided_or_changed_afterwards(path):
    grid = np.zeros((400, 600), "int32")
    with rb.Writer(path) as writer:
        for number in range(40):
            grid += 1
            writer.append({"whole": grid, "turned": grid.T, "part": grid[::2, : number + 1]})
            if number % 7 == 0:
                writer.extend({"whole": [-grid], "turned": [-grid.T], "part": [-grid[::2, :1]]})
    expected = [n * sign for n in range(1, 41) for sign in (1, -1)[: 1 + (n % 7 == 1)]]
    for record, value in zip(rb.open(path), expected, strict=True):
        assert record["turned"].shape == (600, 400)
        assert all((array == value).all() for array in record.values())


@pytest.mark.parametrize("texts", [["", "ab", "c"], ["é", "", "a😀"], [np.str_("a"), "b"]])
def test_a_column_of_text_keeps_its_bounds(path, texts):
    rb.write(path, {"text": texts})
    assert rb.open(path)[:]["text"] == texts


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([1, -2], None),
        ([1, 2**63], None),
        ([1, 2.5], None),
        ([np.float16(1), np.float16(2)], None),
        ([np.int8(1), np.int16(2)], None),
        (["a", None], rb.Text(default="b")),
        ([None, 1], None),
        ([0.1, float("nan")], rb.Tensor("float16")),
        ([0.1, 1e9], rb.Tensor("float16")),
        ([1, 256], rb.Tensor("uint8")),
        ([1, -1], rb.Tensor("uint64")),
        ([1, True], rb.Tensor("int8")),
        ([[1, 2], [3, 4]], None),
        ([[1, 2], [], [3]], None),
        ([[], [1.5]], None),
        ([[1], [1.5]], None),
        ([[1], [1.0]], None),
        ([[*range(200)], [*range(200), 0.5]], None),
        ([[*range(200)], [*range(300)]], rb.Tensor("uint8", (None,))),
        (["a", None], None),
        ([[1], [True]], None),
        ([[-(2**63)], [2**63 - 1, -1]], None),
        ([[1], [2**63]], None),
        ([[1], [2, 70_000]], rb.Tensor("uint16", (None,))),
        ([[1], [2**64 - 1]], rb.Tensor("uint64", (None,))),
        ([[1], [2, 3]], rb.Tensor("float16", (None,))),
        ([[1], [2049]], rb.Tensor("float16", (None,))),
        ([[1, 2], [3]], rb.Tensor("int16", (2,))),
        ([[1], [3]], rb.Tensor("int16", (None,))),
        ([[0.1], [0.2, 0.3]], rb.Tensor("bfloat16", (None,))),
        ([["a"], [], ["b", "é"]], None),
        ([["a"], ["b", 1]], None),
        ([[[1], [2, 3]], [], [[]]], None),
        ([[], []], rb.List(rb.Tensor("int8", (None,)))),
    ],
)
def test_extending_with_lists_is_appending_their_values(path, values, field):
    def outcome(records):
        try:
            rb.write(path, records, {"x": field}, overwrite=True)
        except rb.SchemaError as error:
            return str(error)
        return repr((rb.open(path).schema, list(rb.open(path))))

    records = [{"x": value} for value in values]
    assert outcome({"x": values}) == outcome(iter(records)) == outcome(records)


def test_huge_records_keep_their_place_among_small_ones(path):
    sizes = [2**23, 2**23 + 1, 3, 0, 2**23, 2**23, 5]
    records = [
        {"x": np.full(size, n, "int8"), "n": np.int64(n), "tags": ["a"] * n, "note": {"n": n}}
        for n, size in enumerate(sizes)
    ]
    with rb.Writer(path) as writer:
        for record in records:
            writer.append(record)
            with pytest.raises(rb.SchemaError, match=f"record {len(writer)}, field 'x'"):
                writer.append(record | {"x": np.zeros(2**23, "uint8")})
    assert_records(rb.open(path), records)


def test_a_list_of_records_that_hold_arrays_is_streamed(path):
    frame = np.zeros(2**20, "uint8")
    tracemalloc.start()
    rb.write(path, [{"id": n, "frames": [frame] * bool(n)} for n in range(200)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20
