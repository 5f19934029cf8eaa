"""Folders that were merged, mirrored or raced for, and what an append may be added to.

golden/v1 was written by 0.1.0, and golden/v2 by the next version. Never rewrite them. In each,
`replacing` is `replaced` (0, 1) after an overwrite (2) and an append (3). `first` (4) and `second`
(5) were new folders written with overwrite=True. `appended` is a file (6) and an append (7).
"""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ragbag as rb
from ragbag.storage import commit_lock
from ragbag.storage.job import Job
from ragbag.storage.manifest import Manifest
from storage.records import names_in, shards_in

GOLDEN = Path(__file__).parent / "golden"
each_version = pytest.mark.parametrize("version", ["v1", "v2"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ids(path, **options):
    return rb.open(path, **options)[:]["id"].tolist()


def write(folder, numbers, **options):
    return rb.write(f"{folder}/", {"id": np.array(numbers, "int64")}, **options)


def merged(target, *names):
    for name in names:
        shutil.copytree(GOLDEN / name, target, dirs_exist_ok=True)
    return target


@each_version
def test_golden_folders_open_whole(version):
    expected = {"replaced": [0, 1], "replacing": [2, 3], "first": [4], "appended": [6, 7]}
    assert {name: ids(GOLDEN / version / name) for name in expected} == expected
    assert ids(GOLDEN / version / "appended", split="test") == [6, 7]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["v1/first", "v1/second"], [4, 5]),
        (["v2/first", "v2/second", "v2/replacing"], [2, 3, 4, 5]),
        (["v1/replacing", "v2/first"], [2, 3, 4]),
        (["v2/replacing", "v1/first", "v1/replaced"], [0, 1, 2, 3, 4]),
    ],
)
def test_merged_folders_keep_every_job(tmp_path, names, expected):
    assert sorted(ids(merged(tmp_path, *names))) == expected
    write(tmp_path, [9], append=True)
    assert sorted(ids(tmp_path)[:-1]) == expected and ids(tmp_path)[-1] == 9
    write(tmp_path, [8], overwrite=True)
    assert ids(tmp_path) == [8] and len(names_in(tmp_path)) == 2


@each_version
def test_a_mirror_that_kept_replaced_jobs_neither_reads_nor_deletes_them(tmp_path, version):
    merged(tmp_path, f"{version}/replaced", f"{version}/replacing")
    old = shards_in(GOLDEN / version / "replaced")
    write(tmp_path, [9], append=True)
    with pytest.warns(UserWarning, match=f"left out.*{old[0].name}.*{old[1].name}"):
        assert ids(tmp_path) == ids(tmp_path / "*.arrow") == [2, 3, 9]
    assert len(shards_in(tmp_path)) == 5


def test_jobs_stay_replaced_through_later_overwrites(tmp_path):
    merged(tmp_path, "v2/replacing")
    write(tmp_path, [9], overwrite=True)
    merged(tmp_path, "v2/replaced")
    with pytest.warns(UserWarning, match="left out"):
        assert ids(tmp_path) == [9]


def test_the_next_job_finishes_the_cleaning_that_an_overwrite_began(tmp_path, monkeypatch):
    write(tmp_path, [0])
    with monkeypatch.context() as patch:
        patch.setattr(Job, "_clean_up_after", lambda *arguments: None)
        write(tmp_path, [1], overwrite=True)
    assert (ids(tmp_path), len(names_in(tmp_path))) == ([1], 5)
    write(tmp_path, [2], append=True)
    assert (ids(tmp_path), len(names_in(tmp_path))) == ([1, 2], 4)


def test_an_append_reads_one_manifest_however_many_there_are(tmp_path, monkeypatch):
    with rb.Writer(tmp_path, append=True) as slow:
        for number in range(12):
            rb.write(tmp_path, {"x": np.zeros((1, 1 + number))}, append=True)
        slow.append({"x": np.zeros(2)})
    read, original = [], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda file: read.append(file) or original(file))
    rb.write(tmp_path, {"x": np.zeros((1, 3))}, append=True)
    assert len(read) == 2  # the job that began last, and the one that it saw running
    with pytest.raises(rb.SchemaError, match=r"float64.*in the folder's records"):
        rb.write(tmp_path, {"x": np.zeros((1, 3), "int8")}, append=True)
    assert len(read) == 3
    assert rb.open(tmp_path)[:]["x"].lengths.tolist() == [*range(1, 13), 2, 3]


def test_an_append_notices_manifests_that_were_moved_in_or_out(tmp_path):
    rb.write(tmp_path, [], fields={"id": rb.Tensor("float32")})
    merged(tmp_path, "v1/first")
    with pytest.raises(rb.SchemaError, match="int64"):
        rb.write(tmp_path, {"id": np.zeros(1, "float32")}, append=True)


def put(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(path, pa.schema({"id": pa.int64()})) as stream:
        stream.write_table(pa.table({"id": numbers}))


def test_an_append_shows_beside_saved_files_and_in_their_split(tmp_path):
    put(tmp_path / "saved/data-00000-of-00001.arrow", 0)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (tmp_path / "saved/state.json").write_text(json.dumps(state))
    (tmp_path / "saved/dataset_info.json").write_text("{}")
    put(tmp_path / "named/train-00000-of-00001.arrow", 0)
    for name in ("saved", "named"):
        write(tmp_path / name, [1], append=True)
        assert ids(tmp_path / name) == [0, 1]
    put(tmp_path / "named/test-00000-of-00001.arrow", 2)
    assert ids(tmp_path / "named", split="train") == [0, 1]
    assert ids(tmp_path / "named", split="test") == [2]


def test_a_split_that_is_put_beside_shards_later_is_not_joined_to_them(tmp_path):
    write(tmp_path, [0])
    put(tmp_path / "test.arrow", 1)
    with pytest.raises(rb.Error, match="'test', and others that name none"):
        rb.open(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.parquet", "test.parquet"], "the splits 'test', 'train'"),
        (["year=1/a.parquet"], r"'year=1/a\.parquet' would no longer be read"),
        (["a.parquet", "more/b.parquet"], r"'more/b\.parquet' would no longer be read"),
    ],
)
def test_an_append_that_would_not_show_or_would_hide_data_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [0]}), tmp_path / name)
    before = names_in(tmp_path)
    with pytest.raises(rb.Error, match=message):
        write(tmp_path, [1], append=True)
    assert names_in(tmp_path) == before


def test_an_append_to_a_tfds_folder_is_refused(tmp_path):
    rb.write(tmp_path / "1.0.0/set-train.tfrecord-00000-of-00001", [{"id": 0}])
    info = {"name": "set", "splits": [{"name": "train", "shardLengths": ["1"]}]}
    (tmp_path / "1.0.0/dataset_info.json").write_text(json.dumps(info))
    for folder in (tmp_path, tmp_path / "1.0.0"):
        with pytest.raises(rb.Error, match="its description lists its files"):
            write(folder, [1], append=True)


def race(s3, *jobs):
    """Each job has stored its shards before any commits. Gives the errors."""
    ready = threading.Barrier(len(jobs))

    def run(batch, options):
        with rb.Writer(s3.folder, **options, **s3.options) as writer:
            writer.extend(batch)
            ready.wait()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.exception() for future in [pool.submit(run, *job) for job in jobs]]


def test_one_of_several_jobs_that_create_a_remote_folder_succeeds(s3):
    errors = race(s3, *(({"id": [number]}, {}) for number in range(3)))
    assert sum(isinstance(error, FileExistsError) for error in errors) == 2
    assert ids(s3.folder, **s3.options) == [errors.index(None)]
    assert len(s3.direct.find(s3.folder)) == 2


def test_one_of_several_remote_overwrites_remains(s3):
    assert race(s3, *(({"id": [n]}, {"overwrite": True}) for n in range(3))) == [None] * 3
    assert len(ids(s3.folder, **s3.options)) == 1


def test_first_appends_whose_fields_clash_do_not_both_succeed(s3):
    errors = race(s3, ({"id": [1]}, {"append": True}), ({"id": [0.5]}, {"append": True}))
    assert sum(isinstance(error, rb.SchemaError) for error in errors) == 1
    assert len(ids(s3.folder, **s3.options)) == 1


def test_a_dead_jobs_lock_is_broken(s3, monkeypatch):
    monkeypatch.setattr(commit_lock, "PATIENCE_SECONDS", 0)
    s3.direct.pipe(f"{s3.folder}_committing", b"a job that died")
    rb.write(s3.folder, {"id": [1]}, **s3.options)
    assert len(s3.direct.find(s3.folder)) == 2
