"""Windows of 1,025 uint16 tokens, shuffled and delivered as int64 in batches of 32. ragbag opens
the documents anew and measures them in the timed part, unless the row says "later". NumPy reads a
stream that was joined beforehand, and LitData its own chunks, each in the way that is fastest for
it. A filter is timed from an open dataset until the view exists. Hugging Face datasets is told
which columns to read, and runs in one process and in one for each CPU; the faster counts."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

import ragbag as rb
from benchmarks.harness import CPUS, Contender, Outside, Row, prepared, race, scaled, wanted, warm
from benchmarks.workloads import source_text

TITLE = "Windows and filters"
VERSIONS = {"datasets": datasets.__version__}

LITDATA = "RAGBAG_BENCH_LITDATA"

LENGTH, STRIDE, BATCH, SEPARATOR = 1025, 1024, 32, 50256
TOKENS, TEXTS = 150_000_000, 200_000
AS_INT64 = {"tokens": rb.Tensor("int64", (None,))}


def run() -> Iterator[Row]:
    datasets.disable_progress_bars()
    datasets.disable_caching()
    for name, mean in (("documents of 800 tokens", 800), ("documents of 50,000 tokens", 50_000)):
        if wanted(f"windows over {name}"):
            with Outside(LITDATA, "benchmarks.peers.litdata_tokens") as litdata:
                yield from _windows(f"windows over {name}", mean, litdata)
    yield from _filters()


def _windows(case: str, mean: int, litdata: Outside) -> Iterator[Row]:
    folder = prepared(f"views/{mean}", functools.partial(_write_tokens, mean))
    warm(folder)

    def windows() -> rb.Dataset:
        ds = rb.open(folder / "documents.arrow", AS_INT64)
        return ds.windows("tokens", LENGTH, stride=STRIDE, separator=SEPARATOR)

    def epoch(loader: Any) -> int:
        return sum(batch["tokens"].size for batch in loader)

    view = sliding_window_view(np.load(folder / "stream.npy", "r").view(np.ndarray), LENGTH)
    view, later = view[::STRIDE], rb.Loader(windows(), BATCH, shuffle=True)
    np.testing.assert_array_equal(windows()[-99:]["tokens"], view[-99:])
    rates = race(
        {
            "first": lambda: epoch(rb.Loader(windows(), BATCH, shuffle=True)),
            "later": lambda: epoch(later),
            "one thread": functools.partial(_numpy_epoch, view, 1),
            "threads": functools.partial(_numpy_epoch, view, CPUS),
            "LitData": _litdata(litdata, folder),
        }
    )
    numpy, row = max(rates["one thread"], rates["threads"]), functools.partial(Row, unit="tokens/s")
    yield row(f"{case}, first epoch", rates["first"], "NumPy", numpy, target=1)
    yield row(f"{case}, later", rates["later"], "NumPy", numpy, target=1)
    yield row(f"{case}, first epoch", rates["first"], "LitData", rates["LitData"], target=5)


def _numpy_epoch(view: Any, threads: int) -> int:
    def read(order: Any) -> int:
        starts = range(0, len(order), BATCH)
        return sum(view[order[start : start + BATCH]].astype(np.int64).size for start in starts)

    shares = np.array_split(np.random.default_rng().permutation(len(view)), threads)
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read, shares))


def _write_tokens(mean: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    sizes = 1 + rng.exponential(mean, max(2, scaled(TOKENS) // mean)).astype(np.int64)
    values, ends = rng.integers(SEPARATOR, size=sizes.sum(), dtype=np.uint16), np.cumsum(sizes)
    folder.mkdir()
    rb.write(folder / "documents.arrow", {"tokens": rb.Ragged(values, [0, *ends])})
    np.save(folder / "stream.npy", np.insert(values, ends, SEPARATOR))


def _litdata(peer: Outside, folder: Path) -> Contender | None:
    if not peer:
        return None
    write = functools.partial(peer.call, "write", folder / "stream.npy", LENGTH)
    warm(chunks := prepared(f"views/{folder.name}-litdata", write))
    return peer.contender("epoch", chunks, LENGTH, BATCH)


def _filters() -> Iterator[Row]:
    cases: dict[str, tuple[str, Any, Any]] = {
        "filter by a number": ("score", lambda x: x > 0.5, lambda x: pc.greater(x, 0.5)),
        "filter by a test of each text": ("text", *[lambda x: ["def " in t for t in x]] * 2),
    }
    for case, (name, ours, theirs) in cases.items():
        if wanted(case):
            warm(folder := prepared("views/texts", _write_texts))
            yield _filter(case, folder, name, ours, theirs)


def _filter(case: str, folder: Path, name: str, ours: Any, theirs: Any) -> Row:
    kept = set()

    def our_pass() -> int:
        ds = rb.open(folder / "texts.arrow")
        kept.add(len(ds.filter(lambda batch: ours(batch[name]))))
        return len(ds)

    def their_pass(processes: int) -> int:
        ds = datasets.load_from_disk(str(folder / "saved"))
        ds = ds.with_format("arrow") if name == "score" else ds
        options = {"num_proc": processes if processes > 1 else None, "keep_in_memory": True}
        kept.add(len(ds.filter(theirs, input_columns=name, batched=True, **options)))
        return len(ds)

    rates = race({"ours": our_pass} | {f"{n}": functools.partial(their_pass, n) for n in {1, CPUS}})
    assert len(kept) == 1
    return Row(case, rates.pop("ours"), "Hugging Face datasets", max(rates.values()), target=2)


def _write_texts(folder: Path) -> None:
    rng, count = np.random.default_rng(0), scaled(TEXTS)
    text = source_text(rng)
    columns = {"text": [text(1200) for _ in range(count)], "score": rng.random(count)}
    folder.mkdir()
    rb.write(folder / "texts.arrow", columns)
    datasets.Dataset.from_dict(columns).save_to_disk(str(folder / "saved"))
