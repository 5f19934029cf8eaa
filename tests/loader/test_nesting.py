"""A loader used again from inside its own loop, as when a sample batch is logged."""

import pytest

import ragbag as rb
from loader.sources import ids, numbers

STEPS = 6


def make(world):
    return rb.Loader(numbers(2 * STEPS * world), 2, shuffle=True, rank=0, world_size=world)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("peek_at", range(STEPS))
def test_a_peek_inside_the_loop_changes_neither_batches_nor_state(world, peek_at):
    def history(peeks):
        loader, seen = make(world), []
        for _ in range(3):
            for step, batch in enumerate(loader):
                if peeks and step == peek_at:
                    next(iter(loader))
                seen.append((batch["id"].tolist(), loader.epoch, loader.state_dict()))
            seen.append((loader.epoch, loader.state_dict()))
        return seen

    assert history(peeks=True) == history(peeks=False)


@pytest.mark.parametrize("world", [1, 2])
def test_state_follows_the_outer_loop_once_an_inner_epoch_is_over(world):
    plain, loader = make(world), make(world)
    epochs = [ids(plain) for _ in range(3)]
    for step, _ in enumerate(loader):
        if step == 1:
            assert ids(loader) == epochs[1]
        if step == 2:
            resumed = make(world)
            resumed.load_state_dict(loader.state_dict())
            assert ids(resumed) == epochs[0][3:]
    assert loader.epoch == loader.state_dict()["epoch"] == 2
    assert ids(loader) == epochs[2]


def test_an_iterator_that_is_kept_but_never_used_again_has_no_say():
    loader = make(1)
    kept = iter(loader)
    next(kept)
    ids(loader)
    assert loader.epoch == loader.state_dict()["epoch"] == 2
