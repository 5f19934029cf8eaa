import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest

import ragbag as rb
from loader.sources import (
    Memory,
    Sharded,
    flat,
    ids,
    lognormal_lengths,
    numbers,
    sentences,
    token_columns,
)
from ragbag.loader import cursor

COUNT = 61
SIZES = {"records": 7, "budget": rb.Budget("tokens", 250), "pack": rb.Pack("tokens", 128, 2)}


def add_noise(batch, rng):
    return batch | {"noise": rng.random(len(batch["id"]))}


def make(size=7, count=COUNT, **options):
    room = 4000 if options.get("shuffle") == "window" else None
    source = Sharded(token_columns(lognormal_lengths(count)), 5, 400, room)
    return rb.Loader(rb.Dataset(source).map(add_noise, random=True), size, **options)


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def stream(loader, epochs=2):
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch["id"].tolist(), batch["noise"].tolist()


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "rank": 1, "world_size": 3},
        {"shuffle": True, "weights": np.arange(COUNT), "drop_last": True},
        {"shuffle": "window", "rank": 1, "world_size": 2},
    ],
    ids=["stored", "shuffled", "ranks", "weights", "window"],
)
def test_resume_at_every_step_gives_the_unbroken_tail(size, options):
    loader = make(size, **options)
    states, unbroken = [loader.state_dict()], []
    for batch in stream(loader):
        unbroken.append(batch)
        states.append(loader.state_dict())
    assert loader.state_dict() == states[-1]
    for step, state in enumerate(states):
        assert list(stream(restored(make(size, **options), state))) == unbroken[step:]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_resuming_after_each_batch_joins_up(size):
    unbroken, joined = list(stream(make(size, shuffle=True))), []
    state = make(size, shuffle=True).state_dict()
    for _ in unbroken:
        loader = restored(make(size, shuffle=True), state)
        assert loader.state_dict() == state
        joined.append(next(stream(loader)))
        state = loader.state_dict()
    assert joined == unbroken


def test_state_saved_at_the_last_batch_starts_the_next_epoch():
    loader = make(shuffle=True)
    state = [loader.state_dict() for _ in loader][-1]
    assert flat(restored(make(shuffle=True), state)) == flat(loader)


def test_set_epoch_keeps_a_restored_position_even_after_a_peek():
    loader = make(shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = restored(make(shuffle=True), loader.state_dict())
    next(iter(resumed))
    resumed.set_epoch(0)
    assert ids(resumed) == ids(batches)


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_changing_ranks_and_batching_again_and_again_sees_each_record_once(shuffle):
    choices = random.Random(0)
    sizes = [3, 8, *SIZES.values(), rb.Budget("tokens", 100)]
    for _ in range(25):
        seen, noise, state = [], [], make(count=400, shuffle=shuffle).state_dict()
        for steps in (choices.randrange(4), choices.randrange(1, 4), 2, None):
            size, world = choices.choice(sizes), choices.randint(1, 4)
            ranks = [
                restored(make(size, 400, shuffle=shuffle, rank=rank, world_size=world), state)
                for rank in range(world)
            ]
            taken = [list(itertools.islice(loader, steps)) for loader in ranks]
            assert len(set(map(len, taken))) == 1
            seen += flat(itertools.chain(*taken))
            noise += [batch["noise"][0] for batch in itertools.chain(*taken)]
            state = ranks[0].state_dict()
            assert all(loader.state_dict() == state for loader in ranks)
        assert sorted(seen) == list(range(400))
        assert len(set(noise)) == len(noise)
        assert state["epoch"] == 1


def test_resume_on_two_ranks_gives_the_same_batches_and_draws():
    loader = make(4, 16, shuffle=True)
    batches = stream(loader, 1)
    next(batches), next(batches)
    state, rest = loader.state_dict(), list(batches)
    ranks = [restored(make(4, 16, shuffle=True, rank=n, world_size=2), state) for n in range(2)]
    assert [batch for rank in ranks for batch in stream(rank, 1)] == rest


def test_resume_reads_nothing_that_was_delivered():
    source = Memory({"id": np.arange(1000)})
    loader = rb.Loader(rb.Dataset(source), 10, shuffle=True)
    states = [loader.state_dict() for _ in loader]
    source.records_read = 0
    assert len(list(restored(loader, states[89]))) == 10
    assert source.records_read == 100
    assert len(json.dumps(states[89])) < 300


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: rb.Loader(numbers(20), 2, shuffle=True, seed=1), "seed=0"),
        (lambda: rb.Loader(numbers(20), 2), "shuffle=True"),
        (lambda: rb.Loader(numbers(21), 2, shuffle=True), "records=20"),
        (lambda: rb.Loader(numbers(40).select(range(20, 40)), 2, shuffle=True), "dataset="),
        (lambda: rb.Loader(numbers(20), 2, shuffle=True, weights=range(20)), "weights="),
    ],
)
def test_state_from_another_order_is_refused(other, message):
    with pytest.raises(rb.Error, match=message):
        other().load_state_dict(rb.Loader(numbers(20), 2, shuffle=True).state_dict())


@pytest.mark.parametrize("size", [SIZES["budget"], SIZES["pack"]], ids=["budget", "pack"])
@pytest.mark.parametrize("next_size", [None, 5])
def test_state_is_refused_once_the_lengths_behind_it_have_changed(size, next_size):
    def cut_to(length, size):
        cut = sentences(COUNT).map(lambda b: b | {"tokens": [row[:length] for row in b["tokens"]]})
        return rb.Loader(cut, size, shuffle=True)

    loader = cut_to(30, size)
    seen = flat(itertools.islice(loader, 2))
    changed = cut_to(29, next_size or size)
    with pytest.raises(rb.Error, match="lengths of 'tokens' are not those"):
        changed.load_state_dict(loader.state_dict())
    assert changed.state_dict()["legs"] == []
    same = restored(cut_to(30, next_size or size), loader.state_dict())
    assert sorted(seen + flat(same)) == list(range(COUNT))
    assert restored(changed, same.state_dict()).epoch == 1  # between epochs, anything may change


def test_steps_left_count_down_and_follow_a_restored_state():
    loader = make(shuffle=True)
    assert loader.steps_left() == len(loader) == 9
    states = {loader.steps_left(): loader.state_dict() for _ in loader}
    assert list(states) == list(range(8, -1, -1))
    resumed = restored(make(20, shuffle=True), states[5])
    assert (resumed.steps_left(), len(resumed), len(list(resumed))) == (2, 4, 2)


def test_pickled_loader_goes_on_where_the_original_is():
    loader = make(SIZES["budget"], shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(batches)


ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 50, 2**31 - 1, 2**63, 10**30, 1.5, float("nan"), b"x"]
ODD_VALUES += ["", "pack", "budget", "tokens", "id", [], [[]], [1], {}, {"a": 1}]


def mutate(state, choices):
    state = copy.deepcopy(state)
    leg = choices.choice(state["legs"])
    holder = choices.choice([state, state["legs"], leg, leg, leg])
    key = choices.choice(list(holder) if holder is state else range(len(holder)))
    if choices.random() < 0.1:
        del holder[key]
    else:
        holder[key] = choices.choice(ODD_VALUES)
    return state


def two_leg_state(shuffle):
    first = make(shuffle=shuffle)
    list(itertools.islice(first, 2))
    second = restored(make(SIZES["budget"], shuffle=shuffle), first.state_dict())
    list(itertools.islice(second, 2))
    return second.state_dict()


def test_damaged_state_is_refused_and_changes_nothing():
    state, choices = two_leg_state(True), random.Random(0)
    loader = restored(make(shuffle=True), state)
    for damaged in [*ODD_VALUES, *(mutate(state, choices) for _ in range(3000))]:
        if repr(damaged) != repr(state):
            with pytest.raises(rb.Error):
                loader.load_state_dict(damaged)
    assert loader.state_dict() == state


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_forged_state_is_refused_or_gives_real_records_once(shuffle):
    state, choices, accepted = two_leg_state(shuffle), random.Random(1), 0
    for _ in range(400):
        forged = mutate(state, choices)
        forged.pop("checksum", None)
        if "b'x'" in repr(forged):
            continue
        try:
            loader = make(shuffle=shuffle)
            loader.load_state_dict(forged | {"checksum": cursor._checksum(forged)})
            seen = flat(loader)
        except rb.Error:
            continue
        accepted += 1
        assert len(set(seen)) == len(seen)
        assert set(seen) <= set(range(COUNT))
    assert accepted > 20


def test_too_few_records_left_for_the_new_ranks_names_the_way_on():
    loader = rb.Loader(numbers(5), 4)
    next(iter(loader))
    resumed = rb.Loader(numbers(5), 4, rank=0, world_size=2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(rb.Error, match=r"left of epoch 0.*set_epoch\(1\)"):
        next(iter(resumed))
