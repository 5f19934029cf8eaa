"""Reading with one thread while several would only take turns at the GIL."""

import itertools
import threading

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Memory
from ragbag.loader import prefetch
from ragbag.loader.contention import Contention


def share_read_alone(together, alone, contention=None):
    """Each way has a task's period, its seconds and its CPU seconds, in milliseconds."""
    contention, now, ways = contention or Contention(), 0.0, []
    for _ in range(5000):
        period, seconds, cpu = np.array(alone if contention.reads_alone else together) / 1000
        ways.append(contention.reads_alone)
        contention.note(1, now, seconds, cpu)
        now += period
    return np.mean(ways)


def test_the_quicker_way_is_kept_and_the_other_seldom_tried():
    assert share_read_alone(together=(2, 4, 2), alone=(1, 1, 1)) > 0.98
    assert 0 < share_read_alone(together=(1, 2, 1.2), alone=(2, 2, 2)) < 0.02


@pytest.mark.parametrize(
    "together",
    [(1, 2, 2), (1, 2, 0.1), (10, 1, 1)],
    ids=["threads overlap", "they wait for a disk", "the consumer is slow"],
)
def test_threads_that_do_not_contend_are_left_alone(together):
    assert share_read_alone(together, alone=(0.1, 0.1, 0.1)) == 0


def test_reading_overlaps_again_once_the_consumer_has_work():
    contention = Contention()
    share_read_alone((2, 4, 2), (1, 1, 1), contention)
    assert contention.reads_alone
    contention.drop_sample()
    assert share_read_alone((10, 1, 1), (11, 1, 1), contention) < 0.002


@pytest.fixture
def changing_often(monkeypatch):
    rng = np.random.default_rng(0)

    def note(contention, *_):
        contention.reads_alone ^= rng.random() < 0.3

    monkeypatch.setattr(Contention, "note", note)
    monkeypatch.setattr(prefetch, "MAX_TASK_STEPS", 3)


class Words(Memory):
    def __init__(self, count, bad=None):
        super().__init__({"id": np.arange(count), "word": list(map(str, range(count)))})
        self.threads, self.bad = set(), bad

    def read(self, request):
        self.threads.add(threading.current_thread())
        if self.bad in request.indices:
            raise rb.Error("a bad record")
        return super().read(request)


@pytest.mark.parametrize("has_map", [False, True])
def test_the_way_of_reading_changes_no_batch(changing_often, has_map):
    ds = rb.Dataset(source := Words(1001))
    ds = ds.map(lambda batch: dict(batch)) if has_map else ds
    expected = [batch["word"] for batch in rb.Loader(ds, 4, shuffle=True, threads=1)]
    source.threads.clear()
    loader = rb.Loader(ds, 4, shuffle=True, threads=3)
    assert [batch["word"] for batch in itertools.islice(loader, 100)] == expected[:100]
    loader.load_state_dict(loader.state_dict())
    assert [batch["word"] for batch in loader] == expected[100:]
    assert (threading.current_thread() in source.threads) != has_map
    assert not any(thread.is_alive() for thread in source.threads - {threading.current_thread()})


@pytest.mark.parametrize("bad", range(40, 400, 44))
def test_an_error_comes_after_every_batch_before_it(changing_often, bad):
    seen = []
    with pytest.raises(rb.Error, match="a bad record"):
        for batch in rb.Loader(rb.Dataset(Words(400, bad)), 4, threads=2):
            seen += batch["id"].tolist()
    assert seen == list(range(bad))
