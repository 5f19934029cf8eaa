"""Targets for Arrow files, both those that ragbag seals and those that pyarrow writes."""

import base64
import json

import numpy as np
import pyarrow as pa
from support import assert_same

import ragbag as rb
from fuzz import oracles
from fuzz.mutation import mutate_json, overwrite
from fuzz.reading import opened, readable
from fuzz.samples import RECORDS, written
from ragbag.formats.arrow import seal
from ragbag.formats.arrow.contents import DATA, NODE_WORDS, SIZE
from ragbag.formats.arrow.interchange.to_arrow import METADATA_KEY
from ragbag.formats.arrow.kernels.checksums import BLOCK_BYTES
from ragbag.kernels.crc import checksum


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


SCHEMA_NOTES = {
    "pandas": {"index_columns": [{"kind": "range", "name": "n", "start": 5, "stop": 7, "step": 1}]},
    "huggingface": {
        "info": {
            "features": {
                "id": {"_type": "ClassLabel", "names": ["a", "b"]},
                "point": {"x": [{"_type": "Audio", "sampling_rate": 8000}]},
            }
        }
    },
    METADATA_KEY.decode(): {"class_names": {"id": ["a", "b"]}},
}
EXTENSIONS = {
    "arrow.fixed_shape_tensor": {"shape": [2, 2], "permutation": [0, 1]},
    "datasets.features.features.Array2DExtensionType": [[2, 2], "int64"],
}


def arrow_notes(folder):
    """The JSON that other programs note on a schema and its columns."""
    squares = {
        "arrow": pa.array([[1, 2, 3, 4]] * 2, pa.list_(pa.int64(), 4)),
        "datasets": pa.array([[[1, 2], [3, 4]]] * 2),
    }

    def case(random):
        name, extension = random.choice(list(EXTENSIONS.items()))
        notes, key = SCHEMA_NOTES | {name: extension}, random.choice([*SCHEMA_NOTES, name, name])
        notes[key] = mutate_json(random, notes[key])
        texts = {key: json.dumps(note) for key, note in notes.items()}
        about = {"ARROW:extension:name": name, "ARROW:extension:metadata": texts.pop(name)}
        column = squares[name.partition(".")[0]]
        schema = pa.schema(
            [("id", pa.int64()), pa.field("square", column.type, True, about)], texts
        )
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema) as writer:
            writer.write_table(pa.table([[0, 1], column], schema=schema))
        with opened(folder, sink.getvalue().to_pybytes()) as dataset:
            records = readable(random, dataset)
            if dataset is not None:
                assert len(rb.concat([dataset, dataset])) == 4
        assert len(records) == 2 or key == name
        for number, record in records.items():
            assert record["id"] == number and np.ravel(record["square"]).tolist() == [1, 2, 3, 4]

    return case
