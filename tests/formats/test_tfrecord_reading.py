"""The quick ways through TFRecord's kernels give what the general ones do."""

import numpy as np
import pytest
from support import example, varint, write_payloads

import ragbag as rb
from ragbag.batch import buffers
from ragbag.formats.tfrecord.kernels import varints, wide_varints
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import WORD, address_of
from ragbag.kernels.span import span_at


@kernel
def decode_on_any_cpu(address, size, target):
    return varints._decode_on_any_cpu(span_at(address, size), target)


@kernel
def decode_widely(address, size, target):
    return wide_varints.decode(span_at(address, size), target)


@pytest.mark.parametrize("decode", [decode_on_any_cpu, decode_widely], ids=["any", "wide"])
def test_packed_varints_of_every_length_and_place(decode):
    if decode is decode_widely and not wide_varints.IS_SUPPORTED:
        pytest.skip("needs AVX-512 VBMI2")
    rng = np.random.default_rng(0)
    for count in range(1, 130):
        values = (rng.integers(2**49, size=count) >> rng.integers(count % 50, 50, count)).tolist()
        has_long = count % 3 == 0
        if has_long:
            values[rng.integers(count)] = int(rng.choice([2**49, 2**56, -1]))
        # What lies before the run must not be taken for the start of its first varint.
        data = np.frombuffer(b"\xff" * WORD + b"".join(map(varint, values)), np.uint8)
        target = np.full(count + 1, 77)
        found = decode(address_of(data) + WORD, len(data) - WORD, address_of(target))
        assert found == (count, not has_long)
        assert target[-1] == 77
        assert has_long or target[:-1].tolist() == values


@pytest.mark.parametrize("kind", [int, float])
def test_a_read_is_right_whatever_size_the_last_one_led_it_to_expect(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "SMALLEST_POOLED", 64)
    lengths = [20] * 8 + [90] * 4 + [1, 0, 2, 1]
    rows = [[kind(1000 * row + n) for n in range(length)] for row, length in enumerate(lengths)]
    path = write_payloads(tmp_path / "a.tfrecord", [example({"x": row or None}) for row in rows])
    dtype = "int64" if kind is int else "float32"
    ds = rb.open(path, fields={"x": rb.Tensor(dtype, (None,), default=[])})
    reads = [[0, 1, 2, 3], [7, 6, 5, 4], [0, 8, 9, 1], [11, 13, 2, 10], [12, 13, 14, 15], [3, 2]]
    batches = [ds[indices]["x"] for indices in reads]  # all are held, so none may be written over
    for indices, batch in zip(reads, batches, strict=True):
        assert [each.tolist() for each in batch] == [rows[index] for index in indices]


def test_scalars_among_other_fields_and_in_unusual_encodings(tmp_path):
    records = [
        {"a": [n], "text": b"t%d" % n, "b": [n / 2], "large": [-n << 40], "pair": [n, 1], "c": [5]}
        for n in range(5)
    ]
    del records[3]["c"]
    path = write_payloads(tmp_path / "a.tfrecord", map(example, records))
    fields = dict.fromkeys(records[0]) | {"c": rb.Tensor("int64", default=9)}
    batch = rb.open(path, fields=fields)[[4, 3, 0]]
    assert batch["a"].tolist() == [4, 3, 0]
    assert batch["b"].tolist() == [2, 1.5, 0]
    assert batch["large"].tolist() == [-4 << 40, -3 << 40, 0]
    assert batch["pair"].tolist() == [[4, 1], [3, 1], [0, 1]]
    assert batch["c"].tolist() == [5, 9, 5]
