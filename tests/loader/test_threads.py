import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from storage.records import records, run_python, wide

import ragbag as rb
from loader.sources import Counting, Memory, Sharded, flat, ids, numbers, sentences, token_columns
from ragbag.batch import buffers, objects
from ragbag.loader import prefetch
from ragbag.loader.pool import ThreadPool

SHARDS = {"arrow": {}, "gzip": {"format": "tfrecord", "compression": "gzip"}}
LAG = 8 if "t" in sys.abiflags else 1
"""Free-threaded Python is late to free what one thread made and another dropped."""


def descriptors():
    return len(list(Path("/dev/fd").iterdir()))


def start(code, prelude="import os, ragbag as rb\nfrom loader.sources import *\n"):
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def bytes_kept(action, times):
    tracemalloc.start()
    for _ in range(times):
        action()
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return grown


def assert_flat(action, times):
    action()
    threads, files = threading.active_count(), descriptors()
    # A leak shows in both rounds, unlike a kernel that is loaded late or a table that doubles once.
    assert any(bytes_kept(action, times) < 100 * times * LAG for _ in range(2))
    for thread in threading.enumerate():
        if thread.name.startswith("ragbag"):
            thread.join(60)
    assert threading.active_count() <= threads
    assert descriptors() <= files


def test_abandoned_iterators_free_their_threads_and_memory():
    loader = rb.Loader(numbers(10**6), 16, shuffle=True)
    assert_flat(lambda: next(iter(loader)), 1000)


def test_a_thousand_epochs_keep_memory_threads_and_descriptors_flat():
    loader = rb.Loader(sentences(12), rb.Budget("tokens", 150), shuffle="window", pad=True)
    assert_flat(lambda: list(loader), 1000)


SOAK = """
    import gc, json, re, threading

    def usage():
        gc.collect()
        status = Path("/proc/self/status").read_text()
        mappings = Path("/proc/self/maps").read_text().splitlines()
        return {
            "kB": int(re.search(r"RssAnon:\\s*(\\d+)", status)[1]),
            "threads": threading.active_count(),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "mappings": len(mappings),
            "mapped files": sum("/" in line for line in mappings),
        }

    def run(loader, epochs):
        for _ in range(epochs):
            seen = []
            for batch in loader:
                numbers, x = batch["id"][:, None], batch["x"]
                assert np.array_equal(batch["x_length"], 1 + batch["id"] % 5)
                assert np.array_equal(x, numbers * (np.arange(x.shape[1]) <= numbers % 5))
                seen += batch["id"].tolist()
            assert sorted(seen) == list(range(240))

    def make():  # its batches are large enough to come from the pool of buffers
        pad = rb.Pad(length=300)
        return rb.Loader(rb.open(sys.argv[1]), 64, shuffle="window", pad=pad, threads=2)

    loader = make()
    run(loader, 100)
    run(make(), 1)
    before = usage()
    for _ in range(50):
        run(loader, 20)
        run(make(), 1)
    print(json.dumps([before, usage()]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", SHARDS)
def test_a_thousand_epochs_of_real_shards_keep_the_process_flat(tmp_path, cache, kind):
    for first in range(0, 240, 60):
        rb.write(tmp_path, records(first, first + 60), append=True, **SHARDS[kind])
    before, after = json.loads(run_python(SOAK, tmp_path))
    # Threads leave a few stacks and arenas for reuse. One mapping lost for each opening is more.
    allowed = {"kB": 2048 * LAG, "mappings": 24}
    grown = {name: after[name] - before[name] for name in before}
    print(grown)
    assert all(grown[name] <= allowed.get(name, 0) for name in grown), (before, after)


def test_kept_batches_are_never_written_to_again():
    dataset = rb.Dataset(Memory(token_columns(np.full(3000, 300))))
    batches = list(rb.Loader(dataset, 32, shuffle=True, pad=True, threads=3))
    assert all((batch["tokens"] == batch["id"][:, None] + 1).all() for batch in batches)


@pytest.mark.parametrize("bad", [0, 3, 777, 999])
@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_error_reaches_the_caller_after_every_batch_before_it(bad, kind):
    def fail(batch):
        if bad in batch["id"]:
            raise kind(bad)
        return batch

    loader, seen = rb.Loader(numbers(1000).map(fail), 2, threads=3), []
    with pytest.raises(kind):
        for batch in loader:
            seen += batch["id"].tolist()
    assert seen == list(range(bad - bad % 2))
    mended = rb.Loader(numbers(1000), 2)
    mended.load_state_dict(loader.state_dict())
    assert seen + flat(mended) == list(range(1000))


def test_padding_error_names_the_record():
    dataset = rb.Dataset(Memory(token_columns(np.where(np.arange(500) == 321, 9, 2))))
    with pytest.raises(rb.SchemaError, match="record 321, field 'tokens': a record has length 9"):
        list(rb.Loader(dataset, 4, shuffle=True, pad=rb.Pad(length=8)))


@pytest.fixture
def tasks(monkeypatch):
    """Every task that is given to a thread."""
    given, submit = [], ThreadPool.submit
    monkeypatch.setattr(
        ThreadPool, "submit", lambda pool, job: given.append(job) or submit(pool, job)
    )
    return given


def test_reading_ahead_is_bounded_in_bytes(monkeypatch, tasks):
    monkeypatch.setattr(prefetch, "MAX_BYTES_AHEAD", 25 * 2**20)
    large = numbers(100).map(lambda batch: batch | {"x": np.empty((1, 10 * 2**20), "u1")})
    for delivered, _ in enumerate(itertools.islice(rb.Loader(large, 1, threads=8), 10), 1):
        assert tasks[-1].stop <= delivered + 2


SMALL, LARGE, LARGE_BYTES = 20_000, 400, 2**17


def value_of(number):
    return bytes([number % 251]) * (1 if number < SMALL else LARGE_BYTES)


def add_value(batch):
    return batch | {"x": [value_of(number) for number in batch["id"].tolist()]}


@pytest.mark.parametrize("kind", ["array", "bytes", "compressed", "tfrecord", "map"])
def test_large_records_after_small_ones_keep_to_that_bound(tmp_path, monkeypatch, kind):
    dataset = numbers(SMALL + LARGE).map(add_value)
    if kind != "map":
        path = tmp_path / ("a.tfrecord" if kind == "tfrecord" else "a.arrow")
        as_arrays = dataset.map(lambda b: b | {"x": [np.frombuffer(x, "u1") for x in b["x"]]})
        options = {"compression": "zstd"} if kind == "compressed" else {}
        rb.write(path, dataset if kind == "bytes" else as_arrays, **options)
        dataset = rb.open(path)
    monkeypatch.setattr(prefetch, "MAX_BYTES_AHEAD", 4 * 2**20)
    monkeypatch.setattr(buffers, "_idle", {})
    objects._keep_freed_memory()  # its one untouched block would be traced
    next(iter(rb.Loader(dataset, 4)))
    tracemalloc.start()
    count = 0
    for batch in rb.Loader(dataset, 4, threads=2):
        assert batch["id"][0] == count
        assert bytes(batch["x"][0]) == value_of(count)
        count += 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == SMALL + LARGE
    assert peak < LARGE * LARGE_BYTES / 3


def test_huge_records_after_small_ones_are_not_read_by_the_hundred():
    small = Sharded({"id": np.arange(3000)}, 3000, 24_000, None)
    huge = Sharded({"id": np.arange(1000)}, 1, 50 * 2**20, None)
    list(rb.Loader(rb.concat([rb.Dataset(small), rb.Dataset(huge)]), 1))
    assert max(len(files) for kind, files in huge.events if kind == "read") <= 3


def test_maps_that_are_safe_in_threads_run_in_several_at_once(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_TASK_STEPS", 1)
    together = threading.Barrier(3, timeout=20)

    def meet(batch):
        if batch["id"][0]:
            together.wait()
        return batch

    assert flat(rb.Loader(numbers(4).map(meet, threads=True), 1, threads=3)) == [0, 1, 2, 3]


def test_map_may_run_a_loader_of_its_own():
    inner = numbers(5).map(lambda batch: batch)
    outer = numbers(3).map(lambda batch: batch | {"sum": [sum(flat(rb.Loader(inner, 2)))]})
    assert [batch["sum"] for batch in rb.Loader(outer, 1)] == [[10]] * 3


def test_stored_order_starts_before_the_records_are_counted():
    class Uncounted(Counting):
        def __len__(self):
            raise AssertionError("this would wait for every file")

        @property
        def facts(self):
            return super().facts.replace(count_up_to=lambda wanted: wanted)

    loader = rb.Loader(rb.Dataset(Uncounted(0)).map(lambda batch: batch), 2, rank=1, world_size=2)
    assert ids(itertools.islice(loader, 3)) == [[2, 3], [6, 7], [10, 11]]


def test_files_that_are_still_being_indexed_give_the_same_batches(tmp_path, cache):
    for part in range(12):
        records = ({"id": 5 * part + number} for number in range(5))
        rb.write(tmp_path / f"{part:02}.tfrecord", records)
    options = {"batch_size": 2, "rank": 6, "world_size": 7}
    assert ids(rb.Loader(rb.open(tmp_path), **options)) == ids(rb.Loader(numbers(60), **options))


@pytest.fixture
def spend(monkeypatch):
    """Stops the clock. `spend(value)` moves it on by a second, and returns the value."""
    ticks = [None]
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(ticks)))
    return lambda value: ticks.append(None) or value


def test_stats_show_that_the_consumer_is_slow(spend):
    loader = rb.Loader(numbers(43).map(lambda batch: batch), 4)
    assert loader.stats().records_per_second == 0
    for step, batch in enumerate(loader, 1):
        spend(batch)
        assert loader.stats().records == min(4 * step, 43)
    stats = loader.stats()
    assert (stats.batches, stats.seconds, stats.waiting, stats.advice) == (11, 11, 0, "")
    assert str(stats).startswith("43 records in 11.00 s: 4 records/s, 0%")


@pytest.mark.parametrize(("threads", "advice"), [(False, "threads=True"), (True, "workers=")])
def test_stats_say_what_to_pass_for_a_slow_map(spend, threads, advice):
    loader = rb.Loader(numbers(4).map(spend, threads=threads), 4, threads=1)
    list(loader)
    assert loader.stats().waiting == 1
    assert "A map is the bottleneck" in str(loader.stats())
    assert advice in loader.stats().advice
    assert ("threads=True" in loader.stats().advice) != threads


def test_stats_do_not_blame_a_map_for_slow_reads(spend):
    class Slow(Counting):
        def read(self, request):
            return spend(super().read(request))

    loader = rb.Loader(rb.Dataset(Slow(4)).map(lambda batch: batch), 4)
    list(loader)
    assert (loader.stats().waiting, loader.stats().advice) == (1, "")


@pytest.mark.parametrize("size", ["1", "rb.Budget('tokens', 100)"])
@pytest.mark.parametrize("work", ["threading.Event().wait()", "while True: np.ones(9999).sum()"])
def test_ctrl_c_ends_the_process_during_reads_and_length_passes(size, work):
    process = start(f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def endless(batch):
            if 7 in batch["id"]:
                print(flush=True)
                {work}
            return batch
        list(rb.Loader(sentences(9).map(endless), {size}))
    """)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize("ending", ["pass", "batches.close()"])
def test_no_thread_is_still_working_when_python_ends(ending):
    """Exit handlers run last to first, so the one that is registered first sees the outcome."""
    code = f"""
        import atexit, threading
        def report():
            print([thread.name for thread in threading.enumerate()], flat(rb.Loader(numbers(3), 2)))
        atexit.register(report)
        import pyarrow.compute, ragbag as rb
        from loader.sources import flat, numbers
        has_begun = threading.Event()
        def endless(batch):
            while batch["id"][0]:
                has_begun.set()
                pyarrow.compute.sort_indices(pyarrow.compute.random(9999))
            return batch
        batches = iter(rb.Loader(numbers(9).map(endless), 1, threads=2))
        next(batches)
        has_begun.wait()
        {ending}
    """
    process = start(code, prelude="")
    assert process.communicate(timeout=60) == ("['MainThread'] [0, 1, 2]\n", "")


def test_exit_and_fork_with_a_loader_running():
    process = start("""
        import itertools, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        make = lambda: rb.Loader(numbers(10**8), 1000, shuffle=True)
        expected = flat(itertools.islice(make(), 500))
        batches = iter(make())
        seen = flat(itertools.islice(batches, 20))
        child = os.fork()
        assert seen + flat(itertools.islice(batches, 480)) == expected
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print("done")
    """)
    out, errors = process.communicate(timeout=120)
    assert (process.returncode, out, errors) == (os.EX_OK, "done\ndone\n", "")


@pytest.mark.parametrize(("kind", "limit"), [("arrow", "1GB"), ("gzip", "1GB"), ("gzip", "1MB")])
def test_fork_with_a_loader_running_on_real_shards(tmp_path, cache, kind, limit):
    """Both processes finish the epoch and run another, while they fill and evict one cache."""
    rb.write(tmp_path, wide(6000), shard_size="100kB", **SHARDS[kind])
    code = """
        import itertools, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        make = lambda: rb.Loader(rb.open(sys.argv[1]), 20, shuffle="window", threads=2)
        loader, children = make(), []
        batches, seen = iter(loader), []
        for steps in (1, 20, 100):
            seen += epoch(itertools.islice(batches, steps))
            if not (child := os.fork()):
                children = []
                break
            children.append(child)
        signal.alarm(200)  # a child that hangs must not outlive the test
        found = [seen + epoch(batches), epoch(loader)]
        unforked = make()
        assert found == [epoch(unforked), epoch(unforked)]
        assert sorted(found[0]) == sorted(found[1]) == list(range(6000))
        assert not any([os.waitpid(child, 0)[1] for child in children])
        print("done")
    """
    assert run_python(code, tmp_path, RAGBAG_CACHE_LIMIT=limit).count("done") == 4
    left = {path.suffix for path in cache.glob("*/[!.]*")} - {".checked"}
    assert left == ({".data", ".index"} if kind == "gzip" else set())
