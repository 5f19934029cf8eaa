"""From paths, globs and lists to files."""

import pickle

import pytest

import ragbag as rb
from storage.records import checked_ids, ids_in, records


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
    assert ids_in(tmp_path / "*") == [0, 1, 2]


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
