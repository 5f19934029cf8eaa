"""Dividing a number of records in given proportions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from ragbag.errors import UsageError


def exact_numbers(name: str, values: Iterable[Any]) -> list[Fraction]:
    """The numbers as they were typed: 0.1 is one tenth, and not the float nearest to it."""
    try:
        listed = () if isinstance(values, str | Mapping) else values
        numbers = [Fraction(repr(float(value))) for value in listed]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or min(numbers) < 0 or not sum(numbers):
        raise UsageError(
            f"{name} must be a list of numbers, none negative and not all zero, not {values!r}."
        )
    return numbers


def apportion(total: int, weights: list[Fraction]) -> list[int]:
    """Whole numbers in these proportions that add up to `total`."""
    unit = total / sum(weights, Fraction())
    exact = [weight * unit for weight in weights]
    counts = [math.floor(share) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda number: counts[number] - exact[number])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts
