"""Scalars in records, and tensors of other libraries that are not plain arrays."""

import numpy as np
import pytest

import ragbag as rb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DTYPES = ["bool", "uint8", "int64", "uint64", "float16", "bfloat16", "complex64"]


@pytest.fixture(scope="module", params=["a.arrow", "a.tfrecord"])
def scalars(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("scalars") / request.param
    rb.write(path, {dtype: np.array([0, 1], dtype) for dtype in DTYPES})
    return rb.open(path)


def test_a_scalar_in_a_record_is_a_numpy_scalar(scalars):
    views = [scalars, scalars.map(dict), rb.concat([scalars, scalars]).select([2, 1])]
    for view in views:
        for record in (view[1], list(view)[1], view.__getitems__([1])[0]):
            for dtype in DTYPES:
                assert type(record[dtype]) is np.dtype(dtype).type
                assert {0: "no", 1: "yes"}[record[dtype]] == "yes"


def test_scalars_in_a_list_are_numpy_scalars(tmp_path):
    rb.write(tmp_path / "a.arrow", [{"ids": [3, 4]}], {"ids": rb.List(rb.Tensor("int32"))})
    assert set(rb.open(tmp_path / "a.arrow")[0]["ids"]) == {3, 4}


def test_torch_batches_scalars_in_their_own_dtype(scalars, torch):
    (batch,) = torch.utils.data.DataLoader(scalars, 2)
    assert [str(column.dtype) for column in batch.values()] == [f"torch.{n}" for n in DTYPES]
    assert all(column.tolist() == [0, 1] for column in batch.values())


ODD_TENSORS = {
    "complex32": lambda torch: torch.zeros(2, dtype=torch.complex32),
    "bits8": lambda torch: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
    "sparse_coo.*to_dense": lambda torch: torch.eye(2).to_sparse(),
    "sparse_csr.*to_dense": lambda torch: torch.eye(2).to_sparse_csr(),
    "qint8.*dequantize": lambda torch: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    "meta device": lambda torch: torch.zeros(2, device="meta"),
    "nested.*unbind": lambda torch: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "is nested": lambda torch: torch.nested.nested_tensor(
        [torch.ones(1), torch.ones(2)], layout=torch.jagged
    ),
}


@pytest.mark.parametrize("cause", ODD_TENSORS)
def test_a_tensor_that_is_no_plain_array_is_refused_for_its_real_cause(torch, tmp_path, cause):
    odd = ODD_TENSORS[cause](torch)
    declared = {"x": rb.Tensor("float32", (None,))}
    writes = [
        ([{"x": odd}], None),
        ([{"x": [odd, odd]}], None),
        ([{"x": torch.ones(2)}, {"x": odd}], None),
        ([{"x": odd}], declared),
        ({"x": [odd, odd]}, None),
        ({"x": odd}, None),
    ]
    for records, fields in writes:
        with pytest.raises(rb.SchemaError, match=f"field 'x'.*{cause}"):
            rb.write(tmp_path / "a.arrow", records, fields)
    with pytest.raises(rb.SchemaError, match=cause):
        rb.Ragged.from_arrays([odd])


def test_an_array_that_refuses_to_convert_is_not_blamed_on_its_shape(tmp_path):
    class OnAnotherDevice:
        def __array__(self, *arguments, **options):
            raise TypeError("call .get() first")

    with pytest.raises(rb.SchemaError, match=r"field 'x'.*OnAnotherDevice.*\.get\(\)"):
        rb.write(tmp_path / "a.arrow", [{"x": OnAnotherDevice()}])
