"""Loader states that each release saved, with the batches that their epochs had left.

Never rewrite one. For a new version of the state, add a file:
`python tests/loader/test_golden_states.py tests/loader/golden/NAME.json`.
"""

import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ragbag as rb

GOLDEN = Path(__file__).parent / "golden"
BUDGET, PACK = rb.Budget("tokens", 48), rb.Pack("tokens", 24, 2)
SHUFFLED, WINDOW = {"shuffle": True}, {"shuffle": "window"}
WEIGHTED = SHUFFLED | {"weights": np.arange(120) % 7}


def arrow():
    return rb.open(GOLDEN / "arrow")


def parquet():
    """Six files of four row groups each."""
    return rb.open(GOLDEN / "parquet")


def mix(weights, **options):
    return rb.mix([arrow().select(range(90)), arrow().select(range(90, 120))], weights, **options)


def parquet_mix(weights=(1, 1)):
    return rb.mix([parquet().select(range(60)), parquet().select(range(60, 120))], weights)


def cut(batch):
    return batch | {"tokens": [row[:5] for row in batch["tokens"]]}


def crop(batch, rng):
    return batch | {"tokens": [row[rng.integers(len(row)) :][:5] for row in batch["tokens"]]}


# The dataset, the Loader's options, the epoch, and (batch_size, ranks, steps) for each part of the
# epoch that came before the state. The run resumes with the last batch_size and ranks.
CASES = {
    "stored": (arrow, {}, 0, [(7, 1, 3)]),
    "shuffled": (arrow, SHUFFLED | {"seed": 5}, 2, [(7, 1, 3)]),
    "drop_last": (arrow, SHUFFLED | {"drop_last": True}, 1, [(7, 2, 3)]),
    "between_epochs": (arrow, SHUFFLED, 0, [(60, 1, 2)]),
    "resized": (arrow, SHUFFLED, 1, [(4, 2, 2), (BUDGET, 3, 2), (PACK, 1, 2), (5, 2, 1)]),
    "weights": (arrow, WEIGHTED, 3, [(7, 1, 5)]),
    "weights_resized": (arrow, WEIGHTED, 1, [(BUDGET, 2, 2), (6, 3, 1)]),
    "budget_stored": (arrow, {}, 0, [(BUDGET, 1, 4)]),
    "budget": (arrow, SHUFFLED, 1, [(BUDGET, 3, 2)]),
    "pack": (arrow, SHUFFLED, 1, [(PACK, 2, 3)]),
    "budget_cut": (lambda: arrow().map(cut), SHUFFLED, 1, [(BUDGET, 1, 3)]),
    "budget_crop": (lambda: arrow().map(crop, random=True), SHUFFLED, 1, [(BUDGET, 2, 2)]),
    "pack_crop": (lambda: arrow().map(crop, random=True), SHUFFLED, 0, [(PACK, 1, 2)]),
    "mix": (lambda: mix([0.6, 0.4]), SHUFFLED, 0, [(7, 1, 5)]),
    "mix_stored": (lambda: mix([0.7, 0.3]), {}, 2, [(7, 2, 3)]),
    "mix_sized": (lambda: mix([1, 1], size=70), SHUFFLED, 0, [(7, 1, 3)]),
    "mix_sized_later": (lambda: mix([1, 1], size=70), SHUFFLED, 3, [(4, 2, 2), (5, 1, 1)]),
    "mix_sized_pack": (lambda: mix([2, 1], size=75).map(cut), SHUFFLED, 2, [(PACK, 1, 2)]),
    "mix_sized_window": (lambda: mix([1, 1], size=70), WINDOW, 1, [(7, 1, 3)]),
    "split": (lambda: arrow().split([0.8, 0.2], seed=3)[0], SHUFFLED, 1, [(7, 1, 3)]),
    "split_middle": (lambda: arrow().split([20, 70, 30])[1], {}, 0, [(BUDGET, 1, 3)]),
    "split_mix": (lambda: mix([3, 1], size=80).split([0.9, 0.1])[0], SHUFFLED, 2, [(7, 1, 3)]),
    "concat": (lambda: rb.concat([parquet(), arrow().select([5, 3])]), SHUFFLED, 0, [(9, 1, 3)]),
    "window": (arrow, WINDOW, 1, [(7, 1, 4)]),
    "window_resized": (arrow, WINDOW, 0, [(4, 2, 3), (BUDGET, 3, 1), (5, 1, 2)]),
    "parquet": (parquet, SHUFFLED, 1, [(7, 2, 3)]),
    "parquet_mix": (parquet_mix, SHUFFLED, 0, [(7, 1, 3)]),
    "parquet_window": (parquet, WINDOW, 1, [(7, 1, 4)]),
    "parquet_window_resized": (parquet, WINDOW, 0, [(4, 2, 3), (PACK, 3, 1)]),
    "parquet_window_split": (lambda: parquet().split([0.9, 0.1])[0], WINDOW, 0, [(7, 1, 4)]),
}


def resumed_ranks(name, size, world, state):
    dataset, options = CASES[name][:2]
    ranks = [rb.Loader(dataset(), size, rank=n, world_size=world, **options) for n in range(world)]
    for loader in ranks:
        if state is None:
            loader.set_epoch(CASES[name][2])
        else:
            loader.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def take(ranks, steps=None):
    return [[batch["id"].tolist() for batch in itertools.islice(each, steps)] for each in ranks]


def records_in(taken):
    return [number for rank in taken for batch in rank for number in batch]


@pytest.fixture(params=sorted(path.name for path in GOLDEN.glob("*.json")))
def saved(request):
    return json.loads((GOLDEN / request.param).read_text())


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_with_the_same_batches(saved, name):
    size, world, _ = CASES[name][3][-1]
    assert take(resumed_ranks(name, size, world, saved[name]["state"])) == saved[name]["left"]


@pytest.mark.parametrize("name", [name for name in CASES if name != "drop_last"])
def test_it_resumes_on_other_ranks_and_is_saved_again(saved, name):
    ranks = resumed_ranks(name, 3, 2, saved[name]["state"])
    seen = records_in(take(ranks, 2))
    seen += records_in(take(resumed_ranks(name, 10, 1, ranks[0].state_dict())))
    assert sorted(seen) == sorted(records_in(saved[name]["left"]))


def test_mix_of_parquet_may_change_its_weights_once_it_is_saved_again(saved):
    loader = resumed_ranks("parquet_mix", 7, 1, saved["parquet_mix"]["state"])[0]
    seen = records_in(take([loader], 2))
    changed = rb.Loader(parquet_mix([1, 3]), 7, shuffle=True)
    changed.load_state_dict(loader.state_dict())
    assert set(records_in(take([changed], 2))) <= set(records_in(saved["parquet_mix"]["left"])) - {
        *seen
    }


def reweighted(weights, size, state=None):
    loader = rb.Loader(mix(weights, size=100), size, shuffle=True)
    if state:
        loader.load_state_dict(state)
    return loader


def test_mix_whose_weights_changed_resumes_with_the_same_batches():
    saved = json.loads((GOLDEN / "v2.json").read_text())["reweighted"]
    assert take([reweighted([1, 2], 7, saved["state"])]) == saved["left"]


def save_reweighted():
    state = None
    for weights, size in ([4, 1], PACK), ([1, 1], BUDGET), ([1, 2], 7):
        loader = reweighted(weights, size, state)
        take([loader], 2)
        state = loader.state_dict()
    return {"state": state, "left": take([reweighted([1, 2], 7, state)])}


def save(name):
    state = None
    for size, world, steps in CASES[name][3]:
        ranks = resumed_ranks(name, size, world, state)
        take(ranks, steps)
        state = ranks[0].state_dict()
    return {"state": state, "left": take(resumed_ranks(name, size, world, state))}


if __name__ == "__main__":
    lines = [f'"reweighted": {json.dumps(save_reweighted())}']
    for name in CASES:
        # With so little cache and memory, an epoch has several windows.
        os.environ["RAGBAG_CACHE_LIMIT"] = "20kB" if "window" in name else "1GB"
        with mock.patch("ragbag.loader.window_shuffle.usable_memory", lambda: 2**13):
            lines.append(f'"{name}": {json.dumps(save(name), separators=(",", ":"))}')
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
