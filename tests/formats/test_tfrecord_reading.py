"""The quick ways through TFRecord's kernels give what the general ones do."""

import pytest
from support import entry, example, feature, sized, write_payloads

import ragbag as rb
from ragbag.batch import buffers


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


def test_the_last_entry_for_a_scalar_wins_in_any_encoding(tmp_path):
    usual, unpacked, empty = feature([1]), sized(3, b"\x08\x02"), feature(None)
    pairs = [(usual, unpacked), (unpacked, usual), (usual, empty), (usual, feature([-3]))]
    payloads = [sized(1, entry("x", first) + entry("x", last)) for first, last in pairs]
    ds = rb.open(write_payloads(tmp_path / "a", payloads), {"x": rb.Tensor("int64", default=9)})
    assert ds[:]["x"].tolist() == [2, 1, 9, -3]


def test_a_scalar_may_also_be_the_shape_of_another_field(tmp_path):
    records = [{"x": bytes(range(n)), "n": [n]} for n in (2, 3)]
    path = write_payloads(tmp_path / "a", map(example, records))
    batch = rb.open(path, {"n": None, "x": rb.Tensor("uint8", "n")})[:]
    assert batch["n"].tolist() == batch["x"].lengths.tolist() == [2, 3]


def test_names_that_differ_in_one_byte_are_told_apart(tmp_path):
    names = ["", *("a" * size for size in range(1, 30))]
    names += [name[:at] + "b" + name[at + 1 :] for name in names for at in range(len(name))]
    record = {name: [number] for number, name in enumerate(names)}
    path = write_payloads(tmp_path / "a", [example(record)])
    for wanted in (names, names[::3]):
        assert rb.open(path, wanted)[0] == {name: names.index(name) for name in wanted}


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 10, 11, 18, 19, 27, 110])
def test_a_scalar_is_not_taken_for_the_one_that_was_expected(tmp_path, size):
    """Each odd record follows enough usual ones for the walk to expect their keys."""
    name = "a" * size
    places = range(size) if size < 30 else [0, size - 1]
    twins = [name[:at] + "b" + name[at + 1 :] for at in places] + [name + "a", name[1:]]
    usual = {"x": [1], "y": [0.5], name: [300], "z": [4]}
    odd = [{"x": [1], "y": [0.5], twin: [5], "z": [4]} for twin in twins]
    odd += [usual | {name: values} for values in ([-1], [2**50], [0], None, [])]
    odd += [{"x": [1], "y": [0.5]}, dict(reversed(usual.items()))]
    records = [record for each in odd for record in (usual, usual, each)]
    path = write_payloads(tmp_path / "a", map(example, records))
    fields = {key: rb.Tensor("float32" if key == "y" else "int64", default=9) for key in usual}
    batch = rb.open(path, fields)[:]
    for key in usual:
        assert batch[key].tolist() == [(record.get(key) or [9])[0] for record in records]

    path = write_payloads(tmp_path / "b", map(example, [usual, usual, usual | {name: [1, 2]}]))
    with pytest.raises(rb.SchemaError, match="record 2"):
        rb.open(path, fields)[:]
