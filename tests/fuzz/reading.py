"""Opening one case's bytes, and reading them in every way."""

import contextlib
import itertools
import os
from unittest import mock

from support import assert_same

import ragbag as rb
from fuzz.mutation import guarded
from ragbag.batch.record import records_of
from ragbag.storage import files


def _guarded_content(descriptor):
    return guarded(os.pread(descriptor, os.fstat(descriptor).st_size, 0))


@contextlib.contextmanager
def opened(folder, data, name="case", **options):
    """A dataset of these bytes, mapped against a guard page; or None after an rb.Error."""
    path = folder / name
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with mock.patch.object(files, "map_descriptor", _guarded_content):
        try:
            dataset = rb.open(path, **options)
        except rb.Error:
            dataset = None
        yield dataset


def readable(random, dataset, numbers=None):
    """Records by number, less those that raise an rb.Error: by default, the first and the last.

    Single records, batches and blocks that have been checked before each have code of their own.
    All must give the same values and refuse the same records, whichever comes first.
    """
    count = 0 if dataset is None else len(dataset)
    if numbers is None:
        numbers = {*range(min(count, 4)), *range(max(count - 1, 0), count)}
    if not (count and numbers):
        return {}

    def singly():
        records = {}
        for number in random.sample(sorted(numbers), len(numbers)):
            with contextlib.suppress(rb.Error):
                records[number] = dict(dataset[number])
        return records

    def together(chosen):
        order = random.sample(sorted(chosen) * 2, 2 * len(chosen))
        try:
            batch = dataset[order]
        except rb.Error:
            return None
        return list(zip(order, records_of(batch, len(order)), strict=True))

    batches = [together(numbers)] if random.random() < 0.5 else []
    records = singly()
    batches.append(together(numbers))
    for batch in batches:
        assert (batch is not None) == (len(records) == len(numbers))
    if records:
        batches.append(together(records))
        assert batches[-1] is not None
    for number, record in itertools.chain(*filter(None, batches)):
        assert_same(dict(record), records[number])
    assert_same(singly(), records)
    return records
