"""Decoding packed varints eight at a time, on CPUs with AVX-512's instructions for bytes.

The steps are those of `varints.py`: take the word that ends with each varint, drop what belongs to
earlier ones, and join the groups of seven bits. Here a window of bytes stays in one register.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ragbag.formats.tfrecord.kernels.wire import MORE_IN_EACH_BYTE, SQUEEZE_MASKS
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
    shift_right,
)
from ragbag.kernels.span import Span

IS_SUPPORTED = {"+avx512vbmi", "+avx512vbmi2"} <= set(target_cpu().features.split(","))

WINDOW = 64
"""Each window starts with the last word of the one before, where its first varint may begin."""
LANES = WINDOW // WORD
ALL_BYTES, AFTER_FIRST_WORD = -1, -1 << WORD
"""Masks have a bit for each byte of a window."""

BYTES, WORDS = ir.VectorType(I8, WINDOW), ir.VectorType(I64, LANES)
BYTE_FLAGS, WORD_FLAGS = ir.VectorType(I1, WINDOW), ir.VectorType(I1, LANES)


@helper
def decode(packed: Span, target: int) -> tuple[int, bool]:
    """The number of varints, and whether each was under a word long. If not, values are wrong."""
    count, long_runs, inside = 0, 0, AFTER_FIRST_WORD
    for window in range(packed.start - WORD, packed.end - WORD, WINDOW - WORD):
        inside &= shift_right(ALL_BYTES, max(window + WINDOW - packed.end, 0))
        more = _high_bits(window, inside)
        ends = ~more & inside & AFTER_FIRST_WORD
        for first in range(0, count_ones(ends), LANES):
            _decode_eight(target + WORD * (count + first), window, inside, ends, first)
        count += count_ones(ends)
        two_in_a_row = more & more << 1
        four_in_a_row = two_in_a_row & two_in_a_row << 2
        long_runs |= four_in_a_row & four_in_a_row << 3
        inside = ALL_BYTES
    return count, long_runs == 0


def _load(builder: Any, window: Any, inside: Any) -> Any:
    """Bytes that are not `inside` are not touched. They read as zero, which ends a varint."""
    start = builder.add(window, builder.cttz(inside, I1(0)))
    declare_access(builder, start, builder.ctpop(inside), is_store=False)
    arguments = pointer(builder, window, BYTES), I32(1), builder.bitcast(inside, BYTE_FLAGS)
    return call(builder, "llvm.masked.load.v64i8.p0", BYTES, *arguments, BYTES(None))


def _pick(builder: Any, values: Any, places: Any) -> Any:
    return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, values, places)


def _each(word: int) -> Any:
    return WORDS([word] * LANES)


@operation(2)
def _high_bits(builder: Any, window: Any, inside: Any) -> Any:
    loaded = _load(builder, window, inside)
    return builder.bitcast(builder.icmp_signed("<", loaded, BYTES(None)), I64)


@operation(5, types.void)
def _decode_eight(
    builder: Any, target: Any, window: Any, inside: Any, ends: Any, first: Any
) -> None:
    """Store up to eight of a window's varints, from the one numbered `first`."""
    compress = "llvm.x86.avx512.mask.compress.v64i8"
    places = BYTES(list(range(WINDOW))), BYTES(None), builder.bitcast(ends, BYTE_FLAGS)
    last_bytes = call(builder, compress, BYTES, *places)
    numbers = builder.insert_element(BYTES(None), builder.trunc(first, I8), I32(0))
    numbers = builder.shuffle_vector(numbers, numbers, ir.VectorType(I32, WINDOW)(None))
    numbers = builder.add(numbers, BYTES([byte // WORD for byte in range(WINDOW)]))
    back = BYTES([WORD - 1 - byte % WORD for byte in range(WINDOW)])
    wanted = builder.sub(_pick(builder, last_bytes, numbers), back)
    words = builder.bitcast(_pick(builder, _load(builder, window, inside), wanted), WORDS)

    earlier_ends = builder.and_(builder.not_(words), _each(MORE_IN_EACH_BYTE & (2**63 - 1)))
    kept_bits = call(builder, "llvm.ctlz.v8i64", WORDS, earlier_ends, I1(0))
    words = builder.lshr(words, builder.sub(_each(64), kept_bits))
    for shift, (low, high) in enumerate(SQUEEZE_MASKS):
        moved = builder.and_(builder.lshr(words, _each(1 << shift)), _each(high))
        words = builder.or_(builder.and_(words, _each(low)), moved)

    count = call(builder, "llvm.smin.i64", I64, builder.sub(builder.ctpop(ends), first), I64(LANES))
    lanes = builder.trunc(builder.sub(builder.shl(I64(1), count), I64(1)), I8)
    declare_access(builder, target, builder.mul(count, I64(WORD)), is_store=True)
    arguments = pointer(builder, target, WORDS), I32(1), builder.bitcast(lanes, WORD_FLAGS)
    call(builder, "llvm.masked.store.v8i64.p0", ir.VoidType(), words, *arguments)
