"""Vector steps that each work on one 64-byte line. LLVM fits them to the CPU's own vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ragbag.kernels.memory import (
    CACHE_LINE,
    I1,
    I8,
    I32,
    I64,
    byte_comparison,
    call,
    operation,
    pick,
    pointer,
    spread,
)
from ragbag.kernels.output import emit_streaming_store

LINE = CACHE_LINE
LOWER_CASE = 0x20
UNKNOWN = 4
"""The token of every letter outside the alphabet."""
LEVELS = 5
"""How many values other than zero `widen` tells apart."""

_COMPLEMENTS = (b"AT", b"CG", b"RY", b"KM", b"BV", b"DH")

Step = Callable[[int, int, int], None]


def _step(emit: Callable[[Any, Any, Any], Any]) -> Step:
    """Make `step(target, source, setting)` from a function that computes the line."""

    def store(builder: Any, target: Any, source: Any, setting: Any) -> None:
        line = emit(builder, source, setting)
        builder.store(line, pointer(builder, target, line.type), align=1)

    return operation(3, types.void)(store)


def _load(builder: Any, address: Any, count: int = LINE) -> Any:
    return builder.load(pointer(builder, address, ir.VectorType(I8, count)), align=1)


def _byte(builder: Any, word: Any, place: int, like: Any) -> Any:
    return spread(builder, builder.lshr(word, I64(8 * place)), like)


def _all(like: Any, value: int) -> Any:
    return like.type([value] * like.type.count)


def _where_equal(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.icmp_unsigned("==", left, right), then, otherwise)


@_step
def keep_bits(builder: Any, source: Any, mask: Any) -> Any:
    letters = _load(builder, source)
    return builder.and_(letters, spread(builder, mask, letters))


@_step
def mask_lower_case(builder: Any, source: Any, _: Any) -> Any:
    letters = _load(builder, source)
    case = builder.and_(letters, _all(letters, LOWER_CASE))
    return _where_equal(builder, case, _all(letters, 0), letters, _all(letters, ord("N")))


@_step
def reverse_complement(builder: Any, source: Any, _: Any) -> Any:
    letters = pick(builder, _load(builder, source), list(reversed(range(LINE))))
    upper = builder.and_(letters, _all(letters, 0x7F - LOWER_CASE))
    flips = _all(letters, 0)
    for one, other in _COMPLEMENTS:
        for letter in (one, other):
            flip = _all(letters, one ^ other)
            flips = _where_equal(builder, upper, _all(letters, letter), flip, flips)
    return builder.xor(letters, flips)


@_step
def tokenize(builder: Any, source: Any, alphabet: Any) -> Any:
    """Each letter's place among the four bytes of `alphabet`, in either case."""
    letters = _load(builder, source)
    upper = builder.and_(letters, _all(letters, 0x7F - LOWER_CASE))
    tokens = _all(letters, UNKNOWN)
    for token in range(UNKNOWN):
        letter = _byte(builder, alphabet, token, letters)
        tokens = _where_equal(builder, upper, letter, _all(letters, token), tokens)
    return tokens


def _weigh(builder: Any, tokens: Any, channels: Any, weights: Any) -> Any:
    """Byte 0 of `weights` where the token is the channel's, and byte 1 where it is unknown."""
    hit, unknown = (_byte(builder, weights, place, tokens) for place in range(2))
    others = _where_equal(builder, tokens, _all(tokens, UNKNOWN), unknown, _all(tokens, 0))
    return _where_equal(builder, tokens, channels, hit, others)


@_step
def weigh_all_channels(builder: Any, source: Any, weights: Any) -> Any:
    """Four channels for each of 16 tokens."""
    tokens = pick(builder, _load(builder, source, LINE // 4), [n // 4 for n in range(LINE)])
    return _weigh(builder, tokens, tokens.type([n % 4 for n in range(LINE)]), weights)


@_step
def weigh_one_channel(builder: Any, source: Any, weights: Any) -> Any:
    """The channel that byte 2 of `weights` names, for 64 tokens."""
    tokens = _load(builder, source)
    return _weigh(builder, tokens, _byte(builder, weights, 2, tokens), weights)


@_step
def add(builder: Any, source: Any, other: Any) -> Any:
    return builder.add(_load(builder, source), _load(builder, other))


def _flags(builder: Any, address: Any) -> Any:
    """A word's bits, one to a lane."""
    word = builder.load(pointer(builder, address, I64), align=1)
    return builder.bitcast(word, ir.VectorType(I1, LINE))


@_step
def unpack(builder: Any, source: Any, _: Any) -> Any:
    """64 letters from two words: the low bits of their places in ACGT, then the high bits."""
    low, high = _flags(builder, source), _flags(builder, builder.add(source, I64(8)))
    a, c, g, t = (ir.VectorType(I8, LINE)([letter] * LINE) for letter in b"ACGT")
    return builder.select(high, builder.select(low, t, g), builder.select(low, c, a))


@_step
def lower_where(builder: Any, source: Any, flags: Any) -> Any:
    letters = _load(builder, source)
    lowered = builder.or_(letters, _all(letters, LOWER_CASE))
    return builder.select(_flags(builder, flags), lowered, letters)


def _widener(itemsize: int) -> Step:
    """Turn bytes into elements, by a table of LEVELS pairs of words: the byte, and its bits."""

    def emit(builder: Any, source: Any, table: Any) -> Any:
        count = LINE // itemsize
        levels = builder.zext(
            _load(builder, source, count), ir.VectorType(ir.IntType(8 * itemsize), count)
        )
        words = [
            builder.load(pointer(builder, builder.add(table, I64(8 * place)), I64), align=8)
            for place in range(2 * LEVELS)
        ]
        for word in words:  # nothing writes to the table, so these may move out of the loop
            word.set_metadata("invariant.load", builder.module.add_metadata([]))
        line = _all(levels, 0)
        for level, bits in zip(words[::2], words[1::2], strict=True):
            wanted, value = spread(builder, level, levels), spread(builder, bits, levels)
            line = _where_equal(builder, levels, wanted, value, line)
        return line

    return _step(emit)


widen_1, widen_2, widen_4, widen_8 = (_widener(itemsize) for itemsize in (1, 2, 4, 8))


@operation(3, types.void)
def stream_line(builder: Any, target: Any, source: Any, mask: Any) -> None:
    """`keep_bits` to an aligned target, without first reading the target into the cache."""
    line = _load(builder, source)
    emit_streaming_store(builder, target, builder.and_(line, spread(builder, mask, line)))


@operation(1, types.void)
def prefetch_far(builder: Any, address: Any) -> None:
    """Start loading a line into the second-level cache, leaving the first to the work in hand."""
    for_reading, second_level, is_data = I32(0), I32(2), I32(1)
    line = pointer(builder, address)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, second_level, is_data)


equal_bytes = byte_comparison("==", LINE)


def _lane_comparison(bits: int) -> Callable[[int, int, int], int]:
    """Make `compare(address, mask, value)`: a bit for each lane whose masked bits differ."""

    def emit(builder: Any, address: Any, mask: Any, value: Any) -> Any:
        kind = ir.VectorType(ir.IntType(bits), 8 * LINE // bits)
        lanes = builder.load(pointer(builder, address, kind), align=1)
        masked = builder.and_(lanes, spread(builder, mask, lanes))
        differs = builder.icmp_unsigned("!=", masked, spread(builder, value, lanes))
        return builder.zext(builder.bitcast(differs, ir.IntType(kind.count)), I64)

    return operation(3)(emit)


unequal_16, unequal_32, unequal_64 = (_lane_comparison(bits) for bits in (16, 32, 64))


@_step
def xor(builder: Any, source: Any, other: Any) -> Any:
    return builder.xor(_load(builder, source), _load(builder, other))
