import shutil

import fsspec
import pytest
from support import example, frame
from tars import tar_of

import ragbag as rb

SHARDS = {
    "tar": lambda numbers: tar_of([(f"{n}.cls", b"%d" % n) for n in numbers]),
    "tfrecord": lambda numbers: b"".join(
        frame(example({"a": bytes(999), "cls": [n]})) for n in numbers
    ),
}


@pytest.fixture
def remote(tmp_path):
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    yield system, url
    system.rm(url, recursive=True)


def downloads(cache):
    return len(list(cache.rglob("*.download")))


@pytest.mark.parametrize("suffix", SHARDS)
def test_an_index_saves_fetching_shards(ragbag, remote, cache, tmp_path, suffix):
    (system, url), index = remote, tmp_path / "train.index"
    for shard in range(3):
        system.pipe(f"{url}/{shard}.{suffix}", SHARDS[suffix](range(4 * shard, 4 * shard + 4)))
    assert ragbag("index", url, "--index", index).out == "Indexed 12 records in 3 files.\n"
    assert downloads(cache) == 3

    shutil.rmtree(cache)
    system.pipe(f"{url}/3.{suffix}", SHARDS[suffix]([12]))
    assert ragbag("index", url, "--index", index).out == "Indexed 13 records in 4 files.\n"
    assert downloads(cache) == 1

    shutil.rmtree(cache)
    ds = rb.open(url, index=index)
    assert (len(ds), "cls" in ds.schema, downloads(cache)) == (13, True, 0)
    assert (ds[5]["cls"], downloads(cache)) == (5, 1)


def test_the_index_needs_a_place(ragbag, foreign):
    result = ragbag("index", foreign)
    assert result.code == 1 and "--index" in result.err


def test_a_folder_with_a_manifest_needs_no_index(ragbag, tmp_path):
    rb.write(f"{tmp_path}/data/", {"n": [1, 2]})
    assert "No index" in ragbag("index", tmp_path / "data", "--index", tmp_path / "index").out
    assert not (tmp_path / "index").exists()
