"""Every interface on awkward inputs, each beside the fastest of the peers that do the same thing.
For Arrow those are pyarrow, Hugging Face datasets and `np.take`. For TFRecord they are tf.data
and, as it has no random access, protobuf with a table of offsets and no CRCs. Reads are random
except in iteration. A TFRecord's first open checks every record, so it stands beside a tf.data pass
that parses nothing; `verify` stands beside one that parses all. ragbag's writes wait for the disk,
and the peers' do so only in the rows that say "both to disk". pyarrow has no `append`, so it gets
all the records as one list. The aim is to be no slower anywhere."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import resource
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ragbag as rb
from benchmarks import jobs, workloads
from benchmarks.harness import Contender, Row, Timed, drain, race, scaled, scratch, wanted
from benchmarks.peers import arrow_tables, tensorflow_records
from benchmarks.workloads import Varying, Workload

TITLE = "Every interface"

SECONDS = 0.1
STOCK_BATCH = 64
ENDLESS = 2**62
APPENDED_VALUES = 20_000
BOTH_SYNCED = "both to disk"
HUGE_BYTES, WIDE_FIELDS, SHARDS = 50_000_000, 1000, 2000


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    columns: Callable[[Any, int], dict[str, Any]]
    records: int
    batch_sizes: tuple[int, ...] = (256,)
    files: int = 1


def _tokens(rng: Any, count: int) -> dict[str, Any]:
    lengths = workloads.lognormal_lengths(rng, count, 1, 512, median=50)
    return {"tokens": Varying(rng.integers(workloads.VOCABULARY, size=lengths.sum()), lengths)}


def _huge(rng: Any, count: int) -> dict[str, Any]:
    return {"volume": rng.bit_generator.random_raw((count, HUGE_BYTES // 8)).view(np.uint8)}


def _wide(rng: Any, count: int) -> dict[str, Any]:
    return {f"x{number}": rng.random(count, "f4") for number in range(WIDE_FIELDS)}


def _strings(rng: Any, count: int) -> dict[str, Any]:
    ends = workloads.lognormal_lengths(rng, count, 1, 4096, median=100).cumsum().tolist()
    text = rng.integers(ord("a"), ord("z"), ends[-1], np.uint8).tobytes().decode()
    return {"text": [text[start:end] for start, end in itertools.pairwise([0, *ends])]}


CASES = (
    Case("8 bytes", lambda rng, count: {"id": rng.integers(2**40, size=count)}, 2**19, (1, 8192)),
    Case("tokens", _tokens, 2**17, (1, 8192)),
    Case("50 MB", _huge, 8, (1,)),
    Case("1,000 fields", _wide, 2**12),
    Case("strings", _strings, 2**17),
    Case("2,000 shards", _tokens, 64 * SHARDS, files=SHARDS),
)

Race = tuple[str, Contender, dict[str, Contender]]
"""An interface's name, ragbag doing it, and the peers doing it."""


def run() -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="torch")  # about the peers' read-only arrays
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the peers' maps
    for case, (suffix, races) in itertools.product(CASES, FORMATS.items()):
        prefix = f"{suffix}, {case.name}"
        if not wanted(f"{prefix}, {INTERFACES}"):
            continue
        # Whole batches and whole files, so that counting batches counts records.
        unit = max(case.batch_sizes) * max(1, scaled(case.files) // 4)
        count = -(-scaled(case.records) // unit) * unit
        workload = Workload(case.name, case.columns(np.random.default_rng(0), count))
        with scratch() as folder:
            parts = list(workload.parts(-(-count // scaled(case.files))))
            paths = _write_files(folder / "ours", suffix, parts, lambda to, part: part.write(to))
            for interface, ours, peers in races(Setting(case, workload, parts, paths)):
                if wanted(name := f"{prefix}, {interface}"):
                    yield _row(name, ours, peers)


def _row(case: str, ours: Contender, peers: dict[str, Contender]) -> Row:
    """Only the peer that wins the first round runs the others."""
    first = race({"ragbag": ours} | peers, rounds=1)
    best = max(peers, key=first.__getitem__, default="")
    later = race({"ragbag": ours, best: peers.get(best)}, rounds=2 if peers else 1)
    our_rate = max(first["ragbag"], later["ragbag"])
    if not peers:
        return Row(case, our_rate)
    target = None if case.endswith(BOTH_SYNCED) else 1  # those rows only explain another
    return Row(case, our_rate, best, max(first[best], later[best]), target=target)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A case as ragbag wrote it, one file for each part."""

    case: Case
    workload: Workload
    parts: list[Workload]
    paths: list[Path]

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    @functools.cached_property
    def ds(self) -> rb.Dataset:
        return rb.open(self.folder)

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:
        return list(self.workload.records(APPENDED_VALUES // min(50, len(self.workload.columns))))


def _write_files(
    folder: Path, suffix: str, parts: list[Workload], write: Callable[[Path, Workload], object]
) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{number:05}.{suffix}" for number in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        write(path, part)
    return paths


def _arrow_races(setting: Setting) -> Iterator[Race]:
    workload, count = setting.workload, len(setting.workload)
    paths = _write_files(
        setting.folder.with_name("theirs"),
        "arrow",
        setting.parts,
        lambda path, part: arrow_tables.write(path, [part]),
    )
    table = arrow_tables.read(paths)
    readers = {
        "pyarrow": arrow_tables.Taken(table),
        "Hugging Face": arrow_tables.hugging_face(table),
    }
    if all(isinstance(column, np.ndarray) for column in workload.columns.values()):
        readers["np.take"] = arrow_tables.Memmap(table)

    def loaders(size: int) -> dict[str, Contender]:
        return {
            peer: _briefly(lambda reader=reader: arrow_tables.shuffled(reader, size), size)
            for peer, reader in readers.items()
        }

    opening = {"pyarrow": lambda: len(arrow_tables.read(paths))}
    yield "open", lambda: len(rb.open(setting.folder)), opening
    iterators = {
        peer: _briefly(lambda r=r: map(r.__getitem__, range(count))) for peer, r in readers.items()
    }
    iterators["Hugging Face"] = _briefly(readers["Hugging Face"].__iter__)
    yield from _reading_races(setting, readers, iterators, loaders)
    yield from _writing_races(
        setting,
        "pyarrow",
        append=lambda path: arrow_tables.write_records(path, setting.records, table.schema),
        extend=lambda path: arrow_tables.write(path, workload.parts(workloads.WRITE_BATCH)),
    )
    yield from _command_races(setting, "tfrecord", {})


def _tfrecord_races(setting: Setting) -> Iterator[Race]:
    peer, workload, count = tensorflow_records, setting.workload, len(setting.workload)
    kinds = peer.kinds_of(workload)
    indexed = functools.partial(peer.IndexedExamples, setting.paths, workload, kinds)
    reader = indexed()

    def pipeline(parse: Any, size: int, *, shuffle: bool) -> Any:
        paths, record_bytes = setting.paths, workload.record_bytes
        return peer.pipeline(paths, parse, record_bytes, shuffle=shuffle, batch_size=size)

    def loaders(size: int) -> dict[str, Contender]:
        batches = pipeline(peer.parser(workload, kinds, padded=False), size, shuffle=True)
        return {
            "tf.data": _briefly(batches.repeat().__iter__, size, skip=1 + peer.PREFETCH_BATCHES),
            "protobuf": _briefly(lambda: map(reader.__getitem__, _index_lists(count, size)), size),
        }

    def first_open() -> Timed:
        with jobs.empty_cache():
            start = time.perf_counter()
            return Timed(len(rb.open(setting.folder)), time.perf_counter() - start)

    def write(path: Path) -> int:
        return peer.write(path, setting.records, kinds)

    def scan(parse: Any) -> dict[str, Contender]:
        size = max(setting.case.batch_sizes)
        return {
            "tf.data": functools.partial(drain, pipeline(parse, size, shuffle=False), size, count)
        }

    yield "first open", first_open, scan(lambda unparsed: unparsed)
    offsets = {"offsets, in Python": lambda: len(indexed())}
    yield "open", lambda: len(rb.open(setting.folder)), offsets
    iterators = {"protobuf": _briefly(lambda: map(reader.__getitem__, range(count)))}
    yield from _reading_races(setting, {"protobuf": reader}, iterators, loaders)
    yield from _writing_races(setting, "TensorFlow", append=write, extend=write)
    yield from _command_races(setting, "arrow", scan(peer.parser(workload, kinds, padded=False)))


FORMATS = {"arrow": _arrow_races, "tfrecord": _tfrecord_races}
INTERFACES = (
    "first open, ds[i], iteration, ds[list] of 1 64 256 8192, Loader, "
    "DataLoader with 0 2 workers, append, rb.write of a list, extend, both to disk, "
    "ragbag info verify convert"
)
"""Every word of an interface's name, so that `--only` can skip a case before it is written."""


def _reading_races(
    setting: Setting,
    readers: dict[str, Any],
    iterators: dict[str, Contender],
    loaders: Callable[[int], dict[str, Contender]],
) -> Iterator[Race]:
    ds, count = setting.ds, len(setting.workload)

    def each(interface: str, job: Callable[..., Contender], *arguments: Any) -> Race:
        peers = {peer: job(reader, *arguments) for peer, reader in readers.items()}
        return interface, job(ds, *arguments), peers

    def indexing(dataset: Any, keys: list[Any], size: int) -> Contender:
        return _briefly(lambda: map(dataset.__getitem__, keys), size)

    yield each("ds[i]", indexing, _index_lists(count, 2**16)[0], 1)
    yield "iteration", _briefly(ds.__iter__), iterators
    for size in setting.case.batch_sizes:
        yield each(f"ds[list] of {size}", indexing, _index_lists(count, size), size)
        loader = rb.Loader(ds, size, shuffle=True)
        yield f"Loader of {size}", _briefly(loader.__iter__, size), loaders(size)
    size = min(STOCK_BATCH, max(setting.case.batch_sizes))
    for workers in (0, 2):
        interface = f"DataLoader of {size} with {workers} workers"
        yield each(interface, _stock_loader, setting.workload, size, workers)


def _stock_loader(dataset: Any, workload: Workload, size: int, workers: int) -> Contender:
    is_ours = isinstance(dataset, rb.Dataset)
    collate = None if is_ours or workload.record_bytes >= HUGE_BYTES else _collate_numpy
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_sampler=itertools.cycle(_index_lists(len(workload), size)),
        num_workers=workers,
        collate_fn=collate,
    )
    # Starting the workers and filling their queues is not timed.
    return _briefly(loader.__iter__, size, skip=2 * workers, seconds=SECONDS * (1 + workers))


def _collate_numpy(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The peers' best for small records, which leave a worker faster as NumPy than as tensors."""
    batch: dict[str, Any] = {name: [record[name] for record in records] for name in records[0]}
    for name, values in batch.items():
        if name == "tokens":
            batch[name] = np.concatenate(values), np.array(list(map(len, values)))
        elif name != "text":
            batch[name] = np.array(values)
    return batch


def _writing_races(
    setting: Setting, peer: str, *, append: Callable[[Path], int], extend: Callable[[Path], int]
) -> Iterator[Race]:
    if setting.case.files == 1:
        workload, suffix = setting.workload, setting.paths[0].suffix
        fields = workload.fields
        ours = jobs.appending(setting.records, fields, suffix)
        yield "append", ours, {peer: jobs.writing(append)}
        whole = jobs.writing(lambda path: rb.write(path, setting.records, fields), suffix)
        yield "rb.write of a list", whole, {peer: jobs.writing(append)}
        batches = jobs.writing(workload.write, suffix)
        yield "extend", batches, {peer: jobs.writing(extend)}
        if suffix == ".arrow":
            yield f"extend, {BOTH_SYNCED}", batches, {peer: jobs.writing(_synced(extend))}


def _synced(write: Callable[[Path], int]) -> Callable[[Path], int]:
    def run(path: Path) -> int:
        count = write(path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return count

    return run


def _command_races(setting: Setting, other: str, verifiers: dict[str, Contender]) -> Iterator[Race]:
    """Run in this process, so start-up is left out."""
    from ragbag.cli import app

    def command(name: str, *arguments: object) -> int:
        with contextlib.redirect_stdout(io.StringIO()):
            failed = app([name, str(setting.folder), *map(str, arguments)], standalone_mode=False)
        assert not failed
        return len(setting.workload)

    yield "ragbag info", lambda: command("info"), {}
    yield "ragbag verify", lambda: command("verify"), verifiers
    yield "ragbag convert", jobs.writing(lambda path: command("convert", path), f".{other}"), {}


def _index_lists(count: int, size: int) -> list[list[int]]:
    rng = np.random.default_rng(0)
    return rng.integers(count, size=(max(1, 2**16 // size), size)).tolist()


def _briefly(
    start: Callable[[], Iterable[Any]], each: int = 1, skip: int = 0, seconds: float = SECONDS
) -> Contender:
    """Time a moment of the batches from `start()`, starting again whenever they run out."""

    def run() -> Timed:
        batches = itertools.chain.from_iterable(iter(start, None))
        return drain(batches, each, ENDLESS, seconds, skip)

    return run
