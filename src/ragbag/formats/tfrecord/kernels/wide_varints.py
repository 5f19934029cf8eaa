"""Decoding packed varints eight at a time, on CPUs with AVX-512's instructions for bytes.

A window of the bytes lies in one register. Each of eight lanes takes the word that starts with its
varint, drops the bytes that belong to later varints, and joins the groups of seven bits.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.formats.tfrecord.kernels.wire import MALFORMED, MAX_VARINT_BYTES, MORE_IN_EACH_BYTE
from ragbag.kernels.cpu import target_cpu
from ragbag.kernels.jit import helper
from ragbag.kernels.memory import (
    I1,
    I8,
    I32,
    I64,
    WORD,
    call,
    count_ones,
    declare_access,
    operation,
    pointer,
    prefetch,
    shift_right,
    spread,
)
from ragbag.kernels.span import Span
from ragbag.kernels.status import OK

_NEEDED = {"+avx512bw", "+avx512vbmi", "+avx512vbmi2", "+bmi2"}
IS_SUPPORTED = set(target_cpu().features.split(",")) >= _NEEDED

WINDOW = 64
STRIDE = WINDOW - MAX_VARINT_BYTES + 1
"""A window decodes the varints that start in its first STRIDE bytes, which all end within it."""
LANES = WINDOW // WORD
TARGET_AHEAD = 4096
"""The target is several times larger than the varints and seldom cached, so it is fetched early."""
ALL_BYTES, STRIDE_BYTES = -1, 2**STRIDE - 1
"""Masks have a bit for each byte of a window."""

BYTES, WORDS = ir.VectorType(I8, WINDOW), ir.VectorType(I64, LANES)
PAIRS, QUADS = ir.VectorType(ir.IntType(16), WINDOW // 2), ir.VectorType(I32, WINDOW // 4)
BYTE_FLAGS, WORD_FLAGS = ir.VectorType(I1, WINDOW), ir.VectorType(I1, LANES)


@helper
def decode(packed: Span, target: int) -> tuple[int, int]:
    """As `varints.decode_varints`, for bytes whose last varint is whole."""
    count, starts_first_byte = 0, 1
    for window in range(packed.start, packed.end, STRIDE):
        inside = shift_right(ALL_BYTES, max(window + WINDOW - packed.end, 0))
        more = _high_bits(window, inside)
        starts = (~more << 1 | starts_first_byte) & inside & STRIDE_BYTES
        starts_first_byte = ~more >> (STRIDE - 1) & 1
        two_more = more & shift_right(more, 1)
        four_more = two_more & shift_right(two_more, 2)
        long_starts = four_more & shift_right(four_more, 4) & starts
        if long_starts & shift_right(two_more, WORD):
            return MALFORMED, count
        for first in range(0, count_ones(starts), LANES):
            place = target + WORD * (count + first)
            prefetch(place + TARGET_AHEAD)
            if long_starts:
                _store_eight_long(place, window, inside, starts, first)
            else:
                _store_eight_short(place, window, inside, starts, first)
        count += count_ones(starts)
    return OK, count


@operation(1)
def squeeze(builder: Any, word: Any) -> Any:
    """Join the low seven bits of each byte. Some older CPUs have this instruction, but slowly."""
    return call(builder, "llvm.x86.bmi.pext.64", I64, word, I64(~MORE_IN_EACH_BYTE))


def _load(builder: Any, window: Any, inside: Any) -> Any:
    """Bytes that are not `inside` are not touched. They read as zero, which ends a varint."""
    declare_access(builder, window, builder.ctpop(inside), is_store=False)
    arguments = pointer(builder, window, BYTES), I32(1), builder.bitcast(inside, BYTE_FLAGS)
    return call(builder, "llvm.masked.load.v64i8.p0", BYTES, *arguments, BYTES(None))


@operation(2)
def _high_bits(builder: Any, window: Any, inside: Any) -> Any:
    loaded = _load(builder, window, inside)
    return builder.bitcast(builder.icmp_signed("<", loaded, BYTES(None)), I64)


def _pick(builder: Any, values: Any, places: Any) -> Any:
    return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, values, places)


def _each(word: int) -> Any:
    return WORDS([word] * LANES)


def _first_bytes(builder: Any, starts: Any, first: Any) -> Any:
    """In every byte of a lane, where its varint starts. The first lane has the varint `first`."""
    places = BYTES(list(range(WINDOW))), BYTES(None), builder.bitcast(starts, BYTE_FLAGS)
    by_number = call(builder, "llvm.x86.avx512.mask.compress.v64i8", BYTES, *places)
    lanes = BYTES([byte // WORD for byte in range(WINDOW)])
    numbers = builder.add(spread(builder, first, lanes), lanes)
    return _pick(builder, by_number, numbers)


def _decode_words(builder: Any, data: Any, first_bytes: Any, skipped: int) -> tuple[Any, Any]:
    """Decode up to a word of each varint, after `skipped` bytes. Also say which go on further."""
    places = builder.add(first_bytes, BYTES([skipped + byte % WORD for byte in range(WINDOW)]))
    words = builder.bitcast(_pick(builder, data, places), WORDS)
    ends = builder.and_(builder.not_(words), _each(MORE_IN_EACH_BYTE))
    own_bits = builder.and_(builder.sub(ends, _each(1)), _each(~MORE_IN_EACH_BYTE))
    sevens = builder.bitcast(builder.and_(words, own_bits), BYTES)

    # These two instructions multiply by weights and add neighbours, which joins their bits.
    weights = BYTES([1, 2**7] * (WINDOW // 2))
    fourteens = call(builder, "llvm.x86.avx512.pmaddubs.w.512", PAIRS, weights, sevens)
    weights = PAIRS([1, 2**14] * (WINDOW // 4))
    halves = call(builder, "llvm.x86.avx512.pmaddw.d.512", QUADS, fourteens, weights)
    halves, low_bits = builder.bitcast(halves, WORDS), 2**28 - 1
    high = builder.and_(builder.lshr(halves, _each(32 - 28)), _each(~low_bits))
    values = builder.or_(builder.and_(halves, _each(low_bits)), high)
    return values, builder.icmp_signed("==", ends, _each(0))


def _storer(*, may_be_long: bool) -> Any:
    """Make the step that stores up to eight of a window's varints, from the one numbered `first`.

    A long varint has more bytes than a word. It is a negative number, or one from 2**56 up.
    """

    def emit(builder: Any, target: Any, window: Any, inside: Any, starts: Any, first: Any) -> None:
        data, first_bytes = _load(builder, window, inside), _first_bytes(builder, starts, first)
        values, are_long = _decode_words(builder, data, first_bytes, 0)
        if may_be_long:
            tops = builder.shl(_decode_words(builder, data, first_bytes, WORD)[0], _each(7 * WORD))
            values = builder.select(are_long, builder.or_(values, tops), values)

        all_lanes = builder.sub(builder.shl(I64(1), builder.ctpop(starts)), I64(1))
        lanes = builder.trunc(builder.lshr(all_lanes, first), I8)
        size = builder.mul(builder.zext(builder.ctpop(lanes), I64), I64(WORD))
        declare_access(builder, target, size, is_store=True)
        arguments = pointer(builder, target, WORDS), I32(1), builder.bitcast(lanes, WORD_FLAGS)
        call(builder, "llvm.masked.store.v8i64.p0", ir.VoidType(), values, *arguments)

    return operation(5, types.void)(emit)


_store_eight_short, _store_eight_long = _storer(may_be_long=False), _storer(may_be_long=True)
