"""From paths, globs and lists to files."""

import gzip
import os
import pickle
import random
import re
import tracemalloc
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ragbag as rb
from ragbag.formats.catalog import CATALOG
from ragbag.formats.registry import format_by_name
from ragbag.storage.find import FileGroup, find_files
from ragbag.storage.find.numbering import natural
from storage.records import checked_ids, entries_in, ids_in, records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return f"{tmp_path}/d" if request.param == "local" else f"memory://{tmp_path}/d"


def fill(root, names):
    """Each Parquet file holds its own name. Other files hold no records."""
    system, path = fsspec.url_to_fs(str(root))
    for name in names.split():
        system.makedirs(f"{path}/{name}".rpartition("/")[0], exist_ok=True)
        with system.open(f"{path}/{name}", "wb") as file:
            if name.endswith(".parquet"):
                pq.write_table(pa.table({"name": [name]}), file)
            else:
                file.write(b"{}" if name.endswith(".json") else b"nothing of use\n" * 3)


def found(path, **options):
    files = find_files(path, catalog=CATALOG, **options)
    each = (file.paths if isinstance(file, FileGroup) else [file.relative] for file in files)
    return " ".join(name for names in each for name in names)


def test_a_folder_is_read_in_natural_order_without_its_notes(tmp_path):
    for number in (10, 2):
        rb.write(tmp_path / f"part-{number}.arrow", records(number, number + 1))
    for name in ("README", "notes.txt", ".DS_Store", "_SUCCESS"):
        (tmp_path / name).write_text("not data")
    assert ids_in(tmp_path) == ids_in(tmp_path / "**") == ids_in(f"file://{tmp_path}") == [2, 10]


def test_a_list_joins_formats_and_a_folder_does_not(tmp_path):
    paths = [tmp_path / name for name in ("a.tfrecord", "b.arrow", "c.tfrecord.gz")]
    for number, path in enumerate(paths):
        rb.write(path, records(10 * number, 10 * number + 10))
    assert checked_ids(pickle.loads(pickle.dumps(rb.open(paths)))[:]) == list(range(30))
    with pytest.raises(rb.SchemaError, match="give a list"):
        rb.open(tmp_path)


def test_a_broken_link_is_not_passed_over(tmp_path):
    rb.write(tmp_path / "a.arrow", records(1))
    (tmp_path / "b.arrow").symlink_to(tmp_path / "gone")
    with pytest.raises(rb.Error, match=r"b\.arrow"):
        rb.open(tmp_path)


def test_split_names_a_subfolder(tmp_path):
    rb.write(f"{tmp_path}/train/", records(3))
    assert ids_in(tmp_path, split="train") == [0, 1, 2]
    with pytest.raises(FileNotFoundError, match=r"no split 'test'.*'train'"):
        rb.open(tmp_path, split="test")


def test_hugging_face_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    train = datasets.Dataset.from_dict({"id": list(range(30))})
    datasets.DatasetDict(train=train, test=train.select([5])).save_to_disk(
        tmp_path, num_shards={"train": 3, "test": 1}
    )
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"id": -1})
    assert list((tmp_path / "train").glob("cache-*.arrow"))
    assert rb.open(tmp_path, split="train")[:]["id"].tolist() == list(range(30))
    assert rb.open(tmp_path / "test")[:]["id"].tolist() == [5]
    with pytest.raises(FileNotFoundError, match="split=: 'test', 'train'"):
        rb.open(tmp_path)
    next((tmp_path / "train").glob("data-00001*")).unlink()
    with pytest.raises(FileNotFoundError, match="data-00001"):
        rb.open(tmp_path, split="train")


def test_splits_in_file_names_are_not_joined_unasked(tmp_path):
    for number, name in enumerate(["latest_test-train-0", "latest_test-train-1", "x.Test"]):
        rb.write(tmp_path / f"{name}.arrow", records(number, number + 1))
    with pytest.raises(rb.Error, match="the splits 'train', 'test'"):
        rb.open(tmp_path)
    with pytest.raises(rb.Error, match="no split 'dev'"):
        rb.open(tmp_path, split="dev")
    found = [rb.open(tmp_path, split=name)[:]["id"].tolist() for name in ("train", "test", "all")]
    assert found == [[0, 1], [2], [0, 1, 2]]
    with pytest.warns(UserWarning, match="joins the splits 'train', 'test'"):
        assert ids_in(tmp_path / "*") == [0, 1, 2]
    assert ids_in(tmp_path / "*", split="all") == [0, 1, 2]
    assert rb.open(tmp_path / "*.arrow", split="test")[:]["id"].tolist() == [2]


def test_numbered_shards_name_their_own_splits(tmp_path):
    for number, stem in enumerate(["train_sft", "train_gen", "my-test", "unsupervised"]):
        rb.write(tmp_path / f"{stem}-00000-of-00001.arrow", {"id": [number]})
    splits = ("train_sft", "train_gen", "test", "unsupervised")
    assert [rb.open(tmp_path, split=name)[:]["id"].tolist() for name in splits] == [
        [0],
        [1],
        [2],
        [3],
    ]
    for split in (None, "train"):
        with pytest.raises(rb.Error, match="'train_gen', 'train_sft'"):
            rb.open(tmp_path, split=split)


def test_natural_order_compares_numbers_as_numbers():
    def plainly(name):
        return [(int(p), p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", name))]

    draw = random.Random(0)
    names = ["".join(draw.choices("a.-0019", k=draw.randrange(7))) for _ in range(2000)]
    assert sorted(names, key=natural) == sorted(names, key=plainly)


def test_subfolders_are_read_after_their_parents_own_files(root):
    names = "z.parquet a=2/b.parquet a=2/c/a.parquet a=10/a.parquet"
    fill(root, f"{names} .git/a.parquet __MACOSX/a.parquet a=2/_SUCCESS a=2/cache-0f.arrow")
    assert found(root) == " ".join(rb.open(root)[:]["name"]) == names


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("train.parquet testing.parquet", "test", "testing.parquet"),
        ("training.parquet evaluation.parquet", "train", "training.parquet"),
        ("train.parquet dev.parquet", "validation", "dev.parquet"),
        ("trainset.parquet holdout.parquet", "train", "trainset.parquet"),
        ("a/train/0.parquet a/val/0.parquet", "val", "a/val/0.parquet"),
        ("split=a/0.parquet split=b/0.parquet", "b", "split=b/0.parquet"),
        ("q-0-of-1.parquet c-0-of-1.parquet", "q", "q-0-of-1.parquet"),
        ("en-000.parquet fr-000.parquet", "fr", "fr-000.parquet"),
        ("eval/train.parquet eval/test.parquet", "test", "eval/test.parquet"),
        (
            "train_a-0-of-1-0123abcd.parquet train_b-0-of-1-4567abcd.parquet",
            "train_b",
            "train_b-0-of-1-4567abcd.parquet",
        ),
        ("train.jsonl test.jsonl", "test", "test.jsonl"),
        ("train_1.jpg train_2.jpg test_1.jpg", "test", "test_1.jpg"),
        ("a/train/train/0.jpg a/test/train/0.jpg", "train", "a/train/train/0.jpg"),
    ],
)
def test_splits_are_joined_only_when_all_are_asked_for(root, names, split, expected):
    fill(root, names)
    with pytest.raises(rb.Error, match="split="):
        found(root)
    assert found(root, split=split) == expected
    assert sorted(found(root, split="all").split()) == sorted(names.split())


@pytest.mark.parametrize(
    ("names", "other"),
    [
        ("train.parquet", "extra.parquet"),
        ("train/a.parquet", "extra/a.parquet"),
        ("train/a.parquet", "train.parquet"),
        ("data/train-0-of-1.parquet", "a.parquet"),
    ],
)
def test_files_that_name_no_split_are_not_taken_for_one(root, names, other):
    fill(root, f"{names} {other} test/a.parquet")
    with pytest.raises(rb.Error, match="split="):
        found(root)
    with pytest.warns(UserWarning, match=f"left out.*: '{other}'\\. "):
        assert found(root, split="train") == names


@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("train/train.parquet train/test.parquet", "train"),
        ("val.parquet dev.parquet", "validation"),
        ("a/dataset_info.json a/train.parquet b/dataset_info.json b/train.parquet", "train"),
        ("a/dataset_info.json a/0.parquet b/dataset_info.json b/0.parquet", None),
        ("test.parquet extra.parquet", None),
    ],
)
def test_what_may_still_be_several_splits_is_refused(root, names, split):
    fill(root, names)
    with pytest.raises(rb.Error, match="splits"):
        found(root, split=split)


@pytest.mark.parametrize(
    "names",
    [
        "2023-001.parquet 2024-001.parquet",
        "data-0-of-1.parquet extra.parquet",
        "contest.parquet latest.parquet",
        "city=Paris/0.parquet city=Val-d'Or/0.parquet",
        "train-0.parquet more/train-1.parquet",
        "a/0.jpg a/1.jpg b/test_tube.jpg",
    ],
)
def test_names_that_mark_no_splits_are_one_dataset(root, names):
    fill(root, names)
    assert found(root) == names


@pytest.mark.parametrize(
    "names",
    [
        "a-0-of-1.parquet a-0-of-2.parquet a-1-of-2.parquet",
        "a-0-of-1-0123abcd.parquet a-0-of-1-4567abcd.parquet",
    ],
)
def test_two_generations_of_shards_are_an_error(root, names):
    fill(root, f"{names} test-0-of-1.parquet")
    for path, split in ((root, "a"), (root, "all"), (f"{root}/a-*", None)):
        with pytest.raises(rb.Error, match="two different generations"):
            found(path, split=split)
    assert found(root, split="test") == "test-0-of-1.parquet"


@pytest.mark.parametrize(
    ("names", "others"),
    [
        ("a.parquet", "1.jsonl 2.jsonl notes.csv model.pt a.jpg"),
        ("a.parquet", "_temporary/b.parquet copy/a.tfrecord"),
        ("a.jsonl b.jsonl.gz", "a.jsonl.gz b.jsonl.bak"),
        ("0.tar", "0.parquet"),
        ("data/a.parquet", "data.bak/a.parquet 1.0.incomplete/a.parquet"),
        ("a.jsonl", "metadata.jsonl logo.png"),
        ("a.jsonl", "notes.csv plot.jpg 1.json 2.json"),
        ("a/1.jpg b/1.jpg", "labels.csv a/1.json b/1.json"),
    ],
)
def test_other_data_is_named_in_one_warning(root, names, others):
    fill(root, f"{names} {others} README.md dataset_info.json a.idx")
    with pytest.warns(UserWarning, match="left out") as caught:
        assert found(root) == names
    (warning,) = caught
    assert sorted(re.findall(r"'([^']*)'", str(warning.message))[1:]) == sorted(others.split())


def test_a_manifest_keeps_subfolders_out_of_its_dataset(root):
    rb.write(f"{root}/", records(2))
    rb.write(f"{root}/backup/", records(5))
    with pytest.warns(UserWarning, match="'backup/part-"):
        assert ids_in(root) == [0, 1]
    assert len(rb.open(f"{root}/**")) == 7


def test_a_fault_in_one_split_does_not_block_another(tmp_path):
    for split in ("train", "test"):
        rb.write(f"{tmp_path}/data/{split}/", records(2))
    next(tmp_path.glob("data/test/part-*")).unlink()
    assert ids_in(tmp_path, split="train") == ids_in(tmp_path / "data", split="train") == [0, 1]
    with pytest.raises(rb.CorruptFileError, match="is missing"):
        rb.open(tmp_path, split="test")


def test_files_with_unknown_names_are_told_by_content(tmp_path):
    for number in range(2):
        rb.write(tmp_path / f"shard{number}", records(number, number + 1), format="tfrecord")
    fill(tmp_path, "checksums")
    with pytest.warns(UserWarning, match="left out.*'checksums'"):
        assert ids_in(tmp_path) == [0, 1]
    (tmp_path / "checksums").rename(tmp_path / "shard2")
    with pytest.raises(rb.Error, match="shard2"):
        rb.open(tmp_path)


def test_links_to_folders_give_no_record_twice(tmp_path):
    fill(tmp_path, "d/v2/a.parquet other/b.parquet")
    (tmp_path / "d/v2/up").symlink_to(tmp_path)
    (tmp_path / "d/v3").symlink_to("v2")
    (tmp_path / "d/w").symlink_to("../other")
    with pytest.warns(UserWarning, match="'v2/up/', 'v3/'"):
        assert found(tmp_path / "d") == "v2/a.parquet w/b.parquet"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.parquet", "p-09.parquet p-10.parquet"),
        ("p-?[0-5].parquet", "p-10.parquet"),
        ("*/x.parquet", "a/x.parquet run[1]/x.parquet"),
        ("**/x.parquet", "a/b/x.parquet a/x.parquet run[1]/x.parquet"),
        ("a*", "a/x.parquet a/b/x.parquet"),
        ("run[1]", "x.parquet"),
        ("run[1]/x.parquet", "x.parquet"),
        ("{a,b}.jsonl", "{a,b}.jsonl"),
        ("p-{09..10}.parquet", "p-09.parquet p-10.parquet"),
        ("p-{10..09}.parquet", "p-10.parquet p-09.parquet"),
        ("{a/b,a}/*.parquet", "a/b/x.parquet a/x.parquet"),
    ],
)
def test_patterns(root, pattern, expected):
    fill(root, "p-09.parquet p-10.parquet .p.parquet {a,b}.jsonl")
    fill(root, "a/x.parquet a/b/x.parquet run[1]/x.parquet")
    assert found(f"{root}/{pattern}") == expected


def test_a_pattern_in_a_folder_whose_name_looks_like_one(root):
    fill(root, "run[1]/x.parquet run1/y.parquet")
    assert found(f"{root}/run[1]/*.parquet").endswith("x.parquet")


def test_every_name_of_a_brace_pattern_must_exist(root):
    fill(root, "0.parquet 2.parquet")
    with pytest.raises(FileNotFoundError, match=r"/1\.parquet"):
        found(root + "/{0..2}.parquet")
    with pytest.raises(rb.Error, match="more than 1,000,000 names"):
        found(root + "/{0..99999999999}.parquet")


def test_pictures_are_one_group_with_their_tables(root):
    fill(root, "metadata.csv train/a/2.jpg train/a/10.jpg train/metadata.jsonl test/metadata.csv")
    fill(root, "test/0.jpg")
    (group,) = pickle.loads(pickle.dumps(find_files(root, catalog=CATALOG, split="train")))
    assert (group.format, group.paths[:], group.paths[-1]) == (
        format_by_name("a.jpg").name,
        ["a/2.jpg", "a/10.jpg"],
        "a/10.jpg",
    )
    assert [table.relative for table in group.tables] == ["../metadata.csv", "metadata.jsonl"]
    assert group.member(1).name.endswith("/train/a/10.jpg") and group.member(1).size
    assert found([f"{root}/test/0.jpg", f"{root}/train/a/2.jpg"]) == "test/0.jpg train/a/2.jpg"


def test_many_pictures_are_found_without_an_object_or_a_stat_for_each(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    for folder in range(10):
        (tmp_path / f"class{folder}").mkdir()
        for number in range(500):
            os.link(tmp_path / "a", tmp_path / f"class{folder}/{number}.jpg")
    (tmp_path / "a").unlink()
    stats, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: stats.append(a) or stat(*a, **k))
    tracemalloc.start()
    (group,) = find_files(tmp_path, catalog=CATALOG)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(group.paths), group.paths[510]) == (5000, "class1/10.jpg")
    assert len(stats) < 100 and peak < 5000 * 100


def test_git_lfs_pointers_are_called_that_and_block_no_other_data(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    rb.write(tmp_path, records(2))
    (tmp_path / "model.safetensors").write_text(pointer)
    with pytest.warns(UserWarning, match="left out.*model"):
        assert ids_in(tmp_path) == [0, 1]
    next(tmp_path.glob("part-*")).write_text(pointer)
    with pytest.raises(rb.Error, match=r"arrow' is a Git LFS pointer"):
        rb.open(tmp_path)


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json"])
def test_a_table_that_keeps_its_deleted_rows_is_refused(root, log):
    fill(root, f"train/data/old.parquet train/data/new.parquet train/{log} test/a.parquet")
    for path, split in ((f"{root}/train", None), (root, "train"), (root, "all")):
        with pytest.raises(rb.Error, match="since deleted or replaced"):
            found(path, split=split)
    assert found(root, split="test") == "test/a.parquet"
    assert found(f"{root}/train/data/n*") == "new.parquet"


def test_only_the_folders_that_systems_add_are_passed_over_in_silence(root):
    fill(root, "a/0.jpg a/@eaDir/0.jpg/thumb.jpg $RECYCLE.BIN/1.jpg __background__/2.jpg")
    with pytest.warns(UserWarning, match=": '__background__/2.jpg'. "):
        assert found(root) == "a/0.jpg"


def test_a_link_to_one_of_the_files_gives_no_record_twice(tmp_path):
    fill(tmp_path, "d/v2.parquet blob.parquet")
    for link, target in (("latest", "v2"), ("x", "../blob"), ("y", "../blob")):
        (tmp_path / f"d/{link}.parquet").symlink_to(f"{target}.parquet")
    with pytest.warns(UserWarning, match=": 'latest.parquet'. "):
        assert found(tmp_path / "d") == "v2.parquet x.parquet y.parquet"


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord-00000-of-00001"])
def test_a_tfrecord_that_was_unpacked_beside_itself_is_read_once(tmp_path, name):
    rb.write(tmp_path / name, records(2), format="tfrecord")
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    with pytest.warns(UserWarning, match=r"left out.*\.gz"):
        assert ids_in(tmp_path) == [0, 1]
    rb.write(tmp_path / name, records(2, 5), format="tfrecord", overwrite=True)
    assert ids_in(tmp_path) == [2, 3, 4, 0, 1]


def test_a_pipe_in_a_folder_is_not_waited_on(tmp_path):
    rb.write(tmp_path / "a.arrow", records(1))
    os.mkfifo(tmp_path / "b.arrow")
    with pytest.raises(rb.Error, match=r"b\.arrow' is a pipe"):
        rb.open(tmp_path)


def test_a_set_of_paths_is_read_in_order(root):
    names = " ".join(f"{number}.parquet" for number in range(12))
    fill(root, names)
    assert found({f"{root}/{name}" for name in names.split()}) == names


def test_what_only_looks_like_a_local_path_is_not_taken_for_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rb.write(f"MEMORY://{tmp_path}/a.arrow", records(1))
    assert ids_in(f"memory://{tmp_path}/a.arrow") == [0]
    for path, problem in ((Path("memory://bucket/a.arrow"), "lost a slash"), ("", "is empty")):
        with pytest.raises(rb.Error, match=problem):
            rb.write(path, records(1))
    assert not any(tmp_path.iterdir())
    rb.write("train/", records(1))
    with pytest.raises(rb.Error, match="not dict"):
        rb.open({"train": "elsewhere"})


def test_a_cache_within_the_folder_adds_no_records(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE", str(tmp_path / "cache"))
    rb.write(tmp_path / "a.tfrecord.gz", records(2))
    assert ids_in(tmp_path) == ids_in(tmp_path) == [0, 1] and entries_in(tmp_path / "cache")


def test_a_gzip_file_of_other_records_of_the_same_size_is_no_copy(tmp_path):
    rb.write(tmp_path / "a.tfrecord", {"n": [1, 2]})
    rb.write(tmp_path / "a.tfrecord.gz", {"n": [3, 4]})
    assert rb.open(tmp_path)["n"].tolist() == [1, 2, 3, 4]
