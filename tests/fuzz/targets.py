"""Each target takes a folder, and returns a function that runs one case from a `random.Random`."""

import base64
import contextlib
import gzip
import json
import lzma
import os
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from support import assert_records, assert_same, entry, example, feature, frame, sized, varint

import ragbag as rb
from fuzz import arrays, images, media, oracles, text
from fuzz.mutation import TELLING_NUMBERS, Arena, guarded, mutate, mutate_json, overwrite
from fuzz.oracles import NoAnswerError
from fuzz.reading import opened, readable
from ragbag.batch.record import records_of
from ragbag.formats.arrow import seal
from ragbag.formats.arrow.contents import DATA, NODE_WORDS, SIZE
from ragbag.formats.arrow.kernels.checksums import BLOCK_BYTES
from ragbag.formats.tfrecord.scanner import Scanner
from ragbag.kernels.crc import checksum
from ragbag.kernels.memory import address_of
from ragbag.storage import files
from ragbag.storage.integrity import TRAILER_BYTES, trailer_of

RECORDS = [
    {
        "id": np.int64(n),
        "flag": np.bool_(n % 2),
        "pair": np.full(2, n, "float16"),
        "tokens": np.arange(5 * n) * 1000,
        "grid": np.ones((n, n + 1), "int8"),
        "text": "é" * 9 * n,
        "words": ["w" * n] * n,
        "steps": [np.ones((k, n), "int16") for k in range(n)],
    }
    for n in (2, 0, 3)
]
FIELDS = {"steps": rb.List(rb.Tensor("int16", (None, None)))}


def written(folder, name, **options):
    rb.write(folder / name, RECORDS, FIELDS, overwrite=True, **options)
    return (folder / name).read_bytes()


def _messages(folder, seeds, fields, expect):
    """Scan each mutated payload, then read it with the fields of the sound ones."""
    (folder / "seeds").write_bytes(b"".join(map(frame, seeds)))
    dataset = rb.open(folder / "seeds", fields)
    descriptor, offsets = dataset.source.shards.get(0).descriptor, np.zeros(2, np.int64)
    descriptor["offsets"] = address_of(offsets)
    arena = Arena(2**14)

    def case(random):
        payload = mutate(random, random.choice(seeds))
        data = arena.copy(random, frame(payload, checksum))
        Scanner("case", lambda found: None, skip=False).advance(data, is_whole=True)
        descriptor["data"] = address_of(data)
        descriptor["size"] = offsets[1] = len(data)
        try:
            found = dataset[0]
        except rb.Error:
            return
        assert_same(dict(records_of(dataset[[0, 0]], 2)[1]), dict(found))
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


def _resealed(sound, data, manifest=None):
    """The file with fresh block sums, and perhaps another manifest, placed before its footer."""
    array = np.frombuffer(sound, np.uint8)
    contents = seal.sealed_contents(array, "seed")
    sums = seal.sums_of(np.frombuffer(data, np.uint8), contents.nodes)
    data = data[: contents.sums] + sums + data[contents.sums + len(sums) :]
    if manifest is None:
        return data
    footer, text = seal.footer_start(array), manifest + b"@%016x" % contents.sums
    old = data.rindex(seal.SEAL_WORD)
    new = seal.format_seal(footer, len(text), checksum(text))
    return data[:footer] + text + data[footer:old] + new + data[old + len(new) :]


def arrow_blocks(folder):
    """Checksums are left as they are, so what is read must be what was written.

    Reading beside the damage first marks those blocks as checked. Some values lie across two.
    """
    count = BLOCK_BYTES
    values = np.random.default_rng(0).integers(2**15, size=(count, 3))
    columns = {
        "wide": values[:, 0],
        "narrow": values[:, 1].astype("i2"),
        "odd": values.astype("u1"),
    }
    rb.write(folder / "seed.arrow", columns, overwrite=True)
    seed = (folder / "seed.arrow").read_bytes()

    def case(random):
        column = random.choice(list(columns.values()))
        width, start = column.nbytes // count, seed.index(column.tobytes())
        edge = random.randrange(BLOCK_BYTES, column.nbytes, BLOCK_BYTES)
        place = random.choice([edge + random.randint(-8, 8), random.randrange(column.nbytes)])
        data = overwrite(random, seed, start + place, start + place + 1)
        numbers = {place // width, *(edge // width + step for step in (-1, 0, 1)), 0, count - 1}
        with opened(folder, data) as dataset:
            records = readable(random, dataset, numbers)
        assert (place // width in records) == (data == seed) or dataset is None
        for number, record in records.items():
            assert_same(record, {name: column[number] for name, column in columns.items()})

    return case


def arrow_buffers(folder):
    """Offsets, shapes, values and compressed frames, under sound checksums."""
    seeds = [written(folder, "seed.arrow", compression=codec) for codec in (None, "zstd", "lz4")]
    nodes = [seal.sealed_contents(np.frombuffer(seed, np.uint8), "").nodes for seed in seeds]
    buffers = [
        [pair for pair in each.reshape(-1, NODE_WORDS)[:, [DATA, SIZE]].tolist() if pair[1]]
        for each in nodes
    ]

    def case(random):
        number = random.choice([0, 0, 1, 2])
        start, size = random.choice(buffers[number])
        data = _resealed(seeds[number], overwrite(random, seeds[number], start, start + size))
        with opened(folder, data) as dataset:
            oracles.check_arrow(readable(random, dataset), data)

    return case


def arrow_manifests(folder):
    """The buffers and their sums are sound, so a field that keeps its type must keep its values."""
    seed = written(folder, "seed.arrow", compression={"text": "zstd"})
    start = seed.index(b'{"version"')
    manifest = json.loads(seed[start : seed.index(b"@", start)])

    def describe(manifest, name):
        return manifest["fields"][name], manifest["compression"].get(name)

    def case(random):
        if random.random() < 0.5:
            changed = mutate_json(random, manifest)
        else:
            nodes = overwrite(random, base64.b64decode(manifest["nodes"]))
            changed = manifest | {"nodes": base64.b64encode(nodes).decode()}
        with opened(folder, _resealed(seed, seed, json.dumps(changed).encode())) as dataset:
            records = readable(random, dataset)
        for number, record in records.items():
            for name, value in record.items():
                if describe(changed, name) == describe(manifest, name):
                    assert_same(value, RECORDS[number][name])

    return case


def foreign_arrow(folder):
    columns = {
        "flags": [[True, None], [], None],
        "view": pa.array(["a", "long enough to lie in a buffer", None], pa.string_view()),
        "nested": [[[1], [2, 3]], [], [[]]],
        "point": [{"x": n / 2, "names": ["é" * n] * n} for n in (1, 0, 2)],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "id": [7, 8, 9],
    }
    table, seeds = pa.table(columns), []
    for new in (pa.ipc.new_file, pa.ipc.new_stream):
        sink = pa.BufferOutputStream()
        with new(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
        seeds.append(sink.getvalue().to_pybytes())
    filled = {"flags": rb.Tensor("bool", (None,), default=False), "view": rb.Text(default="")}

    no_nulls = ["nested", "point/x", "point/names", "pair", "id"]
    choices = [None, filled, no_nulls, {"nested": rb.Tensor("int64", (None, None))}]

    def case(random):
        data = overwrite(random, random.choice(seeds))
        with opened(folder, data, fields=random.choice(choices)) as dataset:
            oracles.check_arrow(readable(random, dataset), data)

    return case


def beton(folder):
    """Only the parts that are parsed: most of a file is padding."""
    seed = lzma.decompress(
        (Path(__file__).parents[1] / "formats/data/beton/mixed.beton.xz").read_bytes()
    )
    _, field_count, _, _, table = struct.unpack_from("<HHIQQ", seed)
    rows = 24 + 1041 * field_count
    descriptors = [
        (start + skip, start + skip + 40) for start in range(24, rows, 1041) for skip in (0, 273)
    ]
    regions = [(0, 24), (rows, rows + 400), (rows, rows + 400), (table, len(seed)), *descriptors]
    regions.append((table, table + 120))  # the first record's blobs, which vouch for array shapes
    memory, path = guarded(seed), folder / "case.beton"
    path.write_bytes(seed)

    def case(random):
        start, stop = random.choice(regions)
        memory[start:stop] = np.frombuffer(overwrite(random, seed[start:stop]), np.uint8)
        os.utime(path, (0, random.randrange(2**31)))  # or another case's index would be used
        try:
            with (
                mock.patch.object(files, "map_descriptor", lambda descriptor: memory),
                contextlib.suppress(rb.Error),
            ):
                for number, record in readable(random, rb.open(path)).items():
                    with contextlib.suppress(NoAnswerError):
                        assert_same([*record.values()], oracles.beton_values(memory.data, number))
        finally:
            memory[start:stop] = np.frombuffer(seed[start:stop], np.uint8)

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


def loader_states(folder):
    """A state that loads must give the rest of an epoch, with no record twice."""
    rb.write(folder / "ids.arrow", {"id": np.arange(12)}, overwrite=True)
    dataset = rb.open(folder / "ids.arrow")
    loader = rb.Loader(dataset, 5, shuffle=True)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), [batch["id"].tolist() for batch in batches]

    def case(random):
        changed, loader = mutate_json(random, state), rb.Loader(dataset, 5, shuffle=True)
        with contextlib.suppress(rb.Error):
            loader.load_state_dict(changed)
            found = [batch["id"].tolist() for batch in loader]
            ids = [number for batch in found for number in batch]
            assert len(set(ids)) == len(ids)
            assert found == rest or changed != state

    return case


# Each target's share of a full run: the quick ones get more.
TARGETS = {
    examples: 350,
    sequence_examples: 250,
    tensor_protos: 200,
    framing: 20,
    record_lengths: 20,
    tagged_records: 30,
    arrow_blocks: 10,
    arrow_buffers: 30,
    arrow_manifests: 30,
    foreign_arrow: 30,
    beton: 30,
    cached_indexes: 10,
    loader_states: 20,
    images.jpeg_cuts: 100,
    images.png_rows: 30,
    images.resizes: 30,
    images.rare_files: 30,
    media.tars: 30,
    media.sounds: 10,
    media.folder_tables: 2,
    text.json_files: 20,
    text.csv_files: 20,
    arrays.parquet_files: 10,
    arrays.npy_files: 10,
    arrays.megatron_indexes: 10,
    arrays.bare_tokens: 10,
    arrays.fasta_files: 10,
}
