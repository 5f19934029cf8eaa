"""Tables as they really are: with nulls, nested values, and types that drift between shards."""

import datetime
import decimal
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import ragbag as rb

WRITERS = {
    "parquet": parquet.write_table,
    "arrow": lambda table, path: feather.write_feather(table, path, "uncompressed", chunksize=2),
    "feather": lambda table, path: feather.write_feather(table, path, "zstd"),
}


@pytest.fixture(params=WRITERS)
def shard(request, tmp_path):
    numbers = itertools.count()

    def write(table=None, **columns):
        path = tmp_path / f"{next(numbers)}.{request.param}"
        WRITERS[request.param](table or pa.table(columns), path)
        return path

    return write


def test_nulls_read_as_none_or_nan(shard):
    columns = {"text": ["", None], "raw": [b"", None], "words": [["a", None], []], "no": [None] * 2}
    path = shard(**columns, f=pa.array([1, None], pa.float32()), json=["[1]", None])
    batch = rb.open(path)[:]
    assert {name: batch[name] for name in columns} == columns
    np.testing.assert_array_equal(batch["f"], np.float32([1, np.nan]))
    fields = {"json": rb.Json(), "text": rb.Text(default="?"), "f": rb.Tensor("f8", default=-1)}
    assert rb.open(path, fields)[1] == {"json": None, "text": "?", "f": -1}


@pytest.mark.parametrize(
    "values", [[1, None, None], [True, None, None], [[1], None, None], [[], [None, 1.0, None]]]
)
def test_other_nulls_are_counted_at_opening(shard, values):
    paths = [shard(x=values[:1] * 3), shard(x=values), shard(x=values)]
    with pytest.raises(rb.SchemaError, match=r"1\.\w+', field 'x': 4 values are missing.*default="):
        rb.open(paths)


def test_empty_lists_are_not_nulls(shard):
    assert rb.open(shard(x=[[], [1], []]))[:]["x"].lengths.tolist() == [0, 1, 0]


def test_integers_with_nulls_can_be_read_as_floats(shard):
    batch = rb.open(shard(x=[1, None, 3]), {"x": rb.Tensor("float32")})[:]
    np.testing.assert_array_equal(batch["x"], np.float32([1, np.nan, 3]))


NESTED = {
    "chat": [[{"role": "user", "content": "hi"}, {"role": "tool", "content": None}], None, []],
    "struct": [{"a": {"b": [1]}, "c": "x"}, {"a": None, "c": None}, None],
    "lists": [[[1], None], [], [[]]],
    "decimals": [[decimal.Decimal("1.50")], [], None],
}


@pytest.mark.parametrize("name", NESTED)
def test_any_nested_type_can_be_json(shard, name):
    ds = rb.open([shard(x=NESTED[name], n=range(3))] * 2, {"n": None, "x": rb.Json()})
    assert ds[[5, 0, 1, 2]]["x"] == [NESTED[name][row] for row in (2, 0, 1, 2)]
    assert [list(batch) for batch in rb.Loader(ds, 6, pad=True)] == [["n", "x"]]


def test_json_values_are_those_that_pyarrow_gives(shard):
    scalars = {"u": 2**64 - 1, "i": -3, "f": 0.5, "b": True, "s": "é", "raw": b"\xff", "no": None}
    kinds = {"u": "u8", "i": "i2", "f": "f4", "b": "bool", "s": "large_string", "raw": "binary"}
    turn = pa.struct(kinds | {"no": "null", "calls": pa.large_list(pa.list_(pa.int8()))})
    turns = [scalars | {"calls": [[1, None], None, []]}, None, {"b": False, "s": ""}]
    chats = pa.array([turns, None, [], turns[::-1], turns[:1]], pa.list_(turn))
    others = pa.array([[{"other": "type"}]]), pa.array([[{"day": datetime.date(2024, 1, 2)}]])
    paths = [shard(first=each, x=each) for each in (chats, *others)]
    expected, order = (
        [*chats.to_pylist(), *(each[0].as_py() for each in others)],
        [6, 3, 5, 1, 0, 4, 2],
    )
    assert repr(rb.open(paths, {"x": rb.Json()})[order]["x"]) == repr([expected[n] for n in order])


@pytest.mark.parametrize(
    ("sound", "damaged"), [(b"bad", b"b\xffd"), (b"\7\0\0\0\12", b"\77\0\0\0\12")]
)
def test_damage_within_a_nested_value_is_named(tmp_path, sound, damaged):
    table = pa.table({"x": [[{"s": "one"}], [{"s": "more"}, {"s": "bad"}]]})
    WRITERS["arrow"](table, path := tmp_path / "a.arrow")
    path.write_bytes(path.read_bytes().replace(sound, damaged))
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x': it.*(UTF-8|damaged)"):
        rb.open(path, {"x": rb.Json()})[[0, 0, 1]]


def test_a_member_or_a_map_can_be_json(shard):
    maps = pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8()))
    path = shard(s=NESTED["struct"], m=maps)
    assert rb.open(path, {"s/a": rb.Json()})[:]["s/a"] == [{"b": [1]}, None, None]
    assert rb.open(path, ["m"])[:]["m"] == [{"k": 1}, {}, None]


def test_ragbags_own_arrays_can_be_json(tmp_path):
    rb.write(tmp_path / "a.arrow", [{"x": np.eye(2, dtype="int8")}])
    assert rb.open(tmp_path / "a.arrow", {"x": rb.Json()})[0]["x"] == [[1, 0], [0, 1]]


def test_types_that_drift_join_exactly(shard):
    paths = [
        shard(
            n=pa.array([1], pa.int32()), x=[1], t=pa.array([[1]], pa.list_(pa.uint8())), s=[None]
        ),
        shard(
            n=pa.array([], pa.string()), x=pa.array([], pa.bool_()), t=pa.nulls(0), s=pa.nulls(0)
        ),
        shard(n=[2**40, 3], x=[0.5, None], t=[[-1, 2], []], s=["a", "b"]),
    ]
    ds = rb.open(paths)
    assert ds.schema == {
        "n": rb.Tensor("int64"),
        "x": rb.Tensor("float64"),
        "t": rb.Tensor("int64", (None,)),
        "s": rb.Text(),
    }
    (batch,) = rb.Loader(ds.select([1, 0, 2]), 3, pad=True)
    assert (batch["n"].tolist(), batch["s"]) == ([2**40, 1, 3], ["a", None, "b"])
    assert batch["t"].tolist() == [[-1, 2], [1, 0], [0, 0]]
    np.testing.assert_array_equal(batch["x"], [0.5, 1, np.nan])
    assert sum(len(batch["n"]) for batch in rb.Loader(ds, rb.Budget("t", 2))) == 3


def test_a_value_that_does_not_convert_is_named(shard):
    ds = rb.open([shard(x=[0.5]), shard(x=[1, 2**53 + 1])])
    with pytest.raises(rb.SchemaError, match=r"1\.\w+', record 1, field 'x'.*does not fit float64"):
        ds[:]


def test_pandas_hidden_index_does_not_keep_shards_apart(shard):
    frame = pd.DataFrame({"x": [1, 2, 3, 4]})
    paths = [shard(pa.Table.from_pandas(each)) for each in (frame, frame.iloc[[3, 0, 2]])]
    assert list(rb.open(paths)) == [{"x": x} for x in (1, 2, 3, 4, 4, 1, 3)]


def test_a_named_index_of_pandas_is_a_field_though_only_its_range_is_stored(shard, monkeypatch):
    monkeypatch.setattr("ragbag.formats.parquet.backend.PART_BYTES", 1)
    monkeypatch.setitem(WRITERS, "parquet", lambda *given: parquet.write_table(*given, 2))
    frame = pd.DataFrame({"x": list("abcde")}, pd.RangeIndex(30, 15, -3, name="id"))
    tables = [pa.Table.from_pandas(each) for each in (frame, frame.iloc[[3, 0, 2]])]
    assert [table.column_names for table in tables] == [["x"], ["x", "id"]]
    paths, ids = list(map(shard, tables)), [30, 27, 24, 21, 18, 21, 30, 24]
    assert list(rb.open(paths)) == [{"x": x, "id": n} for x, n in zip("abcdedac", ids, strict=True)]
    assert rb.open(paths)["id"].tolist() == rb.open(paths, {"id": rb.Json()})["id"] == ids
    assert rb.open(paths, {"id": rb.Tensor("int8")})[::-1]["id"].tolist() == ids[::-1]
    assert list(rb.open(shard(tables[0][1:])).schema) == ["x"]  # the note is of the whole frame
    rb.write(copy := paths[0].with_name("copy.arrow"), tables[0])
    rb.write(made := paths[0].with_name("made.arrow"), [0], transform=lambda batch: tables[0])
    assert rb.open([copy, made])["id"].tolist() == ids[:5] * 2


def test_older_and_rarer_arrow_files(tmp_path):
    words = pa.array([["a"], ["b"]], pa.list_(pa.dictionary(pa.int8(), pa.string())))
    table = pa.table({"x": [1, 2], "d": pa.DictionaryArray.from_arrays([1, 0], words)})
    with pa.ipc.new_file(tmp_path / "nested.arrow", table.schema) as writer:
        writer.write_table(table)
    assert rb.open(tmp_path / "nested.arrow")[:]["d"] == [["b"], ["a"]]
    table, old = table.select(["x"]), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with pa.ipc.new_stream(tmp_path / "old.arrow", table.schema, options=old) as writer:
        writer.write_table(table)
    feather.write_feather(table, tmp_path / "first.feather", version=1)
    for name in ("old.arrow", "first.feather"):
        assert rb.open(tmp_path / name)[:]["x"].tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["float64", "int32", "bool"])
@pytest.mark.parametrize("fields", [None, {"a": rb.Text()}, {"a": rb.Json()}])
def test_the_type_of_a_column_of_nulls_has_no_say(shard, kind, fields):
    text = '"x"' if fields == {"a": rb.Json()} else "x"
    files = [shard(a=pa.array([None] * 3, kind)), shard(a=[text, None])]
    assert rb.open(files, fields)["a"] == [None, None, None, "x", None]
    assert rb.open(files[::-1], fields)["a"] == ["x", None, None, None, None]


def test_text_that_is_all_null_joins_numbers(shard):
    files = [shard(a=pa.array([None], "string"), b=[1]), shard(a=[0.5], b=[2])]
    np.testing.assert_array_equal(rb.open(files)["a"], [np.nan, 0.5])
    assert rb.open(files)["b"].tolist() == [1, 2]
    files[1] = shard(a=[[1, 2]], b=[2])
    filled = rb.open(files, {"a": rb.Tensor("int64", (None,), default=[7])})
    assert [record["a"].tolist() for record in filled] == [[7], [1, 2]]


def test_one_value_among_nulls_gives_a_type_its_say(shard):
    files = [shard(a=pa.array([None], "float64")), shard(a=[None, 0.5]), shard(a=["x"])]
    with pytest.raises(rb.SchemaError, match="in earlier records"):
        rb.open(files)


def test_nested_columns_that_are_refused_are_pointed_to_json(shard):
    with pytest.raises(rb.SchemaError, match=r"missing.*'chat'.*rb\.Json"):
        rb.open(shard(chat=[[{"role": "user"}], None]))
    with pytest.raises(rb.SchemaError, match=r"others have it.*'chat'.*rb\.Json"):
        rb.open([shard(chat=[[{"role": "user"}]]), shard(chat=[[{"role": "user", "tool": 1}]])])
