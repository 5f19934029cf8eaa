"""Listing the files in a tar: ustar, with the long names and large sizes of pax and of GNU tar.

A tar is a series of 512-byte blocks. Each member is a header block and then its data, and a block
of zeros ends the series. A pax or GNU header is a member whose data amends the next header.
"""

from __future__ import annotations

from ragbag.kernels.jit import helper, inline, kernel
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    load_i64,
    load_u8,
    prefetch_range,
    shift_right,
    store_u8,
    struct,
)
from ragbag.kernels.span import Span, size_of, skip, span_at
from ragbag.kernels.status import OK

BLOCK = 512

# Where a header's fields start, and their sizes.
NAME, NAME_BYTES = 0, 100
SIZE, SIZE_BYTES = 124, 12
CHECKSUM, CHECKSUM_BYTES = 148, 8
KIND = 156
MAGIC = 257
PREFIX, PREFIX_BYTES = 345, 155

REGULAR, HARD_LINK, SYMBOLIC_LINK, LAST_WITHOUT_DATA, CONTIGUOUS = b"01267"
PAX, OLD_PAX, LONG_NAME, LONG_LINK, SPARSE = b"xXLKS"
SPACE, SLASH, ZERO = b" /0"
BASE_256 = 0x80
"""Marks a size that is too large for octal digits."""


def _word(text: bytes) -> int:
    return int.from_bytes(text, "little")


USTAR, PAX_PATH, PAX_SIZE, PAX_SPARSE = map(_word, (b"ustar\0", b"path=", b"size=", b"GNU.spa"))
EVEN_BYTES = 0x00FF_00FF_00FF_00FF

MAX_NAME_BYTES = 2**14
MAX_DIGITS = 18

FULL, CUT_SHORT, BAD_HEADER, IS_SPARSE, NAME_TOO_LONG = range(1, 6)
"""FULL means that the caller must make room, and call again."""

MEMBER, member_at = struct("start", "size", "name_size")
MEMBER_BYTES = MEMBER.itemsize

LISTING, listing_at = struct(
    "position",  # in the tar: the first header that has not been listed
    "members",  # the address of the table that is filled
    "members_capacity",
    "count",
    "names",  # the address at which names are put end to end
    "names_capacity",
    "names_size",
    "links",  # how many were passed over
)


@kernel
def list_members(tar: int, tar_size: int, listing_address: int) -> int:
    """Add regular files to the listing. With OK, its position is the block that ends the tar."""
    listing, end = listing_at(listing_address), tar + tar_size
    header = tar + listing.position
    long_name, pax_size, has_pax_size = Span(0, 0), 0, False
    while header + BLOCK <= end:
        status, size = _read_size(header)
        kind, data = load_u8(header + KIND), header + BLOCK
        amends_next = kind == PAX or kind == OLD_PAX or kind == LONG_NAME or kind == LONG_LINK
        if HARD_LINK <= kind <= LAST_WITHOUT_DATA:
            size = 0
        elif has_pax_size and not amends_next:
            size = pax_size
        following = data + (size + BLOCK - 1 & -BLOCK)
        prefetch_range(following, BLOCK)
        total = _sum_of_bytes(header)
        if total == 0 and header == tar + listing.position:
            return OK
        if status != OK or not _has_checksum(header, total):
            return BAD_HEADER
        if size > end - data:
            return CUT_SHORT

        if kind == LONG_NAME:
            long_name = _text(data, size)
        elif kind == PAX or kind == OLD_PAX:
            status, long_name, pax_size, has_pax_size = _read_pax(span_at(data, size), long_name)
        elif kind == SPARSE:
            status = IS_SPARSE
        elif kind == REGULAR or kind == 0 or kind == CONTIGUOUS:
            status = _add(listing_address, header, long_name, data - tar, size)
        elif kind == HARD_LINK or kind == SYMBOLIC_LINK:
            listing.links += 1
        if status != OK:
            return status
        header = following
        if not amends_next:
            listing.position, long_name, has_pax_size = header - tar, Span(0, 0), False
    return CUT_SHORT


@inline
def _add(listing_address: int, header: int, long_name: Span, start: int, size: int) -> int:
    listing, name, prefix = listing_at(listing_address), long_name, Span(0, 0)
    if not size_of(name):
        name = _text(header + NAME, NAME_BYTES)
        if _starts_with(span_at(header + MAGIC, WORD), USTAR, 6):  # GNU tar keeps times there
            prefix = _text(header + PREFIX, PREFIX_BYTES)
    name_size = size_of(name) + (size_of(prefix) + 1 if size_of(prefix) else 0)
    if name_size > MAX_NAME_BYTES:
        return NAME_TOO_LONG
    has_room = listing.names_size + name_size <= listing.names_capacity
    if listing.count == listing.members_capacity or not has_room:
        return FULL
    target = listing.names + listing.names_size
    if size_of(prefix):
        copy_bytes(target, prefix.start, size_of(prefix))
        store_u8(target + size_of(prefix), SLASH)
    copy_bytes(target + name_size - size_of(name), name.start, size_of(name))
    member = member_at(listing.members + listing.count * MEMBER_BYTES)
    member.start, member.size, member.name_size = start, size, name_size
    listing.count += 1
    listing.names_size += name_size
    return OK


@inline
def _text(start: int, most: int) -> Span:
    """Up to the first NUL."""
    size = 0
    while size < most and load_u8(start + size):
        size += 1
    return span_at(start, size)


@inline
def _starts_with(span: Span, word: int, size: int) -> bool:
    if size_of(span) < size:
        return False
    found = 0
    for place in range(size):
        found |= load_u8(span.start + place) << 8 * place
    return found == word


@inline
def read_digits(span: Span, base: int) -> tuple[int, Span]:
    """The number that the span begins with, after any spaces, and what follows it."""
    while size_of(span) and load_u8(span.start) == SPACE:
        span = skip(span, 1)
    value = 0
    for _ in range(min(size_of(span), MAX_DIGITS)):
        digit = load_u8(span.start) - ZERO
        if not 0 <= digit < base:
            break
        value, span = value * base + digit, skip(span, 1)
    return value, span


@inline
def _read_size(header: int) -> tuple[int, int]:
    if load_u8(header + SIZE) != BASE_256:
        size, rest = read_digits(span_at(header + SIZE, SIZE_BYTES), 8)
        is_ended = not size_of(rest) or load_u8(rest.start) | SPACE == SPACE
        return OK if is_ended else BAD_HEADER, size
    size = 0
    for place in range(1, SIZE_BYTES):
        if size >> 54:
            return BAD_HEADER, 0
        size = size << 8 | load_u8(header + SIZE + place)
    return OK, size


@inline
def _sum_of_bytes(header: int) -> int:
    """Four sums are kept in one word, 16 bits for each."""
    sums = 0
    for offset in range(0, BLOCK, WORD):
        word = load_i64(header + offset)
        sums += (word & EVEN_BYTES) + (word >> 8 & EVEN_BYTES)
    return (sums & 0xFFFF) + (sums >> 16 & 0xFFFF) + (sums >> 32 & 0xFFFF) + shift_right(sums, 48)


@inline
def _has_checksum(header: int, total: int) -> bool:
    """The checksum is the sum of the header's bytes, with its own taken as spaces."""
    for place in range(CHECKSUM_BYTES):
        total += SPACE - load_u8(header + CHECKSUM + place)
    stated, _ = read_digits(span_at(header + CHECKSUM, CHECKSUM_BYTES), 8)
    return stated == total


@helper
def _read_pax(lines: Span, name: Span) -> tuple[int, Span, int, bool]:
    """A status, the name, the size and whether one is given. A line is `LENGTH KEY=VALUE`."""
    size, has_size = 0, False
    while size_of(lines) and load_u8(lines.start):
        length, rest = read_digits(lines, 10)
        if not size_of(lines) - size_of(rest) + 2 < length <= size_of(lines):
            return BAD_HEADER, name, size, has_size
        entry = Span(rest.start + 1, lines.start + length - 1)  # less the space and the line end
        if _starts_with(entry, PAX_PATH, 5):
            name = skip(entry, 5)
        elif _starts_with(entry, PAX_SIZE, 5):
            size, has_size = read_digits(skip(entry, 5), 10)[0], True
        elif _starts_with(entry, PAX_SPARSE, 7):
            return IS_SPARSE, name, size, has_size
        lines = skip(lines, length)
    return OK, name, size, has_size
