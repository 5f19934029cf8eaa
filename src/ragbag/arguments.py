"""Checking the numbers that users pass."""

from __future__ import annotations

import numbers
from typing import Any

from ragbag.errors import UsageError

LARGEST_NUMBER = 2**63 - 1


def whole_number(name: str, value: Any, lowest: int, highest: int = LARGEST_NUMBER) -> int:
    """Check an argument, and make a plain int of a NumPy one."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not lowest <= value <= highest:
        most = f"to {highest}" if is_whole and value > highest else "up"
        raise UsageError(f"{name} must be a whole number from {lowest} {most}, not {value!r}.")
    return int(value)
