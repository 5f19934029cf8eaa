"""Repositories of the Hugging Face Hub, against what the `datasets` library reads from them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ragbag as rb
from storage import stores

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ragbag")

CONFIGS = """
configs:
- config_name: "no"
  data_files:
  - split: train
    path: [no/b*, no/a*]
  - split: extra
    path: no/more/**
- config_name: en
  default: true
  data_dir: en
- config_name: one
  data_files: one.parquet
"""
FILES = "no/a.parquet no/b.parquet no/more/x/c.parquet en/train.parquet en/dev.parquet one.parquet"


def repository(root, header, names):
    """Each file holds its own name."""
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"name": [name]}), root / name)
    (root / "README.md").write_text(f"---\n{header}\n---\n# A dataset\n")
    return root


def names(path, **options):
    return rb.open(path, **options)[:]["name"]


@pytest.fixture
def load_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    return lambda root, *name: datasets.load_dataset(str(root), *name, cache_dir=tmp_path / "hf")


@pytest.mark.parametrize(
    ("header", "files", "config"),
    [
        (CONFIGS, FILES, None),
        (CONFIGS, FILES, "no"),
        (CONFIGS, FILES, "one"),
        ("license: mit", "a.parquet b/c.parquet", None),
        ("license: mit", "training/a.parquet my_dev/a.parquet x/testing/a.parquet", None),
        ("license: mit", "train2.parquet z_train.parquet val-1.parquet eval.parquet", None),
        (
            "license: mit",
            "data/train_sft-00000-of-00001-0123456789abcdef.parquet data/q-00000-of-00001.parquet",
            None,
        ),
    ],
)
def test_splits_and_configs_are_those_of_datasets(tmp_path, load_dataset, header, files, config):
    root = repository(tmp_path / "repo", header, files)
    theirs = load_dataset(root, config)
    for split, table in theirs.items():
        assert names(root, split=split, config=config) == list(table["name"])
    if len(theirs) > 1:
        with pytest.raises(rb.Error, match="split="):
            rb.open(root, config=config)


def test_a_cache_folder_has_its_splits_and_not_what_map_left(tmp_path, load_dataset):
    files = [f"data/{split}-00000-of-00001.parquet" for split in ("train_a", "train_b", "other")]
    theirs = load_dataset(repository(tmp_path / "repo", "license: mit", " ".join(files)))
    theirs["other"].map(lambda record: {"name": "mapped"})
    folder = theirs["other"].cache_files[0]["filename"].rpartition("/")[0]
    assert names(folder, split="train_b") + names(folder, split="other") == files[1:]
    assert sorted(names(folder, split="all")) == sorted(files)
    with pytest.raises(rb.Error, match="'train_a', 'train_b'"):
        rb.open(folder, split="train")


def test_class_names_come_from_the_card(tmp_path):
    datasets = pytest.importorskip("datasets")
    from datasets.info import DatasetInfosDict
    from huggingface_hub import DatasetCardData

    answers = datasets.ClassLabel(names=["no", "yes", *map(str, range(10))])
    features = datasets.Features(label=answers, tags=[answers], box={"kind": answers})
    card = DatasetCardData()
    DatasetInfosDict(default=datasets.DatasetInfo(features=features)).to_dataset_card_data(card)
    ds = rb.open(repository(tmp_path, card.to_yaml(), "a.parquet"))
    assert ds.metadata["class_names"] == dict.fromkeys(["label", "tags", "box/kind"], answers.names)


def test_what_is_asked_for_must_be_in_the_card(tmp_path):
    repository(tmp_path, CONFIGS.replace("  default: true\n", "").replace('"no"', "no"), FILES)
    assert names(tmp_path, config="no", split="all") == FILES.split()[1::-1] + FILES.split()[2:3]
    with pytest.raises(rb.Error, match=r"configs 'no', 'en', 'one'\. Name one in config="):
        rb.open(tmp_path, split="train")
    with pytest.raises(FileNotFoundError, match="no config 'fr'"):
        rb.open(tmp_path, config="fr")
    with pytest.raises(FileNotFoundError, match=r"no split 'test'.*'train', 'extra'"):
        rb.open(tmp_path, config="no", split="test")
    with pytest.raises(rb.Error, match="config= is for a Hugging Face dataset"):
        rb.open(tmp_path / "en", config="en")
    (tmp_path / "one.parquet").unlink()
    with pytest.raises(FileNotFoundError, match=r"lists 'one\.parquet'"):
        rb.open(tmp_path, config="one")


def test_data_that_the_card_does_not_list_is_named(tmp_path):
    repository(tmp_path, CONFIGS, f"{FILES} no/z.parquet new/a.parquet")
    with pytest.warns(UserWarning, match=r": 'new/a\.parquet', 'no/z\.parquet'\. "):
        assert names(tmp_path, config="no", split="extra") == ["no/more/x/c.parquet"]


def test_a_repository_on_the_hub_opens_as_its_clone_does(request, tmp_path, cache):
    repository(tmp_path, CONFIGS, FILES)
    with stores.hub(request, tmp_path) as hub:
        url, options = "hf://datasets/user/name", {"storage_options": hub.options}
        assert names(url, config="no", split="train", **options) == ["no/b.parquet", "no/a.parquet"]
        assert not any(path.endswith("/main/en") for _, path, _ in hub.server.requests)
        assert names(url, split="validation", **options) == ["en/dev.parquet"]
        assert names(f"{url}/no/**/c.*", **options) == ["no/more/x/c.parquet"]


def test_options_that_would_give_other_records_are_not_ignored(tmp_path):
    repository(tmp_path, "configs: [{config_name: a, data_files: a.json, field: data}]", "")
    (tmp_path / "a.json").write_text('{"data": [{"x": 1}, {"x": 2}]}')
    with pytest.raises(rb.Error, match="its card sets 'field'"):
        rb.open(tmp_path)


def test_a_card_as_windows_saves_it(tmp_path):
    card = repository(tmp_path, CONFIGS, FILES) / "README.md"
    card.write_text(card.read_text(), "utf-8-sig", newline="\r\n")
    assert names(tmp_path, config="one") == ["one.parquet"]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "header",
    [
        "configs: [{config_name: a, data_files: ../outside.parquet}]",
        "configs: [{config_name: a, data_dir: /outside}]",
        "configs: [{data_files: a.parquet}]",
        "configs: [",
        pytest.param("configs: " + "[" * 100_000, id="deep"),
        pytest.param(LAUGHS + "configs: [{config_name: *a40}]", id="aliases"),
    ],
)
def test_a_card_that_makes_no_sense_is_refused(tmp_path, header):
    with pytest.raises(rb.CorruptFileError, match=r"README\.md.*Mend the YAML"):
        rb.open(repository(tmp_path, header, "a.parquet"))


def test_a_lerobot_dataset_opens_from_its_root(tmp_path):
    frames = [f"data/chunk-00{n // 2}/episode_00000{n}.parquet" for n in range(3)]
    repository(tmp_path, "license: mit", " ".join([*frames, "meta/episodes/file-000.parquet"]))
    info = tmp_path / "meta/info.json"
    info.write_text(json.dumps({"codebase_version": "v2.1", "splits": {"train": "0:3"}}))
    assert names(tmp_path) == names(tmp_path, split="train") == frames
    splits = {"train": "0:2", "test": "2:3"}
    info.write_text(json.dumps({"codebase_version": "v2.1", "splits": splits}))
    (tmp_path / "videos").mkdir()
    with pytest.warns(UserWarning, match="'videos/'"):
        assert names(tmp_path, split="test") == frames[2:]
    with pytest.raises(rb.Error, match="'train', 'test'"):
        rb.open(tmp_path)
