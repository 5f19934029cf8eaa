"""Kills, full disks, races, and files that change under a reader."""

import contextlib
import re
import shutil

import pytest

import ragbag as rb
from storage.records import (
    checked_ids,
    entries_in,
    epoch,
    ids_in,
    names_in,
    output_of,
    records,
    run_python,
    shards_in,
    start_python,
    wide,
)

GZIP = {"format": "tfrecord", "compression": "gzip"}

# Forks of one warm interpreter, each of which is killed one step later than the last.
# What is written between the steps goes to files that have no name yet.
KILL_WRITERS = """
    import itertools, re, shutil
    root, mode = Path(sys.argv[1]), sys.argv[2]
    old, new = wide(50), wide(1000, first=50)
    is_file = "." in mode
    path = root / (mode if is_file else "data")
    options = {"overwrite": mode == "overwrite" or is_file}
    if not is_file:
        options |= {"append": mode in ("append", "workers"), "shard_size": "400kB"}
    if mode == "workers":
        options["workers"] = 2
        new = [dict(zip(new, row)) for row in zip(*new.values())]
    before = None if mode == "create" else list(range(50))
    after = (before if options.get("append") else []) + list(range(50, 1050))

    def die_at(step):
        steps, writer = itertools.count(), os.getpid()

        def counted(call):
            def run(*arguments, **options):
                if os.getpid() == writer and next(steps) == step:
                    os.kill(writer, 9)
                return call(*arguments, **options)
            return run

        for name in ("fsync", "link", "rename", "replace", "unlink", "_exit"):
            setattr(os, name, counted(getattr(os, name)))

    def is_killed_at(step):
        shutil.rmtree(root, ignore_errors=True)
        if before:
            rb.write(path if is_file else f"{path}/", old)
        ours, theirs = os.pipe()
        if not (child := os.fork()):
            die_at(step)
            rb.write(path, new, **options)
            os._exit(0)
        os.close(theirs)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.read(ours, 1)  # its workers, too, have ended
        os.close(ours)
        assert status in (0, -9)
        return status

    rb.write(path, new, **options)
    outcomes = []
    for _ in itertools.takewhile(is_killed_at, itertools.count()):
        try:
            found = ids_in(path)
        except rb.Error as error:
            assert re.search("has not finished|no such file|no data files", str(error)), error
            found = None
        assert found in (before, after)
        outcomes.append(found == after)
        if is_file:  # between two system calls, the whole new file has a hidden name
            for stray in set(root.iterdir()) - {path}:
                assert ids_in(stray) == after
        else:
            rb.write(path, old, append=True)
            assert ids_in(path) == (found or []) + list(range(50))
            kept = {Path(file.name).name for file in rb.open(path).source.files}
            assert all(name in kept or name.startswith("_manifest") for name in names_in(path))
    print(sum(outcomes), len(outcomes))
"""


@pytest.mark.parametrize(
    "mode", ["create", "append", "overwrite", "workers", "a.arrow", "a.tfrecord"]
)
def test_a_killed_writer_leaves_the_old_data_or_the_new(tmp_path, mode):
    committed, killed = map(int, run_python(KILL_WRITERS, tmp_path / "root", mode).split())
    assert 0 < committed < killed


def test_a_full_disk_keeps_the_old_data_and_leaves_nothing(small_disk):
    prefix, disk = small_disk
    code = """
        import errno
        disk = Path(sys.argv[1])
        gzip = disk.parent / "big.tfrecord.gz"
        rb.write(gzip, {"x": np.zeros((9000, 1000), np.uint8)})
        attempts = [
            lambda: rb.write(disk / "a.arrow", wide(20_000), overwrite=True),
            lambda: rb.write(disk / "a.tfrecord", wide(20_000), overwrite=True),
            lambda: rb.write(disk / "b", wide(20_000), overwrite=True, shard_size="1MB"),
            lambda: rb.write(disk / "b", wide(20_000), append=True, shard_size="1MB"),
            lambda: rb.write(disk / "c", list(wide(20_000)["x"]), ["x"], append=True, workers=2),
            lambda: rb.open(gzip),
        ]
        paths = [disk / "a.arrow", disk / "a.tfrecord", f"{disk}/b/"]
        for path in paths:
            rb.write(path, wide(5))
        data = lambda: {p for p in disk.rglob("*") if p.is_file() and "cache" not in p.parts}
        before = data()
        for attempt in attempts:
            try:
                attempt()
            except rb.Error as error:
                assert isinstance(error, OSError) and "No space left" in str(error), error
                print("refused")
            assert data() == before, data() ^ before
            assert all(ids_in(path) == list(range(5)) for path in paths)
    """
    said = run_python(code, disk, prefix=prefix, RAGBAG_CACHE=str(disk / "cache"))
    assert said.split() == ["refused"] * 6


def test_two_writers_and_eight_readers_share_a_folder_and_a_small_cache(tmp_path, cache):
    code = """
        import multiprocessing
        folder, gzip = sys.argv[1], {"format": "tfrecord", "compression": "gzip"}
        context = multiprocessing.get_context("fork")

        def write(first):
            for first in range(first, first + 2000, 200):
                rb.write(folder, wide(200, first=first), append=True, shard_size="100kB", **gzip)

        def read(seed):
            for _ in range(4):
                ids = sorted(epoch(rb.Loader(rb.open(folder), 50, shuffle="window", seed=seed)))
                assert ids == [first + n for first in ids[::200] for n in range(200)]

        rb.write(folder, wide(200), append=True, **gzip)
        read(0)
        work = [(write, 200), (write, 2200), *((read, seed) for seed in range(8))]
        processes = [context.Process(target=each, args=(number,)) for each, number in work]
        [process.start() for process in processes]
        [process.join() for process in processes]
        assert not any(process.exitcode for process in processes)
    """
    output_of(start_python(code, tmp_path, RAGBAG_CACHE_LIMIT="1MB"))
    assert sorted(ids_in(tmp_path)) == list(range(4200))
    assert {name.rpartition(".")[2] for name in entries_in(cache)} == {"data", "index"}
    assert len(names_in(tmp_path)) == len(shards_in(tmp_path)) + 21


def test_a_reader_never_sees_half_an_overwrite(tmp_path):
    rb.write(tmp_path, wide(40))
    code = """
        for n in range(1, 10**6):
            rb.write(sys.argv[1], wide(40, first=40 * n), overwrite=True, shard_size="5kB")
    """
    with start_python(code, tmp_path) as writer, contextlib.ExitStack() as stack:
        stack.callback(writer.kill)
        seen = set()
        while len(seen) < 8:
            assert writer.poll() is None, writer.stderr.read()
            try:
                ids = ids_in(tmp_path)
            except rb.Error as error:  # the old shards went between listing and mapping them
                assert re.search("open the data again|is missing", str(error))
                continue
            assert ids == list(range(ids[0], ids[0] + 40))
            seen.add(ids[0])


@pytest.mark.parametrize("name", ["a.arrow", "a.tfrecord", "a.tfrecord.gz"])
def test_a_file_replaced_touched_or_deleted_under_a_reader(tmp_path, name):
    path = tmp_path / name
    rb.write(path, records(50))
    ds = rb.open(path)
    for change in (
        lambda: None,
        path.touch,
        lambda: rb.write(path, records(7, 9), overwrite=True),
        path.unlink,
    ):
        change()
        assert checked_ids(ds[:]) == list(range(50))


@pytest.mark.parametrize("suffix", ["arrow", "tfrecord"])
@pytest.mark.parametrize("count", [1, 2000])
def test_a_file_rewritten_in_place_is_an_error_and_not_a_crash(tmp_path, suffix, count):
    path, other = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    rb.write(path, wide(2000, first=1000))
    rb.write(other, wide(count, first=5000))
    ds = rb.open(path)
    assert ds[1999]["id"] == 2999
    shutil.copyfile(other, path)
    with pytest.raises(rb.CorruptFileError, match="changed since it was opened"):
        ds[1999]


@pytest.mark.parametrize("suffix", ["arrow", "tfrecord"])
def test_a_bit_that_flips_after_its_first_read_is_caught(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    rb.write(path, wide(2000))
    ds = rb.open(path)
    ds[:]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    with path.open("r+b") as file:
        file.write(data)
    assert ds[0]["id"] == 0
    with pytest.raises(rb.CorruptFileError, match="checksum"):
        ds[:]


@pytest.mark.parametrize("limit", ["1MB", "1GB"])
def test_the_cache_may_be_deleted_in_the_middle_of_an_epoch(tmp_path, cache, monkeypatch, limit):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", limit)
    rb.write(tmp_path, wide(6000), shard_size="100kB", **GZIP)
    loader, seen = rb.Loader(rb.open(tmp_path), 20, shuffle="window"), []
    for batch in loader:
        seen += checked_ids(batch)
        shutil.rmtree(cache, ignore_errors=True)
    assert sorted(seen) == sorted(epoch(loader)) == list(range(6000))
