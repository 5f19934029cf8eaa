"""Targets for the small files that describe data: cards, TFDS's JSON, and loader states."""

import contextlib
import json
import shutil
import zlib

import numpy as np
from support import example, frame

import ragbag as rb
from fuzz.mutation import edit_text, mutate_json
from fuzz.reading import readable

CARD = """---
configs:
- config_name: en
  default: true
  data_dir: data
  data_files:
  - {split: train, path: "train-*"}
  - split: test
    path: &held [test.jsonl]
- {config_name: no, data_files: data/test.jsonl}
dataset_info:
  config_name: en
  features:
  - name: n
    dtype: {class_label: {names: {'0': a, '1': b}}}
  - {name: point, struct: [{name: x, dtype: int64}]}
---
# Text
"""
CARD_BITS = [
    *"\n :-[]{},*?&!|>#'\"/\\\0\t",
    "../",
    "**/",
    "*held",
    "!!binary ",
    "<<: ",
    "---\n",
    "9" * 30,
]


def dataset_cards(folder):
    """Whatever a card says, only files inside its folder are read."""
    root = folder / "repository"
    (root / "data").mkdir(parents=True)
    for name in ("train-0.jsonl", "test.jsonl"):
        (root / "data" / name).write_text('{"n": 1}\n')
        (folder / name).write_text('{"n": -1}\n')

    def case(random):
        card = edit_text(random, CARD, CARD_BITS)
        (root / "README.md").write_bytes(card)
        split, config = random.choice(["train", "test"]), random.choice([None, "en"])
        try:
            dataset = rb.open(root, split=split, config=config)
        except rb.Error:
            assert card != CARD.encode()
            return
        assert all(record["n"] == 1 for record in dataset)
        json.dumps(dataset.metadata)

    return case


def _tensor(dtype, shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": shape}, "encoding": encoding}}


def _sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


TFDS_FEATURES = {
    "label": {"classLabel": {"numClasses": "2"}},
    "grid": _tensor("int16", ["-1", "-1"], "zlib"),
    "words": _tensor("string", ["1", "2"]),
    "rows": _sequence(_sequence(_tensor("uint64", ["2"]))),
    "texts": _sequence({"text": {}}),
}
TFDS_RECORD = {
    "label": [1],
    "grid/value": zlib.compress(bytes(12)),
    "grid/shape": [2, 3],
    "words": [b"a", b"b"],
    "rows/ragged_flat_values": [1, 2, 3, 4],
    "rows/ragged_row_lengths_0": [2, 0],
    "texts": [b"one"],
}
TFDS_INFO = {"name": "a", "version": "1.0.0", "splits": [{"name": "train", "shardLengths": ["1"]}]}


def tfds_folders(folder):
    """The description, and the sizes in the records that it relies on."""
    root, features = folder / "tfds", {"featuresDict": {"features": TFDS_FEATURES}}

    def case(random):
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        info, described, record, way = TFDS_INFO, features, TFDS_RECORD, random.randrange(8)
        if way == 1:
            info = mutate_json(random, info)
        elif way in (2, 3):
            sizes = random.choices([-1, 0, 1, 2, 3, 6, 2**31 - 1, 2**62], k=random.randrange(4))
            record = record | {random.choice(["grid/shape", "rows/ragged_row_lengths_0"]): sizes}
        elif way:
            described = mutate_json(random, features)
        (root / "dataset_info.json").write_text(json.dumps(info))
        (root / "features.json").write_text(json.dumps(described))
        (root / "a-train.tfrecord-00000-of-00001").write_bytes(frame(example(record)))
        records = {}
        with contextlib.suppress(rb.Error):
            records = readable(random, rb.open(root))
        assert way or records[0]["grid"].shape == (2, 3)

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
