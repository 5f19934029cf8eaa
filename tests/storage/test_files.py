"""Local files: one that changes after it was found, the watch on mapped ones, and publishing."""

import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import ragbag as rb
from ragbag.storage import cache, files, publish, watch
from ragbag.storage.files import local_file
from storage.records import flip_byte, ids_in, names_in, wide


def replace_keeping_times(path):
    other = path.with_name("other")
    other.write_bytes(b"0123456780")
    shutil.copystat(path, other)
    other.replace(path)


def found_earlier(path):
    """The file, once the clock of its file system has moved on."""
    path.write_bytes(b"0123456789")
    file, probe = local_file(path), path.with_name("probe")
    probe.touch()
    while probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        probe.touch()
    return file


@pytest.mark.parametrize("change", [replace_keeping_times, flip_byte, lambda p: os.truncate(p, 5)])
def test_a_changed_file_is_neither_read_nor_mapped(tmp_path, change):
    file = found_earlier(tmp_path / "a")
    change(tmp_path / "a")
    for use in (file.map, lambda: file.read(0, 2)):
        with pytest.raises(rb.CorruptFileError, match="changed since it was opened"):
            use()
    assert file.refreshed().read(0, 99) == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("change", [lambda p: p.chmod(0o400), lambda p: os.link(p, f"{p}-link")])
def test_a_new_mode_or_link_is_no_change(tmp_path, change):
    file = found_earlier(tmp_path / "a")
    change(tmp_path / "a")
    assert file.map().tobytes() == file.read(0, 2**62) == b"0123456789"
    assert (file.read(8, 5), file.read(2**70, 5)) == (b"89", b"")


@pytest.mark.parametrize("count", [1, 400])
@pytest.mark.parametrize("stat_seconds", [2e-6, 3e-5, 3e-4, 1e-2])
def test_the_watch_takes_little_time_and_misses_no_file(tmp_path, monkeypatch, count, stat_seconds):
    now, looks, files = 0.0, [], []

    def statx(folder, name, *rest):
        nonlocal now
        now += stat_seconds
        looks.append(name)
        return -1

    monkeypatch.setattr(watch, "monotonic", lambda: now)
    monkeypatch.setattr(watch, "_statx", statx)
    watcher = watch.Watch()
    for number in range(count):
        (tmp_path / str(number)).write_text("old")
        files.append(local_file(tmp_path / str(number)))
        watcher.add(number, files[-1])

    def read_until(enough):
        nonlocal now
        while len(looks) < enough:
            watcher.check(lambda number: False)
            now += watcher.interval

    read_until(6000)
    assert len(looks) * stat_seconds < 0.05 * now
    (tmp_path / "0").write_text("")
    for _ in range(2):  # every reader is told, and not only the first
        with pytest.raises(rb.CorruptFileError, match="changed since"):
            read_until(len(looks) + count)


def test_a_copy_deleted_while_it_is_checked_is_not_damaged(monkeypatch):
    data = cache.cached("key", "data", lambda entry: entry.write(b"content"))
    path, is_undamaged = cache.entry_behind(data)[0], cache.is_undamaged
    watcher, make_again = watch.Watch(), mock.Mock(return_value=False)
    watcher.add_copy(0, data)
    os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "is_undamaged", lambda path: path.unlink() or is_undamaged(path))
    watcher.check(make_again)
    assert not path.exists()
    make_again.assert_not_called()


@pytest.mark.parametrize("remove", [os.unlink, replace_keeping_times])
@pytest.mark.parametrize("look", [lambda file: False, lambda file: file.read(0, 0)])
def test_a_file_removed_while_it_is_checked_has_not_changed(tmp_path, remove, look):
    file, watcher = found_earlier(path := tmp_path / "a"), watch.Watch()
    watcher.add(0, file)
    may_go_on = mock.Mock(side_effect=lambda number: remove(path) or look(file))
    with path.open("rb"):  # as its mapping does, this keeps the inode from being used again
        path.touch()
        watcher.check(may_go_on)
    may_go_on.assert_called_once()


@pytest.mark.parametrize(
    "name", ["run[1]", "why?*", "{0..1}", "a::b", "50%41 #1", "~nobody-at-all", "a\nb", "\udcff"]
)
def test_what_is_written_under_any_name_opens_as_itself(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rb.write("run1/", wide(1))
    for path in (f"{name}/", f"{name}.tfrecord.gz", f"file://{tmp_path}/{name}.arrow"):
        rb.write(path, wide(3))
        assert ids_in(path) == [0, 1, 2]
    if "{" not in name:  # within a pattern, braces are always expanded
        assert ids_in(f"{name}/*.arrow") == [0, 1, 2]


def test_a_disk_without_links_or_flushing_on_macos(tmp_path, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(publish, "OPEN_FILES", tmp_path / "absent")
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "fsync", unsupported)
    rb.write(tmp_path / "a.arrow", wide(3))
    rb.write(f"{tmp_path}/b/", wide(3))
    assert ids_in(tmp_path / "a.arrow") == ids_in(tmp_path / "b") == [0, 1, 2]
    assert names_in(tmp_path) == ["a.arrow", "b"]


def test_a_pending_file_writes_whole_blocks_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "BLOCK_BYTES", block := 64)
    writes, pwrite = [], os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda f, d, at: writes.append((at, len(d))) or pwrite(f, d, at)
    )
    rng, pending = np.random.default_rng(0), publish.PendingFile(tmp_path)
    pieces = [rng.bytes(size) for size in (*rng.integers(200, size=300), 0, 64, 128, 1)]
    for piece in pieces:
        assert pending.write(piece) == len(piece)
    assert writes and all(at % block == size % block == 0 for at, size in writes)
    expected = b"".join(pieces)
    assert pending.map_flushed().tobytes() == expected[: len(expected) // block * block]
    pending.write_at(len(expected) - 1, b"!")
    pending.write(b"more" * block)
    pending.publish(tmp_path / "whole", overwrite=False)
    assert (tmp_path / "whole").read_bytes() == expected[:-1] + b"!" + b"more" * block


@pytest.mark.parametrize(("changed", "waits"), [(100.0, [0.75]), (99.0, []), (100.125, [])])
def test_a_time_in_whole_seconds_is_waited_out(monkeypatch, changed, waits):
    stat = mock.Mock(st_ctime=changed, st_ctime_ns=int(changed * 10**9))
    monkeypatch.setattr(files, "time", mock.Mock(time=lambda: 100.25))
    monkeypatch.setattr(files, "pause", (taken := []).append)
    files.found_file("a", "a", stat)
    assert taken == waits


def test_a_writer_does_not_wait_out_the_time_of_each_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "found_file", found := mock.Mock(wraps=files.found_file))
    rb.write(tmp_path / "shards", {"n": range(100)}, shard_size=80)
    assert not found.called


def test_a_file_that_is_no_index_is_neither_replaced_nor_quoted(tmp_path):
    for name in ("a.tfrecord", "b.arrow"):
        rb.write(tmp_path / name, wide(100))
    with pytest.raises(rb.Error, match="another path") as caught:
        rb.open(tmp_path / "a.tfrecord", index=tmp_path / "b.arrow")
    assert len(str(caught.value)) < 500 and len(ids_in(tmp_path / "b.arrow")) == 100
