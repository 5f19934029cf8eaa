import pickle

import numpy as np
import pytest

import ragbag as rb

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
COUNT = 50


@pytest.fixture(scope="module", params=["data.arrow", "data.tfrecord"])
def dataset(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / request.param
    records = (
        {
            "id": n,
            "half": np.full(3, n, "bfloat16"),
            "tokens": np.full((2, n % 4), n, "uint16"),
            "large": np.full(20_000, n, "float32"),
            "text": str(n),
            "words": ["w"] * (n % 3),
            "json": {"n": n},
            "steps": [np.arange(k) for k in range(n % 3)],
        }
        for n in range(COUNT)
    )
    rb.write(path, records, {"steps": rb.List(rb.Tensor("int64", (None,)))})
    return rb.open(path)


def check(batches):
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == list(range(COUNT))
    for batch in batches:
        ids = batch["id"].tolist()
        assert type(batch) is dict
        assert batch["half"].dtype == torch.bfloat16
        assert batch["half"][:, 0].tolist() == batch["large"][:, -1].tolist() == ids
        assert batch["tokens"].record_shape == (2, None)
        assert batch["tokens"].values.dtype == torch.uint16
        assert [row.tolist() for row in batch["tokens"]] == [[[n] * (n % 4)] * 2 for n in ids]
        assert batch["text"] == list(map(str, ids))
        assert batch["words"] == [["w"] * (n % 3) for n in ids]
        assert batch["json"] == [{"n": n} for n in ids]
        assert isinstance(batch["steps"], rb.Nested)
        assert batch["steps"].items.record_shape == (None,)
        assert [[len(step) for step in row] for row in batch["steps"]] == [
            list(range(n % 3)) for n in ids
        ]


@pytest.mark.parametrize(
    ("workers", "start"), [(0, None), (1, "fork"), (4, "fork"), (1, "spawn"), (1, "forkserver")]
)
def test_each_record_once(dataset, workers, start):
    dataset[0]
    check(list(DataLoader(dataset, 8, True, num_workers=workers, multiprocessing_context=start)))


def test_batches_of_one_keep_their_form(dataset):
    check(list(DataLoader(dataset, 1)))


def test_inside_torch_wrappers(dataset):
    halves = torch.utils.data.random_split(dataset, [0.5, 0.5])
    check(list(DataLoader(torch.utils.data.ConcatDataset(halves), 8)))


def edit_then_collate(records):
    assert type(records) is list
    for record in records:
        record["id"] = record["id"] + 100
        record["tokens"] = record["tokens"][:, :1]
        record["extra"] = 0.5
    batch = torch.utils.data.default_collate(records)
    batch["doubled"] = batch["id"].mul(2)
    return batch


@pytest.mark.parametrize("workers", [0, 2])
def test_edits_in_a_collate_fn_are_kept(dataset, workers):
    batch = next(iter(DataLoader(dataset, 4, collate_fn=edit_then_collate, num_workers=workers)))
    assert batch["doubled"].tolist() == [200, 202, 204, 206]
    assert batch["tokens"].lengths.tolist() == [0, 1, 1, 1]
    assert batch["extra"].tolist() == [0.5] * 4


def noise(batch, rng):
    return {"x": rng.random(len(batch["id"]))}


def test_random_maps_differ_by_worker_and_epoch_and_follow_torchs_seed(dataset):
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(
            dataset.map(noise, random=True), 5, num_workers=2, persistent_workers=True
        )
        return [x for _ in range(2) for batch in loader for x in batch["x"].tolist()]

    first = epochs()
    assert len(set(first)) == 2 * COUNT
    assert epochs() == first


@pytest.mark.parametrize("name", ["data.arrow", "data.tfrecord"])
def test_a_pickled_dataset_does_not_grow_with_its_records(tmp_path, name):
    sizes = []
    for count in (10, 200_000):
        rb.write(tmp_path / name, {"id": np.arange(count)}, overwrite=True)
        sizes.append(len(pickle.dumps(rb.open(tmp_path / name))))
    assert sizes[1] < sizes[0] + 20


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinning(dataset):
    batch = next(iter(DataLoader(dataset, 4, num_workers=1, pin_memory=True)))
    assert batch["tokens"].values.is_pinned()
    assert batch["tokens"].to("cuda").padded().is_cuda
