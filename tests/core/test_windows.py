"""`ds.windows`, against NumPy's windows over the same values."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ragbag as rb

TOKENS = {"tokens": rb.Tensor("uint16", (None,))}


def documents(seed=0, count=60):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 0, 1, 2, 5, 17, 90], count)
    return [rng.integers(1, 60000, size, np.uint16) for size in sizes]


def expected(values, length, stride=None, separator=None, across=True):
    if separator is not None:
        values = [
            np.concatenate([v, np.full((1, *v.shape[1:]), separator, v.dtype)]) for v in values
        ]
    streams = [np.concatenate(values)] if across else values
    return [
        np.moveaxis(window, -1, 0).tolist()
        for stream in streams
        if len(stream) >= length
        for window in sliding_window_view(stream, length, 0)[:: stride or length]
    ]


def written(path, values, fields=TOKENS, **options):
    rb.write(path, [{"tokens": value} for value in values], fields, **options)
    return rb.open(path)


VIEWS = {
    "plain": lambda ds: ds,
    "map": lambda ds: ds.map(dict),
    "concat": lambda ds: rb.concat([ds.select(range(20)), ds.select(range(20, len(ds)))]),
    "renamed": lambda ds: ds.rename({"tokens": "a"}).rename({"a": "tokens"}),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["a.arrow", "a.tfrecord", "a.parquet"])
def test_windows_are_those_of_numpy(tmp_path, name, view):
    values, rng = documents(), np.random.default_rng(1)
    ds = VIEWS[view](written(tmp_path / name, values))
    for _ in range(25):
        length = int(rng.choice([1, 2, 7, 33, 200, 5000]))
        options = {
            "stride": [None, 1, 3, 50][rng.integers(4)],
            "separator": [None, 0, 65535][rng.integers(3)],
            "across": bool(rng.integers(2)),
        }
        windows, wanted = (
            ds.windows("tokens", length, **options),
            expected(values, length, **options),
        )
        assert windows.schema == {"tokens": rb.Tensor("uint16", (length,))}
        assert len(windows) == len(wanted)
        order = rng.permutation(len(wanted))[:200]
        assert windows[order]["tokens"].tolist() == [wanted[n] for n in order]


@pytest.mark.parametrize("stored", ["int32", "int16", "uint32"])
def test_widening_keeps_signs_and_high_bits(tmp_path, stored):
    values = [(-value.astype(np.int64)).astype(stored) for value in documents()]
    written(tmp_path / "a.arrow", values, None)
    ds = rb.open(tmp_path / "a.arrow", {"tokens": rb.Tensor("int64", (None,))})
    assert ds.windows("tokens", 50, separator=1)["tokens"].tolist() == expected(values, 50, None, 1)


def test_a_declared_dtype_widens_and_holds_the_separator(tmp_path):
    values = documents()
    stored = written(tmp_path / "a.arrow", values, compression="zstd")
    with pytest.raises(rb.SchemaError, match=r"as the separator.*does not fit uint16"):
        stored.windows("tokens", 8, separator=-100)
    ds = rb.open(tmp_path / "a.arrow", {"tokens": rb.Tensor("int64", (None,))})
    found = ds.windows("tokens", 8, separator=-100)["tokens"]
    assert found.dtype == np.int64
    assert found.tolist() == expected([v.astype(np.int64) for v in values], 8, separator=-100)


@pytest.mark.parametrize("across", [True, False])
def test_fields_are_cut_together_along_whichever_axis_varies(tmp_path, across):
    rng = np.random.default_rng(0)
    states = [rng.random((size, 2, 3), np.float32) for size in (9, 2, 14, 5)]
    records = [
        {"state": s, "turned": s.transpose(1, 0, 2), "words": list(map(str, s[:, 0, 0])), "n": 1}
        for s in states
    ]
    rb.write(tmp_path / "a.arrow", records)
    ds, wanted = rb.open(tmp_path / "a.arrow"), expected(states, 4, 3, across=across)
    assert ds.windows("state", 4, stride=3, across=across)["state"].tolist() == wanted
    batch = ds.windows(["state", "turned", "words"], 4, stride=3, across=across)[:]
    assert batch["state"].tolist() == batch["turned"].transpose(0, 2, 1, 3).tolist() == wanted
    assert batch["words"] == [list(map(str, window[:, 0, 0])) for window in batch["state"]]
    batch = ds.windows(["state", "turned"], 4, separator={"state": 7, "turned": 8}, across=across)[
        :
    ]
    assert batch["state"].tolist() == expected(states, 4, None, 7, across)
    assert batch["turned"].transpose(0, 2, 1, 3).tolist() == expected(states, 4, None, 8, across)


def test_what_cannot_be_cut_is_refused(tmp_path):
    records = [{"a": np.zeros(n), "b": np.zeros(min(n, 5)), "n": n} for n in (4, 5, 6)]
    rb.write(tmp_path / "a.arrow", records)
    ds = rb.open(tmp_path / "a.arrow")
    with pytest.raises(rb.SchemaError, match=r"record 2.*'b'.*equally long"):
        ds.windows(["a", "b"], 2)
    with pytest.raises(rb.SchemaError, match=r"'n'.*varying axis"):
        ds.windows("n", 2)
    for options in ({"length": 0}, {"length": 2, "stride": 0}, {"length": 2, "separator": "x"}):
        with pytest.raises(rb.Error):
            ds.windows("a", **options)
    cut = iter(range(1, 999))
    shifting = ds.map(lambda b: {"a": [np.zeros(9 + next(cut)) for _ in b["n"]]})
    with pytest.raises(rb.SchemaError, match="length is not what it was"):
        shifting.windows("a", 2)[0]


@pytest.mark.parametrize("shape", [(None,), (None, 4)])
def test_a_window_touches_only_its_own_part_of_a_large_value(tmp_path, shape):
    path, value = tmp_path / "a.arrow", np.arange(2**22, dtype=np.uint32).reshape(-1, *shape[1:])
    written(path, [value], {"tokens": rb.Tensor("uint32", shape)})
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    windows = rb.open(path).windows("tokens", 1024)
    windows[0]
    tracemalloc.start()
    last, peak = windows[-1]["tokens"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(last, value[-1024:]) and peak < 2**20
    assert "1 records" in rb.open(path)._repr_html_()
    with pytest.raises(rb.CorruptFileError):
        windows[:]


@pytest.mark.parametrize("shuffle", [True, "window"])
def test_ranks_share_the_windows_of_many_files_and_resume(tmp_path, shuffle):
    values = documents(count=300)
    for number in range(10):
        written(tmp_path / f"{number}.arrow", values[30 * number :][: 1 if number == 4 else 30])
    ds = rb.open(tmp_path)
    windows = pickle.loads(pickle.dumps(ds.windows("tokens", 100, separator=0)))
    mixed = rb.mix([windows, windows.select(range(5))], [len(windows), 5])

    def loader(data, rank):
        return rb.Loader(data, 4, shuffle=shuffle, rank=rank, world_size=2)

    def rows(batches):
        return [row for batch in batches for row in batch["tokens"].tolist()]

    wanted = set(map(tuple, expected(list(ds["tokens"]), 100, separator=0)))
    for data in (windows, mixed):
        assert set(map(tuple, rows(loader(data, 0)) + rows(loader(data, 1)))) == wanted
        first, second = loader(data, 1), loader(data, 1)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert rows(second) == rows(loader(data, 1))[4:]
    with pytest.raises(rb.Error):
        loader(ds.windows("tokens", 100, stride=99, separator=0), 1).load_state_dict(
            first.state_dict()
        )


def test_a_split_keeps_the_windows_of_a_record_together(tmp_path):
    ds = written(tmp_path / "a.arrow", [np.full(12, n, np.uint16) for n in range(20)])
    train, test = ds.windows("tokens", 4, stride=1, across=False).split([0.5, 0.5])
    assert not set(train["tokens"].flat) & set(test["tokens"].flat)
    with pytest.raises(rb.Error):
        ds.windows("tokens", 4).split([0.5, 0.5])
