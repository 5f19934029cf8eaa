"""Cut a box out of a JPEG, losslessly, so that the library decodes only that.

Most of a decode goes into entropy decoding, which no library's crop can avoid: a block's place is
known only once all before it have been read. Merely stepping over blocks is several times faster.
So this copies the coded bits of the MCUs (the squares of 8 or 16 pixels) that the box touches into
a smaller JPEG. Whatever is not a sound, single-scan baseline file is declined, and decoded whole.
"""

from __future__ import annotations

from typing import Any

from ragbag.images.kernels import block_starts, huffman
from ragbag.images.kernels.huffman import LONGEST_CODE, TABLE_BYTES, copy_bits, read_dc, skip_ac
from ragbag.images.kernels.markers import (
    BASELINE,
    END_OF_IMAGE,
    EXTENDED,
    FIRST_RESTART,
    HUFFMAN_TABLES,
    LAST_FRAME_KIND,
    MARKER,
    RESTART_INTERVAL,
    START_OF_SCAN,
    add_stuffing,
    remove_stuffing,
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
    struct,
    word_at,
)
from ragbag.kernels.status import OK

BLOCK_SIDE, MAX_COMPONENTS, MAX_MCU_BLOCKS = 8, 3, 10
TABLE_IDS = 4
"""Of each class: the DC tables come first, then the AC tables."""


FILE, file_at = struct(
    "frame",  # the addresses of these segments' contents
    "scan_header",
    "interval_at",
    "interval",  # MCUs from one restart marker to the next, or 0
    "defined",  # a bit for each table
    "blocks",  # in each MCU
    "mcu_height",
    "mcu_width",
)
BLOCK, block_at = struct("dc_table", "ac_table", "component")
BLOCK_BYTES = BLOCK.itemsize

# The working memory: these, then the bare scan, its cut, and the new file.
# Until the new file is written, its place holds the lists of block starts.
BLOCKS = FILE.itemsize
READ_DC = BLOCKS + MAX_MCU_BLOCKS * BLOCK_BYTES
WRITTEN_DC = READ_DC + MAX_COMPONENTS * WORD
CURSOR = WRITTEN_DC + MAX_COMPONENTS * WORD
STATES = CURSOR + block_starts.CURSOR_BYTES
TABLES = STATES + MAX_MCU_BLOCKS * block_starts.BLOCK_STATES_BYTES
SCAN = TABLES + 2 * TABLE_IDS * TABLE_BYTES
SLACK = 2 * MAX_MCU_BLOCKS * huffman.MAX_BLOCK_BYTES
"""After each of the three, so that bounds need checking only once for each MCU."""

MAX_FILE_BYTES = 2**28
"""A position must fit in the 32 bits of a listed block start."""

DECLINED = 1
"""The status for a file that is to be decoded whole."""

NO_CUT = (DECLINED, 0, 0, 0, 0, 0, 0)


def scratch_bytes(size: int) -> int:
    """The working memory for a file of `size` bytes. Stuffing can double the new file."""
    return SCAN + 4 * size + 5 * SLACK


@helper
def crop(
    data: int, size: int, scratch: int, top: int, left: int, height: int, width: int
) -> tuple[int, int, int, int, int, int, int]:
    """A status, the new file's start and stop in `scratch`, and its top, left, height and width."""
    fill_bytes(scratch, 0, STATES)
    file = file_at(scratch)
    coded = _read_headers(data, data + size, scratch)
    if size > MAX_FILE_BYTES or not coded or not _plan_mcu(scratch):
        return NO_CUT
    rows, columns = _load_be16(file.frame + 1), _load_be16(file.frame + 3)
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        return NO_CUT
    first_row, stop_row = _mcus_touched(top, height, rows, file.mcu_height)
    first, stop = _mcus_touched(left, width, columns, file.mcu_width)

    scan = scratch + SCAN
    cut, start = scan + size + SLACK, scan + 2 * (size + SLACK)
    scan_bits = 8 * remove_stuffing(scan, coded, data + size)
    across, down = -(-columns // file.mcu_width), -(-rows // file.mcu_height)
    cursor = block_starts.cursor_at(scratch + CURSOR)
    cursor.starts, cursor.list_bytes = start, 2 * size // block_starts.READERS
    needed, end = 8 * SCAN + scan_bits * stop_row // down, 8 * SCAN + scan_bits
    block_starts.find(scratch, STATES, scratch + CURSOR, 8 * SCAN, needed, end)
    bits = _copy_mcus(scratch, cut, scan_bits, across, first_row, stop_row, first, stop)
    if bits > scan_bits:
        return NO_CUT

    top, left = first_row * file.mcu_height, first * file.mcu_width
    height = min(stop_row * file.mcu_height, rows) - top
    width = min(stop * file.mcu_width, columns) - left
    end = _write_headers(start, scratch, data, coded, height, width)
    end = add_stuffing(end, cut, huffman.put_bits(cut, bits, -1, -bits & 7) >> 3)
    _store_be16(end, MARKER << 8 | END_OF_IMAGE)
    # libjpeg takes its quicker path only while plenty of input remains, so give it a tail.
    return OK, start - scratch, end + SLACK - scratch, top, left, height, width


@inline
def _mcus_touched(start: int, extent: int, size: int, side: int) -> tuple[int, int]:
    """Subsampled colour is blended with its neighbours', so it needs a margin to be exact."""
    margin = 0 if side == BLOCK_SIDE else 1
    return max(start - margin, 0) // side, -(-min(start + extent + margin, size) // side)


@inline
def _load_be16(address: int) -> int:
    return load_u8(address) << 8 | load_u8(address + 1)


@inline
def _store_be16(address: int, value: int) -> None:
    store_u8(address, value >> 8)
    store_u8(address + 1, value)


@helper
def _read_headers(data: int, end: int, scratch: int) -> int:
    """The address of the first scan's coded data, or 0."""
    file, segment = file_at(scratch), data + 2
    while segment + 4 <= end and load_u8(segment) == MARKER:
        kind, content = load_u8(segment + 1), segment + 4
        segment += 2 + _load_be16(segment + 2)
        size = segment - content
        if size < 0 or segment > end or kind == MARKER or FIRST_RESTART <= kind <= END_OF_IMAGE:
            return 0
        if kind == HUFFMAN_TABLES:
            if not _read_tables(content, segment, scratch):
                return 0
        elif BASELINE <= kind <= LAST_FRAME_KIND:
            if kind > EXTENDED or file.frame or size < 6 or size != 6 + 3 * load_u8(content + 5):
                return 0
            file.frame = content
        elif kind == RESTART_INTERVAL and size == 2:
            file.interval_at, file.interval = content, _load_be16(content)
        elif kind == START_OF_SCAN:
            file.scan_header = content
            return segment if file.frame and size == 4 + 2 * load_u8(file.frame + 5) else 0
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
        copy_bytes(scratch + TABLES + number * TABLE_BYTES, start + 1, LONGEST_CODE + count)
        file_at(scratch).defined |= 1 << number
        start = stop
    return start == end


@helper
def _plan_mcu(scratch: int) -> bool:
    """Note the tables and the component of each block of an MCU, and make the tables ready."""
    file = file_at(scratch)
    components, used = load_u8(file.frame + 5), 0
    if load_u8(file.frame) != 8 or not 0 < components <= MAX_COMPONENTS:
        return False
    for component in range(components):
        in_frame, in_scan = file.frame + 6 + 3 * component, file.scan_header + 1 + 2 * component
        sampling = load_u8(in_frame + 1) if components > 1 else 0x11
        across, down = sampling >> 4, sampling & 15
        dc, ac = load_u8(in_scan + 1) >> 4, TABLE_IDS + (load_u8(in_scan + 1) & 15)
        if load_u8(in_frame) != load_u8(in_scan) or dc >= TABLE_IDS:
            return False
        if not 0 < across * down <= MAX_MCU_BLOCKS - file.blocks:
            return False
        for _ in range(across * down):
            block = block_at(scratch + BLOCKS + file.blocks * BLOCK_BYTES)
            block.dc_table = scratch + TABLES + dc * TABLE_BYTES
            block.ac_table = scratch + TABLES + ac * TABLE_BYTES
            block.component = component
            file.blocks += 1
        file.mcu_height = max(file.mcu_height, BLOCK_SIDE * down)
        file.mcu_width = max(file.mcu_width, BLOCK_SIDE * across)
        used |= 1 << dc | 1 << ac
    if used & ~file.defined:
        return False
    file.defined = used
    for number in range(2 * TABLE_IDS):
        table = scratch + TABLES + number * TABLE_BYTES
        if used >> number & 1:
            if number < TABLE_IDS:
                huffman.complete_dc(table)
            if not huffman.fill_codes(table):
                return False
            if number < TABLE_IDS:
                huffman.fill_dc_skips(table)
            else:
                huffman.fill_skips(table)
    for number in range(file.blocks):
        block = block_at(scratch + BLOCKS + number * BLOCK_BYTES)
        dc, ac = block.dc_table - scratch, block.ac_table - scratch
        block_starts.describe_block(scratch, STATES, number, file.blocks, dc, ac)
    return True


@helper
def _copy_mcus(
    scratch: int,
    cut: int,
    end: int,
    across: int,
    first_row: int,
    stop_row: int,
    first: int,
    stop: int,
) -> int:
    """The number of bits written to `cut`, or more than `end` if that failed."""
    file, scan = file_at(scratch), scratch + SCAN
    position = written = mcu = 0
    last = (stop_row - 1) * across + stop
    while mcu < last:
        if mcu and file.interval and mcu % file.interval == 0:
            marker = position + 7 >> 3
            expected = FIRST_RESTART + (mcu // file.interval - 1) % 8
            if _load_be16(scan + marker) != MARKER << 8 | expected:
                return huffman.INVALID
            position = 8 * (marker + 2)
            fill_bytes(scratch + READ_DC, 0, MAX_COMPONENTS * WORD)

        # A run of MCUs ends at the box's edge, or at the next restart.
        row, column = mcu // across, mcu % across
        is_wanted = row >= first_row and first <= column < stop
        next_row = max(first_row, row + (column >= stop))
        until = row * across + stop if is_wanted else next_row * across + first
        if file.interval:
            until = min(until, mcu - mcu % file.interval + file.interval)
        if is_wanted:
            position, written = _recode_mcu(scratch, cut, written, position)
            mcu += 1
        start, position = position, _skip_mcus(scratch, position, end, until - mcu)
        if position > end or written + is_wanted * (position - start) > end:
            return huffman.INVALID
        if is_wanted:
            written = copy_bits(cut, written, scan, start, position)
            copy_bytes(scratch + WRITTEN_DC, scratch + READ_DC, MAX_COMPONENTS * WORD)
        mcu = until
    return written


@inline
def _follow_dc(scratch: int, block: Any, position: int) -> int:
    """Keep track of the DC coefficient. Returns where the AC coefficients start."""
    difference, start = read_dc(block.dc_table, scratch + SCAN, position)
    set_word(
        scratch + READ_DC, block.component, word_at(scratch + READ_DC, block.component) + difference
    )
    return start


@inline
def _read_block(scratch: int, block: Any, position: int) -> tuple[int, int]:
    """Where the AC coefficients start and stop."""
    start = _follow_dc(scratch, block, position)
    return start, start if start == huffman.INVALID else skip_ac(
        block.ac_table, scratch + SCAN, start
    )


@helper
def _skip_mcus(scratch: int, position: int, end: int, count: int) -> int:
    blocks = file_at(scratch).blocks
    for _ in range(count):
        starts = block_starts.starts_from(scratch + CURSOR, 8 * SCAN + position, blocks)
        for number in range(blocks):
            block = block_at(scratch + BLOCKS + number * BLOCK_BYTES)
            if position > end:
                return position
            if not starts:
                _, position = _read_block(scratch, block, position)
            elif _follow_dc(scratch, block, position) == huffman.INVALID:
                return huffman.INVALID
            else:
                position = load_u32(starts + (number + 1) * block_starts.START_BYTES) - 8 * SCAN
    return position


@helper
def _recode_mcu(scratch: int, cut: int, written: int, position: int) -> tuple[int, int]:
    """A DC coefficient is coded against the one before it, which for a run's first has changed."""
    for number in range(file_at(scratch).blocks):
        block = block_at(scratch + BLOCKS + number * BLOCK_BYTES)
        start, position = _read_block(scratch, block, position)
        value = word_at(scratch + READ_DC, block.component)
        difference = value - word_at(scratch + WRITTEN_DC, block.component)
        set_word(scratch + WRITTEN_DC, block.component, value)
        written = huffman.write_dc(block.dc_table, cut, written, difference)
        if position == huffman.INVALID or written == huffman.INVALID:
            return huffman.INVALID, 0
        written = copy_bits(cut, written, scratch + SCAN, start, position)
    return position, written


@helper
def _write_headers(
    target: int, scratch: int, data: int, coded: int, height: int, width: int
) -> int:
    """The old headers with the new size, no restarts and the completed DC tables."""
    file = file_at(scratch)
    last_segment: int = file.scan_header - 4
    copy_bytes(target, data, last_segment - data)
    _store_be16(target + file.frame - data + 1, height)
    _store_be16(target + file.frame - data + 3, width)
    if file.interval:
        _store_be16(target + file.interval_at - data, 0)
    target += last_segment - data
    for number in range(TABLE_IDS):
        if file.defined >> number & 1:
            table = scratch + TABLES + number * TABLE_BYTES
            size = LONGEST_CODE + huffman.symbol_count(table)
            _store_be16(target, MARKER << 8 | HUFFMAN_TABLES)
            _store_be16(target + 2, 3 + size)
            store_u8(target + 4, number)
            copy_bytes(target + 5, table, size)
            target += 5 + size
    copy_bytes(target, last_segment, coded - last_segment)
    return target + coded - last_segment
