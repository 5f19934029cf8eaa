"""Budgets and packing under maps that give a record another length in every epoch."""

import itertools

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory, flat, lognormal_lengths, token_columns

COUNT, LIMIT = 1200, 2048
LENGTHS = lognormal_lengths(COUNT, 150, 1500)

# A record's new length from its stored one, and the least share of the limit that is to be filled.
CHANGES = {
    "crop": (lambda n, rng: min(n, 128), 0.9),
    "crop of the few longest": (lambda n, rng: min(n, 1000), 0.85),
    "crop to a random length": (lambda n, rng: rng.integers(n) + 1, 0.4),
    "dropped tokens": (lambda n, rng: rng.binomial(n, 0.9), 0.75),
    "split tokens": (lambda n, rng: n + rng.binomial(n, 0.1), 0.75),
    "three speeds": (lambda n, rng: round(n * rng.choice([0.9, 1, 1.1])), 0.7),
    "unrelated": (lambda n, rng: rng.integers(150, 170), 0.85),
    "rarely longer": (lambda n, rng: min(2 * n, LIMIT) if rng.random() < 0.002 else n, 0.4),
}
SIZES = {"budget": rb.Budget("tokens", LIMIT), "pack": rb.Pack("tokens", LIMIT)}


def resized(dataset, change):
    def resize(batch, rng):
        lengths = [change(length, rng) for length in batch["tokens"].lengths.tolist()]
        values = np.repeat(batch["id"] + 1, lengths)
        return batch | {"tokens": rb.Ragged(values, np.cumsum([0, *lengths]))}

    return dataset.map(resize, random=True)


def stored(lengths=LENGTHS):
    return rb.Dataset(Memory(token_columns(lengths)))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CHANGES)
def test_every_epoch_is_whole_within_the_limit_and_well_filled(name, size):
    change, fill = CHANGES[name]
    loader = rb.Loader(resized(stored(), change), SIZES[size], shuffle=True, pad=True)
    steps = len(loader)
    for _ in range(3):
        batches = list(loader)
        assert (len(batches), sorted(flat(batches))) == (steps, list(range(COUNT)))
        assert max(batch["tokens"].size for batch in batches) <= LIMIT
        tokens = sum(batch["tokens_length"].sum() for batch in batches)
        assert tokens == sum(np.count_nonzero(batch["tokens"]) for batch in batches)
        assert tokens > fill * LIMIT * steps


@pytest.mark.parametrize("later", [lambda ds: ds, lambda ds: ds.map(lambda batch: batch)])
def test_crop_of_records_far_over_the_budget_fills_it_exactly(later):
    cropped = later(resized(stored(np.tile([90, 9000], 40)), lambda n, rng: min(n, 256)))
    assert next(iter(rb.Loader(cropped, rb.Budget("tokens", 1024), pad=True)))["tokens"].shape == (
        4,
        256,
    )


def test_rare_part_that_is_not_cropped_is_planned_for():
    cropped = resized(stored(np.full(3000, 500)), lambda n, rng: 10)
    both = rb.concat([cropped.select(range(1001)), stored(np.array([500])), cropped])
    batches = list(rb.Loader(both, rb.Budget("tokens", 500), shuffle=True, pad=True))
    assert max(batch["tokens"].size for batch in batches) == 500


@pytest.mark.parametrize("size", SIZES)
def test_batches_that_are_drawn_again_are_the_same_on_resume_and_with_any_threads(size):
    is_planned = [False]

    def grow_once_planned(length, rng):
        return length + 40 * (is_planned[0] and rng.random() < 0.05)

    def batches(state=None, **options):
        is_planned[0] = False
        dataset = resized(stored(np.full(400, 256)), grow_once_planned)
        loader = rb.Loader(dataset, SIZES[size], shuffle=True, pad=True, **options)
        if state:
            loader.load_state_dict(state)
        assert len(loader) == 50
        is_planned[0] = True
        return [(b["id"].tolist(), b["tokens"].size, loader.state_dict()) for b in loader]

    unbroken = batches(threads=1)
    assert {cells for _, cells, _ in unbroken} == {LIMIT}
    assert batches(threads=3) == unbroken
    assert batches(unbroken[19][2]) == unbroken[20:]


def test_ranks_plan_alike():
    dataset, seen = resized(stored(LENGTHS[:300]), CHANGES["split tokens"][0]), []
    for rank in range(3):
        seen.append(list(rb.Loader(dataset, SIZES["pack"], shuffle=True, rank=rank, world_size=3)))
    assert len(set(map(len, seen))) == 1
    assert sorted(flat(itertools.chain(*seen))) == list(range(300))


def test_budget_counts_the_rounding_of_lengths_that_move():
    dataset = resized(stored(LENGTHS[:300]), CHANGES["rarely longer"][0])
    loader = rb.Loader(dataset, SIZES["budget"], shuffle=True, pad=rb.Pad(multiple=64))
    assert max(batch["tokens"].size for _ in range(5) for batch in loader) <= LIMIT


def test_random_map_that_keeps_lengths_is_not_run_on_every_record():
    dataset = stored(lognormal_lengths(20_000))
    assert len(rb.Loader(resized(dataset, lambda n, rng: n), SIZES["pack"])) > 0
    assert dataset.source.records_read < 2000


def test_length_that_some_draws_take_over_the_limit_is_refused_before_any_batch():
    dataset = resized(stored(np.full(50, 2000)), CHANGES["three speeds"][0])
    with pytest.raises(rb.SchemaError, match="length of 2200 in some draws is over the budget"):
        len(rb.Loader(dataset, SIZES["budget"]))
