"""Random formats, chains of views, Loader options, ranks and resumes, against plain Python lists.

A record is modelled as `(id, tokens)`. Set RAGBAG_MODEL_CASES for a longer run.
"""

import collections
import gzip
import itertools
import json
import os
import pickle
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tars import tar_of
from token_files import write_megatron

import ragbag as rb

CASES = int(os.environ.get("RAGBAG_MODEL_CASES", "100"))
FIELDS = {"id": rb.Tensor("int64"), "tokens": rb.Tensor("int64", (None,))}
RECORDS_IN_FILE, LIMIT = 45, 40


class Model(NamedTuple):
    dataset: rb.Dataset
    records: list
    """What indexing gives, and a Loader in its first epoch."""
    pool: set | None = None
    """If a mix goes on in later epochs, all the records that it may come to."""


def by_ragbag(**options):
    return lambda path, rows: rb.write(path, rows, FIELDS, **options)


def as_row_groups(path, rows):
    parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)


def as_lines(path, rows):
    with (gzip.open if path.endswith(".gz") else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def as_tar(path, rows):
    pairs = itertools.product(rows, FIELDS)
    members = [(f"{row['id']}.{name}", np.array(row[name], "<i8").tobytes()) for row, name in pairs]
    Path(path).write_bytes(tar_of(members))


def as_tokens_beside_ids(path, rows):
    write_megatron(Path(path), [row["tokens"] for row in rows], "int64")
    np.save(Path(path).with_suffix(".npy"), [row["id"] for row in rows])
    Path(path).with_suffix(".csv").write_text(
        "".join(f"{row['id']}\n" for row in [{"id": "id"}, *rows])
    )


def open_one(path, choices):
    if not path.endswith(".bin"):
        return rb.open(path, FIELDS)
    table = rb.open(Path(path).with_suffix(".csv"))
    array = rb.open(Path(path).with_suffix(".npy")).rename({"value": "id"})
    return rb.zip([choices.choice([table, array]), rb.open(path)])


WRITERS = {
    "plain.arrow": by_ragbag(),
    "zstd.arrow": by_ragbag(compression="zstd"),
    "plain.tfrecord": by_ragbag(),
    "packed.tfrecord.gz": by_ragbag(),
    "shards/": by_ragbag(shard_size="1kB"),
    "ours.parquet": by_ragbag(),
    "groups.parquet": as_row_groups,
    "lines.jsonl": as_lines,
    "lines.jsonl.gz": as_lines,
    "members.tar": as_tar,
    "megatron.bin": as_tokens_beside_ids,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, choices, found = tmp_path_factory.mktemp("model"), random.Random(0), {}
    for number, (name, write) in enumerate(WRITERS.items()):
        ids = range(1000 * number, 1000 * number + RECORDS_IN_FILE)
        records = [(n, tuple(choices.choices(range(1, 99), k=choices.randint(1, 12)))) for n in ids]
        write(f"{folder}/{name}", [{"id": n, "tokens": list(tokens)} for n, tokens in records])
        found[f"{folder}/{name}"] = records
    return found


def opened(files, choices):
    paths = choices.sample(list(files), choices.choice([1, 1, 2]))
    if any(path.endswith((".tar", ".bin")) for path in paths):
        return Model(open_one(paths[0], choices), files[paths[0]])
    return Model(rb.open(paths, FIELDS), [record for path in paths for record in files[path]])


def selected(model, other, choices):
    count = len(model.records)
    mask = [True] + [choices.random() < 0.7 for _ in range(count - 1)]
    indices = choices.choices(range(-count, count), k=choices.randint(10, 60))
    stretch = slice(None, None, choices.choice([1, 2, -1]))
    key, records = choices.choice(
        [
            (np.array(mask), list(itertools.compress(model.records, mask))),
            (indices, [model.records[index] for index in indices]),
            (stretch, model.records[stretch]),
        ]
    )
    return Model(model.dataset.select(key), records)


def with_tokens(model, dataset, change):
    """The model of a view that changes each record's tokens."""
    pool = model.pool and {(n, change(tokens)) for n, tokens in model.pool}
    return Model(dataset, [(n, change(tokens)) for n, tokens in model.records], pool)


def cut(batch):
    return batch | {"tokens": [row[:8] for row in batch["tokens"]]}


def reverse(batch, rng):
    return batch | {"tokens": [row[::-1] for row in batch["tokens"]]}


def mapped(model, other, choices):
    if choices.random() < 0.5:
        dataset = model.dataset.map(cut, threads=choices.random() < 0.5)
        return with_tokens(model, dataset, lambda tokens: tokens[:8])
    return with_tokens(model, model.dataset.map(reverse, random=True), lambda tokens: tokens[::-1])


def pool_of(*models):
    return {record for model in models for record in model.pool or model.records}


def joined(model, other, choices):
    pool = pool_of(model, other) if model.pool or other.pool else None
    return Model(rb.concat([model.dataset, other.dataset]), model.records + other.records, pool)


def mixed(model, other, choices):
    """The order within a mix is ragbag's to choose, so only what it holds is checked."""
    marked = other.dataset.map(negate) if choices.random() < 0.5 else other.dataset
    if marked is not other.dataset:
        pool = other.pool and {(-1 - n, tokens) for n, tokens in other.pool}
        other = Model(marked, [(-1 - n, tokens) for n, tokens in other.records], pool)
    weights, size = [choices.randint(1, 3), 2], choices.choice([None, 30, 100])
    dataset = rb.mix([model.dataset, other.dataset], weights, size=size)
    records = records_in(dataset[:])
    first, both = set(model.records), {*model.records, *other.records}
    assert set(records) <= both if size else set(records) == both
    if first.isdisjoint(other.records):
        due = len(records) * weights[0] / sum(weights)
        assert abs(sum(record in first for record in records) - due) < 1
    return Model(dataset, records, pool_of(model, other))


def negate(batch):
    return batch | {"id": -1 - batch["id"]}


def divided(model, other, choices):
    try:
        parts = model.dataset.split([0.7, 0.3], seed=choices.randrange(9))
    except rb.Error as error:
        assert "must stay in one part" in str(error)
        return model
    train, held_out = (records_in(part[:]) for part in parts)
    assert sorted(train + held_out) == sorted(model.records)
    assert not {max(n, -1 - n) for n, _ in train} & {max(n, -1 - n) for n, _ in held_out}
    return Model(parts[0], train, model.pool and model.pool - set(held_out))


def pickled(model, other, choices):
    return model._replace(dataset=pickle.loads(pickle.dumps(model.dataset)))


def has_odd_sum(batch):
    return [row.sum() % 2 == 1 for row in batch["tokens"]]


def filtered(model, other, choices):
    records = [(n, tokens) for n, tokens in model.records if sum(tokens) % 2]
    pool = model.pool and {(n, tokens) for n, tokens in model.pool if sum(tokens) % 2}
    return Model(model.dataset.filter(has_odd_sum), records, pool) if records else model


def renamed(model, other, choices):
    swapped = model.dataset.rename({"id": "tokens", "tokens": "id"})[["tokens", "id"]]
    return model._replace(dataset=swapped.rename({"id": "tokens", "tokens": "id"}))


def zipped(model, other, choices):
    fixed = model.dataset.select(slice(None)) if model.pool else model.dataset
    return Model(rb.zip([fixed[["id"]], fixed[["tokens"]]]), model.records)


def read_late(batch):
    """It asks for the ids in only some batches, so those are read apart from the tokens."""
    tokens = batch["tokens"]
    return batch | {"id": batch["id"] + 0} if tokens.lengths.sum() % 4 == 0 else batch


def mapped_lazily(model, other, choices):
    return model._replace(dataset=model.dataset.map(read_late))


def drop_first(record):
    return {"id": record["id"], "tokens": record["tokens"][len(record["tokens"]) > 1 :]}


def mapped_by_record(model, other, choices):
    dataset = model.dataset.map(drop_first, batched=False)
    return with_tokens(model, dataset, lambda tokens: tokens[len(tokens) > 1 :])


def with_id_for_each_token(batch):
    tokens = batch["tokens"]
    return batch | {"id": rb.Ragged(batch["id"].repeat(tokens.lengths), tokens.offsets)}


def as_records(batch):
    return {"id": batch["id"][:, 0], "tokens": rb.Ragged.from_arrays(batch["tokens"], (None,))}


def windowed(model, other, choices):
    length, stride = choices.randint(3, 6), choices.randint(2, 4)

    def windows_of(records):
        return [
            (n, tokens[start : start + length])
            for n, tokens in records
            for start in range(0, len(tokens) - length + 1, stride)
        ]

    records = windows_of(model.records)
    if not records or model.dataset.source.facts.is_random:
        return model
    paired = model.dataset.map(with_id_for_each_token)
    windows = paired.windows(list(FIELDS), length, stride=stride, across=False)
    return Model(windows.map(as_records), records, model.pool and {*windows_of(model.pool)})


VIEWS = [selected, mapped, joined, mixed, mixed, divided, divided, pickled]
VIEWS += [filtered, renamed, zipped, mapped_by_record, mapped_lazily, windowed]


def draw_model(files, choices, depth):
    model = opened(files, choices)
    for view in choices.choices(VIEWS, k=depth):
        model = view(model, draw_model(files, choices, choices.randrange(min(depth, 2))), choices)
    return model


def records_in(batch):
    tokens = batch["tokens"]
    if "tokens_segment" in batch:
        ends = np.cumsum(batch["tokens_length"])
        tokens = np.split(tokens[batch["tokens_segment"] > 0], ends[:-1])
    elif "tokens_length" in batch:
        assert np.count_nonzero(tokens) == batch["tokens_length"].sum()
        tokens = [row[:length] for row, length in zip(tokens, batch["tokens_length"], strict=True)]
    return [(n, tuple(row.tolist())) for n, row in zip(batch["id"].tolist(), tokens, strict=True)]


class Job(NamedTuple):
    """What may change at a checkpoint."""

    batch_size: int | rb.Budget | rb.Pack
    world_size: int
    pad: bool
    threads: int
    workers: int

    @classmethod
    def draw(cls, choices):
        sizes = [2, 5, 16, rb.Budget("tokens", LIMIT), rb.Pack("tokens", LIMIT, 2)]
        size, world = choices.choice(sizes), choices.choice([1, 1, 2, 3])
        workers = 2 * (choices.random() < 0.01)
        return cls(size, world, choices.random() < 0.5, choices.randint(1, 3), workers)

    def run(self, dataset, options, state, steps=None):
        """The records of each rank's batch, step by step, and the state after them."""
        ranks = [
            rb.Loader(dataset, rank=rank, **self._asdict(), **options)
            for rank in range(self.world_size)
        ]
        taken = []
        for loader in ranks:
            loader.load_state_dict(json.loads(json.dumps(state)))
            left = loader.steps_left()
            taken.append([records_in(batch) for batch in itertools.islice(loader, steps)])
            assert len(taken[-1]) == min(left, steps or left)
            assert loader.state_dict() == ranks[0].state_dict()
        batches = [batch for step in zip(*taken, strict=True) for batch in step]
        assert all(map(self.fits, batches))
        return batches, ranks[0].state_dict()

    def fits(self, batch):
        lengths, size = [len(tokens) for _, tokens in batch], self.batch_size
        if isinstance(size, rb.Budget):
            return len(batch) * max(lengths) <= size.tokens
        if isinstance(size, rb.Pack):
            return 0 < sum(lengths) <= size.rows * size.length
        return 0 < len(batch) <= size


def run_epoch(model, options, epoch, choices):
    """An epoch that is stopped and resumed with other jobs. Returns its records, and those jobs."""
    loader = rb.Loader(model.dataset, 1, **options)
    loader.set_epoch(epoch)
    state, seen, jobs = loader.state_dict(), [], []
    while state["epoch"] == epoch:
        jobs.append(job := Job.draw(choices))
        try:
            unbroken, _ = job.run(model.dataset, options, state)
        except rb.Error as error:  # too few records are left for these ranks
            assert job.world_size > 1 and "equal steps" in str(error)
            continue
        batches, state = job.run(model.dataset, options, state, choices.choice([1, 4, None]))
        tail = job.run(model.dataset, options, state)[0] if state["epoch"] == epoch else []
        assert batches + tail == unbroken
        seen += itertools.chain(*batches)
    return seen, jobs


def check_indexing(model, choices):
    dataset, records = model.dataset, model.records
    assert records_in(dataset[:]) == records
    assert [(each["id"], tuple(each["tokens"])) for each in dataset] == records
    assert dataset["id"].tolist() == [n for n, _ in records]
    indices = choices.choices(range(-len(records), len(records)), k=choices.randint(1, 9))
    assert records_in(dataset[indices]) == [records[index] for index in indices]
    assert tuple(dataset[["tokens"]][indices[0]]["tokens"]) == records[indices[0]][1]


@pytest.mark.parametrize("first", range(0, CASES, 50))
def test_loader_gives_what_the_model_holds(files, first):
    for seed in range(first, first + 50):
        print("seed", seed)
        choices = random.Random(seed)
        model = draw_model(files, choices, choices.randint(0, 4))
        check_indexing(model, choices)
        shuffle, epoch = choices.choice([False, True, "window"]), choices.choice([0, 0, 1, 7])
        options = {"shuffle": shuffle, "seed": choices.randrange(9)}
        if shuffle is True and choices.random() < 0.3:
            options["weights"] = [1, *choices.choices([0, 1, 3.5], k=len(model.records) - 1)]
        seen, jobs = run_epoch(model, options, epoch, choices)

        assert len(seen) == len(model.records)
        if weights := options.get("weights"):
            fewest, most = collections.Counter(), collections.Counter()
            for record, weight in zip(model.records, weights, strict=True):
                fewest[record] += np.floor(weight * len(seen) / sum(weights) - 1e-6)
                most[record] += np.ceil(weight * len(seen) / sum(weights))
            assert fewest <= collections.Counter(seen) <= most
        elif model.pool and epoch:
            assert set(seen) <= model.pool
        elif not shuffle and all(isinstance(job.batch_size, int) for job in jobs):
            assert seen == model.records
        else:
            assert sorted(seen) == sorted(model.records)
