import itertools

import pytest

import ragbag as rb
from loader.sources import flat, ids, numbers


def loaders(dataset, size, world, **options):
    return [rb.Loader(dataset, size, rank=n, world_size=world, **options) for n in range(world)]


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_ranks_take_equal_steps_and_every_record_once(shuffle):
    for count, size, world in itertools.product(range(0, 26), (1, 2, 5), (2, 3, 4)):
        ranks = loaders(numbers(count), size, world, shuffle=shuffle)
        steps = -(-count // (size * world))
        if steps * world > count:
            for loader in ranks:
                with pytest.raises(rb.Error, match="drop_last=True"):
                    next(iter(loader))
            continue
        taken = [ids(loader) for loader in ranks]
        assert [len(each) for each in taken] == [len(each) for each in ranks] == [steps] * world
        batches = list(itertools.chain(*taken))
        assert all(1 <= len(batch) <= size for batch in batches)
        assert sorted(itertools.chain(*batches)) == list(range(count))


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_drop_last_gives_every_rank_only_full_batches(shuffle):
    taken = [ids(each) for each in loaders(numbers(47), 5, 3, shuffle=shuffle, drop_last=True)]
    assert [[len(batch) for batch in batches] for batches in taken] == [[5, 5, 5]] * 3
    assert len({number for batches in taken for batch in batches for number in batch}) == 45


def test_impossible_split_is_refused_before_the_first_batch_of_a_long_epoch():
    with pytest.raises(rb.Error, match="drop_last=True"):
        next(iter(rb.Loader(numbers(1001), 1, rank=0, world_size=2)))


@pytest.mark.parametrize("count", [4, 100])
def test_a_peek_on_one_rank_leaves_all_on_one_order(count):
    ranks = loaders(numbers(count), 2, 2, shuffle=True)
    for epoch in range(3):
        peeks = [next(iter(ranks[0]))["id"].tolist() for _ in range(2)]
        assert ranks[0].epoch == epoch
        taken = [flat(loader) for loader in ranks]
        assert sorted(taken[0] + taken[1]) == list(range(count))
        assert peeks == [taken[0][:2]] * 2


def test_endless_peeking_is_pointed_out():
    loader = rb.Loader(numbers(100), 2, shuffle=True, rank=0, world_size=2)
    with pytest.warns(UserWarning, match="same batch"):
        for _ in range(6):
            next(iter(loader))


def test_ranks_that_all_break_early_move_to_the_next_epoch():
    ranks = loaders(numbers(100), 2, 2, shuffle=True)
    for loader in ranks:
        list(itertools.islice(loader, 3))
    assert [loader.epoch for loader in ranks] == [1, 1]


def test_launched_job_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = rb.Loader(numbers(4), 2)
    with pytest.raises(rb.Error, match="init_process_group"):
        iter(loader)
    assert flat(rb.Loader(numbers(4), 2, rank=0, world_size=1)) == [0, 1, 2, 3]
