"""`Tracks`: many BigWig files as one array of bins."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.arguments import whole_number
from ragbag.batch import buffers
from ragbag.errors import UsageError, place
from ragbag.genomics.inputs.arguments import PathLike, choice, matching_files, swapped_order
from ragbag.genomics.inputs.limits import MAX_LENGTH, MAX_POSITION
from ragbag.genomics.inputs.ranges import merged_by_contig
from ragbag.genomics.kernels import tracks as kernels
from ragbag.genomics.kernels.intervals import FLOAT
from ragbag.genomics.kernels.lines import LINE
from ragbag.genomics.reading.sequences import THREAD_BYTES
from ragbag.genomics.reading.sharing import share
from ragbag.genomics.reading.track_cache import Cover, decode_all
from ragbag.genomics.reading.track_files import FLOAT32, ContigMatcher
from ragbag.genomics.store.reference import Reference
from ragbag.kernels.memory import WORD, address_of
from ragbag.schema import Tensor
from ragbag.schema.dtypes import UINT8, Array, Int64Array
from ragbag.storage.mapping import drop_pages

TILE_BYTES = 2**17
MIN_TILE_BINS, MAX_TILE_BINS = 64, 2**13
WHOLE_SHARE = 0.7
SMALL_REFERENCE = 2**20
"""A contig that windows mostly cover is decoded whole, and so is a small reference. Other regions
and other jitter can then use the same entries in the cache."""

MANY_TRACKS = 128
"""From this many on, a window's pages are let go once it is read. That costs some speed, but the
process would otherwise soon appear to hold gigabytes of them, which job schedulers count."""

_AGGREGATES = ("sum", "mean", "max")


class Tracks:
    """BigWig files to read as one float32 array `(bins, len(paths))`, for `open(tracks=...)`.

    Args:
        paths: a list of files, or a pattern, whose matches are sorted with their numbers in order.
        bin: the bases in each bin.
        agg: "sum", "mean" or "max" of a bin's bases. A base with no value counts as 0.
        crop: the bases at each end of the window that no bin covers.
        pairs: `(plus, minus)` places in `paths`, which swap whenever a window is reversed.

    Examples:
        >>> import pybigtools
        >>> pybigtools.open("a.bw", "w").write({"chr1": 16}, iter([("chr1", 0, 6, 1.0)]))
        >>> tracks = {"depth": rb.genomics.Tracks(["a.bw"], bin=4)}
        >>> rb.genomics.open("ref.fa", [("chr1", 0, 8)], tracks=tracks)[0]["depth"].tolist()
        [[4.0], [2.0]]
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        bin: int = 128,
        agg: str = "sum",
        crop: int = 0,
        pairs: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        self.paths: list[Path] = matching_files(paths, "BigWig file")
        self.bin = whole_number("bin", bin, 1, MAX_LENGTH)
        self.agg = _AGGREGATES[choice("agg", agg, _AGGREGATES)]
        self.crop = whole_number("crop", crop, 0, MAX_LENGTH)
        self.reversed_order = swapped_order(() if pairs is None else pairs, len(self.paths))

    def __repr__(self) -> str:
        return (
            f"Tracks({len(self.paths)} files, bin={self.bin}, agg={self.agg!r}, crop={self.crop})"
        )


class DecodedTracks:
    """Tracks for some windows. They pickle without their data, which the cache has."""

    def __init__(
        self,
        name: str,
        tracks: Tracks,
        reference: Reference,
        matcher: ContigMatcher,
        reach: tuple[Array, Int64Array, Int64Array],
        length: int,
    ) -> None:
        """`reach` is the contig, start and end of all that each region's windows can cover."""
        self.tracks = tracks
        self._bins, rest = divmod(length - 2 * tracks.crop, tracks.bin)
        if rest or self._bins < 1:
            raise UsageError(
                f"{place(field=name)}: a window of {length} bases, less {tracks.crop} at each end, "
                f"is not a whole number of bins of {tracks.bin}. Change length, crop or bin."
            )
        self.field = Tensor("float32", (self._bins, len(tracks.paths)))
        self._limits = reference.rows["contig_end"].copy()
        self._limits[[*filter(reference.is_extract, np.unique(reach[0]).tolist())]] = MAX_POSITION
        self._cover = Cover(self._ranges(*reach))
        self._contigs = [matcher.match(path) for path in tracks.paths]
        self._load()

    def _ranges(
        self, contigs: Array, starts: Int64Array, ends: Int64Array
    ) -> dict[int, Int64Array]:
        limits = self._limits
        ranges = merged_by_contig(contigs, starts.clip(0), np.minimum(ends, limits[contigs]))
        is_small = limits.sum() <= SMALL_REFERENCE
        for contig, own in ranges.items():
            if limits[contig] and (is_small or np.diff(own).sum() >= WHOLE_SHARE * limits[contig]):
                ranges[contig] = np.array([[0, limits[contig]]])
        return ranges

    def _load(self) -> None:
        self._entries = decode_all(
            [*zip(self.tracks.paths, self._contigs, strict=True)], self._cover
        )
        self._data = np.array([address_of(entry) for entry in self._entries])
        table_bytes = self._cover.page_count * kernels.PAGE_BYTES
        self._pages = self._data + [len(entry) - table_bytes for entry in self._entries]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_entries", "_data", "_pages"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    def read(self, contigs: Array, rows: Array) -> Array:
        windows = np.empty(len(rows), kernels.WINDOW)
        windows["start"] = starts = rows["anchor"] - rows["left"] + self.tracks.crop
        windows["limit"], windows["is_reversed"] = self._limits[contigs], rows["is_reversed"]
        windows["page_shift"] = self._cover.page_shifts(contigs, starts)
        out = buffers.empty((len(rows), self._bins, len(self._entries)), FLOAT32)
        # A wide bin takes longer to make than its bytes suggest.
        work = out.nbytes * min(self.tracks.bin, 8)
        share(lambda part: self._write(windows[part], out[part]), len(rows), work // THREAD_BYTES)
        return out

    def _write(self, windows: Array, out: Array) -> None:
        count, tracks = len(self._entries), self.tracks
        row_bytes = FLOAT * count
        tile_bins = min(max(TILE_BYTES // row_bytes, MIN_TILE_BINS), MAX_TILE_BINS, self._bins)
        tile_bytes = (tile_bins + 1) * row_bytes + LINE
        sizes = {
            "tile": tile_bytes,
            "changes": tile_bytes if tracks.bin == 1 else 0,
            "row": row_bytes + LINE,
            "totals": WORD * tile_bins,
            "covered": WORD * tile_bins,
            "cursors": WORD * count,
        }
        arrays = {name: buffers.empty((size,), UINT8) for name, size in sizes.items()}
        arrays["changes"][:] = 0
        arrays |= {
            "data": self._data,
            "pages": self._pages,
            "reversed_columns": tracks.reversed_order,
        }
        job = np.zeros(1, kernels.BINNING)
        for name, array in arrays.items():
            job[name] = address_of(array)
        job["tracks"], job["bin"], job["bins"] = count, tracks.bin, self._bins
        job["agg"], job["tile_bins"] = _AGGREGATES.index(tracks.agg), tile_bins
        step = 1 if count >= MANY_TRACKS else max(len(windows), 1)
        for first in range(0, len(windows), step):
            given = address_of(windows[first:]), step, address_of(out[first:])
            kernels.read_tracks(address_of(job), *given)
            for entry in self._entries if count >= MANY_TRACKS else ():
                drop_pages(entry)
