"""Each value is checked against what NumPy itself loads."""

import gzip
import warnings

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import ragbag as rb

VALUES = np.arange(24).reshape(4, 2, 3)
ARRAYS = {
    "float16": VALUES.astype("float16"),
    "bool": VALUES > 5,
    "complex": VALUES * 1j,
    "scalars": VALUES.ravel(),
    "Fortran": np.asfortranarray(VALUES),
    "big-endian": VALUES.astype(">f4"),
    "no rows": VALUES[:0],
    "empty rows": VALUES[:, :0],
}


@pytest.fixture
def saved(tmp_path):
    def save(array, name="a.npy"):
        with warnings.catch_warnings(action="ignore"):  # of version 3
            np.save(tmp_path / name, array)
        return tmp_path / name

    return save


@pytest.mark.parametrize("case", ARRAYS)
def test_rows_are_records(saved, case):
    array, ds = ARRAYS[case], rb.open(saved(ARRAYS[case]))
    expected = array.astype(array.dtype.newbyteorder("="))
    assert ds.schema == {"value": rb.Tensor(expected.dtype, array.shape[1:])}
    assert_same(ds[::-1]["value"], expected[::-1])


def test_a_structured_array_has_a_field_for_each_member(saved):
    kinds = [("größe", ">i2"), ("名", "U3"), ("raw", "S3"), ("xy", "f4", 2), ("day", "M8[D]")]
    array = np.array([(1, "é", b"ab", (1, 2), "1970-01-03"), (2, "", b"", (3, 4), "1969")], kinds)
    batch = rb.open(saved(array))[:]
    assert batch["größe"].tolist() == [1, 2] and batch["day"].tolist() == [2, -365]
    assert (batch["名"], batch["raw"]) == (["é", ""], [b"ab", b""])
    assert batch["xy"].tolist() == [[1, 2], [3, 4]]


def test_a_dtype_that_the_file_cannot_name_can_be_declared(saved):
    array = VALUES.astype(ml_dtypes.bfloat16)
    assert_same(rb.open(saved(array), {"value": rb.Tensor("bfloat16", (2, 3))})[:]["value"], array)


def test_files_join_across_shapes_dtypes_and_compression(saved, tmp_path):
    plain = saved(np.ones((1, 3), "float32"), "b.npy")
    (tmp_path / "b.npy.gz").write_bytes(gzip.compress(plain.read_bytes()))
    ds = rb.open([saved(np.full((2, 2), 7, "int8")), tmp_path / "b.npy.gz"])
    assert ds.schema == {"value": rb.Tensor("float32", (None,))}
    assert [row.tolist() for row in ds[[2, 0]]["value"]] == [[1, 1, 1], [7, 7]]


def test_objects_are_never_unpickled(saved):
    with pytest.raises(rb.SchemaError, match="pickled"):
        rb.open(saved(np.array([{"a": 1}])))


@pytest.mark.parametrize("change", [lambda b: b[:-1], lambda b: b[:40], lambda b: b + b])
def test_a_file_of_the_wrong_size(saved, change):
    path = saved(VALUES)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(rb.CorruptFileError, match=r"a\.npy': it is cut short"):
        rb.open(path)


def test_times_in_different_units_are_not_joined(tmp_path):
    for number, unit in enumerate(["D", "D", "s"]):
        np.save(tmp_path / f"{number}.npy", np.array(["1970-01-03"], f"datetime64[{unit}]"))
    assert rb.open(tmp_path / "[01].npy")["value"].tolist() == [2, 2]
    with pytest.raises(rb.SchemaError, match=r"2\.npy.*datetime64\[s\].*datetime64\[D\]"):
        rb.open(tmp_path)


def test_inputs_and_labels_are_not_taken_for_shards(tmp_path):
    for name, width in [("X_train", 3), ("y_train", 1), ("part-1", 3), ("part-2", 1)]:
        np.save(tmp_path / f"{name}.npy", np.ones((2, width)))
    with pytest.raises(rb.SchemaError, match=r"y_train\.npy.*X_train\.npy.*rb\.zip"):
        rb.open(tmp_path / "*_train.npy")
    assert len(rb.open(tmp_path / "*_train.npy", {"value": rb.Tensor("float64", (None,))})) == 4
    assert rb.open(tmp_path / "part-*.npy")["value"].lengths.tolist() == [3, 3, 1, 1]


def test_bare_values_that_are_named_npy_are_explained(tmp_path):
    np.arange(100, dtype="uint16").tofile(tmp_path / "part-0.npy")
    with pytest.raises(rb.CorruptFileError, match=r"bare values.*suffix \.bin"):
        rb.open(tmp_path / "part-0.npy")
