"""Large batches are written with streaming stores, and are the same as small ones."""

import numpy as np
import pytest

import ragbag as rb
from ragbag.kernels import output


@pytest.fixture(autouse=True)
def always_streamed(monkeypatch):
    monkeypatch.setattr(output, "LEAST_STREAMED_ARRAY", 0)


@pytest.fixture(params=[".arrow", ".tfrecord"])
def written(request, tmp_path):
    """Values of odd sizes, so that they start at every place in a cache line."""
    rng = np.random.default_rng(0)
    records = [
        {
            "fixed": rng.integers(1, 256, 4999, np.uint8),
            "varying": rng.integers(1, 256, (2, rng.integers(1500)), np.uint8),
        }
        for _ in range(70)
    ]
    fields = {"fixed": rb.Tensor("uint8", (4999,)), "varying": rb.Tensor("uint8", (2, None))}
    rb.write(path := tmp_path / f"a{request.param}", records, fields=fields)
    return rb.open(path), records


def test_values_are_whole(written):
    ds, records = written
    for order in (np.random.default_rng(1).permutation(len(ds)), np.arange(len(ds))):
        batch = ds[order]
        for row, index in enumerate(order):
            for name, value in records[index].items():
                np.testing.assert_array_equal(batch[name][row], value, strict=True)


@pytest.mark.parametrize(("fill", "side"), [(0, "right"), (0, "left"), (7, "right")])
def test_padding_is_whole(written, fill, side):
    ds, records = written
    (batch,) = rb.Loader(ds[["varying"]], len(ds), pad=rb.Pad(fill, length=1501, side=side))
    for padded, record in zip(batch["varying"], records, strict=True):
        room = 1501 - record["varying"].shape[1]
        widths = [(0, 0), (room, 0) if side == "left" else (0, room)]
        expected = np.pad(record["varying"], widths, constant_values=fill)
        np.testing.assert_array_equal(padded, expected, strict=True)


@pytest.mark.parametrize("wanted", ["stored", "int64"])
@pytest.mark.parametrize("stored", ["uint16", "int32"])
def test_windows_are_whole(tmp_path, stored, wanted):
    rng, wanted = np.random.default_rng(0), wanted.replace("stored", stored)
    documents = [rng.integers(-(2**31), 2**31, size).astype(stored) for size in range(0, 900, 77)]
    rb.write(tmp_path / "a.arrow", [{"x": document} for document in documents])
    ds = rb.open(tmp_path / "a.arrow", {"x": rb.Tensor(wanted, (None,))}).windows("x", 301)
    expected = np.concatenate(documents)[: 301 * len(ds)].reshape(-1, 301).astype(wanted)
    np.testing.assert_array_equal(ds[:]["x"], expected, strict=True)
