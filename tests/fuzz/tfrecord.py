"""Targets for TFRecord: its framing, its messages, its schema tags and its cached index."""

import contextlib
import gzip
import json
import os
import struct
from unittest import mock

import numpy as np
from support import assert_records, assert_same, entry, example, feature, frame, sized, varint

import ragbag as rb
from fuzz import oracles
from fuzz.mutation import TELLING_NUMBERS, Arena, mutate, mutate_json, overwrite
from fuzz.oracles import NoAnswerError
from fuzz.reading import opened, readable
from fuzz.samples import RECORDS, written
from ragbag.batch.record import records_of
from ragbag.formats.tfrecord.scanner import Scanner
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import address_of
from ragbag.storage.integrity import TRAILER_BYTES, trailer_of


def _messages(folder, seeds, fields, expect):
    """Scan each mutated payload, then read it with the fields of the sound ones.

    It is read both alone and after a sound record, whose keys the walk then expects again.
    """
    (folder / "seeds").write_bytes(b"".join(map(frame, seeds)))
    sound = frame(seeds[0])
    dataset = rb.open(folder / "seeds", fields)
    descriptor, offsets = dataset.source.shards.get(0).descriptor, np.zeros(3, np.int64)
    descriptor["offsets"] = address_of(offsets)
    arena = Arena(2**14)

    def case(random):
        payload = mutate(random, random.choice(seeds))
        data = arena.copy(random, sound + frame(payload, checksum))
        Scanner("case", lambda found: None, skip=False).advance(data, is_whole=True)
        descriptor["data"] = address_of(data)
        descriptor["size"], offsets[1:] = len(data), (len(sound), len(data))
        try:
            found = dataset[1]
        except rb.Error:
            return
        assert_same(dict(records_of(dataset[[0, 0, 1, 1]], 4)[2]), dict(found))
        with contextlib.suppress(NoAnswerError):
            assert_same(dict(found), expect(payload))

    return case


def _parse(message_type, payload):
    from google.protobuf.message import DecodeError

    try:
        return message_type.FromString(payload)
    except DecodeError:
        raise NoAnswerError from None


def _values(message, kind):
    if kind == "b":
        return list(message.bytes_list.value)
    if kind == "i":
        return np.array(message.int64_list.value, "int64")
    values = np.array(message.float_list.value, "float32")
    if np.isnan(values).any():  # their bits do not survive Python's floats
        raise NoAnswerError
    return values


LISTS = {
    "b": rb.List(rb.Bytes()),
    "f": rb.Tensor("float32", (None,)),
    "i": rb.Tensor("int64", (None,)),
}
VALUES = {"b": [b"one", b"", b"three" * 30], "f": [0.5, 2.0], "i": [1, 300, -1, *range(100, 160)]}
UNPACKED = sized(3, b"\x08\x01" + sized(1, varint(500)) + b"\x08\x02")


def examples(folder):
    from tensorflow.core.example.example_pb2 import SequenceExample

    def expect(payload):
        features = _parse(SequenceExample, payload).context.feature
        return {kind: _values(features[kind], kind) for kind in LISTS}

    odd = sized(1, entry("i", UNPACKED) + sized(1, sized(2, feature([1.0])) + sized(1, b"f")))
    seeds = [example(VALUES), example({"i": [5], "b": b"x", "f": None, "other": [1]}), odd]
    return _messages(folder, seeds, LISTS, expect)


def scalar_examples(folder):
    """Fields of one number, and lists of a fixed length, each have a way of their own."""
    from tensorflow.core.example.example_pb2 import SequenceExample

    values = {"f": [0.5], "i": [300], "i2": [1], "i, with a longer name": [-2], "f2": [1.5]}
    values["ii"] = [1, 2**60, *range(70)]
    shapes = {name: () if len(each) == 1 else (len(each),) for name, each in values.items()}
    fields = {
        name: rb.Tensor(LISTS[name[0]].dtype, shape, default=7) for name, shape in shapes.items()
    }

    def expect(payload):
        features = _parse(SequenceExample, payload).context.feature
        found = {name: _values(features[name], name[0]) for name in values}
        return {
            name: each.reshape(shapes[name]) if each.size else np.full(shapes[name], 7, each.dtype)
            for name, each in found.items()
        }

    seeds = [example(values), example(values) + example({"i": None, "f": [2.0], "other": [1]})]
    return _messages(folder, seeds, fields, expect)


def sequence_examples(folder):
    from tensorflow.core.example.example_pb2 import SequenceExample

    def expect(payload):
        lists = _parse(SequenceExample, payload).feature_lists.feature_list
        return {kind: [_values(step, kind) for step in lists[kind].feature] for kind in LISTS}

    steps = {kind: [values[:2], None, values[:1]] for kind, values in VALUES.items()}
    seeds = [example({"n": [1]}, steps), sized(2, entry("i", sized(1, UNPACKED) * 2))]
    return _messages(folder, seeds, {kind: rb.List(field) for kind, field in LISTS.items()}, expect)


def tensor_protos(folder):
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    def expect(payload):
        return {"tensor": tf.make_ndarray(_parse(TensorProto, payload))}

    tensors = [
        tf.make_tensor_proto(np.arange(6, dtype="int16").reshape(2, 3)),
        tf.make_tensor_proto([-3, 400], "int16", (3, 2)),
        tf.make_tensor_proto(np.empty((0, 200), "int16")),
    ]
    return _messages(folder, [tensor.SerializeToString() for tensor in tensors], None, expect)


def framing(folder):
    """Checksums are left as they are, so what is read must be what was written."""
    plain = written(folder, "seed.tfrecord")
    payloads = rb.open(folder / "seed.tfrecord", raw=True)[:]["record"]

    def case(random):
        data = mutate(random, random.choice([plain, plain, gzip.compress(plain, mtime=0)]))
        on_corrupt = random.choice(["raise", "skip"])
        with opened(folder, data, raw=True, on_corrupt=on_corrupt) as dataset:
            assert all(each["record"] in payloads for each in readable(random, dataset).values())

    return case


def _with_length(random, data, start):
    """Another length for the record at `start`, its CRC, and perhaps one for the new payload."""
    data, left = bytearray(data), len(data) - start - 16
    (old,) = struct.unpack_from("<Q", data, start)
    near = random.choice([old, left, random.randrange(left + 1), 2**63 - start, 2**64 - 16])
    length = random.choice([near + random.randint(-17, 17), near, random.choice(TELLING_NUMBERS)])
    header = struct.pack("<Q", length % 2**64)
    data[start : start + 12] = header + frame(header, checksum)[-4:]
    if 0 <= length <= left and random.random() < 0.7:
        payload = bytes(data[start + 12 :][:length])
        data[start : start + 16 + length] = frame(payload, checksum)
    return bytes(data)


def record_lengths(folder):
    """Lengths that lie, under sound checksums."""
    written(folder, "seed.tfrecord")
    payloads = rb.open(folder / "seed.tfrecord", raw=True)[:]["record"]
    frames = [frame(each) for each in [*payloads, b"", frame(b"inside")]]

    def case(random):
        chosen = random.choices(frames, k=random.randint(1, 4))
        start = sum(map(len, chosen[: random.randrange(len(chosen))]))
        data = _with_length(random, b"".join(chosen), start)
        stored = gzip.compress(data, mtime=0) if random.random() < 0.2 else data
        skips = random.random() < 0.5
        with opened(folder, stored, raw=True, on_corrupt="skip" if skips else "raise") as dataset:
            found = {n: each["record"] for n, each in readable(random, dataset).items()}
            expected, is_whole = oracles.tfrecord_payloads(data)
            if is_whole:
                assert len(dataset) == len(expected)
                assert found == dict(enumerate(expected))
            elif skips:
                assert all(frame(payload, checksum) in data for payload in found.values())
                assert dataset is None or dataset.skipped
                assert all(found.get(n) == payload for n, payload in enumerate(expected))
            else:
                assert dataset is None or len(found) < len(dataset)
                assert all(found[n] == payload for n, payload in enumerate(expected) if n in found)

    return case


def tagged_records(folder):
    """Whole files of ragbag's own records, with the tag or any feature changed."""
    from tensorflow.core.example.example_pb2 import SequenceExample

    written(folder, "seed.tfrecord")
    payloads = rb.open(folder / "seed.tfrecord", raw=True)[:]["record"]
    start = payloads[0].index(b"1{")
    types, features = json.loads(payloads[0][start + 1 :]), payloads[0]
    spare_types = [
        *types.values(),
        "bytes",
        "json",
        "list<nothing>",
        "steps int8[?]",
        "int8[@id]",
        "image",
    ]

    def case(random):
        if random.random() < 0.5:
            changed = overwrite(random, features)
        else:
            name, other = random.choice(list(RECORDS[0])), random.choice(spare_types)
            tag = mutate_json(random, types) if random.random() < 0.5 else types | {name: other}
            changed = features + example({"__ragbag__": b"1" + json.dumps(tag).encode()})
        kept = payloads[1:] if random.random() < 0.5 else []
        with opened(
            folder, b"".join(frame(each, checksum) for each in [changed, *kept])
        ) as dataset:
            records = readable(random, dataset)
        for number, record in records.items():
            with contextlib.suppress(NoAnswerError):
                oracles.check_tagged(record, _parse(SequenceExample, [changed, *kept][number]))

    return case


def cached_indexes(folder):
    """Without a fresh CRC a damaged index must be rebuilt. With one, it must not be a crash."""
    written(folder, "seed.tfrecord")
    cache = folder / "index-cache"
    with mock.patch.dict(os.environ, RAGBAG_CACHE=str(cache)):
        rb.open(folder / "seed.tfrecord")
    (index,) = cache.rglob("*.index")
    sound = index.read_bytes()[:-TRAILER_BYTES]
    text_start = len(sound) - 8 - int.from_bytes(sound[-8:], "little")
    offsets, facts = sound[:text_start], json.loads(sound[text_start:-8])

    def case(random):
        way = random.randrange(4)
        text = json.dumps(mutate_json(random, facts) if way == 1 else facts).encode()
        body = (
            (overwrite(random, offsets) if way == 2 else offsets)
            + text
            + struct.pack("<q", len(text))
        )
        body = mutate(random, body) if way == 3 else body
        index.unlink()
        body = body if way else sound
        body += trailer_of(index, np.frombuffer(body, np.uint8))
        index.write_bytes(body if way else mutate(random, body))
        with mock.patch.dict(os.environ, RAGBAG_CACHE=str(cache)):
            if way:
                with contextlib.suppress(rb.Error):
                    readable(random, rb.open(folder / "seed.tfrecord"))
            else:
                assert_records(rb.open(folder / "seed.tfrecord"), RECORDS)

    return case
