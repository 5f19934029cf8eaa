"""Joins the exons of a haplotype, each as long as its indels make it."""

from __future__ import annotations

from ragbag.genomics.kernels.assemble import assemble, choose_edits, edited_position
from ragbag.genomics.kernels.block_search import ROW_BYTES, row_at
from ragbag.genomics.kernels.calls import CALL_BYTES
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.kernels.render import STAGING_BYTES, encode, job_at, sequence_bytes
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import set_word, word_at


@kernel
def measure_exons(address: int, rows: int, count: int, calls: int, bounds: int, ends: int) -> None:
    """Turn each row's calls into edits, note where those end, and give the row its true length."""
    job = job_at(address)
    for number in range(count):
        row, edits = row_at(rows + number * ROW_BYTES), calls + CALL_BYTES * word_at(bounds, number)
        end = calls + CALL_BYTES * word_at(bounds, number + 1)
        end = choose_edits(edits, end, job.snvs_only, job.marks_missing)
        first = edited_position(row.anchor, edits, end)
        row.length = edited_position(row.anchor + row.length, edits, end) - first
        set_word(ends, number, end)


@kernel
def splice(
    address: int,
    rows: int,
    groups: int,
    count: int,
    calls: int,
    bounds: int,
    ends: int,
    target: int,
) -> None:
    """Write `count` sequences end to end. Sequence `n` joins the rows from `groups[n]` on."""
    job = job_at(address)
    window = job.scratch + STAGING_BYTES + LINE
    for sequence in range(count):
        first, job.length = word_at(groups, sequence), 0
        for number in range(first, word_at(groups, sequence + 1)):
            row = row_at(rows + number * ROW_BYTES)
            edits = calls + CALL_BYTES * word_at(bounds, number)
            assemble(job, row, edits, word_at(ends, number), window + job.length)
            job.length += row.length
        encode(job, row_at(rows + first * ROW_BYTES), window, 0, target)
        target += sequence_bytes(job)
