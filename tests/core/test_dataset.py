import os

import numpy as np
import pytest
from support import run_python

import ragbag as rb
from ragbag.schema.notation import format_field, parse_field


@pytest.fixture
def dataset(tmp_path):
    rb.write(tmp_path / "data.arrow", {"id": np.arange(10)})
    return rb.open(tmp_path / "data.arrow")


def test_kinds_of_index(dataset, torch):
    assert dataset[np.uint8(3)]["id"] == dataset[torch.tensor(3)]["id"] == dataset[-7]["id"] == 3
    for key in ([1, -1], np.array([1, 9], "uint64"), torch.tensor([1, 9]), range(1, 10, 8)):
        assert dataset[key]["id"].tolist() == [1, 9]
    assert dataset[np.arange(10) > 7]["id"].tolist() == [8, 9]


@pytest.mark.parametrize(
    "key",
    [10, -11, [0, 10], [-11], [1.0], [[1]], [True], [0, 2**64], [0, None], np.array([2**64 - 1])],
)
def test_indices_that_are_refused(dataset, key):
    with pytest.raises(IndexError):
        dataset[key]


def test_views_compose_and_own_their_indices(dataset):
    indices = np.array([9, 7, 5, 3])
    view = (
        dataset.select(indices).map(lambda batch: {"twice": 2 * batch["id"]}).select(slice(1, None))
    )
    indices[:] = 0
    assert [int(record["twice"]) for record in view] == [14, 10, 6]
    assert view.schema == {"twice": rb.Tensor("int64")}


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {"id": batch["id"][1:]},
        lambda batch: None,
        lambda batch: {},
        lambda batch: {"id": dict.fromkeys("abc")},
        lambda batch: {"id": 1},
    ],
)
def test_a_map_must_return_as_many_records(dataset, function):
    with pytest.raises(rb.SchemaError, match="map function"):
        dataset.map(function)[:3]


def test_a_random_map_is_fresh_outside_a_loader(dataset):
    noisy = dataset.map(lambda batch, rng: {"x": rng.random(len(batch["id"]))}, random=True)
    assert noisy[0]["x"] != noisy[0]["x"]


def test_paths(tmp_path):
    for number in (10, 2, 1):
        rb.write(tmp_path / f"part-{number}.tfrecord", [{"id": number}])
    for beside in (
        "part-1.tfindex",
        "part-2.tfrecord.idx",
        "part-1.tfrecord_idx",
        "info.json",
        "_SUCCESS",
        ".DS_Store",
    ):
        (tmp_path / beside).write_text("0 16\n")
    for path in (tmp_path, f"{tmp_path}/part-*"):
        assert rb.open(path)[:]["id"].tolist() == [1, 2, 10]
    listed = [tmp_path / "part-2.tfrecord", f"{tmp_path}/part-1*"]
    assert rb.open(listed)[:]["id"].tolist() == [2, 1, 10]
    for missing in (tmp_path / "absent", f"{tmp_path}/*.arrow", []):
        with pytest.raises(FileNotFoundError) as caught:
            rb.open(missing)
        assert isinstance(caught.value, rb.Error)


@pytest.mark.parametrize(
    "arguments", [("str",), (None,), ("int8", (-1,)), ("int8", (1.5,)), ("int8", (1,) * 33)]
)
def test_bad_declarations(arguments):
    with pytest.raises(rb.Error):
        rb.Tensor(*arguments)


def test_notation():
    for text in ("int64", "bfloat16[2,?]", "float32[@a b]", "steps list<list<text>>", "json"):
        assert format_field(parse_field(text)) == text
    assert parse_field(" Float16 [ None , 3, ] ") == rb.Tensor("float16", (None, 3))
    for text in ("float", "int8[-1]", "int8[1", "list<>", "list<" * 2000 + "text" + ">" * 2000):
        with pytest.raises(rb.SchemaError):
            parse_field(text)


def test_reading_and_writing_import_no_framework(tmp_path):
    loaded = run_python(
        """
        import sys
        import ragbag as rb
        for name in ("a.arrow", "a.tfrecord"):
            rb.write(f"{sys.argv[1]}/{name}", [{"x": 1}])
            list(rb.Loader(rb.open(f"{sys.argv[1]}/{name}"), 1))
        print(*sys.modules)
        """,
        tmp_path,
    )
    assert not {"torch", "tensorflow", "google.protobuf", "jax", "ray", "ml_dtypes"} & set(
        loaded.split()
    )


def test_pipes_are_neither_read_as_empty_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.tfrecord")
    for use in (lambda: rb.open(pipe), lambda: rb.write(pipe, [{"x": 1}], overwrite=True)):
        with pytest.raises(rb.Error, match="pipe or a device"):
            use()


def test_missing_shards_and_empty_downloads_do_not_go_unnoticed(tmp_path):
    for number in (0, 2):
        rb.write(tmp_path / f"_train.tfrecord-0000{number}-of-00003", [{"x": number}])
    with pytest.warns(UserWarning, match="only 2 of the 3 shards"):
        assert len(rb.open(tmp_path)) == 2
    (tmp_path / "table.parquet").touch()
    with pytest.raises(rb.CorruptFileError):
        rb.open(tmp_path / "table.parquet")


def test_batches_of_json_are_sized_by_what_it_holds(tmp_path):
    rb.write(tmp_path / "notes.arrow", ({"note": {"a": [{"b": "x" * 1000}]}} for _ in range(500)))
    counts = [count for _, count in rb.open(tmp_path / "notes.arrow").batches(20_000, 500)]
    assert sum(counts) == 500
    assert 10 < max(counts) <= 20


@pytest.mark.parametrize(
    "values",
    [
        [np.ma.masked_equal([1, 2], 1)] * 2,
        [np.array(2**53 + 1), np.array(0.5)],
        [np.array(["2020-01-01"], "datetime64[D]")] * 2,
    ],
)
def test_a_list_from_a_map_that_one_array_would_change_stays_a_list(dataset, values):
    found = dataset.map(lambda batch: {"x": values})[:2]["x"]
    assert type(found) is list and repr(found) == repr(values)  # with each one's mask and dtype


def test_large_bytes_values_come_back_whole_among_small_ones(tmp_path):
    rng = np.random.default_rng(0)
    values = [rng.bytes(size) for size in (300_000, 0, 1, 1, 70_001, 2)]
    rb.write(tmp_path / "a.arrow", {"x": values})
    found = rb.open(tmp_path / "a.arrow")[:]["x"]
    assert found == values and list(map(hash, found)) == list(map(hash, values))
