import collections
import itertools
import math
import tracemalloc

import numpy as np
import pytest

import ragbag as rb
from loader.sources import flat, ids, numbers
from ragbag.loader.order import Shuffled, key_of


def permutation(count, *key):
    return Shuffled(count, key_of(*key)).records(np.arange(count))


def assert_uniform(counts):
    """A chi-squared test, at five standard deviations."""
    counts = np.asarray(counts, float).ravel()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert statistic < len(counts) + 5 * math.sqrt(2 * len(counts))


def test_last_batch_is_short_or_dropped_and_len_agrees():
    kept, dropped = rb.Loader(numbers(10), 4), rb.Loader(numbers(10), 4, drop_last=True)
    assert (ids(kept), len(kept)) == ([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]], 3)
    assert (ids(dropped), len(dropped)) == ([[0, 1, 2, 3], [4, 5, 6, 7]], 2)


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_empty_dataset_gives_no_batches(shuffle):
    loader = rb.Loader(numbers(0), 4, shuffle=shuffle)
    assert (len(loader), list(loader), loader.epoch) == (0, [], 1)


def test_seed_gives_a_pinned_order():
    loader = rb.Loader(numbers(10), 10, shuffle=True)
    assert flat(loader) == [8, 6, 7, 3, 2, 1, 5, 9, 0, 4]
    assert flat(loader) == [4, 2, 5, 1, 7, 8, 0, 3, 9, 6]
    first = [
        next(iter(rb.Loader(numbers(count), 3, shuffle=True, seed=7)))["id"].tolist()
        for count in (1000, 10**6, 10**12)
    ]
    assert first == [
        [961, 824, 825],
        [138742, 634671, 378710],
        [694381209301, 299300409139, 47419513927],
    ]


def test_every_size_is_shuffled_into_a_permutation():
    for count in [*range(300), 1023, 1025, 2**16 - 1, 2**16, 2**16 + 1, 100_003]:
        assert np.array_equal(np.sort(permutation(count, count)), np.arange(count))


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_all_orders_of_a_tiny_dataset_are_equally_likely(count):
    seen = collections.Counter(tuple(permutation(count, seed)) for seed in range(6000))
    assert_uniform([seen[order] for order in itertools.permutations(range(count))])


@pytest.mark.parametrize("count", [9, 25, 64])
def test_any_record_is_equally_likely_anywhere(count):
    orders = np.array([permutation(count, seed) for seed in range(4000)])
    assert_uniform(np.bincount((orders + count * np.arange(count)).ravel()))
    inversions = np.triu(orders[:, :, None] > orders[:, None, :]).sum((1, 2))
    assert_uniform(np.bincount(inversions % 2))


@pytest.mark.parametrize("count", [256, 4096, 2**16, 10**6])
def test_distance_between_positions_says_nothing_of_their_records(count):
    side = math.isqrt(count)
    orders = np.array([permutation(count, seed) for seed in range(2 * 10**6 // count)])
    for lag in (1, 2, side - 1, side, side + 1):
        gaps = (orders[:, lag:] - orders[:, :-lag]) % count - 1
        counts = np.bincount(gaps.ravel(), minlength=count - 1)
        assert_uniform(counts)
        assert_uniform(counts[: (count - 1) // side * side].reshape(-1, side).sum(0))


def test_orders_of_different_seeds_and_epochs_are_unrelated():
    orders = []
    for seed in range(3):
        loader = rb.Loader(numbers(20_000), 5000, shuffle=True, seed=seed)
        orders += [flat(loader) for _ in range(3)]
    correlations = np.corrcoef([*orders, range(20_000)])
    assert np.abs(correlations - np.eye(10)).max() < 0.03


def test_trillions_of_records_shuffle_in_constant_memory():
    next(iter(rb.Loader(numbers(10), 2, shuffle=True)))
    tracemalloc.start()
    batch = next(iter(rb.Loader(numbers(10**13), 4096, shuffle=True)))["id"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20
    assert len(set(batch.tolist())) == 4096
    assert_uniform(np.bincount(batch // 10**12, minlength=10))


def test_each_loop_is_a_new_epoch_and_a_rerun_repeats_them():
    first, second = (rb.Loader(numbers(50), 8, shuffle=True, seed=3) for _ in range(2))
    epochs = [flat(first) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    iter(second)  # spends no epoch
    assert flat(second) == epochs[0]
    assert next(iter(second))["id"].tolist() == epochs[1][:8]
    assert flat(second) == epochs[2]  # the abandoned epoch is not continued
    second.set_epoch(1)
    assert (second.epoch, flat(second), second.epoch) == (1, epochs[1], 2)


def test_two_loops_at_once_each_get_a_whole_epoch():
    loader = rb.Loader(numbers(100), 7, shuffle=True)
    left, right = map(flat, zip(*zip(loader, loader, strict=True), strict=True))
    assert left != right
    assert sorted(left) == sorted(right) == list(range(100))


def add_noise(batch, rng):
    return batch | {"noise": rng.random(len(batch["id"]))}


def test_random_maps_differ_by_record_epoch_and_rank_but_not_by_threads():
    def noise(**options):
        loader = rb.Loader(numbers(600).map(add_noise, random=True), 5, **options)
        return np.concatenate([batch["noise"] for _ in range(2) for batch in loader])

    assert np.array_equal(noise(threads=1), noise(threads=4))
    ranks = [noise(rank=rank, world_size=2) for rank in range(2)]
    assert len(np.unique([*ranks[0], *ranks[1], *noise(seed=1)])) == 2400


def test_weights_draw_each_record_as_often_as_they_say():
    weights = np.tile([0, 1, 2.5, 0.5], 250)
    loader = rb.Loader(numbers(1000), 64, shuffle=True, weights=weights)
    counts = np.array([np.bincount(flat(loader), minlength=1000) for _ in range(100)])
    assert (np.abs(counts - weights) < 1).all()
    assert np.abs(counts.mean(0) - weights).max() < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2.0}, "batch_size must be"),
        ({"batch_size": True}, "batch_size must be"),
        ({"batch_size": 2**40}, "from 1 to 2147483647"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": None}, "seed must be"),
        ({"pad": ["x"]}, "pad must be"),
        ({"to": "tensorflow"}, "to= must be"),
        ({"device": "cpu"}, 'needs to="torch"'),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"threads": 0}, "threads must be"),
        ({"weights": [1, 1, 1]}, "needs shuffle=True"),
        ({"weights": [1, 1], "shuffle": True}, "each of the 3 records"),
        ({"weights": [1, -1, 1], "shuffle": True}, "negative"),
        ({"weights": [1, np.nan, 1], "shuffle": True}, "finite"),
        ({"weights": [0, 0, 0], "shuffle": True}, "zero"),
        ({"dataset": [1, 2]}, "rb.open"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(rb.Error, match=message):
        rb.Loader(**{"dataset": numbers(3), "batch_size": 2} | options)
