import ml_dtypes
import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory, numbers, token_columns

ALL_BITS = np.arange(2**16, dtype=np.uint16).reshape(256, 256)


@pytest.fixture
def halves():
    columns = {"half": ALL_BITS.view(np.float16), "brain": ALL_BITS.view(ml_dtypes.bfloat16)}
    return rb.Dataset(Memory(token_columns(np.arange(256) % 5) | columns | {"text": ["a"] * 256}))


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


def test_torch_batches_keep_every_bit(halves, torch):
    batches = list(rb.Loader(halves, 100, to="torch"))
    for name, dtype in (("half", torch.float16), ("brain", torch.bfloat16)):
        joined = torch.cat([batch[name] for batch in batches])
        assert joined.dtype == dtype
        assert np.array_equal(joined.view(torch.uint16), ALL_BITS)
    assert torch.equal(batches[0]["tokens"][3], torch.tensor([4, 4, 4]))
    assert batches[2]["text"] == ["a"] * 56


def test_every_tensor_moves_to_the_device(halves, torch):
    made = halves.map(lambda batch: batch | {"made": torch.ones(len(batch["id"]))})
    batch = next(iter(rb.Loader(made, 8, to="torch", device="meta")))
    parts = [batch["half"], batch["made"], batch["tokens"].values, batch["tokens"].offsets]
    assert {part.device.type for part in parts} == {"meta"}


def test_missing_or_misspelt_device_is_refused_at_once(torch):
    for device in ["gpu", f"cuda:{torch.cuda.device_count()}"]:
        with pytest.raises(rb.Error, match=f"device='{device}'"):
            rb.Loader(numbers(3), 1, to="torch", device=device)


def test_jax_batches_keep_every_bit_and_pass_through_jit(halves, jax):
    (batch,) = rb.Loader(halves, 256, to="jax", device="cpu")
    for name, dtype in (("half", np.float16), ("brain", ml_dtypes.bfloat16)):
        assert isinstance(batch[name], jax.Array)
        assert batch[name].dtype == dtype
        assert np.array_equal(np.asarray(batch[name]).view(np.uint16), ALL_BITS)
    lengths = jax.jit(lambda tokens: tokens.lengths)(batch["tokens"])
    assert np.array_equal(lengths, np.arange(256) % 5)


@pytest.mark.parametrize("value", [np.int64(2**40), np.uint64(2**32), np.float64(0.1)])
def test_jax_never_narrows_a_value_in_silence(value, jax):
    loader = rb.Loader(rb.Dataset(Memory({"id": np.full(50, value)})), 2, to="jax")
    with pytest.raises(rb.SchemaError, match=r"field 'id'.*jax_enable_x64"):
        list(loader)
    jax.config.update("jax_enable_x64", True)
    try:
        assert {batch["id"][0].item() for batch in loader} == {value.item()}
    finally:
        jax.config.update("jax_enable_x64", False)


def test_kept_jax_batches_are_never_written_to_again(jax):
    dataset = rb.Dataset(Memory(token_columns(np.full(2000, 600))))
    narrow = dataset.map(
        lambda b: b | {"tokens": b["tokens"].with_values(b["tokens"].values.astype("f4"))}
    )
    batches = list(rb.Loader(narrow, 64, pad=True, to="jax"))
    assert all((np.asarray(b["tokens"]) == np.asarray(b["id"])[:, None] + 1).all() for b in batches)
