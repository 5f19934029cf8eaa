import pickle
import tracemalloc

import numpy as np
import pytest

import ragbag as rb
from loader.sources import flat, numbers, sentences
from ragbag.dataset import repeats, split


def ids_of(parts):
    return [part[:]["id"].tolist() for part in parts]


def test_split_is_seeded_disjoint_complete_and_pinned():
    def parts(sizes, seed=0, count=1000):
        return ids_of(numbers(count).split(sizes, seed=seed))

    train, validation, test = parts([0.7, 0.2, 0.1])
    assert (len(train), len(validation), len(test)) == (700, 200, 100)
    assert sorted(train + validation + test) == list(range(1000))
    assert parts([700, 200, 0, 100]) == [train, validation, [], test]
    assert len(set(parts([0.9, 0.1], seed=1)[1]) & set(test)) < 25
    assert parts([1 / 3] * 3, count=7) == [[1, 2, 3], [0, 6], [4, 5]]
    assert parts([0.5, 0.5], count=0) == [[], []]


@pytest.mark.parametrize("sizes", [[4000, 1000], [0, 1, 4998, 0, 1, 0], [5000], [10] * 500])
def test_parts_take_the_random_keys_in_rising_order(sizes, monkeypatch):
    monkeypatch.setattr(split, "KEYS_AT_ONCE", 700)
    monkeypatch.setattr(split, "BUCKET_BITS", 5)
    by_key = np.argsort(np.random.PCG64(3).random_raw(5000))
    expected = [sorted(part.tolist()) for part in np.split(by_key, np.cumsum(sizes)[:-1])]
    assert ids_of(numbers(5000).split(sizes, seed=3)) == expected


def test_split_takes_float32_fractions():
    assert [len(part) for part in numbers(100).split(np.float32([0.9, 0.1]))] == [90, 10]


def test_split_needs_little_more_memory_than_its_indices():
    tracemalloc.start()
    numbers(4 * 10**6).split([0.9, 0.1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 4 * 10**6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    rb.write(folder / "0.arrow", {"id": np.arange(900)})
    rb.write(folder / "1.arrow", {"id": np.arange(900, 1000)})
    return folder


def unchanged(batch):
    return batch


REPEATING = {
    "mix": lambda a, b, _: rb.mix([a, b], [1, 1]),
    "mapped mix": lambda a, b, _: rb.mix([a.map(unchanged), b], [1, 1]).map(unchanged),
    "mix of one dataset twice": lambda a, b, _: rb.mix([a, a], [1, 1]),
    "selection from a mix": lambda a, b, _: rb.mix([a, b], [1, 2]).select(range(1, 2000, 2)),
    "concat": lambda a, b, _: rb.concat([a, b, b.map(unchanged), b]),
    "overlapping selections": lambda a, b, _: rb.concat([a.select(range(600)), a]),
    "oversampling": lambda a, b, _: a.select(np.random.default_rng(0).integers(0, 900, 2000)),
    "sorted oversampling": lambda a, b, _: a.select(np.arange(900).repeat(2)),
    "file and its folder": lambda a, b, folder: rb.concat([rb.open(folder), b]),
    "file opened twice": lambda a, b, folder: rb.concat([a, rb.open(folder / "0.arrow", ["id"])]),
}


@pytest.mark.parametrize("view", REPEATING)
def test_parts_share_no_stored_record(folder, view, monkeypatch):
    monkeypatch.setattr(repeats, "CHUNK_RECORDS", 451)
    dataset = REPEATING[view](rb.open(folder / "0.arrow"), rb.open(folder / "1.arrow"), folder)
    parts = dataset.split([0.7, 0.2, 0.1], seed=1)
    train, validation, test = taken = ids_of(parts)
    assert sorted(train + validation + test) == sorted(dataset[:]["id"].tolist())
    assert sum(len(set(part)) for part in taken) == len({*train, *validation, *test})
    shares = [len(part) / len(dataset) for part in parts]
    assert np.allclose(shares, [0.7, 0.2, 0.1], atol=0.01)
    assert ids_of(pickle.loads(pickle.dumps(parts))) == taken


def test_largest_part_of_a_mix_goes_on_through_all_that_the_others_lack(folder):
    mixed = rb.mix([rb.open(folder / "0.arrow"), rb.open(folder)], [1, 1], size=400)
    held_out, train = pickle.loads(pickle.dumps(mixed.split([0.2, 0.8])))
    loader = rb.Loader(held_out, 400)
    assert ids_of([held_out] * 3) == [flat(loader) for _ in range(3)]
    loader = rb.Loader(train, 400)
    epochs = [flat(loader) for _ in range(40)]
    assert epochs[:1] == ids_of([train]) and set(map(len, epochs)) == {len(train)}
    assert set(np.ravel(epochs)) == set(range(1000)) - set(held_out["id"])


def test_split_sees_the_repeats_in_fields_that_a_map_has_left_unread(folder):
    twice = rb.open(folder / "1.arrow").select(np.arange(200) // 2).rename({"id": "twice"})
    both = rb.zip([rb.open(folder / "0.arrow").select(range(200)), twice])
    mapped = both.map(lambda batch: {"id": batch["id"]})
    assert mapped[:] and ids_of(mapped.split([0.5, 0.5])) == ids_of(both.split([0.5, 0.5]))


def test_windows_of_one_record_stay_together_and_those_across_records_are_refused():
    dataset = sentences(300)
    parts = dataset.windows("tokens", 8, stride=2, across=False).split([0.8, 0.2])
    train, validation = ({*part[:]["tokens"].ravel().tolist()} for part in parts)
    assert train and validation and train.isdisjoint(validation)
    across = dataset.windows("tokens", 8, stride=2)
    for view in (across, rb.mix([across.map(unchanged)], [1])):
        with pytest.raises(rb.Error, match="Split the dataset first"):
            view.split([0.8, 0.2])


def test_every_side_of_a_zip_is_kept_apart(folder):
    dataset = rb.open(folder / "0.arrow")
    other = rb.open(folder / "1.arrow").rename({"id": "other"})
    train, validation = rb.zip([dataset, other.select(np.arange(900) % 100)]).split([0.8, 0.2])
    assert {*train["other"].tolist()}.isdisjoint(validation["other"].tolist())
    following = dataset.select(range(1, 900)).rename({"id": "next"})
    with pytest.raises(rb.Error, match="must stay in one part"):
        rb.zip([dataset.select(range(899)), following]).split([0.8, 0.2])
    twice = rb.zip([dataset, dataset.rename({"id": "again"})])
    assert ids_of(twice.split([0.8, 0.2])) == ids_of(dataset.split([0.8, 0.2]))


def test_view_that_repeats_nothing_is_split_as_its_records_are(folder):
    order = np.random.default_rng(0).permutation(1000)
    expected = [order[places].tolist() for places in ids_of(numbers(1000).split([0.8, 0.2]))]
    assert ids_of(rb.open(folder).select(order).split([0.8, 0.2])) == expected


def test_split_that_repeats_make_impossible_is_refused():
    with pytest.raises(rb.Error, match=r"up to 50 of these records.*Split each dataset first"):
        numbers(2).select([0, 1] * 50).split([0.9, 0.1])


def test_pickled_split_stays_small():
    _, held_out = numbers(100_000).split([0.5, 0.5])
    pickled = pickle.dumps(held_out)
    assert len(pickled) < 1000
    assert np.array_equal(pickle.loads(pickled)[:]["id"], held_out[:]["id"])
