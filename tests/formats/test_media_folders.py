import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import saved
from sounds import by_soundfile, sound_file, tones

import ragbag as rb

pytest.importorskip("simplejpeg")


def picture(number, format="PNG", **options):
    pixels = np.random.default_rng(number).integers(256, size=(5 + number, 7, 3), dtype="u1")
    return saved(pixels, format, **options)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def put(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        is_sound = name.endswith(".wav")
        (root / name).write_bytes(sound_file(tones(9 + number)) if is_sound else picture(number))


def put_table(path, /, **columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".csv":
        table.to_pandas().to_csv(path, index=False)
    else:
        table.to_pandas().to_json(path, orient="records", lines=True)


def labels(ds):
    names = ds.metadata["class_names"]["label"]
    return names, ds[:]["label"].tolist()


def by_datasets(root, split, cache):
    datasets = pytest.importorskip("datasets")
    builder = datasets.packaged_modules.imagefolder.ImageFolder
    files = datasets.data_files.DataFilesDict.from_patterns(
        datasets.data_files.get_data_patterns(str(root)), str(root)
    )
    made = builder(data_files=files, cache_dir=str(cache / "datasets"))
    made.download_and_prepare()
    return made.as_dataset(split)


@pytest.mark.parametrize("split", ["train", "test"])
def test_values_and_classes_equal_those_of_imagefolder(root, split, tmp_path):
    put(root, "train/dog/a.png", "train/10/b.PNG", "train/9/c.png", "train/Éland/d.png")
    put(root, "test/dog/e.png", "test/ant/f.png")
    (root / "train/dog/turned.jpg").write_bytes(picture(5, "JPEG", orientation=6))
    (root / "test/dog/g.tiff").write_bytes(picture(6, "TIFF"))
    ds, theirs = rb.open(root, split=split), by_datasets(root, split, tmp_path)
    assert ds.metadata["class_names"] == {"label": theirs.features["label"].names}
    assert list(ds.schema) == ["image", "path", "label"] and len(ds) == len(theirs)
    found = {(record["label"], record["image"].shape, record["image"].tobytes()) for record in ds}
    assert found == {(r["label"], np.shape(r["image"]), r["image"].tobytes()) for r in theirs}


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_a_table_gives_the_records_of_imagefolder(root, table, tmp_path):
    put(root, "train/a.png", "train/x/b.png", "train/masks/c.png")
    columns = {"file_name": ["x/b.png", "a.png", "a.png"], "mask_file_name": ["masks/c.png"] * 3}
    put_table(root / "train" / table, **columns, text=["é", "a, b", "c"], score=[0.5, 1, 2])
    ds, theirs = rb.open(root), by_datasets(root, "train", tmp_path)
    assert list(ds.schema) == ["image", "mask", "path", "text", "score"]
    for found, expected in zip(pickle.loads(pickle.dumps(ds)), theirs, strict=True):
        for name, value in expected.items():
            np.testing.assert_array_equal(found[name], value)


@pytest.mark.parametrize(
    ("files", "opened", "expected"),
    [
        (["a/images/1.png", "b/x/2.png", "b/3.png"], "", (["a", "b"], [0, 1, 1])),
        (["data/a/1.png", "data/b/2.png"], "", (["a", "b"], [0, 1])),
        (["a/1.png", "b/2.png", "c/3.png"], "[ac]/*.png", (["a", "c"], [0, 1])),
        (["train/a/1.png", "train/b/2.png", "val/b/3.png"], "val", (["a", "b"], [1])),
        (["train/a/1.png", "train/b/2.png", "val/x/3.png"], "train", (["a", "b"], [0, 1])),
        (["test_1/a/1.png", "test_1/b/2.png", "test_2/b/3.png"], "test_2", None),
        (["bullet_train/1.png", "cat/2.png"], "", (["bullet_train", "cat"], [0, 1])),
        (["1.png", "2.png"], "", None),
        (["images/1.png"], "", None),
    ],
)
def test_which_folders_are_classes(root, files, opened, expected):
    put(root, *files)
    ds = rb.open(root / opened, split="all" if "bullet" in files[0] else None)
    assert (labels(ds) if "label" in ds.schema else None) == expected


def test_splits_and_folders_that_are_joined_share_their_classes(root):
    put(root, "train/b/1.png", "train/c/2.png", "val/a/3.png", "val/c/4.png")
    for ds in (rb.open(root, split="all"), rb.open([root / "train", root / "val"])):
        assert labels(ds) == (["a", "b", "c"], [1, 2, 0, 2])
    assert labels(rb.open([root / "train/c", root / "train/b"])) == (["a", "b", "c"], [2, 1])


def test_fields_can_be_declared(root):
    put(root, "a/1.png", "b/2.png", "cover.png")
    with pytest.raises(rb.SchemaError, match=r"'label': 1 file.*'cover.png'.*default="):
        rb.open(root)
    fields = {"image": rb.Bytes(), "path": None, "label": rb.Tensor("int8", default=-1)}
    batch = rb.open(root, fields)[:]
    assert batch["image"] == [(root / path).read_bytes() for path in batch["path"]]
    by_path = dict(zip(batch["path"], batch["label"], strict=True))
    assert by_path == {"a/1.png": 0, "b/2.png": 1, "cover.png": -1} and batch["label"].itemsize == 1
    assert set(rb.open(root, {"label": rb.Text()})[:]["label"]) == {"a", "b", None}
    assert rb.open(root, {"image": rb.Image(4)}).schema["image"].orient
    for wrong in ({"image": rb.Text()}, {"path": rb.Image()}, ["caption"]):
        with pytest.raises(rb.SchemaError):
            rb.open(root, wrong)


def test_sounds(root):
    put(root, "no/1.wav", "yes/2.wav")
    ds = rb.open(root)
    assert ds.schema == {"audio": rb.Audio(), "path": rb.Text(), "label": rb.Tensor("int64")}
    for record in ds:
        expected = by_soundfile((root / record["path"]).read_bytes())[:, 0]
        np.testing.assert_array_equal(record["audio"], expected)


def test_one_table_may_describe_every_split(root):
    put(root, "train/1.png", "train/é.png", "train/3.png", "test/4.png")
    names = ["test/4.png", "./train/e\u0301.png", "train\\1.png"]
    put_table(root / "metadata.parquet", file_name=names, label=[None, 7, 8], path=list("abc"))
    with pytest.warns(UserWarning, match=r"no row for 1 file.*3.png"):
        batch = rb.open(root, split="train")[:]
    assert (batch["label"].tolist(), batch["metadata/path"]) == ([7, 8], ["b", "c"])
    assert batch["path"] == ["é.png", "1.png"]


@pytest.mark.parametrize("name", ["2.png", "../secret.png", "{outside}", "notes.txt", None])
def test_a_row_must_name_a_file_inside_the_folder(root, name):
    put(root, "1.png", "../secret.png", "notes.txt")
    name = name and name.format(outside=root.parent / "secret.png")
    put_table(root / "metadata.parquet", file_name=["1.png"] * 2, b_file_name=["1.png", name])
    with pytest.raises(rb.Error, match=r"metadata.parquet', record 1, field 'b_file_name'.*skip"):
        rb.open(root)
    with pytest.warns(UserWarning, match="skipped 1"):
        assert len(rb.open(root, on_corrupt="skip")) == 1


def test_a_table_without_file_names_is_explained(root):
    put(root, "1.png")
    put_table(root / "metadata.parquet", id=["1.png"])
    with pytest.raises(rb.SchemaError, match=r"no column 'file_name', but only \['id'\]"):
        rb.open(root)


def test_bad_and_lost_files_are_named_or_skipped(root):
    put(root, "a/1.png", "a/2.png", "b/3.png")
    (root / "a/2.png").write_bytes(b"<html>")
    (root / "b/4.png").symlink_to("nowhere")
    ds = rb.open(root)
    with pytest.raises(rb.SchemaError, match=r"a/2.png', record 1, field 'image'"):
        ds[:2]
    with pytest.raises(rb.CorruptFileError, match=r"b/4.png' cannot be read"):
        ds[3]
    with pytest.warns(UserWarning, match="skipped 2"):
        assert rb.open(root, on_corrupt="skip")[:]["path"] == ["a/1.png", "b/3.png"]


def test_files_are_read_whole_whether_or_not_they_fit_the_kernels_memory(root, monkeypatch):
    monkeypatch.setattr("ragbag.formats.media_folder.members.BYTES_AT_ONCE", 100)
    files = [bytes([number]) * size for number, size in enumerate([40, 60, 1, 0, 101, 500, 100, 7])]
    root.mkdir()
    for number, file in enumerate(files):
        (root / f"é{number}.png").write_bytes(file)
    ds = rb.open(root, {"image": rb.Bytes()})
    assert ds[:]["image"] == files and ds[::-1]["image"] == files[::-1]
    (root / "é2.png").unlink()
    os.mkfifo(root / "é2.png")
    with pytest.raises(rb.CorruptFileError, match=r"é2\.png' cannot be read"):
        ds[:]


def test_opening_touches_no_file(root, monkeypatch):
    put(root, "a/0.png", "b/0.png")
    for number in range(1, 500):
        os.link(root / "a/0.png", root / f"a/{number}.png")
    calls = []
    for name in ("open", "stat", "lstat"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: calls.append(a) or real(*a, **k))
    assert len(rb.open(root)) == 501 and len(calls) < 100


def test_a_remote_folder_is_fetched_once_and_only_as_it_is_read(root, cache):
    import fsspec

    put(root, "train/a/1.png", "train/b/2.png", "train/b/3.png", "val/b/4.png")
    system, url = fsspec.filesystem("memory"), f"memory://{root.parent.name}"
    system.put(str(root), url, recursive=True)
    assert labels(rb.open(url, ["label"], split="val")) == (["a", "b"], [1])
    ds, local = (rb.open(each, split="train") for each in (url, root))
    assert not list(cache.rglob("*.download"))
    ds[:]
    system.rm(url, recursive=True)
    for found, expected in zip(ds, local, strict=True):
        for name in ds.schema:
            np.testing.assert_array_equal(found[name], expected[name])


@pytest.mark.parametrize("name", ["a.png", "a.wav"])
def test_a_git_lfs_pointer_is_called_one(root, name):
    root.mkdir()
    (root / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(rb.Error, match=f"{name}.*git lfs pull"):
        rb.open(root)[0]


def test_one_file_or_an_index_may_be_given(root, tmp_path):
    put(root, "a/1.png", "b/2.png")
    assert rb.open(root / "a/1.png")[:]["path"] == ["1.png"]
    for _ in range(2):
        assert labels(rb.open(root, index=tmp_path / "index.json")) == (["a", "b"], [0, 1])
