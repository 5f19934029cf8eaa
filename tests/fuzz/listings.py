"""Targets for the files that list a folder's shards: ragbag's own, and those of other programs."""

import contextlib
import json
import shutil

import fsspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet
from tars import tar_of

import ragbag as rb
from fuzz.mutation import edit_text, mutate_json
from fuzz.reading import readable
from ragbag.storage import manifest

IDS = [0, 1, 2, 3]
JSON_BITS = [*'{}[]:,"\\', "null", "9" * 30]


def _ids_read(random, path, **options):
    """Those of the first records that can be read, which must be records that were written."""
    with contextlib.suppress(rb.Error):
        ids = [int(each["id"]) for each in readable(random, rb.open(path, **options)).values()]
        assert set(ids) <= set(IDS)
        return sorted(ids)
    return []


def _changed_listing(random, seed):
    """A manifest or an index with damaged text or, under a fresh checksum, one other value."""
    body = json.loads(seed)
    version, _ = body.pop("ragbag"), body.pop("crc32")
    if random.random() < 0.2:
        return edit_text(random, seed.decode(), JSON_BITS)
    changed = mutate_json(random, body)
    return manifest.encode(changed if isinstance(changed, dict) else body, version)


def folder_manifests(folder):
    """A folder is read, and then appended to."""
    seeds, root = [folder / name for name in ("arrow", "parquet", "tfrecord")], folder / "case"
    for seed in seeds:
        rb.write(seed, {"id": IDS, "text": list("abcd")}, format=seed.name, shard_size=30)

    def case(random):
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(random.choice(seeds), root)
        (path,) = root.glob("_manifest-*")
        path.write_bytes(changed := _changed_listing(random, sound := path.read_bytes()))
        assert _ids_read(random, root) == IDS or changed != sound
        if random.random() < 0.1:
            with contextlib.suppress(rb.Error):
                rb.write(root, {"id": [0], "text": ["e"]}, append=True)

    return case


def shared_indexes(folder):
    for suffix in ("arrow", "parquet", "tfrecord"):
        rb.write(folder / f"a.{suffix}", {"id": IDS})
    np.save(folder / "a.npy", np.array(IDS, [("id", "i8")]))
    (folder / "a.csv").write_text("id\n" + "".join(f"{number}\n" for number in IDS))
    seeds, index = {}, folder / "index"
    for path in sorted(folder.glob("a.*")):
        rb.open(path, index=index)
        seeds[path] = index.read_bytes()
        index.unlink()

    def case(random):
        path, sound = random.choice(list(seeds.items()))
        index.unlink(missing_ok=True)
        index.write_bytes(changed := _changed_listing(random, sound))
        assert _ids_read(random, path, index=index) == IDS or changed != sound

    return case


DESCRIPTIONS = [
    {"dataset_info.json": {}, "state.json": {"_data_files": [{"filename": "a-train.arrow"}]}},
    {"dataset_info.json": {"dataset_name": "a", "splits": {"train": {}, "test": {}}}},
    {"meta/info.json": {"codebase_version": "v2.1", "splits": {"train": "0:1", "test": "1:2"}}},
]
"""Of Hugging Face's `save_to_disk`, of its cache, and of LeRobot."""


def described_folders(folder):
    """Whatever a description says, only files inside its folder are read."""
    table, root = pa.table({"id": IDS}), folder / "dataset"
    rb.write(folder / "a-train.arrow", {"id": [-1]})
    rb.write(folder / "seed.arrow", table)

    def case(random):
        shutil.rmtree(root, ignore_errors=True)
        for name in ("data", "meta"):
            (root / name).mkdir(parents=True)
        files = random.choice(DESCRIPTIONS)
        if "meta/info.json" in files:
            parquet.write_table(table, root / "data/episode_000000.parquet")
        else:
            shutil.copy(folder / "seed.arrow", root / "a-train.arrow")
        name = random.choice(list(files))
        changed = files | {
            name: random.choice([files[name], *[mutate_json(random, files[name])] * 9])
        }
        for name, content in changed.items():
            (root / name).write_text(json.dumps(content))
        split = None if "state.json" in files else "train"
        assert _ids_read(random, root, split=split) == IDS or changed != files

    return case


COUNTS = {
    "sizes.json": {"0.tar": 2, "1.tar": 2},
    "shardindex.json": {"shardlist": [{"url": "1.tar", "nsamples": 2}]},
    "_info.json": {"splits": {"train": {"filenames": ["1.tar"], "shard_lengths": [2]}}},
    "1_stats.json": {"successes": 2},
}


def shard_counts(folder):
    """Counts beside tar shards are used only for remote ones, so these lie in fsspec's memory."""
    store, root = fsspec.filesystem("memory"), f"memory://{folder.name}"
    for shard in range(2):
        members = [(f"{n}.id", b"%d" % n) for n in IDS[2 * shard :][:2]]
        store.pipe(f"{root}/{shard}.tar", tar_of(members))

    def case(random):
        name, sound = random.choice(list(COUNTS.items()))
        changed = random.choice([sound, *[mutate_json(random, sound)] * 9])
        store.pipe(f"{root}/{name}", json.dumps(changed).encode())
        try:
            assert _ids_read(random, f"{root}/{{0..1}}.tar") == IDS or changed != sound
        finally:
            store.rm(f"{root}/{name}")

    return case
