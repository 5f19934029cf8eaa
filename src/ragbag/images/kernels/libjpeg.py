"""Calls from a kernel into the libjpeg that Pillow has loaded, so that decoding needs no GIL.

libjpeg reports an error by calling a handler that must not return. So each call is made under
`setjmp`, and the handler jumps back. Warnings, which are of damaged data, stop it in the same way.

For a file that `baseline` has prepared, libjpeg is handed the coefficients and reads no codes.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ragbag.images.kernels import baseline
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    I32,
    I64,
    WORD,
    call,
    fill_bytes,
    load_i64,
    load_u32,
    operation,
    pointer,
    set_word,
    store_i64,
    store_u32,
    struct,
)
from ragbag.kernels.status import OK

STOPPED = 1
"""The status for a file that libjpeg has found fault with, or that has another size."""

FUNCTIONS = (
    "jpeg_std_error",
    "jpeg_CreateDecompress",
    "jpeg_mem_src",
    "jpeg_read_header",
    "jpeg_start_decompress",
    "jpeg_read_scanlines",
    "jpeg_finish_decompress",
    "jpeg_abort_decompress",
    "jpeg_destroy_decompress",
)
LIBRARY, library_at = struct(
    "version",
    "state_bytes",
    "takes_coefficients",  # whether its private members are known to lie as DECODE_MCU says
    *FUNCTIONS,
)

STATE_BYTES = {62: 632, 80: 656}
"""The size of `jpeg_decompress_struct` by version, on 64 bits. libjpeg refuses any other pair."""

# From jpeglib.h, and alike in those versions: members of that struct and of `jpeg_error_mgr`.
ERRORS, CLIENT_DATA, OUT_COLOR_SPACE, SCALE_NUM, SCALE_DENOM = 0, 24, 64, 68, 72
DO_FANCY_UPSAMPLING, OUTPUT_WIDTH, OUTPUT_HEIGHT, OUTPUT_COMPONENTS = 100, 136, 140, 148
OUTPUT_SCANLINE = 168
TABLE_POINTERS, TABLE_POINTERS_BYTES = 200, 12 * WORD
ENTROPY_FROM_END = 5 * WORD  # the pointer to the entropy decoder is the fifth from last member
ERROR_EXIT, EMIT_MESSAGE = 0, 8
JCS_GRAYSCALE, JCS_RGB, JCS_EXT_RGBA = 1, 2, 12

DECODE_MCU = 8
"""From jpegint.h: the member of `jpeg_entropy_decoder` that gives the next MCU's coefficients."""

NEWEST_KNOWN_TURBO = 3, 2
"""jpegint.h is private, so a later libjpeg-turbo is left to read the codes itself. Raise this once
its `decode_mcu` is seen to be unchanged, and the tests of pictures pass with it."""

SUPPLY, supply_at = struct("next_mcu", "end", "mcu_bytes")
"""The coefficients that libjpeg has yet to take."""

ROWS_AT_ONCE = 4
"""libjpeg makes no more than this in one step."""

# The working memory: the decoder's state, its error handlers, a `jmp_buf`, pointers to rows, and
# the supply.
HANDLERS, JUMP, ROWS = 1024, 1536, 2560
SUPPLIED = ROWS + ROWS_AT_ONCE * WORD
SCRATCH_BYTES = SUPPLIED + SUPPLY.itemsize


@inline
def create(library: int, state: int) -> int:
    """Make a decoder in the working memory `state`. Whatever the status, `destroy` it afterwards.

    One decoder serves a whole batch, because each new one asks the CPU for its features, which is
    slow in a virtual machine.
    """
    functions = library_at(library)
    fill_bytes(state, 0, HANDLERS)
    _call(functions.jpeg_std_error, state + JUMP, state + HANDLERS, 0, 0)
    store_i64(state + HANDLERS + ERROR_EXIT, _error_handler())
    store_i64(state + HANDLERS + EMIT_MESSAGE, _message_handler())
    store_i64(state + ERRORS, state + HANDLERS)
    store_i64(state + CLIENT_DATA, state + JUMP)
    return _step(functions.jpeg_CreateDecompress, state, functions.version, functions.state_bytes)


@inline
def destroy(library: int, state: int) -> None:
    _step(library_at(library).jpeg_destroy_decompress, state, 0, 0)


@helper
def decode(
    library: int,
    state: int,
    data: int,
    size: int,
    prepared: int,
    factor: int,
    smooth_colour: bool,
    target: int,
    rows: int,
    columns: int,
    channels: int,
) -> int:
    """Decode `factor` times smaller. No pixel is written unless that gives the expected shape.

    `prepared` is 0, or the working memory of `baseline.prepare`, whose headers are then the `data`.
    """
    functions = library_at(library)
    # A file that lacks a table must not get the last file's.
    fill_bytes(state + TABLE_POINTERS, 0, TABLE_POINTERS_BYTES)
    status = (
        _step(functions.jpeg_mem_src, state, data, size)
        or _step(functions.jpeg_read_header, state, 1, 0)
        or _start(functions, state, factor, smooth_colour, rows, columns, channels)
        or _read_rows(functions, state, prepared, target, rows, columns * channels)
        or (OK if prepared else _step(functions.jpeg_finish_decompress, state, 0, 0))
    )
    _step(functions.jpeg_abort_decompress, state, 0, 0)
    return status


@inline
def _start(
    functions: Any, state: int, factor: int, smooth: bool, rows: int, columns: int, channels: int
) -> int:
    colours = JCS_GRAYSCALE if channels == 1 else JCS_RGB if channels == 3 else JCS_EXT_RGBA
    store_u32(state + OUT_COLOR_SPACE, colours)
    store_u32(state + SCALE_NUM, 1)
    store_u32(state + SCALE_DENOM, factor)
    store_u32(state + DO_FANCY_UPSAMPLING, 1 if smooth else 0)
    is_as_expected = (
        _step(functions.jpeg_start_decompress, state, 0, 0) == OK
        and load_u32(state + OUTPUT_HEIGHT) == rows
        and load_u32(state + OUTPUT_WIDTH) == columns
        and load_u32(state + OUTPUT_COMPONENTS) == channels
    )
    return OK if is_as_expected else STOPPED


@inline
def _read_rows(
    functions: Any, state: int, prepared: int, target: int, rows: int, row_bytes: int
) -> int:
    supply, done = supply_at(state + SUPPLIED), 0
    if prepared:
        entropy_decoder = load_i64(state + functions.state_bytes - ENTROPY_FROM_END)
        _set_mcu_supplier(entropy_decoder)
        supply.next_mcu = supply.end = 0
        supply.mcu_bytes = baseline.file_at(prepared).blocks * baseline.BLOCK_BYTES
    while done < rows:
        count = min(ROWS_AT_ONCE, rows - done)
        for row in range(count):
            set_word(state + ROWS, row, target + (done + row) * row_bytes)
        if _step(functions.jpeg_read_scanlines, state, state + ROWS, count) != OK:
            return STOPPED
        if load_u32(state + OUTPUT_SCANLINE) == done:  # libjpeg is waiting for coefficients
            is_used_up = prepared and supply.next_mcu == supply.end
            size = baseline.decode_band(prepared) if is_used_up else 0
            if not size:
                return STOPPED
            supply.next_mcu, supply.end = prepared + baseline.BAND, prepared + baseline.BAND + size
        done = load_u32(state + OUTPUT_SCANLINE)
    return OK


@inline
def _step(function: int, state: int, second: int, third: int) -> int:
    return _call(function, state + JUMP, state, second, third)


@operation(5)
def _call(builder: Any, function: Any, jump: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a C function of up to three integers, and give OK, or STOPPED if a handler jumped.

    `setjmp` is in a function of its own, so that the jump cannot disturb a kernel's variables.
    """
    guarded, inside = _define(builder, "call_libjpeg", I64, [I64] * 5)
    callee, buffer, *arguments = guarded.args
    has_jumped = call(inside, "_setjmp", I32, pointer(inside, buffer))
    has_jumped.callee.attributes.add("returns_twice")
    with inside.if_then(inside.icmp_signed("!=", has_jumped, I32(0))):
        inside.ret(I64(STOPPED))
    inside.call(pointer(inside, callee, ir.FunctionType(ir.VoidType(), [I64] * 3)), arguments)
    inside.ret(I64(OK))
    return builder.call(guarded, [function, jump, first, second, third])


@operation(0)
def _error_handler(builder: Any) -> Any:
    """The address of an `error_exit(state)`."""
    handler, inside = _define(builder, "on_libjpeg_error", ir.VoidType(), [I64])
    _jump_back(inside, handler.args[0])
    return builder.ptrtoint(handler, I64)


@operation(0)
def _message_handler(builder: Any) -> Any:
    """The address of an `emit_message(state, level)`. A negative level is a warning."""
    handler, inside = _define(builder, "on_libjpeg_message", ir.VoidType(), [I64, I32])
    with inside.if_then(inside.icmp_signed(">=", handler.args[1], I32(0))):
        inside.ret_void()
    _jump_back(inside, handler.args[0])
    return builder.ptrtoint(handler, I64)


@operation(1, types.void)
def _set_mcu_supplier(builder: Any, entropy_decoder: Any) -> None:
    """Replace libjpeg's `decode_mcu(state, blocks)` with one that copies from the supply.

    If that is used up it gives false, at which libjpeg pauses until it is next asked for rows.
    """
    supplier, inside = _define(builder, "supply_mcu", I32, [I64, I64])
    state, blocks = supplier.args
    members = [pointer(inside, inside.add(state, I64(SUPPLIED + WORD * n)), I64) for n in range(3)]
    next_mcu, end, mcu_bytes = map(inside.load, members)
    with inside.if_then(inside.icmp_signed("==", next_mcu, end)):
        inside.ret(I32(0))
    first_block = inside.load(pointer(inside, blocks, I64))  # the others follow it in memory
    cgutils.raw_memcpy(
        inside, pointer(inside, first_block), pointer(inside, next_mcu), mcu_bytes, 1
    )
    inside.store(inside.add(next_mcu, mcu_bytes), members[0])
    inside.ret(I32(1))
    # A call does the store, as the checked mode would refuse one outside ragbag's own arrays.
    setter, inside = _define(builder, "set_decode_mcu", ir.VoidType(), [I64])
    member = pointer(inside, inside.add(setter.args[0], I64(DECODE_MCU)), I64)
    inside.store(inside.ptrtoint(supplier, I64), member)
    inside.ret_void()
    builder.call(setter, [entropy_decoder])


def _jump_back(builder: Any, state: Any) -> None:
    jump = builder.load(pointer(builder, builder.add(state, I64(CLIENT_DATA)), I64))
    call(builder, "_longjmp", ir.VoidType(), pointer(builder, jump), I32(1))
    builder.unreachable()


def _define(builder: Any, name: str, result: Any, parameters: list[Any]) -> tuple[Any, Any]:
    """A new function beside the one that is being built, and a builder for its body."""
    module = builder.module
    function = ir.Function(
        module, ir.FunctionType(result, parameters), module.get_unique_name(name)
    )
    function.linkage = "internal"
    function.attributes.add("noinline")
    return function, ir.IRBuilder(function.append_basic_block())
