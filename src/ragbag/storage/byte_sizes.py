"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

from ragbag.errors import UsageError

PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d{{1,18}}(?:\.\d+)?(?:e\+?\d\d?)?) *(?:([{PREFIXES}])(i?))?b?")


def parse_size(name: str, given: int | str) -> int:
    """A number of bytes, or text such as '500MB' or '2 GiB'."""
    size = 0
    if match := _SIZE.fullmatch(str(given).strip().lower()):
        number, prefix, binary = match.groups()
        power = PREFIXES.index(prefix) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if size < 1:
        raise UsageError(f"{name} must be a size, such as '500MB' or '2GiB', not {given!r}.")
    return size


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(PREFIXES))
    return f"{size / 1024**power:.4g} {PREFIXES[power - 1].upper() + 'iB' if power else 'bytes'}"
