"""`Loader(workers=)` changes only the speed."""

import gc
import multiprocessing
import os
import pickle
import signal

import numpy as np
import pytest
from support import assert_same, run_python

import ragbag as rb
from ragbag.loader import lengths
from ragbag.loader.stats import Stats

COUNT = 90


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    path = f"{tmp_path_factory.mktemp('workers')}/data/"
    records = [{"id": n, "t": np.arange(2 + n % 9), "text": "é" * n} for n in range(COUNT)]
    rb.write(path, records, shard_size=2000)
    return rb.open(path)


def augment(batch, rng):
    cut = [tokens[: rng.integers(1, len(tokens) + 1)] for tokens in batch["t"]]
    return batch | {"t": cut, "noise": rng.random(len(cut))}


def comparable(batch):
    return {
        name: list(column) if isinstance(column, rb.Ragged) else column
        for name, column in batch.items()
    }


def two_epochs(loader):
    return [[comparable(batch), repr(loader.state_dict())] for _ in range(2) for batch in loader]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (7, {}),
        (7, {"shuffle": True, "pad": True, "seed": 3}),
        (4, {"shuffle": "window", "rank": 1, "world_size": 3, "drop_last": True}),
        (rb.Budget("t", 40), {"shuffle": True, "pad": rb.Pad(multiple=4)}),
        (rb.Pack("t", 16, rows=2), {"shuffle": True}),
    ],
)
def test_batches_states_and_draws_equal_those_without_workers(ds, size, options):
    mapped = rb.mix(
        [ds.map(augment, random=True), ds.select(range(9)).map(augment, random=True)], [3, 1]
    )
    plain, with_workers = (rb.Loader(mapped, size, workers=n, **options) for n in (0, 2))
    assert_same(two_epochs(with_workers), two_epochs(plain))
    assert with_workers.stats().records == plain.stats().records
    assert not multiprocessing.active_children()


def test_a_state_or_a_copy_resumes_with_any_workers(ds):
    def loader(workers):
        return rb.Loader(ds.map(augment, random=True), 8, shuffle=True, workers=workers)

    first, resumed = loader(2), loader(3)
    batches = iter(first)
    for _ in range(5):
        next(batches)
    resumed.load_state_dict(first.state_dict())
    copy, expected = pickle.loads(pickle.dumps(first)), list(map(comparable, loader(0)))[5:]
    for rest in (batches, resumed, copy):
        assert_same(list(map(comparable, rest)), expected)


def test_maps_run_in_the_workers_and_see_each_epochs_settings(ds):
    settings = {"strength": 0}

    def note(batch):
        return {"seen": np.tile([os.getpid(), settings["strength"]], (len(batch["id"]), 1))}

    loader = rb.Loader(ds.map(note), 3, workers=2)
    for settings["strength"] in (1, 2):
        pids, strengths = np.concatenate([batch["seen"] for batch in loader]).T
        assert len(set(pids) - {os.getpid()}) == len(set(pids)) == 2
        assert set(strengths) == {settings["strength"]}
    assert loader.stats().seconds_in_maps > 0


def test_the_advice_knows_of_workers():
    assert "more workers" in Stats(1, 1, 1.0, 0.9, 1.9, workers=2).advice
    assert not Stats(1, 1, 1.0, 0.9, 0.6, workers=8).advice


@pytest.mark.filterwarnings("error")
def test_spawned_workers_run_a_lambda(ds, monkeypatch):
    mapped = ds.map(lambda batch, rng: {"x": batch["id"] + rng.random()}, random=True)
    expected = list(rb.Loader(mapped, 32, shuffle=True))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert_same(list(rb.Loader(mapped, 32, shuffle=True, workers=1)), expected)


def test_large_batches_belong_to_the_consumer(ds, torch):
    mapped = ds.map(lambda batch: {"x": np.repeat(batch["id"][:, None], 2**14, axis=1)})
    batches = list(rb.Loader(mapped, 9, to="torch", workers=2))
    batches[0]["x"].zero_()
    firsts = torch.cat([batch["x"].unique(dim=1)[:, 0] for batch in batches])
    assert firsts.tolist() == [0] * 9 + list(range(9, COUNT))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "In worker"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            rb.Error,
            "worker .* died of signal SIGKILL",
        ),
    ],
)
def test_a_failure_ends_the_loop_and_leaves_the_state_true(ds, fault, error, message):
    loader = rb.Loader(ds.map(lambda b: fault() if 50 in b["id"] else b), 5, workers=2)
    seen = []
    with pytest.raises(error, match=message):
        for batch in loader:
            seen += batch["id"].tolist()
    assert not multiprocessing.active_children()
    assert len(seen) == 50 if error is ZeroDivisionError else len(seen) <= 50
    plain = rb.Loader(ds.map(lambda b: b), 5)
    plain.load_state_dict(loader.state_dict())
    assert seen + [n for batch in plain for n in batch["id"]] == list(range(COUNT))


def test_an_abandoned_loop_ends_its_workers(ds):
    batches = iter(rb.Loader(ds, 2, workers=2))
    next(batches)
    assert len(multiprocessing.active_children()) == 2
    del batches
    gc.collect()
    assert not multiprocessing.active_children()


def test_a_program_may_end_in_the_middle_of_a_loop(ds):
    code = """
        import sys, threading, ragbag as rb
        sys.stderr = sys.stdout
        def stall(batch):
            return threading.Event().wait() if batch["id"][0] else batch
        batches = iter(rb.Loader(rb.open(sys.argv[1]).map(stall), 8, workers=2))
        print(len(next(batches)["id"]))
    """
    assert run_python(code, ds.source.files[0].name) == "8\n"


def test_workers_measure_the_lengths_that_a_map_makes(ds, monkeypatch):
    monkeypatch.setattr(lengths, "CHUNK_RECORDS", 16)
    here = []

    def tokenize(batch):
        here.extend(batch["id"])
        return {"ids": [np.ones(len(text) + 1, int) for text in batch["text"]]}

    steps = len(rb.Loader(ds.map(tokenize), rb.Budget("ids", 200), workers=2))
    assert len(here) < COUNT
    assert steps == len(rb.Loader(ds.map(tokenize), rb.Budget("ids", 200)))
