"""Every legal way to encode an Example reads as protobuf reads it."""

import random
import struct

import numpy as np
import pytest
from support import assert_same, entry, example, feature, sized, varint, write_payloads

import ragbag as rb

KINDS = {"b": 1, "f": 2, "i": 3, "": 3, "a key that is longer than two words/é": 3}
DECLARED = {
    1: rb.List(rb.Bytes()),
    2: rb.Tensor("float32", (None,)),
    3: rb.Tensor("int64", (None,)),
}


class Scrambler:
    """Encodes random features in the unusual ways that the wire format allows."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def maybe(self, data, chance=0.12):
        return data if self.random.random() < chance else b""

    def unknown(self, chance=0.12):
        number = self.random.choice([4, 9, 3000])
        group = varint(number << 3 | 3) + sized(1, b"inside") + varint(number << 3 | 4)
        fixed = [varint(number << 3 | 1) + bytes(8), varint(number << 3 | 5) + bytes(4)]
        fields = [varint(number << 3) + varint(-1), sized(number, b"\n\x01x"), group, *fixed]
        return self.maybe(self.random.choice(fields), chance)

    def sized(self, number, body):
        if (
            len(body) < 0x80 and self.random.random() < 0.05
        ):  # a size that is longer than it need be
            return varint(number << 3 | 2) + bytes([len(body) | 0x80, 0]) + body
        return sized(number, body)

    def value(self, kind):
        if kind == 3:
            return varint(self.random.getrandbits(self.random.choice([1, 7, 16, 16, 49, 56, 64])))
        return (
            struct.pack("<f", self.random.random())
            if kind == 2
            else self.random.randbytes(self.random.choice([0, 3, 200]))
        )

    def run(self, kind):
        values = [self.value(kind) for _ in range(self.random.choice([0, 1, 1, 2, 5, 70]))]
        if kind == 1:
            return b"".join(self.sized(1, value) + self.unknown() for value in values)
        if self.random.random() < 0.7:
            return self.sized(1, b"".join(values))
        return b"".join((b"\x0d" if kind == 2 else b"\x08") + value for value in values)

    def feature(self, kind):
        def one_list(kind):
            runs = [
                self.run(kind) + self.unknown() for _ in range(self.random.choice([0, 1, 1, 1, 2]))
            ]
            return self.sized(kind, self.unknown() + b"".join(runs))

        if self.random.random() < 0.1:
            return self.unknown()
        overridden = self.maybe(one_list(kind % 3 + 1))
        return (
            self.unknown()
            + overridden
            + one_list(kind)
            + self.maybe(one_list(kind))
            + self.unknown()
        )

    def steps(self, kind):
        return b"".join(
            self.sized(1, self.feature(kind)) + self.unknown()
            for _ in range(self.random.randrange(4))
        )

    def entries(self, make_value):
        encoded = b""
        for key in self.random.choices(list(KINDS), k=self.random.randrange(7)):
            values = [
                self.sized(2, make_value(KINDS[key]))
                for _ in range(self.random.choice([0, 1, 1, 1, 1, 2]))
            ]
            name = (
                self.maybe(sized(1, b"replaced")) + self.sized(1, key.encode())
                if key or self.maybe(b"y", 0.5)
                else b""
            )
            values.insert(0 if self.random.random() < 0.8 else len(values), name)
            encoded += self.sized(1, b"".join(values) + self.unknown(0.05)) + self.unknown()
        return encoded

    def message(self, with_lists):
        parts = [
            self.sized(1, self.entries(self.feature)) for _ in range(self.random.choice([1, 1, 2]))
        ]
        parts += [
            self.sized(2, self.entries(self.steps))
            for _ in range(with_lists * self.random.choice([0, 1, 2]))
        ]
        self.random.shuffle(parts)
        return self.maybe(self.unknown() + b"".join(parts) + self.unknown(), 0.97)


def values_of(message, kind):
    if kind == 1:
        return list(message.bytes_list.value)
    return np.array(
        (message.float_list if kind == 2 else message.int64_list).value, DECLARED[kind].dtype
    )


@pytest.mark.parametrize("with_lists", [False, True])
def test_as_protobuf_reads_it(tf, tmp_path, with_lists):
    payloads = [Scrambler(seed).message(with_lists) for seed in range(800)]
    dataset = rb.open(write_payloads(tmp_path / "data", payloads))
    fields = {key: DECLARED[kind] for key, kind in KINDS.items()}
    if with_lists:
        fields |= {f"{key}/steps": rb.List(field) for key, field in fields.items()}
    assert dataset.schema == fields
    for payload, record in zip(payloads, dataset, strict=True):
        parsed, empty = tf.train.SequenceExample.FromString(payload), tf.train.Feature()
        for key, kind in KINDS.items():
            assert_same(record[key], values_of(parsed.context.feature.get(key, empty), kind))
            if with_lists:
                steps = parsed.feature_lists.feature_list.get(key, tf.train.FeatureList()).feature
                assert_same(record[f"{key}/steps"], [values_of(step, kind) for step in steps])


def test_varints_of_every_length_at_every_place(tmp_path):
    edges = [0, -1, -(2**63), 2**63 - 1, *(2 ** (7 * n) + d for n in range(1, 9) for d in (-1, 0))]
    lists = [
        [1] * before + [edge] + [300] * after
        for edge in edges
        for before in (0, 1, 7, 60, 63)
        for after in (0, 2)
    ]
    theirs = write_payloads(tmp_path / "theirs", [example({"x": values}) for values in lists])
    assert [record["x"].tolist() for record in rb.open(theirs)] == lists
    rb.write(tmp_path / "ours.tfrecord", [{"x": values} for values in lists], describe=False)
    assert (tmp_path / "ours.tfrecord").read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    "payload",
    [
        sized(1, sized(1, sized(1, b"\xff") + sized(2, feature([1])))),
        sized(1, entry("x", sized(2, sized(1, b"abc")))),
        sized(1, entry("x", sized(3, sized(1, b"\x80")))),
        sized(1, entry("x", sized(3, sized(1, b"\x80" * 10 + b"\x01")))),
        example({"x": [1]})[:-1],
        example({"x": [1]}) + b"\x00",
        example({"x": [1]}) + b"\x0c",
    ],
)
def test_what_protobuf_refuses_is_refused(tf, tmp_path, payload):
    from google.protobuf.message import DecodeError

    with pytest.raises(DecodeError):
        tf.train.Example.FromString(payload)
    with pytest.raises(rb.SchemaError, match=r"record 0.*raw=True"):
        rb.open(write_payloads(tmp_path / "data", [payload]))[0]


def test_steps_of_one_shape_in_usual_and_unusual_encodings(tmp_path):
    rng = random.Random(0)
    unknown_field, records, payloads = b"\x78\x01", [], []
    for _ in range(400):
        ints = [rng.choice([0, 300, 2**55, 2**56, -1]) >> rng.choice([0, 64]) for _ in range(4)]
        record = {
            "i": [[value] for value in ints[: rng.randrange(5)]],
            "f": [[rng.randrange(99) / 4, 1.0] for _ in range(rng.randrange(5))],
            "b": [rng.randbytes(3) for _ in range(rng.randrange(5))],
        }
        lists = b""
        for key, steps in record.items():
            odd = [unknown_field * (rng.random() < 0.1) for _ in range(2 * len(steps))]
            encoded = [sized(1, feature(step) + odd.pop()) + odd.pop() for step in steps]
            lists += entry(key, b"".join(encoded))
        records.append(record)
        payloads.append(sized(2, lists))
    fields = {
        "i": rb.Tensor("int64", (None,), steps=True),
        "f": rb.Tensor("float32", (None, 2), steps=True),
        "b": rb.Tensor("uint8", (None, 3), steps=True),
    }
    batch = rb.open(write_payloads(tmp_path / "steps", payloads), fields)[:]
    for row, record in enumerate(records):
        assert batch["i"][row][:, None].tolist() == record["i"]
        assert batch["f"][row].tolist() == record["f"]
        assert list(map(bytes, batch["b"][row])) == record["b"]
