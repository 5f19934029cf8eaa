"""Every record gets its share: under weights=, and in mixes over a whole run."""

import collections
import itertools
import json
import pickle
import random

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory, flat, ids, lognormal_lengths, numbers, token_columns

COUNT = 6000
LAYOUTS = {
    "alternating": np.arange(COUNT) % 2,
    "period of 3": np.arange(COUNT) % 3,
    "period of 8": np.arange(COUNT) % 8 // 3,
    "sorted": np.arange(COUNT) * 3 // COUNT,
    "random": np.random.default_rng(0).integers(0, 3, COUNT),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("by_class", [(1, 3, 2), (1, 20, 0.01)])
def test_each_class_gets_its_weight_in_every_epoch(layout, by_class):
    classes = LAYOUTS[layout]
    weights = np.array(by_class)[classes]
    due = np.bincount(classes, weights) * COUNT / weights.sum()
    loader = rb.Loader(numbers(COUNT), COUNT, shuffle=True, weights=weights)
    drawn = np.array([np.bincount(classes[flat(loader)], minlength=len(due)) for _ in range(40)])
    assert (drawn.sum(1) == COUNT).all()
    deviation = np.sqrt(due * (1 - due / COUNT))  # of independent draws, which vary more
    assert (np.abs(drawn - due) < 4 * deviation).all()
    assert (np.abs(drawn.mean(0) - due) < 4 * deviation / np.sqrt(40)).all()


def test_weights_are_rounded_without_favouring_a_place():
    weights = np.array([0.3, 0.9, 0, 2.45, 0.05, 1, 2.3])
    loader = rb.Loader(numbers(7), 7, shuffle=True, weights=weights)
    times = np.array([np.bincount(flat(loader), minlength=7) for _ in range(1500)])
    assert (np.abs(times - weights) < 1).all()
    assert np.abs(times.mean(0) - weights).max() < 0.05


def dataset(number, count):
    """Its ids are `10_000 * number` and up."""
    columns = token_columns(lognormal_lengths(count, 5, 20))
    columns["id"] = columns["id"] + 10_000 * number
    return rb.Dataset(Memory(columns, f"dataset {number}"))


def times_of(seen, number, count):
    seen = np.array(seen, np.int64)
    return np.bincount(seen[seen // 10_000 == number] % 10_000, minlength=count)


def unchanged(batch):
    return batch


SIZES = {"records": 16, "budget": rb.Budget("tokens", 60), "pack": rb.Pack("tokens", 40, 2)}


@pytest.mark.parametrize("shuffle", [False, True, "window"])
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_mix_goes_on_through_each_dataset_evenly(size, shuffle):
    counts = [500, 37, 130]
    mixed = rb.mix(list(itertools.starmap(dataset, enumerate(counts))), [3, 2, 3], size=200)
    loader, seen = rb.Loader(mixed.map(unchanged), size, shuffle=shuffle), []
    for epoch in range(1, 9):
        steps, batches = len(loader), list(loader)
        assert len(batches) == steps
        seen += flat(batches)
        if epoch == 1:
            assert sorted(seen) == sorted(mixed[:]["id"].tolist())
        for number, (count, each) in enumerate(zip(counts, [75, 50, 75], strict=True)):
            times = times_of(seen, number, count)
            assert times.sum() == epoch * each
            assert times.max() - times.min() <= 1


def test_samples_of_any_size_take_turns_and_stay_spread():
    choices = random.Random(0)
    for _ in range(40):
        count = choices.randint(2, 200)
        size, times = choices.randint(1, count - 1), np.zeros(count, int)
        loader = rb.Loader(rb.mix([numbers(count)], [1], size=size), size)
        for _ in range(2 * count // size + 1):
            taken = flat(loader)
            times[taken] += 1
            assert len(set(taken)) == size
            assert times.max() - times.min() <= 1
            assert abs(sum(number < count / 2 for number in taken) - size / 2) <= 2


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: rb.concat([inner, dataset(1, 5)]),
        lambda inner: rb.mix([inner, dataset(1, 5)], [1, 1], size=40),
        lambda inner: rb.mix([inner, dataset(1, 5)], [1, 1], size=120),
    ],
)
def test_mix_goes_on_inside_another_dataset(around):
    loader = rb.Loader(around(rb.mix([dataset(0, 160)], [1], size=40)), 50, shuffle=True)
    assert times_of([n for _ in range(8) for n in flat(loader)], 0, 160).min() >= 1


def only_ids(batch):
    return {"id": batch["id"]}


def windows_as_ids(dataset):
    windows = dataset.windows("tokens", 1, across=False)
    return windows.map(lambda batch: {"id": batch["tokens"][:, 0] - 1})


@pytest.mark.parametrize("size", [50, SIZES["budget"]], ids=["records", "budget"])
@pytest.mark.parametrize(
    ("view", "wanted"),
    [
        (lambda m: m.filter(lambda b: b["id"] % 3 > 0), [n for n in range(160) if n % 3]),
        (
            lambda m: m.filter(lambda b: b["id"] > 9).map(unchanged).filter(lambda b: b["id"] < 99),
            range(10, 99),
        ),
        (lambda m: rb.mix([m.filter(lambda b: b["id"] < 99)], [1]), range(99)),
        (lambda m: rb.concat([m, m]).filter(lambda b: b["id"] < 99), range(99)),
    ],
)
def test_mix_goes_on_under_a_filter_and_keeps_its_length(view, wanted, size):
    filtered = view(rb.mix([dataset(0, 160)], [1], size=40))
    loader = rb.Loader(filtered, size, shuffle=True)
    epochs = [flat(loader) for _ in range(24)]
    assert sorted(epochs[0]) == sorted(filtered["id"].tolist())
    assert set(map(len, epochs)) == {len(filtered)}
    assert set(itertools.chain(*epochs)) == set(wanted)


@pytest.mark.parametrize(
    "view",
    [
        windows_as_ids,
        lambda m: m.filter(lambda batch: batch["tokens"].lengths > 0)[["id"]],
        lambda m: rb.mix([m], [1]).map(only_ids),
    ],
)
def test_mix_goes_on_under_views_that_read_only_some_fields(view):
    loader = rb.Loader(view(rb.mix([dataset(0, 160)], [1], size=40)), 500)
    assert {n for _ in range(16) for n in flat(loader)} == set(range(160))


def test_filter_of_a_mix_must_give_the_same_answers_when_it_runs_again():
    sample, seen = rb.mix([numbers(99)], [1], size=9), set()
    with pytest.raises(rb.Error, match="keeps other records"):
        sample.filter(lambda r: not (r["id"] in seen or seen.add(r["id"])), batched=False)
    limit = 50
    loader = rb.Loader(sample.filter(lambda batch: batch["id"] < limit), 9)
    limit = 20
    assert max(flat(loader)) > limit
    with pytest.raises(rb.Error, match="keeps other records"):
        flat(loader)


def test_zip_refuses_a_mix_whose_records_would_lose_their_partners():
    sample, partners = rb.mix([numbers(99)], [1], size=9), numbers(9).rename({"id": "other"})
    with pytest.raises(rb.Error, match="Zip the datasets first"):
        rb.zip([partners, sample.map(unchanged)])
    loader = rb.Loader(rb.zip([partners, sample.select(slice(None))]), 9)
    assert flat(loader) == flat(loader) == sample["id"].tolist()


def test_selections_and_weights_keep_to_the_records_that_they_were_chosen_for():
    mixed = rb.mix([numbers(1000)], [1], size=100)
    is_even = mixed[:]["id"] % 2 == 0
    for loader in (
        rb.Loader(mixed.select(is_even), 10),
        rb.Loader(mixed, 10, shuffle=True, weights=is_even),
    ):
        assert all(number % 2 == 0 for _ in range(3) for number in flat(loader))


def test_mix_goes_on_under_weights_that_follow_its_datasets():
    mixed = rb.mix([dataset(0, 200), dataset(1, 20)], [1, 1], size=40)
    loader = rb.Loader(mixed, 10, shuffle=True, weights=mixed[:]["id"] < 10_000)
    assert sorted(n for _ in range(10) for n in flat(loader)) == sorted([*range(200)] * 2)


def test_mix_too_small_for_a_dataset_says_so():
    with pytest.warns(UserWarning, match="take any from dataset 1"):
        rb.mix([numbers(50), numbers(50)], [1000, 1], size=20)


COUNTS = [400, 300, 50]
DATASETS = list(itertools.starmap(dataset, enumerate(COUNTS)))


def ranks_of(weights, size=None, state=None, batch_size=8, world=1, shuffle=True):
    mixed = rb.mix(DATASETS[: len(weights)], weights, size=size).map(unchanged)
    ranks = [
        rb.Loader(mixed, batch_size, shuffle=shuffle, rank=rank, world_size=world)
        for rank in range(world)
    ]
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def take(ranks, steps):
    """The records of some steps, which go on into later epochs, in the order of the steps."""
    streams = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in ranks]
    return [number for _ in range(steps) for each in streams for number in flat([next(each)])]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_after_new_weights_no_record_repeats_before_its_dataset_is_through(size, shuffle):
    before = ranks_of([4, 3], batch_size=size, shuffle=shuffle)
    seen = take(before, 12)
    after = ranks_of([1, 4], state=before[0].state_dict(), batch_size=size, shuffle=shuffle)
    later = flat(after[0])
    assert np.mean(np.array(later) >= 10_000) == pytest.approx(0.8, abs=0.01)
    for number, count in enumerate(COUNTS[:2]):
        first_pass = [each for each in seen + later if each // 10_000 == number][:count]
        assert len(set(first_pass)) == len(first_pass)
        if size == 16 and not shuffle:
            assert first_pass == sorted(first_pass)


@pytest.mark.parametrize("view", [lambda m: m.map(only_ids), lambda m: m[["id"]]])
@pytest.mark.parametrize("weights", [[1, 3], [0, 1]])
def test_new_weights_give_the_same_records_whichever_fields_are_read(tmp_path, view, weights):
    rb.write(tmp_path / "a.arrow", {"id": np.arange(100), "other": np.arange(100)})
    halves = rb.open(tmp_path / "a.arrow").split([0.5, 0.5])

    def after_change(view):
        before, after = (rb.Loader(view(rb.mix(halves, w, size=40)), 10) for w in ([1, 1], weights))
        take([before], 2)
        after.load_state_dict(before.state_dict())
        return take([after], 9)

    assert after_change(view) == after_change(lambda mixed: mixed)


def test_each_pass_after_new_weights_has_an_order_of_its_own():
    before = ranks_of([1, 1, 0])
    take(before, 3)
    passes = np.reshape(take(ranks_of([0, 0, 1], 200, before[0].state_dict(), 10), 15), (3, 50))
    assert all(sorted(each) == list(range(20_000, 20_050)) for each in passes.tolist())
    neighbours = [set(itertools.pairwise(each)) for each in passes.tolist()]
    assert len(neighbours[0] & neighbours[1]) < 6


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_weights_ranks_and_batching_may_all_change_again_and_again(shuffle):
    choices = random.Random(0)
    for _ in range(6):
        seen, state = [], None
        for _ in range(4):
            weights = [choices.choice([0, 1, 2, 5]) for _ in range(2)] + [choices.randint(1, 2)]
            size, batch_size = choices.choice([None, 300]), choices.choice(list(SIZES.values()))
            ranks = ranks_of(weights, size, state, batch_size, choices.randint(1, 3), shuffle)
            seen += take(ranks, choices.randint(1, 25))
            state = ranks[0].state_dict()
        (loader,) = ranks_of([8, 6, 1], 1500, state, 100, shuffle=shuffle)
        seen += [number for _ in range(4) for number in flat(loader)]
        for number, count in enumerate(COUNTS):
            assert np.ptp(times_of(seen, number, count)) <= 1


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_run_with_changed_weights_resumes_exactly(size):
    before = ranks_of([1, 1], 200)
    take(before, 40)
    (loader,) = ranks_of([1, 3, 1], 150, before[0].state_dict(), size)
    states, unbroken = [], []
    for _ in range(2):
        assert loader.steps_left() <= len(loader)
        for batch in loader:
            unbroken.append(batch["id"].tolist())
            states.append((loader.state_dict(), pickle.dumps(loader)))
    for step, (state, pickled) in enumerate(states[:-1], 1):
        for resumed in *ranks_of([1, 3, 1], 150, state, size), pickle.loads(pickled):
            tail = [ids(resumed) for _ in range(resumed.epoch, loader.epoch)]
            assert list(itertools.chain(*tail)) == unbroken[step:]


def test_new_size_leaves_a_rest_that_the_ranks_can_share():
    for steps in range(1, 6):
        before = ranks_of([1, 1], 100, batch_size=1, world=4)
        take(before, steps)
        after = ranks_of([1, 2], 72, before[0].state_dict(), batch_size=1, world=4)
        assert after[0].steps_left() == round(18 * (1 - steps / 25))


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_random_maps_draw_afresh_after_new_weights(shuffle):
    def loader(weights):
        noisy = rb.mix(DATASETS, weights).map(
            lambda b, rng: {"id": rng.random(len(b["id"]))}, random=True
        )
        return rb.Loader(noisy, 8, shuffle=shuffle)

    before, after = loader([1, 1, 1]), loader([1, 2, 1])
    draws = take([before], 5)
    after.load_state_dict(before.state_dict())
    assert len({*draws, *take([after], 5)}) == 80


def test_mix_of_trillions_may_change_its_weights():
    before = ranks_of([1, 1], 10**12)
    take(before, 5)
    later = take(ranks_of([1, 3], 10**12, before[0].state_dict()), 10)
    assert collections.Counter(number // 10_000 for number in later) == {0: 20, 1: 60}


def test_new_weights_do_not_excuse_other_data():
    state = ranks_of([1, 1, 1])[0].state_dict()
    with pytest.raises(rb.Error, match="Keep every dataset in its place"):
        ranks_of([1, 2], state=state)
    for other in (rb.mix(DATASETS[::-1], [1, 2, 3]), rb.concat(DATASETS)):
        with pytest.raises(rb.Error, match="its order is another"):
            rb.Loader(other, 8, shuffle=True).load_state_dict(state)
