"""What a map's function may assume, and what becomes of its results."""

import threading

import numpy as np
import pytest

import ragbag as rb


@pytest.fixture
def numbers(tmp_path):
    rb.write(tmp_path / "n.arrow", {"id": np.arange(400)})
    return rb.open(tmp_path / "n.arrow")


@pytest.fixture
def clips(tmp_path):
    records = [{"x": np.ones((n, 12), "float16"), "n": n} for n in (3, 9, 9, 20)]
    rb.write(tmp_path / "c.arrow", records)
    return rb.open(tmp_path / "c.arrow")


@pytest.mark.parametrize("key", [(1, 2), (), (slice(2), "id"), True, np.True_])
def test_a_tuple_or_a_bool_is_no_index(numbers, key):
    with pytest.raises(TypeError, match="one axis"):
        numbers[key]


def test_functions_never_overlap_even_across_loaders(numbers):
    running, overlaps = set(), []

    def function(batch):
        running.add(threading.get_ident())
        np.sort(np.random.default_rng(0).random(5000))  # lets other threads run
        overlaps.append(len(running) > 1)
        running.discard(threading.get_ident())
        return batch

    loaders = [rb.Loader(numbers.map(f), 2, threads=8) for f in (function, lambda b: function(b))]
    assert len(list(zip(*loaders, strict=True))) == 200
    assert len(overlaps) >= 400 and not any(overlaps)


def test_a_function_may_read_another_mapped_dataset(numbers):
    doubled = numbers.map(lambda batch: {"id": 2 * batch["id"]})
    outer = numbers.map(lambda batch: doubled[batch["id"]])
    assert next(iter(rb.Loader(outer, 3)))["id"].tolist() == [0, 2, 4]


CUT = rb.Pad(length=8, truncate=True)
FUNCTIONS = {
    "cropped": (lambda x: x[:8], "x", (8, 12)),
    "cropped to one length": (lambda x: x[:2], "x", (8, 12)),
    "under a new name": (lambda x: x[:, :10], "y", (8, 10)),
    "transposed": (lambda x: x.T, "x", (12, 8)),
    "with a new axis": (lambda x: x.reshape(-1, 2, 6), "x", (8, 2, 6)),
}


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize("case", FUNCTIONS)
def test_axes_that_never_varied_are_neither_padded_nor_cut(clips, case, batch_size):
    function, name, shape = FUNCTIONS[case]
    mapped = clips.map(lambda batch: {name: list(map(function, batch["x"]))})
    for batch in rb.Loader(mapped, batch_size, pad=CUT):
        assert batch[name].shape == (batch_size, *shape)
        assert batch.keys() == {name, f"{name}_length"}


def test_a_ragged_that_guessed_its_axes_from_one_record_is_corrected(clips):
    mapped = clips.map(lambda batch: {"x": rb.Ragged.from_arrays(x.T for x in batch["x"])})
    assert {batch["x"].shape for batch in rb.Loader(mapped, 1, pad=CUT)} == {(1, 12, 8)}


def test_a_declared_record_shape_is_kept(clips):
    mapped = clips.map(lambda batch: {"x": rb.Ragged.from_arrays(batch["x"], (None, None))})
    assert mapped.schema["x"] == rb.Tensor("float16", (None, None))


def test_a_cut_is_refused_when_no_axis_is_known_to_vary(clips):
    mapped = clips.map(lambda batch: {"y": [x[:2] for x in batch["x"]]})
    assert next(iter(rb.Loader(mapped, 4, pad=True)))["y"].shape == (4, 2, 12)
    with pytest.raises(rb.SchemaError, match="not known which axis"):
        next(iter(rb.Loader(mapped, 4, pad=CUT)))


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("name", ["id", "new"])
def test_a_function_that_uses_every_field_may_assign_to_what_it_is_given(numbers, name, batched):
    def times_ten(given):
        given[name] = given["id"] * 10
        return given

    loader = rb.Loader(numbers.map(times_ten, batched=batched), 8)
    assert np.concatenate([batch[name] for batch in loader]).tolist() == list(range(0, 4000, 10))


def test_a_transform_may_assign_to_what_it_is_given(numbers, tmp_path):
    def times_ten(batch):
        batch["id"] = batch["id"] * 10
        return batch

    rb.write(tmp_path / "b.arrow", numbers, transform=times_ten, batch_size=8)
    assert rb.open(tmp_path / "b.arrow")["id"].tolist() == list(range(0, 4000, 10))


@pytest.mark.parametrize("fields", [["steps"], ["steps", "id"]])
def test_a_function_of_records_may_change_a_list_of_arrays_in_place(tmp_path, fields):
    def reverse(record):
        record["steps"].reverse()
        return record

    rb.write(
        tmp_path / "a.arrow", [{"id": n, "steps": [np.full(1, n), np.arange(2)]} for n in range(6)]
    )
    ds = rb.open(tmp_path / "a.arrow", fields)
    for number, batch in enumerate(rb.Loader(ds.map(reverse, batched=False), 1)):
        assert [step.tolist() for step in batch["steps"][0]] == [[0, 1], [number]]
    looked_at = ds.map(lambda record: record | {"n": len(record["steps"])}, batched=False)
    assert isinstance(looked_at[:2]["steps"], rb.Nested)


def from_numpy(array):
    return pytest.importorskip("torch").from_numpy(array)


WAYS_TO_RETURN = {
    "itself": lambda buffer: buffer,
    "a view": lambda buffer: buffer[:],
    "a view of its memory": lambda buffer: np.asarray(buffer.data),
    "a list of views": list,
    "a Ragged": lambda buffer: rb.Ragged(buffer.reshape(-1), np.arange(5)),
    "a tensor": from_numpy,
}


@pytest.mark.parametrize("way", WAYS_TO_RETURN)
@pytest.mark.parametrize("batched", [True, False])
def test_a_function_may_fill_one_buffer_in_every_call(numbers, batched, way):
    buffer, result = np.zeros((4, 1), np.int64), {}

    def fill(given):
        buffer[:, 0] = np.resize(given["id"], 4)
        result["x"] = WAYS_TO_RETURN[way](buffer)
        return result

    batches = list(rb.Loader(numbers.map(fill, batched=batched), 4))
    found = [np.unique(list(value)).tolist() for batch in batches for value in batch["x"]]
    assert found == [[n] for n in range(400)]


def test_writing_to_a_batch_spares_the_table_that_a_function_took_it_from(numbers):
    table = np.arange(400)
    numbers.map(lambda batch: {"x": table[: len(batch["id"])]})[:4]["x"][:] = -1
    assert table.min() == 0


def test_new_arrays_and_views_of_the_input_are_not_copied(numbers):
    addresses = {}

    def function(batch):
        result = {"new": batch["id"] + 1, "view of new": (batch["id"] + 1)[:, None]}
        result["view"] = batch["id"][::-1]
        addresses.update({name: array.ctypes.data for name, array in result.items()})
        return result

    batch = numbers.map(function)[:4]
    assert {name: array.ctypes.data for name, array in batch.items()} == addresses
