"""The cache's folder and its entries: who may read them, what is deleted, and damage."""

import os
import shutil
import sys
import uuid

import pytest

import ragbag as rb
from ragbag.storage import eviction, integrity
from ragbag.storage.cache import cached
from ragbag.storage.cache_folder import cache_folder, entry_path, make_private
from ragbag.storage.files import local_file
from storage.records import bytes_in, entries_in, flip_byte, ids_in, wide

LARGE = 2 * integrity.ALWAYS_CHECKED_BYTES


def content(key, size):
    return key[-1].encode() * size


def put(key, size=250_000):
    return cached(key, "data", lambda entry: entry.write(content(key, size)))


def kept(*keys):
    return [key for key in keys if entry_path(key, "data").exists()]


def age_everything():
    """Make each entry a second older, as the clock of a file system is too coarse to rely on."""
    for path in cache_folder().iterdir():
        if path.stat().st_size < LARGE:  # a large entry's time is that of its receipt
            os.utime(path, (path.stat().st_mtime - 1,) * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("size", [250_000, LARGE])
def test_the_least_recently_used_goes_but_never_one_in_use(cache, monkeypatch, size):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", str(4 * size))
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    in_use = put("a", size)
    for key in "bcbd":
        age_everything()
        put(key, size)
    assert kept(*"abcd") == ["a", "b", "d"]
    assert len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208
    del in_use
    put("e", size)
    assert kept(*"abcde") == ["b", "d", "e"]
    assert len(list(cache_folder().glob("*.checked"))) == (3 if size == LARGE else 0)


def test_the_users_files_are_neither_deleted_nor_counted(cache, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "1MB")
    put("a")
    entry = entry_path("a", "data")
    names = [f"{uuid.uuid4().hex}.ckpt", f"{uuid.uuid4().hex}.data.claim", f"{entry.stem}.backup"]
    mine = [folder / name for folder in (cache, cache_folder()) for name in names]
    mine.append(cache / entry.name)
    for path in mine:
        path.write_bytes(bytes(10**6))
        os.utime(path, (0, 0))
    for key in "bcde":
        age_everything()
        put(key)
    assert kept(*"abcde") == ["c", "d", "e"]
    assert all(path.exists() for path in mine)


def test_thousands_of_entries_keep_to_the_limit_with_few_listings(cache, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "100kB")
    listings, entries = [], eviction._entries
    monkeypatch.setattr(eviction, "_entries", lambda folder: listings.append(1) or entries(folder))
    for number in range(800):
        put(str(number), 96)
    assert len(listings) == 1
    for number in range(800, 1200):
        put(str(number), 96)
    assert len(listings) < 30
    assert 90_000 < bytes_in(cache) <= 100_000


@pytest.mark.parametrize("umask", [0, 0o022])
def test_only_the_user_can_read_the_cache(cache, umask):
    cache.chmod(0o777)
    before = os.umask(umask)
    try:
        put("a", LARGE)
        cache_folder().chmod(0o755)
        put("a", LARGE)
    finally:
        os.umask(before)
    assert cache.stat().st_mode & 0o777 == 0o777
    assert {path.stat().st_mode & 0o077 for path in cache.rglob("*")} == {0}


def test_a_folder_that_is_a_link_or_another_users_is_not_used(cache, tmp_path, monkeypatch):
    cache_folder().symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="not a folder that this user owns"):
        assert put("a", 3).tobytes() == b"aaa"
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="RAGBAG_CACHE"):
        assert not make_private(tmp_path)


def test_a_wrong_limit_is_named(cache, monkeypatch):
    monkeypatch.setenv("RAGBAG_CACHE_LIMIT", "lots")
    with pytest.raises(rb.Error, match="RAGBAG_CACHE_LIMIT must be a size"):
        put("a")


DAMAGE = {
    "flipped": flip_byte,
    "flipped at the end": lambda path: flip_byte(path, path.stat().st_size - 1),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "swapped": lambda path: entry_path("b", "data").replace(path),
}


@pytest.mark.parametrize("size", [0, 100, LARGE])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(cache, size, damage):
    put("a", size), put("b", size)
    DAMAGE[damage](entry_path("a", "data"))
    assert put("a", size).tobytes() == content("a", size)
    cached("a", "data", lambda entry: pytest.fail("the sound entry was not kept"))


def test_a_large_entry_is_read_through_only_when_its_receipt_lapses(cache, monkeypatch):
    put("a", LARGE)
    checks, trailer_of = [], integrity.trailer_of
    monkeypatch.setattr(integrity, "trailer_of", lambda *a: checks.append(1) or trailer_of(*a))

    def checks_in_two_loads():
        checks.clear()
        put("a", LARGE), put("a", LARGE)
        return len(checks)

    assert checks_in_two_loads() == 0
    os.utime(entry_path("a", "data"), (1, 1))
    assert checks_in_two_loads() == 1
    monkeypatch.setattr(integrity, "_this_boot", lambda: "after a restart")
    assert checks_in_two_loads() == 1
    monkeypatch.setattr(integrity, "RECEIPT_SECONDS", 0)
    assert checks_in_two_loads() == 2


def test_a_damaged_copy_or_index_never_reaches_a_reader(tmp_path, cache):
    path = tmp_path / "a.tfrecord.gz"
    rb.write(path, wide(3000))
    assert ids_in(path) == list(range(3000))
    for name in entries_in(cache):
        flip_byte(cache_folder() / name)
    assert ids_in(path) == list(range(3000))


def test_a_files_copies_are_discarded_together(tmp_path, cache):
    for name in "ab":
        (tmp_path / name).touch()
    first, second = local_file(tmp_path / "a"), local_file(tmp_path / "b")
    keys = [first.key + "|1", first.key + "|2", second.key + "|1"]
    for key in keys:
        put(key, LARGE)
    assert first.discard_copies()
    assert kept(*keys) == keys[2:]
    assert not first.discard_copies()


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_the_cache_may_be_deleted_while_an_entry_is_built(cache, monkeypatch, has_unnamed_files):
    def build(entry):
        entry.write(b"content")
        shutil.rmtree(cache_folder())

    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    assert cached("key", "data", build).tobytes() == b"content"
