import collections
import itertools

import numpy as np
import pytest

import ragbag as rb
from loader.sources import Sharded, flat, lognormal_lengths, token_columns

FILES, PER_FILE, FILE_BYTES = 160, 100, 2**20
ROOM = FILES * FILE_BYTES // 5


def remote(room=ROOM, file_bytes=FILE_BYTES):
    columns = token_columns(lognormal_lengths(FILES * PER_FILE, 4, 20))
    return rb.Dataset(Sharded(columns, PER_FILE, file_bytes, room))


def downloads(events, room=ROOM):
    """The files fetched by a cache that evicts the one used longest ago."""
    cached, count = collections.OrderedDict(), 0
    for file in itertools.chain.from_iterable(files for _, files in events):
        count += cached.pop(file, None) is None
        cached[file] = True
        if len(cached) * FILE_BYTES > room:
            cached.popitem(last=False)
    return count


def test_global_shuffle_that_would_thrash_the_cache_is_refused_up_front():
    with pytest.raises(rb.Error, match=r'167,772,160 bytes.*shuffle="window"'):
        rb.Loader(remote(), 32, shuffle=True)


def test_global_shuffle_that_fits_asks_for_every_file_at_once():
    dataset = remote(room=2**30)
    list(rb.Loader(dataset, 32, shuffle=True))
    assert [files for kind, files in dataset.source.events if kind == "expect"] == [{*range(FILES)}]


@pytest.mark.parametrize("size", [32, rb.Budget("tokens", 200), rb.Pack("tokens", 64, 2)])
def test_epoch_of_five_times_the_cache_fetches_each_file_once_and_ahead_of_need(size):
    dataset = remote()
    seen = flat(rb.Loader(dataset, size, shuffle="window"))
    assert sorted(seen) == list(range(FILES * PER_FILE))
    assert FILES <= downloads(dataset.source.events) <= 1.1 * FILES
    expected = set()
    for kind, files in dataset.source.events:
        if kind == "expect":
            assert len(files) * FILE_BYTES <= ROOM / 4
            expected |= files
        assert files <= expected


@pytest.mark.parametrize("size", [32, rb.Budget("tokens", 200)])
def test_unshuffled_pass_announces_files_ahead_without_thrashing(size):
    dataset = remote()
    list(rb.Loader(dataset, size))
    events = dataset.source.events
    assert downloads(events) <= 1.1 * FILES  # a thread that is held up reads an old file late
    assert len(set().union(*(files for kind, files in events if kind == "expect"))) > 0.8 * FILES


@pytest.mark.parametrize("per_machine", [None, 2])
def test_each_machine_fetches_about_its_share(per_machine, monkeypatch):
    if per_machine:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(per_machine))
    machines, seen = [remote() for _ in range(6 // (per_machine or 1))], []
    for rank in range(6):
        dataset = machines[rank // (per_machine or 1)]
        seen += flat(rb.Loader(dataset, 32, shuffle="window", rank=rank, world_size=6))
    assert sorted(seen) == list(range(FILES * PER_FILE))
    for dataset in machines:
        touched = set().union(*(files for _, files in dataset.source.events))
        assert len(touched) <= FILES / len(machines) + 2


def test_resume_on_a_machine_with_another_cache_keeps_the_order():
    loader = rb.Loader(remote(), 32, shuffle="window")
    batches = iter(loader)
    list(itertools.islice(batches, 123))
    elsewhere = remote(room=4 * ROOM)
    resumed = rb.Loader(elsewhere, 32, shuffle="window")
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)
    assert downloads(elsewhere.source.events) < 0.85 * FILES


def test_local_windows_mix_sorted_classes_and_change_each_epoch():
    loader = rb.Loader(remote(room=None, file_bytes=10 * 2**20), 100, shuffle="window")
    first, second = np.array(flat(loader)), np.array(flat(loader))
    classes = first.reshape(-1, 100) // (FILES * PER_FILE // 10)
    assert np.mean([len(set(batch)) for batch in classes.tolist()]) > 9.9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert np.mean(np.diff(np.sort(first[:2000])) == 1) > 0.5  # a window holds runs of records


def test_window_order_is_pinned():
    assert flat(itertools.islice(rb.Loader(remote(), 4, shuffle="window"), 1)) == [
        14382,
        1898,
        7733,
        10760,
    ]


def test_compressed_files_beyond_the_cache_stream_through_views(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "2MB")
    for part in range(40):
        with rb.Writer(tmp_path / f"{part:02}.tfrecord.gz") as writer:
            writer.extend({"id": np.arange(100) + 100 * part, "x": np.zeros((100, 1000), "u1")})
    dataset = rb.open(tmp_path)
    with pytest.raises(rb.Error, match='shuffle="window"'):
        rb.Loader(dataset, 32, shuffle=True)
    for view in (dataset, rb.concat(dataset.split([0.7, 0.3]))):
        assert sorted(flat(rb.Loader(view, 32, shuffle="window"))) == list(range(4000))
    assert sorted(rb.concat([dataset])[::7]["id"].tolist()) == list(range(0, 4000, 7))
