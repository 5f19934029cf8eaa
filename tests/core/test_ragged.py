import pickle

import numpy as np
import pytest
from support import assert_same

import ragbag as rb
from ragbag.batch import buffers
from ragbag.batch.pad import pad_batches

ARRAYS = [np.arange(2 * n, dtype="int16").reshape(2, n) + 1 for n in (3, 0, 1)]


@pytest.fixture
def ragged():
    return rb.Ragged.from_arrays(ARRAYS)


def test_parts(ragged):
    assert ragged.offsets.tolist() == [0, 6, 6, 8]
    assert ragged.shapes.tolist() == [[2, 3], [2, 0], [2, 1]]
    assert ragged.lengths.tolist() == [3, 0, 1]
    assert_same([ragged[n] for n in range(-3, 0)], ARRAYS)
    assert_same(list(ragged[1:]), ARRAYS[1:])
    assert_same(list(ragged[[2, 0]]), [ARRAYS[2], ARRAYS[0]])
    assert_same(list(pickle.loads(pickle.dumps(ragged))), ARRAYS)
    with pytest.raises(IndexError):
        ragged[3]


def test_it_never_passes_for_an_array():
    with pytest.raises(TypeError, match="padded"):
        np.asarray(rb.Ragged(np.zeros(4), [0, 2, 4]))


@pytest.mark.parametrize("seed", range(20))
def test_padding_and_mask_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = [None if rng.random() < 0.6 else 2 for _ in range(rng.integers(3))]
    shape.insert(rng.integers(len(shape) + 1), None)
    arrays = [rng.random([size or rng.integers(5) for size in shape]) + 1 for _ in range(5)]
    ragged, fill = rb.Ragged.from_arrays(arrays, tuple(shape)), (0, -1, 0.5)[seed % 3]
    box = np.max([array.shape for array in arrays], axis=0)
    widths = [[(0, n) for n in box - array.shape] for array in arrays]
    expected = np.stack(
        [np.pad(a, w, constant_values=fill) for a, w in zip(arrays, widths, strict=True)]
    )
    assert_same(ragged.padded(fill), expected)
    assert (np.broadcast_to(ragged.mask(), expected.shape) == (expected >= 1)).all()


@pytest.mark.parametrize(
    ("offsets", "shapes"),
    [
        ([0, 3], None),
        ([1, 4], None),
        ([0, 5, 4], None),
        ([], None),
        ([0, 4], [[3]]),
        ([0, 4], [[-2, -2]]),
    ],
)
def test_parts_that_disagree_are_refused(offsets, shapes):
    with pytest.raises(rb.SchemaError):
        rb.Ragged(np.zeros(4), offsets, shapes)


def test_parts_edited_later_are_checked_before_a_kernel_reads_them(ragged):
    ragged.values = ragged.values[:2]
    with pytest.raises(rb.SchemaError):
        ragged.padded()


def test_a_fill_that_does_not_fit_is_refused(ragged):
    with pytest.raises(rb.SchemaError, match="70000"):
        ragged.padded(70000)


def test_in_torch(ragged, torch):
    moved = ragged.to("cpu", torch.float32)
    assert (moved.values.dtype, moved.offsets.dtype) == (torch.float32, torch.int64)
    assert moved.padded(-1).tolist() == ragged.padded(-1).tolist()
    assert moved.mask().tolist() == ragged.mask().tolist()
    assert [step.tolist() for step in moved.to_jagged().unbind()] == [a.T.tolist() for a in ARRAYS]
    weight = torch.ones((), requires_grad=True)
    moved.with_values(moved.values * weight).padded().sum().backward()
    assert weight.grad == ragged.values.sum()


def test_pad_rules(ragged):
    padded = pad_batches([{"x": ragged, "y": ragged}], {"x": rb.Pad(fill=9, multiple=4)})[0]
    assert padded["x"][2].tolist() == [[1, 9, 9, 9], [2, 9, 9, 9]]
    assert padded["x_length"].tolist() == [3, 0, 1]
    assert padded["y"] is ragged
    with pytest.raises(rb.SchemaError, match="truncate=True"):
        pad_batches([{"x": ragged}], rb.Pad(length=2))[0]
    cut = pad_batches([{"x": ragged}], rb.Pad(length=2, truncate=True))[0]
    assert (cut["x"][0].tolist(), cut["x_length"].tolist()) == ([[1, 2], [4, 5]], [2, 0, 1])
    with pytest.raises(rb.SchemaError, match="already a field"):
        pad_batches([{"x": ragged, "x_length": np.zeros(3)}], True)[0]


def test_a_huge_padded_batch_is_refused_at_once():
    arrays = [np.zeros((10**6, 1)), np.zeros((1, 10**6))]
    with pytest.raises(rb.Error, match="limit"):
        rb.Ragged.from_arrays(arrays).padded()


@pytest.mark.parametrize("holder", ["slice", "view", "tensor", "memoryview"])
def test_memory_is_reused_only_once_nobody_holds_it(holder, torch):
    size, dtype = (1_234_567,), np.dtype("uint8")
    array = buffers.empty(size, dtype)
    address = array.ctypes.data
    hold = {
        "slice": lambda a: a[5:][:1],
        "view": lambda a: a[:8].view("int64").T,
        "tensor": lambda a: torch.from_numpy(a)[3],
        "memoryview": memoryview,
    }
    held = hold[holder](array)
    del array
    others = [buffers.empty(size, dtype) for _ in range(40)]
    assert address not in [other.ctypes.data for other in others]
    del held
    assert buffers.empty(size, dtype).ctypes.data == address


def test_big_endian_values_keep_their_values():
    assert rb.Ragged(np.array([1, 2], ">i4"), [0, 2]).padded().tolist() == [[1, 2]]


def test_a_dtype_given_to_nested_changes_only_its_values():
    torch = pytest.importorskip("torch")
    ragged = rb.Ragged(np.ones(3001, "float32"), np.arange(3002))
    for items in (ragged.values, ragged):
        moved = rb.Nested(rb.Nested(items, np.array([0, 3001])), np.array([0, 1])).to(torch.half)
        assert moved.items.offsets.tolist() == [0, 3001]
        assert moved.offsets.dtype == torch.int64
        assert moved.items.items.dtype == torch.half


def test_values_of_other_kinds_are_padded_and_taken_as_they_are():
    ragged = rb.Ragged.from_arrays([np.array([1, 2], "i4"), np.array([3], "i4")])
    swapped = ragged.with_values(ragged.values.astype(">i4"))
    assert swapped.padded().tolist() == [[1, 2], [3, 0]]
    for each in (
        ragged,
        swapped,
        ragged.apply(np.int32),
        ragged.with_values(np.array([1, 2, 3], object)),
    ):
        assert [row.tolist() for row in each[[1, 0]]] == [[3], [1, 2]]
