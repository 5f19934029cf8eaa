"""Datasets as folders of shards."""

import contextlib
import copy
import gc
import itertools
import json
import os
import shutil

import numpy as np
import pyarrow.dataset
import pytest

import ragbag as rb
from ragbag.reader import checking
from ragbag.storage import manifest
from storage.records import (
    checked_ids,
    ids_in,
    names_in,
    output_of,
    record,
    records,
    run_python,
    shards_in,
    start_python,
    wide,
)

KINDS = [{}, {"format": "tfrecord"}, {"format": "tfrecord", "compression": "gzip"}]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=["arrow", "tfrecord", "gzip"])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "train"


def write(folder, rows, **options):
    return rb.write(f"{folder}/", rows, **({"shard_size": 1000} | options))


@each_kind
def test_shards_roll_by_size_and_keep_order(folder, kind):
    assert write(folder, records(200), metadata={"by": "me"}, **kind) == 200
    assert 5 < len(shards_in(folder)) < 12
    assert len(names_in(folder)) == len(shards_in(folder)) + 1
    assert ids_in(folder) == ids_in(f"{folder}/part-*") == list(range(200))
    assert rb.open(folder).metadata == {"by": "me"}


def test_shards_are_near_their_size_however_records_arrive(folder):
    with rb.Writer(folder, shard_size="1 MiB") as writer:
        for first in range(0, 20_000, 5000):
            writer.extend(wide(5000, first=first))
    sizes = [shard.stat().st_size / 2**20 for shard in shards_in(folder)]
    assert all(1 <= size < 1.05 for size in sizes[:-1])
    assert ids_in(folder) == list(range(20_000))


def test_an_existing_folder_needs_no_slash(tmp_path):
    rb.write(tmp_path, records(3))
    assert ids_in(tmp_path) == [0, 1, 2]


def test_other_tools_read_the_folder(folder):
    write(folder, wide(50))
    assert pyarrow.dataset.dataset(folder, format="arrow").to_table()["id"].to_pylist() == [
        *range(50)
    ]
    polars = pytest.importorskip("polars")
    assert polars.read_ipc(f"{folder}/*.arrow")["id"].to_list() == list(range(50))


@each_kind
def test_append_leaves_old_shards_untouched(folder, kind):
    write(folder, records(50), **kind)
    before = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}
    write(folder, records(50, 80), append=True)
    assert all((path.stat().st_mtime_ns, path.read_bytes()) == was for path, was in before.items())
    assert ids_in(folder) == list(range(80))


def test_jobs_count_in_the_order_of_their_commits(folder):
    with rb.Writer(folder, append=True) as slow:
        slow.extend(wide(5, first=5))
        write(folder, wide(5), append=True)
        assert ids_in(folder) == list(range(5))
    assert ids_in(folder) == list(range(10))


def test_independent_processes_write_one_dataset(folder):
    code = "n = int(sys.argv[2]); rb.write(sys.argv[1], records(n, n + 100), append=True)"
    for job in [start_python(code, folder, first) for first in (0, 100)]:
        output_of(job)
    assert sorted(ids_in(folder)) == list(range(200))


def test_append_to_other_writers_files(folder):
    rb.write(folder / "old.tfrecord", records(10))
    write(folder, records(10, 20), append=True)
    assert ids_in(folder) == list(range(20))
    with pytest.raises(rb.Error, match=r"not ragbag's shards, such as 'old\.tfrecord'"):
        write(folder, records(1), overwrite=True)


@pytest.mark.parametrize(
    "change", [{"x": np.zeros(2, np.float32)}, {"more": 1}, {"x": np.zeros((2, 2), np.int32)}]
)
def test_append_refuses_fields_that_do_not_merge(folder, change):
    write(folder, records(10))
    before = names_in(folder)
    with pytest.raises(rb.SchemaError, match="in the folder's records"):
        write(folder, [record(1) | change], append=True)
    assert names_in(folder) == before


def test_append_refuses_labels_that_stand_for_other_classes(folder):
    def append(*names):
        write(folder, [{"label": 0}], append=True, metadata={"class_names": {"label": names}})

    append("cat", "dog")
    append("cat")
    with pytest.raises(rb.SchemaError, match=r"0 stands for 'dog'.*'cat'"):
        append("dog", "fox")
    ds = rb.open(folder)
    assert (len(ds), ds.metadata["class_names"]) == (2, {"label": ["cat", "dog"]})


def test_a_clash_with_a_job_that_committed_meanwhile_is_refused(folder):
    writer = rb.Writer(folder, append=True)
    writer.append({"id": 0.5})
    write(folder, [{"id": 1}], append=True)
    with pytest.raises(rb.SchemaError, match="float64"):
        writer.close()
    assert rb.open(folder)[:]["id"].tolist() == [1]


def test_append_refuses_another_format(folder):
    write(folder, records(3))
    with pytest.raises(rb.Error, match="holds arrow files"):
        write(folder, records(3), append=True, format="tfrecord")


@each_kind
def test_shards_with_narrower_fields_are_widened(folder, kind):
    write(folder, [{"x": np.ones((2, 3), np.int8), "tags": []}], **kind)
    write(folder, [{"x": np.ones((2, 4), np.int8), "tags": ["a"]}], append=True)
    ds = rb.open(folder)
    assert ds.schema == {"x": rb.Tensor("int8", (2, None)), "tags": rb.List(rb.Text())}
    assert [(each["x"].shape, each["tags"]) for each in ds] == [((2, 3), []), ((2, 4), ["a"])]


def test_existing_data_is_refused_and_overwrite_deletes_only_ours(folder):
    write(folder, records(100))
    (folder / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match="append=True"):
        write(folder, records(1))
    reader = rb.open(folder)
    with rb.Writer(folder, overwrite=True, shard_size="2MB") as writer:
        writer.extend(wide(20_000))
        assert ids_in(folder) == list(range(100))
    assert ids_in(folder) == list(range(20_000))
    assert checked_ids(reader[:]) == list(range(100))
    assert len(names_in(folder)) == len(shards_in(folder)) + 2
    assert (folder / "README.md").read_text() == "mine"


def test_a_folder_can_be_rewritten_from_itself(folder):
    write(folder, records(60))
    write(folder, rb.open(folder).select(slice(None, None, -1)), overwrite=True)
    assert ids_in(folder) == list(range(60))[::-1]


def test_an_exception_or_an_unclosed_writer_leaves_nothing(folder):
    with pytest.raises(KeyError), rb.Writer(folder, shard_size="1MB") as writer:
        writer.extend(wide(8000))
        raise KeyError
    assert not folder.exists()
    writer = rb.Writer(folder, shard_size="1MB")
    writer.extend(wide(8000))
    with pytest.raises(rb.CorruptFileError, match="has not finished"):
        rb.open(folder)
    with pytest.warns(RuntimeWarning, match="never closed"):
        del writer
        gc.collect()
    assert not folder.exists()


def test_a_dead_jobs_debris_is_ignored_and_then_swept(folder):
    write(folder, wide(5), shard_size="1MB")
    code = "w = rb.Writer(sys.argv[1], append=True, shard_size='1MB'); w.extend(wide(8000))"
    run_python(f"{code}; os._exit(0)", folder)
    assert len(names_in(folder)) > 4
    assert ids_in(folder) == list(range(5))
    write(folder, wide(5, first=5), append=True, shard_size="1MB")
    assert len(names_in(folder)) == 4


@each_kind
def test_a_missing_or_changed_shard_is_an_error(folder, tmp_path, kind):
    write(folder, wide(4), shard_size=2000, **kind)
    first, second = shards_in(folder)
    shutil.copy(second, tmp_path / "kept")
    shutil.copy(first, second)
    with pytest.raises(rb.CorruptFileError, match=second.name):
        ids_in(folder)
    second.unlink()
    with pytest.raises(rb.CorruptFileError, match="is missing"):
        rb.open(folder)
    shutil.copy(tmp_path / "kept", second)
    assert ids_in(folder) == [0, 1, 2, 3]


def test_a_manifest_is_checked_but_may_be_reformatted(folder):
    write(folder, records(10))
    (path,) = folder.glob("_manifest*")
    body = json.loads(path.read_text())
    path.write_text(json.dumps(body, indent=2), "utf-8-sig", newline="\r\n")
    assert ids_in(folder) == list(range(10))
    path.write_text(json.dumps(body | {"shards": []}))
    with pytest.raises(rb.CorruptFileError, match="checksum"):
        rb.open(folder)


def test_shards_copied_without_manifests_open_and_grow(folder, tmp_path):
    write(folder, records(50))
    write(folder, records(50, 90), append=True)
    moved = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("_*"))
    assert ids_in(moved) == list(range(90))
    assert rb.open(moved).source.facts.fingerprint() == rb.open(folder).source.facts.fingerprint()
    write(moved, records(90, 99), append=True)
    assert ids_in(moved) == list(range(99))
    write(moved, records(2), overwrite=True)
    assert len(names_in(moved)) == 2


def test_an_empty_dataset_keeps_its_fields_and_can_grow(folder):
    write(folder, [], fields={"id": rb.Tensor("int64")})
    assert (len(rb.open(folder)), list(rb.open(folder).schema)) == (0, ["id"])
    write(folder, [], append=True)
    write(folder, records(3), append=True)
    assert ids_in(folder) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_size": "big"}, "must be a size"),
        ({"shard_size": 0}, "must be a size"),
        ({"append": True, "overwrite": True}, "not both"),
        ({"compression": "rar"}, "zstd"),
        ({"metadata": {"a": object()}}, "JSON"),
        ({"workers": -1}, "workers"),
    ],
)
def test_wrong_options_are_refused(folder, options, message):
    with pytest.raises(rb.Error, match=message):
        write(folder, records(1), **options)
    assert not folder.exists()


def test_append_to_a_file_points_to_folders(tmp_path):
    with pytest.raises(rb.Error, match="End the path with a slash"):
        rb.write(tmp_path / "a.arrow", records(1), append=True)


@pytest.mark.parametrize("format", ["arrow", "tfrecord"])
def test_2000_shards_under_a_low_descriptor_limit(folder, format):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.fsync = lambda descriptor: None  # only for speed
        rb.write(sys.argv[1], wide(4000, 64), shard_size=144, format=sys.argv[2])
        loader = rb.Loader(rb.open(sys.argv[1]), 64, shuffle=True)
        assert sorted(epoch(loader)) == list(range(4000))
    """
    run_python(code, folder, format)
    assert len(shards_in(folder)) == 2000


class Indexed:
    def __init__(self, count, make=record):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


@pytest.mark.parametrize("name", ["train/", "train.arrow", "train.tfrecord"])
@pytest.mark.parametrize("count", [0, 2, 301])
def test_workers_keep_the_order(tmp_path, name, count):
    path, second = f"{tmp_path}/{name}", f"{tmp_path}/copy-{name}"
    assert rb.write(path, Indexed(count), workers=3) == count
    assert rb.write(second, rb.open(path), workers=2) == count
    assert (ids_in(second) if count else list(rb.open(second))) == list(range(count))


def test_workers_are_processes_that_share_no_file_position_or_random_state(folder, tmp_path):
    (tmp_path / "raw").write_bytes(np.arange(40).tobytes())
    with (tmp_path / "raw").open("rb", buffering=0) as file:

        def make(index):
            file.seek(8 * index)
            number = int.from_bytes(file.read(8), "little")
            return {"id": number, "pid": os.getpid(), "noise": np.random.rand()}

        write(folder, Indexed(40, make), workers=2)
        assert file.tell() == 0
    batch = rb.open(folder)[:]
    assert batch["id"].tolist() == list(range(40))
    assert len(set(batch["pid"]) - {os.getpid()}) == 2
    assert len(set(batch["noise"])) == 40


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: os._exit(3), rb.Error, "exit code 3"),
        (lambda: record(0) | {"x": "text"}, rb.SchemaError, "record 70, field 'x'"),
    ],
)
def test_a_failed_worker_publishes_nothing(folder, fault, error, message):
    with pytest.raises(error, match=message):
        write(folder, Indexed(100, lambda n: fault() if n == 70 else record(n)), workers=2)
    assert not folder.exists()


def test_workers_whose_types_differ_are_refused(folder):
    with pytest.raises(rb.SchemaError, match="record 2, field 'x': earlier records"):
        write(folder, Indexed(4, lambda n: {"x": n if n < 2 else 0.5}), workers=2)
    with pytest.raises(rb.Error, match="__getitem__"):
        write(folder, iter(records(3)), workers=2)


def test_skipping_salvages_the_sound_records_of_arrow_shards(folder):
    write(folder, wide(3000), shard_size=1032_000)
    _, flipped, cut = shards_in(folder)
    os.truncate(cut, 5000)
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    with pytest.warns(UserWarning, match="skipped 2 damaged"):
        ds = rb.open(folder, on_corrupt="skip")
    lost = set(range(2000)) - set(checked_ids(ds[:]))
    assert 0 < len(lost) < 40 and len(ds) == 2000 - len(lost)
    assert cut.name in ds.skipped[0] and f"record {min(lost) - 1000}," in ds.skipped[1]


@each_kind
def test_a_forged_manifest_gives_an_error_or_the_right_records(folder, kind):
    write(folder, records(3), **kind)
    (path,) = folder.glob("_manifest*")
    sound = json.loads(path.read_text())
    del sound["ragbag"], sound["crc32"]
    for pick in (lambda body: body, lambda body: body["shards"][0], lambda body: body["facts"][0]):
        for key, value in itertools.product(pick(sound), (None, -1, 2**70, "x", [], [[0]], {})):
            forged = copy.deepcopy(sound)
            pick(forged)[key] = value
            path.write_bytes(manifest.encode(forged))
            with contextlib.suppress(rb.Error):
                ds = rb.open(folder)
                assert [record["id"] for record in ds] == [0, 1, 2], (key, value)
                assert isinstance(ds.metadata, dict) and checking.describe(ds.source)
