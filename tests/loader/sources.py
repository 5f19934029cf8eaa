"""Datasets held in memory, which let tests see and steer what a loader reads."""

import numpy as np

import ragbag as rb
from ragbag.batch.columns import field_of, take_rows
from ragbag.batch.ragged import offsets_of
from ragbag.source import Facts, Origin, Placement


class Memory(Origin):
    def __init__(self, columns, name="memory"):
        self.columns, self.name = columns, name
        self.records_read = 0

    @property
    def schema(self):
        return {name: field_of(column) for name, column in self.columns.items()}

    def __len__(self):
        return len(self.columns["id"])

    def read(self, request):
        assert request.indices.min(initial=0) >= 0
        self.records_read += len(request.indices)
        batch = {name: take_rows(column, request.indices) for name, column in self.columns.items()}
        return request.split_and_pad(batch)

    def lengths(self, name, indices):
        return self.columns[name].lengths[indices]

    @property
    def facts(self):
        return Facts(lambda: self.name)


class Counting(Origin):
    """Record `i` is `{"id": i}`, for any number of records."""

    def __init__(self, count):
        self.count = count

    @property
    def schema(self):
        return {"id": rb.Tensor("int64")}

    def __len__(self):
        return self.count

    def read(self, request):
        return request.split_and_pad({"id": request.indices.copy()})

    @property
    def facts(self):
        return Facts(lambda: "counting")


class Sharded(Memory):
    """Claims to lie in files of `per_file` records, and notes which are read and expected."""

    def __init__(self, columns, per_file, file_bytes, room):
        super().__init__(columns)
        self.per_file, self.file_bytes, self.room = per_file, file_bytes, room
        self.events = []

    @property
    def facts(self):
        return super().facts.replace(placement=self.placement)

    def placement(self):
        starts = np.append(np.arange(0, len(self), self.per_file), len(self))
        return Placement(starts, np.full(len(starts) - 1, self.file_bytes), self.room)

    def expect(self, indices):
        self.events.append(("expect", set((indices // self.per_file).tolist())))

    def read(self, request):
        self.events.append(("read", set((request.indices // self.per_file).tolist())))
        return super().read(request)


def numbers(count):
    return rb.Dataset(Counting(count))


def token_columns(lengths):
    """Record `i` holds `i + 1`, `lengths[i]` times."""
    ids = np.arange(len(lengths))
    return {"id": ids, "tokens": rb.Ragged(np.repeat(ids + 1, lengths), offsets_of(lengths))}


def lognormal_lengths(count, median=20, longest=100):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.8, count)
    return lengths.clip(1, longest).astype(np.int64)


def sentences(count):
    return rb.Dataset(Memory(token_columns(lognormal_lengths(count))))


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [number for batch in ids(batches) for number in batch]
