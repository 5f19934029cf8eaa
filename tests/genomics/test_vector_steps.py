"""Each vector step on one window, which is little enough for the checked mode."""

import numpy as np
import pytest
from genomics.cohorts import one_hot

from ragbag.kernels import output

REGIONS, LENGTH = [("1", 500, 700, "-")], 150


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channels", "haplotypes"),
    [
        ("uint8", "last", "both"),
        ("float8_e4m3fn", "first", "both"),
        ("float16", "first", "mean"),
        ("float32", "last", "mean"),
        ("float64", "last", "both"),
    ],
)
def test_one_hot_agrees_with_letters(dense, monkeypatch, dtype, channels, haplotypes, is_streamed):
    expected = one_hot(dense.open(REGIONS, LENGTH)[0]["haplotypes"], "ACGT", 0)
    expected = expected.mean(0) if haplotypes == "mean" else expected
    expected = expected.swapaxes(-1, -2) if channels == "first" else expected
    if is_streamed:
        monkeypatch.setattr(output, "LEAST_STREAMED_ARRAY", 0)
    options = {"dtype": dtype, "channels": channels, "haplotypes": haplotypes}
    found = dense.open(REGIONS, LENGTH, encoding="onehot", **options)[0]["haplotypes"]
    assert np.array_equal(found.astype(float), expected)
