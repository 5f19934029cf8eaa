"""`rb.concat`, `rb.mix` and `rb.zip`: one dataset from several, of any formats."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

from ragbag.arguments import LARGEST_NUMBER, whole_number
from ragbag.dataset.concatenated import Concatenated
from ragbag.dataset.dataset import Dataset
from ragbag.dataset.meanings import common_meanings
from ragbag.dataset.mixed import Mixed
from ragbag.dataset.shares import apportion, exact_numbers
from ragbag.dataset.zipped import Zipped
from ragbag.errors import UsageError
from ragbag.source import Source


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The datasets end to end. They need the same fields; an axis that differs becomes None.

    Args:
        datasets: a list of them, in any formats.

    Examples:
        >>> _ = rb.write("a.arrow", {"n": [1, 2]}), rb.write("b.parquet", {"n": [3]})
        >>> rb.concat([rb.open("a.arrow"), rb.open("b.parquet")])["n"]
        array([1, 2, 3])
    """
    sources = _sources(datasets)
    # A map of no records cannot show its fields, so it may differ from the others.
    schema = next(filter(len, sources), sources[0]).schema
    sources = [
        each for each in sources if len(each) or not each.facts.has_map or each.schema == schema
    ]
    # Joining one more again and again must not nest ever deeper.
    joined = Concatenated([part for each in sources for part in each.as_parts()])
    common_meanings(sources)
    return Dataset(joined)


def mix(
    datasets: Iterable[Dataset], weights: Iterable[float], *, size: int | None = None
) -> Dataset:
    """The datasets interleaved, so that any stretch has their records in proportion to `weights`.

    Args:
        datasets: they need the same fields.
        weights: one number for each dataset. They may change at a Loader's checkpoint.
        size: the records in the mix. By default it is just long enough to hold every record, and
            datasets that run out start again. A dataset with more than its share gives a sample
            that is spread over all of it, and in a Loader each epoch goes on to other records.

    Examples:
        >>> _ = rb.write("a.arrow", {"n": [0] * 6}), rb.write("b.arrow", {"n": [1] * 6})
        >>> mixed = rb.mix([rb.open("a.arrow"), rb.open("b.arrow")], [3, 1], size=8)
        >>> np.bincount(mixed["n"])
        array([6, 2])
    """
    sources, shares = _sources(datasets), exact_numbers("weights", weights)
    if len(shares) != len(sources):
        raise UsageError(f"there are {len(sources)} datasets, but {len(shares)} weights.")
    for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
        if share and not len(source):
            raise UsageError(f"dataset {number} is empty, so its weight must be 0.")
    if size is None:
        needed = [len(each) / share for each, share in zip(sources, shares, strict=True) if share]
        size = math.ceil(max(needed) * sum(shares))
    counts = apportion(whole_number("the size of a mix", size, 1, LARGEST_NUMBER // 2), shares)
    if unseen := [number for number, share in enumerate(shares) if share and not counts[number]]:
        warnings.warn(
            f"a mix of {size} records is too small to take any from dataset {unseen[0]} "
            f"({len(unseen)} of the datasets get none). Raise size=, or the weights of those.",
            stacklevel=2,
        )
    mixed = Mixed(sources, counts)
    common_meanings(sources)
    return Dataset(mixed)


def side_by_side(datasets: Iterable[Dataset]) -> Dataset:
    """The fields of all the datasets, record by record. They need one length and distinct names.

    Args:
        datasets: a list of them, in any formats.

    Examples:
        >>> _ = rb.write("x.arrow", {"x": [1, 2]}), rb.write("y.arrow", {"y": ["a", "b"]})
        >>> rb.zip([rb.open("x.arrow"), rb.open("y.arrow")])[:]
        {'x': array([1, 2]), 'y': ['a', 'b']}
    """
    sources = _sources(datasets)
    for number, source in enumerate(sources):
        if source.facts.is_sample:
            raise UsageError(
                f"dataset {number} is a mix that holds only a sample of its datasets, and goes on "
                "to other records in each epoch, which would lose their partners. Zip the datasets "
                "first and then mix them or, to keep this sample, pass mixed.select(slice(None))."
            )
    return Dataset(Zipped(sources))


def _sources(datasets: Iterable[Dataset]) -> list[Source]:
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    given = list(datasets) if is_list else []
    if not given or not all(isinstance(each, Dataset) for each in given):
        raise UsageError("give a list of one or more datasets, such as [rb.open(a), rb.open(b)].")
    return [each.source for each in given]
