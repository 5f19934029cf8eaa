"""TFDS folders, built and read back by the real tensorflow-datasets package."""

import copy
import io
import json
import pickle
import shutil
import zlib

import fsspec
import numpy as np
import pytest

import ragbag as rb

pytest.importorskip("simplejpeg")
PIL = pytest.importorskip("PIL.Image")

RECORDS, SHARDS = 9, 3
DTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES += ("float16", "float32", "float64")


@pytest.fixture(scope="module")
def tfds(tf):
    tfds = pytest.importorskip("tensorflow_datasets")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def array(rng, dtype, shape):
    shape = [rng.integers(1, 5) if size is None else size for size in shape]
    if dtype.startswith("float"):
        return rng.standard_normal(shape, np.float32).astype(dtype)
    high = 2 if dtype == "bool" else np.iinfo(dtype).max
    return np.asarray(rng.integers(0, high, shape, dtype=dtype))


def cases(F):
    """For each feature's name: its connector, and a function that makes a value."""

    def tensor(dtype, shape, encoding="none"):
        feature = F.Tensor(shape=shape, dtype=np.dtype(dtype), encoding=encoding)
        return feature, lambda rng: array(rng, dtype, shape)

    def image(dtype, shape, **options):
        feature = F.Image(shape=shape, dtype=np.dtype(dtype), **options)
        return feature, lambda rng: array(rng, dtype, shape)

    def sequence(case, length=None, kind=F.Sequence):
        feature, make = case
        count = lambda rng: length or rng.integers(4)  # noqa: E731
        return kind(feature, length), lambda rng: [make(rng) for _ in range(count(rng))]

    def group(**members):
        feature = F.FeaturesDict({name: case[0] for name, case in members.items()})
        return feature, lambda rng: {name: case[1](rng) for name, case in members.items()}

    text = F.Text(), lambda rng: "é" * rng.integers(4)
    label = F.ClassLabel(names=["cat", "dog", "émeu"]), lambda rng: rng.integers(3)
    box = F.BBoxFeature(), lambda rng: F.BBox(0.0, 0.25, 0.5, 0.25 + rng.random() / 2)
    words = (
        F.Tensor(shape=(2, 2), dtype=np.str_),
        lambda rng: [["a", "b"], ["", str(rng.random())]],
    )
    found = {
        "text": text,
        "label": label,
        "words": words,
        "word_lists": sequence(words),
        "blob": (F.Tensor(shape=(), dtype=np.str_), lambda rng: b"\xff" + rng.bytes(2) + b"."),
        "scalar": (F.Scalar(np.int32), lambda rng: rng.integers(9)),
        "optional": (F.Scalar(np.int32, optional=True), lambda rng: [None, 3][rng.integers(2)]),
        "audio": (F.Audio(sample_rate=8000), lambda rng: array(rng, "int64", (None,))),
        "png": image("uint8", (None, None, 3)),
        "jpeg": image("uint8", (8, 8, 3), encoding_format="jpeg"),
        "grey": image("uint8", (4, 6, 1)),
        "deep": image("uint16", (None, None, 1)),
        "deep_colour": image("uint16", (3, 2, 3)),
        "depth": image("float32", (3, 5, 1)),
        "mask": (F.LabeledImage(labels=["sky", "sea"]), lambda r: array(r, "uint8", (3, 4, 1)) % 2),
        "video": (F.Video((None, None, None, 3)), lambda r: array(r, "uint8", (None, None, 4, 3))),
        "pictures": sequence(image("uint8", (None, None, 3))),
        "albums": sequence(sequence(image("uint8", (2, 2, 3)))),
        "pair": (F.Translation(["de", "en"]), lambda rng: {"de": "Hund", "en": "dog"}),
        "some": (F.TranslationVariableLanguages(), lambda rng: {"fr": ["a", "b"], "en": "c"}),
        "objects": sequence(group(box=box, label=label, name=text)),
        "triple": sequence(tensor("int32", (2,)), 3),
        "paragraphs": sequence(sequence(text)),
        "cube": sequence(sequence(sequence(tensor("uint64", ())))),
        "steps": sequence(
            group(
                action=tensor("float32", (3,)),
                is_last=tensor("bool", ()),
                observation=group(image=image("uint8", (4, 4, 3)), tags=sequence(label)),
            ),
            kind=F.Dataset,
        ),
    }
    for encoding in ("none", "bytes", "zlib"):
        found |= {f"{d}_{encoding}": tensor(d, (2, 3), encoding) for d in DTYPES}
        shapes = {"one": (), "fixed": (2,), "rows": (None, 2), "free": (None, 2, None)}
        for name, shape in shapes.items():
            case = tensor("int16", shape, encoding)
            if encoding != "none" or name != "free":
                found[f"{name}_{encoding}"] = case
            if encoding != "none" or None not in shape:
                found[f"{name}_{encoding}_list"] = sequence(case)
                found[f"{name}_{encoding}_lists"] = sequence(sequence(case))
    return found


def build(tfds, root, features, splits, shards=1, **options):
    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "toy", tfds.core.Version("1.10.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {name: self._generate_examples(records) for name, records in splits.items()}

        def _generate_examples(self, records):
            yield from enumerate(records)

    builder = Toy(data_dir=str(root), **options)
    config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder


@pytest.fixture(scope="module")
def toy(tfds, tmp_path_factory):
    """The builder, the records that it was given, and the folder."""
    kinds, rng = cases(tfds.features), np.random.default_rng(0)
    records = [{name: make(rng) for name, (_, make) in kinds.items()} for _ in range(RECORDS)]
    features = tfds.features.FeaturesDict({name: kind for name, (kind, _) in kinds.items()})
    root = tmp_path_factory.mktemp("tfds")
    builder = build(tfds, root, features, {"train": records, "test": records[:SHARDS]}, SHARDS)
    return builder, records, root / "toy" / "1.10.0"


@pytest.fixture
def folder(toy, tmp_path):
    return shutil.copytree(toy[2], tmp_path / "copy")


def plain(value):
    """Nested lists of Python values."""
    if hasattr(value, "to_list"):
        return value.to_list()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return value.encode()
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value


def flat(record, prefix=""):
    """A record as TFDS reads it, with joined names and the steps of an episode in lists."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}/")
        elif hasattr(value, "element_spec"):
            steps = [dict(flat(step, f"{prefix}{name}/")) for step in value]
            yield from ((key, [step[key] for step in steps]) for key in (steps[0] if steps else ()))
        else:
            yield prefix + name, value


def dtype_of(value):
    while isinstance(value, list) and value:
        value = value[0]
    return getattr(getattr(value, "dtype", None), "name", "string").replace("bool_", "bool")


def assert_reads_as_tfds(ds, theirs, lossy):
    assert len(ds) == len(theirs)
    for record, expected in zip(ds, theirs, strict=True):
        for name, value in flat(expected):
            if lossy(name):  # TensorFlow's default DCT is the less exact one
                assert np.abs(np.int32(record[name]) - np.int32(value)).mean() < 3, name
            else:
                assert plain(record[name]) == plain(value), name
            if np.size(plain(value)[:1] if isinstance(value, list) else 1) and "string" not in (
                dtypes := {dtype_of(record[name]), dtype_of(value)}
            ):
                assert len(dtypes) == 1, name


def is_past_tfds(name):
    """TFDS writes these, but cannot read all of their values back itself."""
    is_encoded_list = name.endswith(("_list", "_lists")) and "none" not in name
    return is_encoded_list or name in (
        *("cube", "albums", "pictures", "word_lists"),
        *("uint64_none", "uint32_bytes", "uint32_zlib"),
    )


def test_every_feature_reads_as_tfds_reads_it(tfds, toy):
    builder, _, folder = toy
    names = [name for name in builder.info.features if not is_past_tfds(name)]
    theirs = builder.as_dataset(
        "train",
        decoders=tfds.decode.PartialDecoding(set(names)),
        read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    )
    assert_reads_as_tfds(rb.open(folder, split="train"), list(theirs), "jpeg".__eq__)


def test_the_rest_read_as_they_were_written(toy):
    _, records, folder = toy
    ds = rb.open(folder, split="train")
    order = [8, 0, 4, 4, 1, 7, 2, 3, 6, 5]
    batches = list(rb.Loader(ds.select(order), 3))
    for name in filter(is_past_tfds, records[0]):
        found = [plain(value) for batch in batches for value in batch[name]]
        assert found == [plain(records[number][name]) for number in order], name
        assert [plain(record[name]) for record in ds] == [plain(r[name]) for r in records], name
    assert all(len(column) == 0 for column in ds[[]].values())


def test_schema_and_metadata(toy):
    ds = rb.open(toy[2], split="train")
    expected = {
        "text": rb.Text(),
        "blob": rb.Bytes(),
        "png": rb.Image(),
        "depth": rb.Image((3, 5), channels=1, dtype="float32"),
        "video": rb.Video(),
        "pictures": rb.List(rb.Image()),
        "steps/observation/image": rb.Video(rb.Image(4)),
        "steps/observation/tags": rb.List(rb.Tensor("int64", (None,))),
        "steps/is_last": rb.Tensor("bool", (None,)),
        "objects/box": rb.Tensor("float32", (None, 4)),
        "triple": rb.Tensor("int32", (3, 2)),
        "free_zlib": rb.Tensor("int16", (None, 2, None)),
        "fixed_bytes_list": rb.Tensor("int16", (None, 2)),
        "rows_zlib_list": rb.List(rb.Tensor("int16", (None, 2))),
    }
    assert {name: ds.schema[name] for name in expected} == expected
    assert list(ds[:2]) == list(ds.schema) and not any("ragged" in name for name in ds.schema)
    labelled = ("label", "objects/label", "steps/observation/tags")
    names = dict.fromkeys(labelled, ["cat", "dog", "émeu"]) | {"mask": ["sky", "sea"]}  # noqa: RUF024
    assert ds.metadata["class_names"] == names and ds.metadata["num_classes"]["label"] == 3
    assert ds.metadata["splits"] == {"train": RECORDS, "test": SHARDS}
    for name in ("objects/box", "paragraphs", "rows_zlib", "fixed_none_lists", "pictures"):
        assert ds.source.lengths(name, np.arange(RECORDS)).tolist() == [len(r[name]) for r in ds]


def test_fields_select_and_override(toy):
    _, records, folder = toy
    fields = {
        "png": rb.Image(5, crop="random"),
        "jpeg": rb.Bytes(),
        "label": rb.Tensor("uint8"),
        "float16_zlib": rb.Tensor("float32", (2, 3)),
        "float16_bytes": rb.Tensor("float32", (2, 3)),
        "int8_zlib": rb.Bytes(),
        "paragraphs": rb.List(rb.List(rb.Bytes())),
        "free_zlib/shape": None,
        "absent": rb.Tensor("int64", default=7),
        "text": None,
    }
    ds = pickle.loads(pickle.dumps(rb.open(folder, fields, split="train")))
    batch, last = ds[:], records[-1]
    assert list(batch) == list(fields) and batch["png"].shape == (RECORDS, 5, 5, 3)
    assert PIL.open(io.BytesIO(batch["jpeg"][0])).format == "JPEG"
    assert batch["label"].dtype == np.uint8 and batch["absent"].tolist() == [7] * RECORDS
    for name in ("float16_zlib", "float16_bytes"):
        np.testing.assert_array_equal(batch[name][-1], last[name].astype("f4"), strict=True)
    assert zlib.decompress(batch["int8_zlib"][-1]) == last["int8_zlib"].tobytes()
    assert batch["paragraphs"] == [plain(record["paragraphs"]) for record in records]
    assert tuple(batch["free_zlib/shape"][-1]) == last["free_zlib"].shape
    with pytest.raises(rb.SchemaError, match="cannot be read as"):
        rb.open(folder, {"int8_zlib": rb.Tensor("uint8", (None,))}, split="train")
    with pytest.raises(rb.SchemaError, match="no such field"):
        rb.open(folder, ["lable"], split="train")
    assert list(rb.open(folder, split="test", raw=True).schema) == ["record"]


def test_a_copy_reads_the_same(toy, tmp_path):
    ds = rb.open(toy[2], split="train")
    rb.write(tmp_path / "copy.arrow", rb.concat([ds, ds]).select(range(RECORDS)))
    again = rb.open(tmp_path / "copy.arrow")
    assert again.schema == ds.schema
    for record, copied in zip(ds, again, strict=True):
        assert all(plain(record[name]) == plain(copied[name]) for name in record)


def test_finding_the_split(toy, folder, tmp_path):
    root = toy[2].parents[1]
    (root / "toy" / "1.9.0").mkdir(exist_ok=True)
    for path in (root, root / "toy", toy[2], [toy[2]]):
        assert len(rb.open(path, ["label"], split="test")) == SHARDS
    assert len(rb.open(folder, split="all")) == len(rb.open(folder, split="test+train")) == 12
    with pytest.raises(rb.Error, match=r"splits 'train', 'test'. Name one"):
        rb.open(folder)
    with pytest.raises(rb.Error, match=r"no split 'train\[:5%\]'.*select"):
        rb.open(folder, split="train[:5%]")
    edit(folder / "dataset_info.json", lambda info: info["splits"].pop())
    assert len(rb.open(folder)) == RECORDS
    shard = rb.open(folder / "toy-train.tfrecord-00000-of-00003", ["png"])
    assert shard.schema == {"png": rb.Bytes()} and not shard.metadata


def test_at_a_url(toy):
    memory = fsspec.filesystem("memory")
    memory.put(f"{toy[2]}/", "/toy/1.0.0", recursive=True)
    try:
        ds = rb.open("memory://toy", split="train")
        assert plain(ds[8]["paragraphs"]) == plain(toy[1][8]["paragraphs"])
        assert ds.metadata["class_names"]["label"][0] == "cat"
    finally:
        memory.rm("/toy", recursive=True)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_missing_shards_and_wrong_counts_are_errors(folder):
    info = folder / "dataset_info.json"
    edit(info, lambda info: info["splits"][0].update(shardLengths=["3", "4", "2"]))
    with pytest.raises(rb.CorruptFileError, match=r"00001-of-00003.*\b3 records.*\b4\b"):
        rb.open(folder, split="train")
    (folder / "toy-test.tfrecord-00002-of-00003").unlink()
    with pytest.raises(rb.CorruptFileError, match="00002-of-00003': this shard is missing"):
        rb.open(folder, split="test")


def test_len_and_the_first_batch_need_no_later_shard(folder, monkeypatch):
    monkeypatch.setattr("ragbag.formats.tfds.backend.CHECKED_AT_ONCE_BYTES", 0)
    last = folder / "toy-train.tfrecord-00002-of-00003"
    last.write_bytes(bytes(last.stat().st_size))
    ds = rb.open(folder, split="train")
    assert len(ds) == RECORDS and len(ds[:2]["label"]) == 2
    with pytest.raises(rb.CorruptFileError, match="00002-of-00003"):
        ds[-1]
    with pytest.warns(UserWarning, match="skipped"):
        salvaged = rb.open(folder, split="train", on_corrupt="skip")
    assert len(salvaged) == len(salvaged[:]["label"]) == 6


def test_templates_and_other_file_formats(folder):
    (folder / "train").mkdir()
    for number, shard in enumerate(sorted(folder.glob("toy-train.*"))):
        shard.rename(folder / "train" / f"part.{number:05}")
    info = folder / "dataset_info.json"
    edit(info, lambda info: info["splits"][0].update(filepathTemplate="{SPLIT}/part.{SHARD_INDEX}"))
    assert len(rb.open(folder, split="train")[:]["label"]) == RECORDS
    edit(info, lambda info: info["splits"][0].update(filepathTemplate="../{SHARD_INDEX}"))
    with pytest.raises(rb.CorruptFileError, match=r"dataset_info.json' cannot be understood"):
        rb.open(folder, split="train")
    edit(info, lambda info: info.update(fileFormat="array_record", name="other"))
    with pytest.raises(rb.Error, match="stored as 'array_record'"):
        rb.open(folder, split="test")


def old(kind, content):
    return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}


def test_the_older_forms_of_features_json(tfds, toy, folder):
    today = rb.open(folder, split="train").schema
    (folder / "features.json").write_text(json.dumps(toy[0].info.features.to_json()))
    assert "proto_cls" in (folder / "features.json").read_text()
    assert rb.open(folder, split="train").schema == today

    label = old("class_label_feature.ClassLabel", {"num_classes": 3})
    objects = {"box": old("bounding_boxes.BBoxFeature", {}), "label": label}
    image = {"shape": [None, None, 3], "dtype": "uint8", "encoding_format": "png"}
    video = {"shape": [None, None, None, 3], "encoding_format": "png", "ffmpeg_extra_args": []}
    rows = {"shape": [None, 2], "dtype": "int16"}
    members = {
        "png": old("image_feature.Image", image),
        "video": old("video_feature.Video", video),
        "text": old("text_feature.Text", {}),
        "pair": old("translation_feature.Translation", {"languages": ["de", "en"]}),
        "some": old("translation_feature.TranslationVariableLanguages", {"languages": None}),
        "rows_none": old("feature.Tensor", rows),
        "rows_zlib": old("feature.Tensor", rows | {"encoding": "zlib"}),
        "objects": old(
            "sequence_feature.Sequence",
            {"feature": old("features_dict.FeaturesDict", objects), "length": None},
        ),
    }
    oldest = old("features_dict.FeaturesDict", members)
    assert set(tfds.features.FeatureConnector.from_json(copy.deepcopy(oldest))) == set(members)
    members["scalar"] = {"type": "my_package.Custom", "content": {}}
    (folder / "features.json").write_text(json.dumps(oldest))
    ds = rb.open(folder, split="train")
    assert ds.schema == {name: today[name] for name in ds.schema} | {"scalar": rb.Tensor("int64")}
    assert len(ds[:]) == 12


@pytest.mark.parametrize(
    "text", ["", "[]", '{"type": 3}', '{"tensor": {"dtype": "x"}}', "[" * 10**5]
)
def test_a_damaged_description_is_named(folder, text):
    (folder / "features.json").write_text(text)
    with pytest.raises(rb.CorruptFileError, match=r"features.json' cannot be understood"):
        rb.open(folder, split="train")


def test_a_description_of_other_data_is_an_error_and_not_a_wrong_result(folder):
    def change(features):
        members = features["featuresDict"]["features"]
        members["int8_zlib"]["tensor"]["shape"]["dimensions"] = ["2", "2"]
        members["int8_bytes"]["tensor"]["encoding"] = "zlib"
        members["int8_none"]["tensor"]["shape"]["dimensions"] = ["5"]

    edit(folder / "features.json", change)
    for name in ("int8_zlib", "int8_bytes", "int8_none"):
        with pytest.raises(rb.SchemaError, match=f"record 0, field '{name}'"):
            rb.open(folder, [name], split="train")[:]


def test_bridge_episodes(tfds, shared):
    folder = shared / "tfrecord" / "tfds_bridge"
    ds = rb.open(folder, split="val")
    assert len(ds) == 25 and ds[0]["steps/observation/image_0"].shape[1:] == (64, 64, 3)
    theirs = list(tfds.builder_from_directory(str(folder)).as_dataset("val").take(4))
    assert dict(flat(theirs[0])).keys() == ds.schema.keys()
    assert_reads_as_tfds(ds.select(range(4)), theirs, lambda name: "/image_" in name)
