"""Python in worker processes, and data frames. All have a process or thread for each CPU.

The text is the source of Python's standard library, in documents of about 2.5 kB, and the tokenizer
is a byte-level BPE that was trained on it. Times include starting the workers. The bare tokenizer
is `encode_batch` on text in memory, and neither makes lists of ids nor writes. A tokenizing case
needs to meet only one of its two targets: where the tokenizer is slow, it is the limit for all.
ragbag's files are on the disk when it returns, and Hugging Face's may still be in the page cache.
"""

from __future__ import annotations

import functools
import os
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import numpy as np
import polars
import pyarrow as pa
import tokenizers
import torch
from pyarrow import parquet

import ragbag as rb
from benchmarks.harness import CPUS, Row, Timed, drain, prepared, race, scaled, scratch, wanted

TITLE = "Workers and frames"
VERSIONS = {"tokenizers": tokenizers.__version__, "polars": polars.__version__}

DOCUMENT_LETTERS, DOCUMENTS, BATCH = 2500, 40_000, 1000
VOCABULARY, TRAINING_DOCUMENTS = 16_000, 2000
TOKENIZING_SECONDS = 1.0
"""The amount of text is chosen so that the bare tokenizer takes about this long."""
MB = 1e6


def run() -> Iterator[Row]:
    datasets.disable_progress_bars()
    path = prepared("documents.arrow", _save_documents)
    if wanted("pure-Python map with workers"):
        yield from _python_map(rb.open(path))
    if wanted("tokenizing to disk, lists and arrays"):
        yield from _tokenizing(rb.open(path))
    if wanted("frames: pandas Polars pyarrow Hugging Face Parquet"):
        yield from _frames(rb.open(path))


def _save_documents(path: Path) -> None:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*/*.py"))
    text = "".join(file.read_text(errors="ignore") for file in files)
    rng = np.random.default_rng(0)
    lengths = rng.integers(DOCUMENT_LETTERS // 5, 9 * DOCUMENT_LETTERS // 5, scaled(DOCUMENTS))
    starts = rng.integers(len(text) - lengths)
    texts = [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    rb.write(path, {"text": texts, "id": np.arange(len(texts)), "score": rng.random(len(texts))})


def _mask_words(batch: dict[str, Any]) -> dict[str, Any]:
    """Splits, masks and looks up words, all in Python."""
    known = {"self": 1, "=": 2, "def": 3, "return": 4, "if": 5}
    ids = np.zeros((len(batch["text"]), 512), np.int64)
    for row, text in zip(ids, batch["text"], strict=True):
        words = [word.lower().strip("(),:") for word in text.split()[:512]]
        masked = ["[mask]" if place % 7 == 3 else word for place, word in enumerate(words)]
        row[: len(masked)] = [known.get(word, 6 + len(word)) for word in masked]
    return {"ids": ids}


def _python_map(ds: rb.Dataset) -> Iterator[Row]:
    mapped = ds.map(_mask_words)
    for size in (8, 64):
        ours = rb.Loader(mapped, size, shuffle=True, to="torch", workers=CPUS)
        # With a batch sampler as its sampler, torch takes whole batches and collates nothing.
        order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(mapped), size, False)
        theirs = torch.utils.data.DataLoader(mapped, None, sampler=order, num_workers=CPUS)
        loaders = {"ragbag": ours, "torch": theirs}
        rates = race({k: functools.partial(drain, v, size, len(ds)) for k, v in loaders.items()})
        case = f"pure-Python map with workers, batches of {size}"
        yield Row(case, rates["ragbag"], "torch DataLoader", rates["torch"], target=1)


def _save_tokenizer(texts: list[str], path: Path) -> None:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)
    tokenizer.save(str(path))


def _tokenizing(ds: rb.Dataset) -> Iterator[Row]:
    sample = ds[:TRAINING_DOCUMENTS]["text"]
    saved = prepared("tokenizer.json", functools.partial(_save_tokenizer, sample))
    tokenizer = tokenizers.Tokenizer.from_file(str(saved))
    if hasattr(tokenizer, "compile"):  # version 1 is far faster, but needs version 0 to train it
        tokenizer = tokenizer.compile()

    def as_lists(batch: dict[str, Any]) -> dict[str, Any]:
        return {"ids": [encoding.ids for encoding in tokenizer.encode_batch(batch["text"])]}

    def as_arrays(batch: dict[str, Any]) -> dict[str, Any]:
        return {"ids": [np.array(ids, np.uint16) for ids in as_lists(batch)["ids"]]}

    start = time.perf_counter()
    tokenizer.encode_batch(sample)
    count = int(len(sample) * TOKENIZING_SECONDS / (time.perf_counter() - start))
    ds = ds.select(range(min(len(ds), max(1, count // (CPUS * BATCH)) * CPUS * BATCH)))
    texts = ds[:]["text"]
    megabytes = sum(len(text.encode()) for text in texts) / MB

    def bare() -> float:
        for start in range(0, len(texts), BATCH):
            tokenizer.encode_batch(texts[start : start + BATCH])
        return megabytes

    with scratch() as folder:
        datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "texts")
        theirs = datasets.load_from_disk(folder / "texts")
        for name, function in (("lists", as_lists), ("uint16 arrays", as_arrays)):

            def ours(output: Path, function: Any = function) -> None:
                rb.write(output, ds, transform=function, batch_size=BATCH, workers=CPUS)

            def hugging_face(output: Path, function: Any = function) -> None:
                options = {"batched": True, "batch_size": BATCH, "remove_columns": "text"}
                # A given fingerprint spares it hashing the tokenizer.
                names = {"cache_file_name": str(output), "new_fingerprint": "tokens"}
                theirs.map(function, num_proc=CPUS, **options, **names)

            rates = race(
                {
                    "ragbag": _writing(ours, megabytes, TOKENIZERS_PARALLELISM="false"),
                    "map": _writing(hugging_face, megabytes, TOKENIZERS_PARALLELISM="false"),
                    "bare": bare,
                }
            )
            case, rate = f"tokenizing to disk, {name}", rates["ragbag"]
            is_bound = 2 * rates["map"] > 0.8 * rates["bare"]
            yield Row(case, rate, "Hugging Face map", rates["map"], "MB/s", None if is_bound else 2)
            yield Row(
                case, rate, "bare tokenizer", rates["bare"], "MB/s", 0.8 if is_bound else None
            )


def _writing(
    write: Callable[[Path], object], work: float, name: str = "output.arrow", **environment: str
) -> Callable[[], Timed]:
    def contender() -> Timed:
        with scratch() as folder, mock.patch.dict(os.environ, environment):
            start = time.perf_counter()
            write(folder / name)
            return Timed(work, time.perf_counter() - start)

    return contender


def _durable(write: Callable[[Path], object]) -> Callable[[Path], None]:
    """A peer's writer that, like ragbag's, returns once the data is on the disk."""

    def write_and_sync(path: Path) -> None:
        write(path)
        for file in path.rglob("*.arrow") if path.is_dir() else [path]:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())

    return write_and_sync


def _frames(ds: rb.Dataset) -> Iterator[Row]:
    texts = pa.table(ds)
    lengths = np.random.default_rng(0).integers(1, 1000, len(texts))
    offsets = np.append(0, lengths.cumsum())
    tokens = np.random.default_rng(1).zipf(1.2, offsets[-1]).clip(max=VOCABULARY).astype(np.int32)
    table = texts.append_column("tokens", pa.LargeListArray.from_arrays(offsets, tokens))
    table = table.replace_schema_metadata().combine_chunks()
    size, frame, hugging_face = table.nbytes / MB, polars.DataFrame(table), datasets.Dataset(table)
    pandas = table.to_pandas()

    def write_ipc(path: Path) -> None:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)

    peers: dict[str, tuple[Any, str, Callable[[Path], object]]] = {
        "pyarrow": (table, "pyarrow IPC writer", write_ipc),
        "Polars": (frame, "write_ipc", frame.write_ipc),
        "pandas": (
            pandas,
            "to_feather",
            lambda p: pandas.to_feather(p, compression="uncompressed"),
        ),
        "Hugging Face": (hugging_face, "save_to_disk", hugging_face.save_to_disk),
    }
    for library, (source, peer, write) in peers.items():
        ours = functools.partial(rb.write, records=source)
        rates = race({"ragbag": _writing(ours, size), peer: _writing(_durable(write), size)})
        yield Row(f"frames: {library} to an Arrow file", rates["ragbag"], peer, rates[peer], "MB/s")

    writers = {
        "ragbag": lambda path: rb.write(path, table),
        "pyarrow": _durable(lambda path: parquet.write_table(table, path, compression="zstd")),
    }
    rates = race({name: _writing(each, size, "a.parquet") for name, each in writers.items()})
    yield Row(
        "frames: pyarrow to Parquet", rates["ragbag"], "write_table", rates["pyarrow"], "MB/s"
    )

    with scratch() as folder:
        rb.write(folder / "table.arrow", table)
        stored = rb.open(folder / "table.arrow")
        rates = race(
            {
                "ragbag": lambda: size * len(polars.DataFrame(stored)) / len(table),
                "records": lambda: size * len(polars.DataFrame(_as_lists(stored))) / len(table),
            }
        )
    yield Row("frames: dataset to Polars", rates["ragbag"], "from lists", rates["records"], "MB/s")


def _as_lists(ds: rb.Dataset) -> dict[str, Any]:
    return {
        name: list(each) if isinstance(each, rb.Ragged) else each for name, each in ds[:].items()
    }
