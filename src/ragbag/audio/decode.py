"""A column of sound files as a Ragged of samples, or as the lengths that those will have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from ragbag.audio import codecs
from ragbag.batch import buffers
from ragbag.batch.ragged import Ragged, offsets_of
from ragbag.errors import BadValueError, for_each_row
from ragbag.schema import Audio
from ragbag.schema.audio import DECLARE_A_RATE
from ragbag.schema.dtypes import Array, Int64Array

FLOAT32 = np.dtype(np.float32)
INT16_FULL_SCALE = 2**15
MARGIN, MOST_SAMPLES_EXPECTED = 1.25, 2**26


def decode_sounds(field: Audio, files: Sequence[bytes]) -> Ragged:
    column, rates = _Column(sum(map(len, files))), set[int]()
    with contextlib.closing(codecs.MemoryFile()) as memory:

        def add(file: bytes) -> tuple[int, ...]:
            samples, rate = codecs.decode(file, memory)
            rates.add(rate)
            if len(rates) > 1 and field.needs_one_rate:
                raise BadValueError(
                    f"the sound has {rate} samples a second, but another that is read with it has "
                    f"{min(rates - {rate})}. {DECLARE_A_RATE}"
                )
            return column.add(_fitted(field, samples, rate), len(file))

        sizes = for_each_row(add, files)
    shapes, tensor = np.array(sizes, np.int64).reshape(-1, 2), field.delivered
    offsets = offsets_of(shapes.prod(1))
    values = column.values[: offsets[-1]]
    return Ragged.unchecked(values, offsets, shapes if tensor.needs_shapes else None, tensor.shape)


class _Column:
    """Clips end to end. Each is copied while it is in the CPU's cache, and its memory is reused."""

    def __init__(self, file_bytes: int) -> None:
        self.values: Array = np.empty(0, FLOAT32)
        self._used, self._bytes_done, self._file_bytes = 0, 0, file_bytes

    def add(self, clip: Array, file_bytes: int) -> tuple[int, ...]:
        start, self._used = self._used, self._used + clip.size
        self._bytes_done += file_bytes
        if self._used > len(self.values):
            # Later files probably expand as the earlier ones did.
            expected = int(MARGIN * self._used * (self._file_bytes / self._bytes_done - 1))
            more = max(self._used // 4, min(expected, MOST_SAMPLES_EXPECTED))
            grown = buffers.empty((self._used + more,), FLOAT32)
            grown[:start] = self.values[:start]
            self.values = grown
        self.values[start : self._used].reshape(clip.shape)[...] = clip
        return clip.shape


def lengths_of_sounds(field: Audio, files: Iterable[codecs.Buffer]) -> Int64Array:
    headers = for_each_row(codecs.header_of, files)
    return np.array([_length(field, each.frames, each.rate) for each in headers], np.int64)


def _length(field: Audio, frames: int, rate: int) -> int:
    """The number of samples at the field's rate, rounded to the nearest as soxr does."""
    return (2 * frames * (field.rate or rate) + rate) // (2 * rate)


def _fitted(field: Audio, samples: Array, rate: int) -> Array:
    """Floats of shape `(samples, channels)`, at the field's rate and in its channels."""
    samples = _as_floats(samples, mix=field.mono)
    found, length = samples.shape[1], _length(field, len(samples), rate)
    wanted = field.channels or found
    if found not in (1, wanted):
        raise BadValueError(
            f"the sound has {found} channels, but {field} has {wanted}. Leave out channels=, or "
            "declare mono=True."
        )
    codecs.check_size(length, wanted)
    if field.rate not in (None, rate):
        samples = codecs.library("soxr").resample(samples, rate, field.rate)[:length]
        if len(samples) < length:  # soxr rounds an exact half either way, in floating point
            samples = np.pad(samples, [(0, length - len(samples)), (0, 0)])
    return np.broadcast_to(samples, (length, wanted))


def _as_floats(samples: Array, *, mix: bool) -> Array:
    """With `mix`, the mean of the channels. Adding whole channels is far faster than `np.mean`."""
    parts = np.hsplit(samples, samples.shape[1]) if mix else [samples]
    divisor = len(parts) * (INT16_FULL_SCALE if samples.dtype == np.int16 else 1)
    if divisor == 1:
        return samples
    total, floats = parts[0], buffers.empty(parts[0].shape, FLOAT32, is_scratch=True)
    for part in parts[1:]:
        total = np.add(total, part, out=floats, dtype=FLOAT32)
    np.divide(total, divisor, out=floats, dtype=FLOAT32)
    return floats
