"""The coefficients of those blocks of a baseline JPEG that a box touches, for libjpeg to finish.

Most of a library's time goes into Huffman codes, which it must read one after another from the top
of the picture. Here `block_starts` first finds where the blocks begin, which is several times
faster. Then only the wanted blocks are decoded, many side by side, so that a core has no need to
wait for one code before it starts on the next. libjpeg is given headers that describe only the MCUs
(the squares of 8 or 16 pixels) that the box touches, and turns their coefficients into pixels.

Whatever is not a sound, single-scan baseline file is declined.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ragbag.images.kernels import block_starts, huffman
from ragbag.images.kernels.huffman import COEFFICIENTS, LONGEST_CODE, PASSED_SHIFT, TABLE_BYTES
from ragbag.images.kernels.markers import (
    BASELINE,
    EXTENDED,
    FIRST_RESTART,
    HUFFMAN_TABLES,
    MARKER,
    RESTART_INTERVAL,
    START_OF_SCAN,
    TABLES_AND_NOTES,
    load_be16,
    remove_stuffing,
    segment_at,
)
from ragbag.kernels.jit import helper, inline
from ragbag.kernels.memory import (
    WORD,
    copy_bytes,
    fill_bytes,
    load_u8,
    load_u32,
    set_word,
    store_u8,
    store_u16,
    struct,
    word_at,
)
from ragbag.kernels.status import OK

BLOCK_SIDE, MAX_COMPONENTS, MAX_MCU_BLOCKS = 8, 3, 10
TABLE_IDS = 4
"""Of each class: the DC tables come first, then the AC tables."""

BLOCK_BYTES = 2 * COEFFICIENTS
BAND_BLOCKS = 384
"""The most blocks that are decoded together. A block's offset among them must fit in 16 bits."""

ZIGZAG = (
    *(0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25, 18, 11, 4, 5, 12, 19, 26, 33, 40, 48),
    *(41, 34, 27, 20, 13, 6, 7, 14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15),
    *(23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63),
)
"""Where each coefficient lies in its block, in the order in which they are coded."""
LAST_COEFFICIENT = COEFFICIENTS - 1

FILE, file_at = struct(
    "frame",  # the addresses of these segments' contents
    "scan_header",
    "interval",  # MCUs from one restart marker to the next, or 0
    "defined",  # a bit for each table
    "blocks",  # in each MCU
    "mcu_height",
    "mcu_width",
    "mcus_across",
    "first_row",  # the MCUs that are wanted
    "stop_row",
    "first_column",
    "stop_column",
    "row",  # the MCU that is next to be read, and the position at which it starts
    "column",
    "position",
    "end",  # the position at which the scan ends
    "ready",  # a bit for each table whose look-ups are filled, perhaps for an earlier file
)
COMPONENT, component_at = struct(
    "dc_table",
    "ac_table",
    "dc",  # the last block's DC coefficient, against which the next is coded
    "unread",  # the address of a list of its blocks in the band, for `_decode_blocks`
    "count",
)
COMPONENT_BYTES = COMPONENT.itemsize

# The working memory: these, then the bare scan, the lists of block starts, and the new headers.
# PLACES has each coefficient's offset in its block, and BAND the blocks that were last decoded.
COMPONENTS = FILE.itemsize
BLOCK_COMPONENTS = COMPONENTS + MAX_COMPONENTS * COMPONENT_BYTES
CURSOR = BLOCK_COMPONENTS + MAX_MCU_BLOCKS * WORD
PLACES = CURSOR + block_starts.CURSOR_BYTES
UNREAD = PLACES + 2 * COEFFICIENTS
BAND = UNREAD + MAX_COMPONENTS * BAND_BLOCKS * WORD
STATES = BAND + BAND_BLOCKS * BLOCK_BYTES
TABLES = STATES + MAX_MCU_BLOCKS * block_starts.BLOCK_STATES_BYTES
SCAN = TABLES + 2 * TABLE_IDS * TABLE_BYTES
SLACK = 2 * MAX_MCU_BLOCKS * huffman.MAX_BLOCK_BYTES
"""After the scan, so that its end needs checking only once for each MCU."""

MAX_FILE_BYTES = 2**27
"""A position, which here counts bits from the start of the working memory, must fit in 31 bits."""

NARROWEST_PART = 5
"""In pixels. libjpeg does not blend subsampled colour in a picture that is narrower."""

DECLINED = 1
"""The status for a file that libjpeg is to decode by itself."""


@inline
def scratch_bytes(size: int) -> int:
    """The working memory for a file of `size` bytes."""
    return SCAN + 3 * size + SLACK


@inline
def forget_tables(scratch: int) -> None:
    """Call this on new working memory. Files that follow then share the tables that they can."""
    file_at(scratch).ready = 0


@helper
def prepare(
    data: int, size: int, scratch: int, top: int, left: int, height: int, width: int
) -> tuple[int, int, int, int, int, int, int]:
    """Get ready for `decode_band` to decode the MCUs that a box touches.

    Gives a status, the address and size of headers for that part of the picture, and its top, left,
    height and width.
    """
    declined = DECLINED, 0, 0, 0, 0, 0, 0
    file = file_at(scratch)
    ready = file.ready
    fill_bytes(scratch, 0, PLACES)
    file.ready = ready
    coded = _read_headers(data, data + size, scratch)
    if size > MAX_FILE_BYTES or not coded or not _plan_mcu(scratch):
        return declined
    rows, columns = load_be16(file.frame + 1), load_be16(file.frame + 3)
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        return declined
    file.mcus_across, mcus_down = -(-columns // file.mcu_width), -(-rows // file.mcu_height)
    scan_bytes, restarts = remove_stuffing(scratch + SCAN, coded, data + size)
    # A marker that damage has made would be decoded here as if it were data.
    expected_restarts = (file.mcus_across * mcus_down - 1) // file.interval if file.interval else 0
    if not scan_bytes or restarts != expected_restarts:
        return declined
    file.position, file.end = 8 * SCAN, 8 * (SCAN + scan_bytes)
    file.first_row, file.stop_row = _mcus_touched(top, height, rows, file.mcu_height)
    file.first_column, file.stop_column = _mcus_touched(left, width, columns, file.mcu_width)
    for number in range(2 * COEFFICIENTS):
        store_u8(scratch + PLACES + number, 2 * ZIGZAG[min(number, LAST_COEFFICIENT)])

    cursor = block_starts.cursor_at(scratch + CURSOR)
    cursor.starts = scratch + SCAN + (data + size - coded) + SLACK
    cursor.list_bytes = 2 * (data + size - coded) // block_starts.READERS
    needed = file.position + 8 * scan_bytes * file.stop_row // mcus_down
    block_starts.find(scratch, STATES, scratch + CURSOR, file.position, needed, file.end)

    top, left = file.first_row * file.mcu_height, file.first_column * file.mcu_width
    height = min(file.stop_row * file.mcu_height, rows) - top
    width = min(file.stop_column * file.mcu_width, columns) - left
    headers = cursor.starts + block_starts.READERS * cursor.list_bytes
    copy_bytes(headers, data, coded - data)
    _store_be16(headers + file.frame - data + 1, height)
    _store_be16(headers + file.frame - data + 3, width)
    return OK, headers, coded - data, top, left, height, width


@inline
def _mcus_touched(start: int, extent: int, size: int, side: int) -> tuple[int, int]:
    """Subsampled colour is blended with its neighbours', so it needs a margin to be exact."""
    margin = 0 if side == BLOCK_SIDE else 1
    first = max(min(start - margin, size - NARROWEST_PART), 0)
    return first // side, -(-min(start + extent + margin, size) // side)


@inline
def _store_be16(address: int, value: int) -> None:
    store_u8(address, value >> 8)
    store_u8(address + 1, value)


@helper
def _read_headers(data: int, end: int, scratch: int) -> int:
    """The address of the first scan's coded data, or 0."""
    file, after = file_at(scratch), data + 2
    while True:
        kind, content, after = segment_at(after, end)
        size = after - content
        if kind == HUFFMAN_TABLES:
            if not _read_tables(content, after, scratch):
                return 0
        elif kind == RESTART_INTERVAL and size == 2:
            file.interval = load_be16(content)
        elif kind in (BASELINE, EXTENDED):
            if file.frame or size < 6 or size != 6 + 3 * load_u8(content + 5):
                return 0
            file.frame = content
        elif kind == START_OF_SCAN:
            file.scan_header = content
            return after if file.frame and size == 4 + 2 * load_u8(file.frame + 5) else 0
        elif kind not in TABLES_AND_NOTES:
            return 0


@inline
def _read_tables(start: int, end: int, scratch: int) -> bool:
    while start + 1 + LONGEST_CODE <= end:
        is_ac, number = load_u8(start) >> 4, load_u8(start) & 15
        count = huffman.symbol_count(start + 1)
        stop = start + 1 + LONGEST_CODE + count
        if is_ac > 1 or number >= TABLE_IDS or count > (256 if is_ac else 16) or stop > end:
            return False
        number += is_ac * TABLE_IDS
        table, file = scratch + TABLES + number * TABLE_BYTES, file_at(scratch)
        for byte in range(LONGEST_CODE + count):
            if load_u8(table + byte) != load_u8(start + 1 + byte):
                store_u8(table + byte, load_u8(start + 1 + byte))
                file.ready &= ~(1 << number)
        file.defined |= 1 << number
        start = stop
    return start == end


@helper
def _plan_mcu(scratch: int) -> bool:
    """Note the tables and the component of each block of an MCU, and make the tables ready."""
    file = file_at(scratch)
    components, used = load_u8(file.frame + 5), 0
    if load_u8(file.frame) != 8 or not 0 < components <= MAX_COMPONENTS:
        return False
    for number in range(components):
        in_frame, in_scan = file.frame + 6 + 3 * number, file.scan_header + 1 + 2 * number
        sampling = load_u8(in_frame + 1) if components > 1 else 0x11
        across, down = sampling >> 4, sampling & 15
        dc, ac = load_u8(in_scan + 1) >> 4, TABLE_IDS + (load_u8(in_scan + 1) & 15)
        if load_u8(in_frame) != load_u8(in_scan) or dc >= TABLE_IDS:
            return False
        if not 0 < across * down <= MAX_MCU_BLOCKS - file.blocks:
            return False
        address = scratch + COMPONENTS + number * COMPONENT_BYTES
        component = component_at(address)
        component.dc_table = scratch + TABLES + dc * TABLE_BYTES
        component.ac_table = scratch + TABLES + ac * TABLE_BYTES
        component.unread = scratch + UNREAD + number * BAND_BLOCKS * WORD
        for _ in range(across * down):
            set_word(scratch + BLOCK_COMPONENTS, file.blocks, address)
            file.blocks += 1
        file.mcu_height = max(file.mcu_height, BLOCK_SIDE * down)
        file.mcu_width = max(file.mcu_width, BLOCK_SIDE * across)
        used |= 1 << dc | 1 << ac
    if used & ~file.defined:
        return False
    for number in range(2 * TABLE_IDS):
        table = scratch + TABLES + number * TABLE_BYTES
        if (used & ~file.ready) >> number & 1:
            if not huffman.fill_codes(table):
                return False
            huffman.fill_values(table)
            if number < TABLE_IDS:
                huffman.fill_dc_skips(table)
            else:
                huffman.fill_skips(table)
            file.ready |= 1 << number
    for block in range(file.blocks):
        component = _component_of(scratch, block)
        dc, ac = component.dc_table - scratch, component.ac_table - scratch
        block_starts.describe_block(scratch, STATES, block, file.blocks, dc, ac)
    return True


@inline
def _component_of(scratch: int, block: int) -> Any:
    return component_at(word_at(scratch + BLOCK_COMPONENTS, block))


@helper
def decode_band(scratch: int) -> int:
    """Decode the next wanted MCUs into BAND. Gives their bytes, or 0 if the scan is damaged."""
    file, filled = file_at(scratch), 0
    fill_bytes(scratch + BAND, 0, BAND_BLOCKS * BLOCK_BYTES)
    while filled + file.blocks <= BAND_BLOCKS:
        if file.column >= file.stop_column and file.row + 1 == file.stop_row:
            break
        if file.column == file.mcus_across:
            file.row, file.column = file.row + 1, 0
        is_wanted = (
            file.row >= file.first_row and file.first_column <= file.column < file.stop_column
        )
        if not (_pass_restart(scratch) and _pass_mcu(scratch, is_wanted, filled)):
            return 0
        file.column += 1
        filled += is_wanted * file.blocks
    for number in range(MAX_COMPONENTS):
        component = component_at(scratch + COMPONENTS + number * COMPONENT_BYTES)
        if not _decode_blocks(scratch, component.ac_table, component.unread, component.count):
            return 0
        component.count = 0
    return filled * BLOCK_BYTES


@inline
def _pass_restart(scratch: int) -> bool:
    """Step over the restart marker that comes before the next MCU, if any. False if it is lost."""
    file = file_at(scratch)
    mcu = file.row * file.mcus_across + file.column
    if not file.interval or not mcu or mcu % file.interval:
        return True
    marker, expected = file.position + 7 >> 3, FIRST_RESTART + (mcu // file.interval - 1) % 8
    file.position = 8 * (marker + 2)
    for block in range(file.blocks):
        _component_of(scratch, block).dc = 0
    return bool(load_be16(scratch + marker) == MARKER << 8 | expected)


@inline
def _pass_mcu(scratch: int, is_wanted: bool, filled: int) -> bool:
    """Follow an MCU's DC coefficients and, if it is wanted, list its blocks. False on damage."""
    file = file_at(scratch)
    position = file.position
    starts = block_starts.starts_from(scratch + CURSOR, position, file.blocks)
    for block in range(file.blocks):
        component = _component_of(scratch, block)
        word, difference = huffman.read_value(component.dc_table, scratch, position)
        taken = word & 0xFF
        component.dc += difference
        if is_wanted:
            offset = (filled + block) * BLOCK_BYTES
            store_u16(scratch + BAND + offset, component.dc)
            set_word(component.unread, component.count, offset << PASSED_SHIFT | position + taken)
            component.count += 1
        if starts:
            position = load_u32(starts + (block + 1) * block_starts.START_BYTES)
        else:
            position = huffman.skip_ac(component.ac_table, scratch, position + taken)
        if not taken or position > file.end:
            return False
    file.position = position
    return True


@helper
def _decode_blocks(scratch: int, table: int, unread: int, count: int) -> bool:
    """Read one AC coefficient of each block in turn, and drop from the list the blocks that end.

    An entry is laid out so that a word of `huffman.VALUES` can be added to it: a position, and
    above that the block's offset in the band plus the number of its last coefficient so far. The
    code that ends a block early stores a zero in its last place. False if a code is unknown.
    """
    while count:
        kept, in_fours = 0, count - count % 4
        # Four are read before any is stored. Many virtual machines let no load start until the
        # addresses of all earlier stores are known, and here those depend on what was read.
        for number in range(0, in_fours, 4):
            a = _read_coefficient(scratch, table, word_at(unread, number))
            b = _read_coefficient(scratch, table, word_at(unread, number + 1))
            c = _read_coefficient(scratch, table, word_at(unread, number + 2))
            d = _read_coefficient(scratch, table, word_at(unread, number + 3))
            if not (a.is_known and b.is_known and c.is_known and d.is_known):
                return False
            kept = _store(unread, _store(unread, kept, a), b)
            kept = _store(unread, _store(unread, kept, c), d)
        for number in range(in_fours, count):
            a = _read_coefficient(scratch, table, word_at(unread, number))
            if not a.is_known:
                return False
            kept = _store(unread, kept, a)
        count = kept
    return True


class Coefficient(NamedTuple):
    is_known: bool
    value: int
    address: int
    entry: int
    """Its block's entry in the list, once this coefficient has been read."""


@inline
def _read_coefficient(scratch: int, table: int, entry: int) -> Coefficient:
    word, value = huffman.read_value(table, scratch, entry & 2**PASSED_SHIFT - 1)
    entry += word
    block = scratch + BAND + (entry >> PASSED_SHIFT & 2**16 - BLOCK_BYTES)
    return Coefficient(word != 0, value, block + load_u8(scratch + PLACES + _reached(entry)), entry)


@inline
def _store(unread: int, kept: int, coefficient: Coefficient) -> int:
    """Gives the length of the new list, to which the block is added unless it has ended."""
    store_u16(coefficient.address, coefficient.value)
    set_word(unread, kept, coefficient.entry)
    return kept + (_reached(coefficient.entry) < LAST_COEFFICIENT)


@inline
def _reached(entry: int) -> int:
    return entry >> PASSED_SHIFT & BLOCK_BYTES - 1
