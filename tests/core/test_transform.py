"""`rb.write(transform=, batch_size=, workers=)`."""

import io
import multiprocessing
import os

import numpy as np
import pytest
from support import assert_records, assert_same

import ragbag as rb

RECORDS = [{"n": n, "text": "é" * (n % 5)} for n in range(103)]
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def repeat(batch):
    """From none to three records for each."""
    rows = np.repeat(np.arange(len(batch["n"])), batch["n"] % 4)
    ids = [[ord(letter) for letter in batch["text"][row]] for row in rows]
    return {"n": batch["n"][rows], "ids": ids, "given": np.full(len(rows), len(batch["n"]))}


def saved(folder, records, fields=None):
    rb.write(folder / "input.arrow", records, fields)
    return rb.open(folder / "input.arrow")


def jpeg(n):
    pytest.importorskip("simplejpeg")
    picture = pytest.importorskip("PIL.Image").new("RGB", (8 + n, 8), (20 * n, 0, 0))
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def as_input(kind, folder):
    columns = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
    if kind == "pandas":
        return pytest.importorskip("pandas").DataFrame(columns)
    if kind == "stream":
        return pytest.importorskip("pyarrow").table(columns).to_reader(7)
    makers = {"list": list, "iterator": iter, "columns": lambda _: columns}
    return saved(folder, RECORDS) if kind == "dataset" else makers[kind](RECORDS)


@with_and_without_workers
@pytest.mark.parametrize("kind", ["dataset", "list", "iterator", "columns", "pandas", "stream"])
def test_any_number_of_records_come_out_in_order(tmp_path, kind, workers):
    path = f"{tmp_path}/output/" if workers else tmp_path / "output.tfrecord"
    options = {"transform": repeat, "batch_size": 10, "workers": workers}
    count = rb.write(path, as_input(kind, tmp_path), **options)
    batch, expected = rb.open(path)[:], [n for n in range(103) for _ in range(n % 4)]
    assert count == len(expected)
    assert batch["n"].tolist() == expected
    assert [ids.tolist() for ids in batch["ids"]] == [[233] * (n % 5) for n in expected]
    assert batch["given"].tolist() == [10 if n < 100 else 3 for n in expected]


@pytest.mark.filterwarnings("error")
def test_spawned_workers_write_the_same_file(tmp_path, monkeypatch):
    ds = saved(tmp_path, RECORDS).map(lambda batch: batch | {"n": batch["n"] + 1})
    options = {"transform": lambda batch: {"n": batch["n"][::2]}, "batch_size": 60}
    rb.write(tmp_path / "a.arrow", ds, **options)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    rb.write(tmp_path / "b.arrow", ds, workers=2, **options)
    assert (tmp_path / "a.arrow").read_bytes() == (tmp_path / "b.arrow").read_bytes()


@with_and_without_workers
def test_a_transform_may_yield_records_from_plain_values(tmp_path, workers):
    def words(lines):
        for line in lines:
            yield from ({"word": word} for word in line.split())

    lines = ["a b", "", "c"] * 5
    rb.write(tmp_path / "a.arrow", lines, transform=words, batch_size=2, workers=workers)
    assert rb.open(tmp_path / "a.arrow")[:]["word"] == ["a", "b", "c"] * 5


@with_and_without_workers
def test_nothing_at_all_may_come_out(tmp_path, workers):
    path, fields = tmp_path / "a.arrow", {"n": rb.Tensor("int8")}
    assert not rb.write(
        path, RECORDS, fields, transform=lambda _: {}, batch_size=9, workers=workers
    )
    assert rb.open(path).schema == fields


def test_a_stream_is_read_only_a_little_ahead_of_what_is_written(tmp_path):
    read, written = [], multiprocessing.get_context("fork").Value("i")

    def stream():
        for n in range(2000):
            read.append(n - written.value)
            yield {"n": n}

    def count(batch):
        with written.get_lock():
            written.value += len(batch["n"])
        return batch | {"pid": [os.getpid()] * len(batch["n"])}

    rb.write(tmp_path / "a.arrow", stream(), transform=count, batch_size=100, workers=2)
    assert max(read) <= 500
    assert len(set(rb.open(tmp_path / "a.arrow")[:]["pid"]) - {os.getpid()}) == 2


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, "text", [1, 2], 3, None, [[1], [2, 3]], 2.5],
        [[np.ones(1), np.ones(2)], [np.ones(2), np.ones(2)], [], [np.ones(0)]],
        [[], [], [1, 2], [], [3]],
        [np.ones((2, 3), "int8"), np.ones((2, 3), "int8"), np.ones((0, 3), "int8")],
        [[], ["a"], []],
        [1, 2, 2.5],
        ["a", "b", b"c"],
        [[1], [2], [1, 2**70]],
    ],
)
def test_workers_change_neither_the_types_nor_the_errors(tmp_path, values):
    def outcome(workers):
        records, path = [{"x": value} for value in values], tmp_path / "a.arrow"
        try:
            rb.write(path, records, overwrite=True, workers=workers)
        except rb.SchemaError as error:
            return str(error)
        return repr((rb.open(path).schema, list(rb.open(path))))

    assert outcome(3) == outcome(0)


@with_and_without_workers
@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "given records 100 to 102"),
        (lambda: None, rb.SchemaError, "returned NoneType for records 100 to 102"),
        (lambda: {"n": [1, 300]}, rb.SchemaError, "record 11, field 'n'.*300"),
        (lambda: {"n": [1], "m": [1, 2]}, rb.SchemaError, "record 10.*equally long"),
        (lambda: {"n": [1], "m": [1]}, rb.SchemaError, "record 10, field 'm'"),
    ],
)
def test_a_failed_transform_publishes_nothing(tmp_path, workers, last, error, message):
    def transform(batch):
        return {"n": [1]} if len(batch["n"]) == 10 else last()

    with pytest.raises(error, match=message):
        fields = {"n": rb.Tensor("uint8")}
        options = {"transform": transform, "batch_size": 10, "workers": workers}
        rb.write(tmp_path / "a.arrow", RECORDS, fields, **options)
    assert not list(tmp_path.iterdir())


@with_and_without_workers
def test_pictures_and_json_that_pass_through_are_stored_as_they_were(tmp_path, workers):
    def keep_odd(batch):
        for picture in batch["changed"]:
            picture[0] = 7
        rows = np.flatnonzero(batch["n"] % 2)[::-1]
        return {name: [column[row] for row in rows] for name, column in batch.items()}

    records = [{"n": n, "image": jpeg(n), "changed": jpeg(n), "note": [n]} for n in range(8)]
    ds = saved(tmp_path, records, {"image": rb.Image(), "changed": rb.Image(), "note": rb.Json()})
    rb.write(tmp_path / "a.arrow", ds, transform=keep_odd, batch_size=4, workers=workers)
    written = rb.open(tmp_path / "a.arrow")
    assert (written.schema["image"], written.schema["note"]) == (rb.Image(), rb.Json())
    assert all((picture[0] == 7).all() for picture in written[:]["changed"])
    assert_same(
        rb.open(tmp_path / "a.arrow", {"image": rb.Bytes(), "note": None})[:],
        {"image": [jpeg(n) for n in (3, 1, 7, 5)], "note": [[3], [1], [7], [5]]},
    )


@with_and_without_workers
@pytest.mark.parametrize("changed", [0, 5])
def test_a_transform_may_change_only_some_pictures(tmp_path, workers, changed):
    def crop_one(batch):
        pairs = zip(batch["n"], batch["image"], strict=True)
        return [{"image": image[:4] if n == changed else image} for n, image in pairs]

    ds = saved(tmp_path, [{"n": n, "image": jpeg(n)} for n in range(6)], {"image": rb.Image()})
    rb.write(tmp_path / "a.arrow", ds, transform=crop_one, batch_size=2, workers=workers)
    assert_records(rb.open(tmp_path / "a.arrow"), crop_one(ds[:]))


def test_a_random_crop_is_written_as_the_transform_saw_it(tmp_path):
    saved(tmp_path, [{"image": jpeg(3)}])
    ds = rb.open(tmp_path / "input.arrow", {"image": rb.Image(4, crop="random")})
    rb.write(tmp_path / "a.arrow", ds, transform=dict)
    assert rb.open(tmp_path / "a.arrow").schema == {"image": rb.Tensor("uint8", (4, 4, 3))}


def test_an_input_may_use_the_same_record_again(tmp_path):
    def stream():
        record = {"x": np.zeros(2)}
        for record["n"] in range(3):
            record["x"] += 1
            yield record

    rb.write(tmp_path / "a.arrow", stream(), transform=dict)
    batch = rb.open(tmp_path / "a.arrow")[:]
    assert (batch["x"][:, 0].tolist(), batch["n"].tolist()) == ([1, 2, 3], [0, 1, 2])


@with_and_without_workers
def test_the_batch_size_is_also_that_of_a_map(tmp_path, workers):
    ds = saved(tmp_path, RECORDS).map(lambda batch: {"size": [len(batch["n"])] * len(batch["n"])})
    rb.write(tmp_path / "a.arrow", ds, batch_size=50, workers=workers)
    assert rb.open(tmp_path / "a.arrow")[:]["size"].tolist() == [50] * 100 + [3] * 3


@pytest.mark.parametrize("options", [{"transform": "upper"}, {"batch_size": 0}, {"workers": -1}])
def test_wrong_arguments_are_named(tmp_path, options):
    with pytest.raises(rb.Error, match=next(iter(options))):
        rb.write(tmp_path / "a.arrow", RECORDS, **options)
