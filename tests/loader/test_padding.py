import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory
from ragbag.batch.pad import pad_batches


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)

    def column(dtype, shape):
        shapes = ([rng.integers(9) if size is None else size for size in shape] for _ in range(300))
        return rb.Ragged.from_arrays([rng.integers(9, size=s).astype(dtype) for s in shapes], shape)

    columns = {
        "flat": column("int64", (None,)),
        "id": np.arange(300),
        "last": column("int8", (2, None)),
        "middle": column("float16", (2, None, 3)),
        "both": column("float32", (None, None)),
        "hollow": column("float32", (None, 0)),
    }
    return rb.Dataset(Memory(columns))


def reversed_values(batch):
    return batch | {"flat": batch["flat"].with_values(batch["flat"].values[::-1])}


def dtype_by_batch(batch):
    dtype = "i1" if batch["id"][0] % 2 else "f8"
    return batch | {"flat": batch["flat"].with_values(batch["flat"].values.astype(dtype))}


@pytest.mark.parametrize("change", [None, reversed_values, dtype_by_batch])
@pytest.mark.parametrize(
    "pad",
    [
        True,
        {"flat": True, "last": rb.Pad(fill=-1), "middle": rb.Pad(fill=0.5, multiple=4)},
        {"flat": rb.Pad(length=9, multiple=2), "middle": rb.Pad(length=3, truncate=True)},
        {"flat": False, "last": rb.Pad(length=0, truncate=True)},
    ],
)
def test_padding_many_batches_at_once_equals_padding_each(dataset, pad, change):
    dataset = dataset.map(change) if change else dataset
    for size in (1, 7):
        plain, padded = rb.Loader(dataset, size), rb.Loader(dataset, size, pad=pad)
        for before, found in zip(plain, padded, strict=True):
            expected = pad_batches([before], pad)[0]
            assert list(found) == list(expected)
            for name, column in expected.items():
                assert type(found[name]) is type(column)
                if isinstance(column, np.ndarray):
                    assert found[name].dtype == column.dtype
                    assert np.array_equal(found[name], column)


@pytest.mark.parametrize("name", ["flat", "last", "middle", "both", "hollow"])
@pytest.mark.parametrize(
    "options", [{}, {"fill": -1, "multiple": 4}, {"length": 30}, {"length": 3, "truncate": True}]
)
def test_left_padding_puts_the_fill_before_each_varying_axis(dataset, name, options):
    pad = rb.Pad(side="left", **options)
    for plain, padded in zip(
        rb.Loader(dataset, 7), rb.Loader(dataset, 7, pad={name: pad}), strict=True
    ):
        for record, found in zip(plain[name], padded[name], strict=True):
            kept = record[tuple(map(slice, found.shape))]
            before = [(room - size, 0) for room, size in zip(found.shape, kept.shape, strict=True)]
            assert np.array_equal(found, np.pad(kept, before, constant_values=pad.fill))


def test_an_unknown_side_is_refused():
    with pytest.raises(rb.Error, match="not 'start'"):
        rb.Pad(side="start")


@pytest.mark.parametrize("offsets", [[0, 10**9, 4], [0, 2, 10**9], [-5, 0, 4], [0, -1, 4]])
def test_unsound_offsets_from_a_map_are_refused(dataset, offsets):
    def spoil(batch):
        ragged = rb.Ragged(np.arange(4), [0, 2, 4])
        if batch["id"][0] == 100:
            ragged.offsets[:] = offsets
        return {"x": ragged}

    with pytest.raises(rb.SchemaError, match="do not make a Ragged"):
        list(rb.Loader(dataset.map(spoil), 2, pad=True))


def test_a_list_of_arrays_from_a_map_is_ragged(tmp_path):
    rb.write(tmp_path / "words.arrow", {"word": ["ab", "cd", "efg"]})
    words = rb.open(tmp_path / "words.arrow")
    ids = words.map(lambda batch: {"ids": [np.arange(1, len(w) + 1) for w in batch["word"]]})
    first, second = rb.Loader(ids, 2, pad=rb.Pad(length=3))
    assert first["ids"].tolist() == [[1, 2, 0]] * 2
    assert second["ids_length"].tolist() == [3]
    assert len(rb.Loader(ids, rb.Budget("ids", 4))) == 2
    with pytest.raises(rb.SchemaError, match=r"'x'.*one dtype"):
        words.map(lambda batch: {"x": [np.ones(1, "f4"), np.ones(1, "i4")]})[:2]
