"""Sizes past which the genomics package refuses at once."""

MAX_POSITION = 2**31 - 1
"""The length of a contig. BCF holds no greater position."""

MAX_LENGTH = 2**28
"""The bases in one window, and the jitter: more than the longest human chromosome."""

CONTIG_SHIFT = 32
"""Every position is below 2 ** 32, so `(contig << CONTIG_SHIFT) + position` sorts a genome."""
