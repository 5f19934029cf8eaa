"""From a sound file's bytes to its samples, through libsndfile.

libsndfile gives what it can of a file that is cut short, reads only the first of several files that
were joined, and trusts a guess at the length of some MP3s. Each would lose sound without a word, so
each is caught here.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.errors import IS_LFS_POINTER, LFS_POINTER, BadValueError, UndecodableError, import_extra
from ragbag.limits import MAX_AUDIO_RATE, MAX_AUDIO_SAMPLES
from ragbag.schema.dtypes import Array

Buffer: TypeAlias = bytes | memoryview

UNKNOWN_FRAMES = 2**63 - 1
BLOCK_FRAMES = 2**16

SIZE_FIELDS = {
    b"RIFF": struct.Struct("<4xI"),
    b"RF64": struct.Struct("<20xQ"),
    b"riff": struct.Struct("<16xQ"),  # Wave64
    b"FORM": struct.Struct(">4xI"),  # AIFF
    b".snd": struct.Struct(">8xI"),  # AU
}
"""By their first bytes, where the uncompressed formats state their size."""

STREAMED_SIZE = 0x7F00_0000
"""A program that writes into a pipe cannot know the size, and states at least this."""

HEADER_BYTES = 44
"""A stated size may be wrong by this much, since some writers count a WAV's header twice."""

OGG_HEADER_BYTES, MAX_OGG_PAGE_BYTES = 27, 2**16
OGG_FIRST_PAGE, OGG_LATER_PAGE = b"OggS\0\2" + bytes(8), b"OggS\0\0"
ID3_HEADER_BYTES, ID3_SIZE_SHIFTS, MAX_ID3_BYTES = 10, (21, 14, 7, 0), 2**28 - 1
ID3V1_BYTES, MOST_MP3_FRAME_BYTES, XING_TAG_WITHIN = 128, 2048, 64
XING_HAS_FRAMES_AND_BYTES = 0b11
_XING_TAG = re.compile(b"Xing|Info")


class Header(NamedTuple):
    frames: int
    """The samples in each channel."""

    rate: int
    channels: int


class _BufferFile:
    """What soundfile needs of a file. BytesIO would copy a mapped file whole."""

    def __init__(self, data: Buffer) -> None:
        self._data, self._position = data, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])

    def read(self, size: int) -> bytes:
        part = bytes(self._data[self._position : self._position + size])
        self._position += len(part)
        return part


class MemoryFile:
    """Holds one sound after another for libsndfile.

    That reads a descriptor by itself, but takes the GIL for each read of a Python object.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def holding(self, data: bytes) -> Any:
        # A WAV takes few reads, and copying it would take longer than decoding it.
        if data.startswith(b"RIFF") or not hasattr(os, "memfd_create"):
            return io.BytesIO(data)
        if self._descriptor is None:
            self._descriptor = os.memfd_create("sound")
        with os.fdopen(self._descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.write(data)
            file.truncate()
            file.seek(0)
        return os.dup(self._descriptor)  # libsndfile closes it, even if it fails to open

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


@functools.cache
def library(name: str) -> Any:
    return import_extra(name, "audio")


def is_sound(data: Buffer) -> bool:
    """Whether it begins as a WAV, a FLAC, an Ogg or a tagged MP3."""
    return data[:4] in (b"fLaC", b"OggS") or data[:3] == b"ID3" or data[8:12] == b"WAVE"


def header_of(data: Buffer) -> Header:
    """Only the ends of a file are touched, unless it does not state its length."""
    with _opened(_BufferFile(data), data) as sound:
        if _states_length(sound, data):
            return Header(sound.frames, sound.samplerate, sound.channels)
    with contextlib.closing(MemoryFile()) as memory:
        samples, rate = decode(bytes(data), memory)
    return Header(len(samples), rate, samples.shape[1])


def decode(data: bytes, memory: MemoryFile) -> tuple[Array, int]:
    """The samples, `(frames, channels)` of float32 or of int16 as stored, and their rate."""
    if _is_several_files(data):
        raise UndecodableError(
            "the sound is several files that were joined end to end, and only the first would be "
            "read. Encode it again as one file, or declare it as rb.Bytes()."
        )
    with _opened(memory.holding(data), data) as sound:
        if _states_length(sound, data):
            # libsndfile turns a WAV's integers into floats many times more slowly than NumPy.
            is_int16 = sound.subtype == "PCM_16" and data.startswith(b"RIFF")
            dtype = np.dtype(np.int16 if is_int16 else np.float32)
            out = buffers.empty((sound.frames, sound.channels), dtype, is_scratch=True)
            samples = sound.read(out=out)
            if len(samples) < sound.frames:
                raise _damaged(f"it ends after {len(samples)} of its {sound.frames} samples")
            return samples, sound.samplerate
        if sound.format != "MP3":
            return _read_to_end(sound), sound.samplerate
    return _decode_guessed_mp3(data, memory), sound.samplerate


def check_size(frames: int, channels: int) -> None:
    if frames * channels > MAX_AUDIO_SAMPLES:
        raise UndecodableError(
            f"the sound has {frames} samples in {channels} channel(s), which is past the limit of "
            f"{MAX_AUDIO_SAMPLES} in all. Cut it into clips, or declare it as rb.Bytes()."
        )


@functools.cache
def _reader_type() -> Any:
    """soundfile seeks after each read. That takes time, and fails if the length is unknown."""
    return type("Reader", (library("soundfile").SoundFile,), {"seekable": lambda _: False})


@contextlib.contextmanager
def _opened(file: Any, data: Buffer) -> Iterator[Any]:
    soundfile = library("soundfile")
    try:
        sound = _reader_type()(file)
    except soundfile.LibsndfileError as error:
        if data[: len(LFS_POINTER)] == LFS_POINTER:
            raise BadValueError(f"it {IS_LFS_POINTER}") from None
        if is_sound(data):
            raise _damaged(error.error_string) from None
        raise UndecodableError(
            f"expected a WAV, FLAC, MP3 or Ogg file, but found {len(data)} bytes that begin "
            f"{bytes(data[:12])!r}. Convert it to one of those, or declare it as rb.Bytes()."
        ) from None
    with sound:
        if _is_cut_short(data):
            raise _damaged("it is cut short")
        stated = _stated_size(data)
        if not sound.frames and stated is not None and len(data) > stated + 2 * HEADER_BYTES:
            raise _damaged("its header was never completed, and says that it is empty")
        if sound.samplerate > MAX_AUDIO_RATE:
            raise _damaged(f"it claims {sound.samplerate} samples a second")
        if _states_length(sound, data):
            check_size(sound.frames, sound.channels)
        try:
            yield sound
        except soundfile.LibsndfileError as error:
            raise _damaged(error.error_string) from None


def _stated_size(data: Buffer) -> int | None:
    field = SIZE_FIELDS.get(bytes(data[:4]))
    size = field.unpack_from(data)[0] if field and len(data) >= field.size else STREAMED_SIZE
    return size if size < STREAMED_SIZE else None


def _is_cut_short(data: Buffer) -> bool:
    """For the kinds whose length libsndfile takes from the size of the file."""
    if (stated := _stated_size(data)) is not None:
        return len(data) + HEADER_BYTES < stated
    if data[:4] == b"OggS":
        # A page's header ends with the number of its segments, and their sizes follow.
        tail = bytes(data[-MAX_OGG_PAGE_BYTES:])
        table = tail.rfind(b"OggS\0") + OGG_HEADER_BYTES
        segments = sum(tail[table - 1 : table])
        return table + segments + sum(tail[table : table + segments]) > len(tail)
    return False


def _is_several_files(data: bytes) -> bool:
    """Whether a WAV or Ogg starts again, or an MP3 goes on past the size that it states."""
    if data.startswith(b"RIFF"):
        return data.startswith(b"RIFF", 8 + int.from_bytes(data[4:8], "little"))
    if data.startswith(OGG_FIRST_PAGE):
        return 0 < data.find(OGG_LATER_PAGE) < data.rfind(OGG_FIRST_PAGE)
    if not data.startswith((b"ID3", b"\xff")) or (tag := _xing_tag(data)) is None:
        return False
    flags, size = (int.from_bytes(data[at : at + 4]) for at in (tag + 4, tag + 12))
    if ~flags & XING_HAS_FRAMES_AND_BYTES:
        return False
    rest = data[_past_tags(data) + size :]
    rest = rest[ID3V1_BYTES:] if rest.startswith(b"TAG") else rest
    rest = rest[_past_tags(rest) :]
    # Some encoders leave the first frame out of the size.
    return len(rest) > MOST_MP3_FRAME_BYTES and rest.startswith(b"\xff")


def _states_length(sound: Any, data: Buffer) -> bool:
    if sound.format != "MP3":
        return bool(sound.frames != UNKNOWN_FRAMES)
    return _xing_tag(data) is not None


def _xing_tag(mp3: Buffer) -> int | None:
    """Where the first frame has a tag of flags, the number of frames and the number of bytes."""
    start = _past_tags(mp3)
    head = bytes(mp3[start : start + MOST_MP3_FRAME_BYTES])
    padding = len(head) - len(head.lstrip(b"\0"))
    found = _XING_TAG.search(head, padding, padding + XING_TAG_WITHIN)
    return start + found.start() if found else None


def _past_tags(mp3: Buffer) -> int:
    start = 0
    while mp3[start : start + 3] == b"ID3":
        size = zip(mp3[start + 6 : start + ID3_HEADER_BYTES], ID3_SIZE_SHIFTS, strict=False)
        start += ID3_HEADER_BYTES + sum(part << shift for part, shift in size)
    return start


def _decode_guessed_mp3(data: bytes, memory: MemoryFile) -> Array:
    """libsndfile stops at a length that it guesses from the file's size and first bit rate.

    An empty tag in front makes the file larger, and so puts the guess past the true end.
    """
    frames = data[_past_tags(data) :]
    for growth in (1, 8, 64):
        size = min(growth * len(data), MAX_ID3_BYTES)
        tag = b"ID3\3\0\0" + bytes(size >> shift & 0x7F for shift in ID3_SIZE_SHIFTS) + bytes(size)
        with _opened(memory.holding(tag + frames), data) as sound:
            if len(samples := _read_to_end(sound)) < sound.frames:
                return samples
    raise _damaged("it does not state its length")


def _read_to_end(sound: Any) -> Array:
    blocks = [sound.read(BLOCK_FRAMES, "float32", always_2d=True)]
    while len(blocks[-1]) == BLOCK_FRAMES:
        check_size(len(blocks) * BLOCK_FRAMES, sound.channels)
        blocks.append(sound.read(BLOCK_FRAMES, "float32", always_2d=True))
    return np.concatenate(blocks)


def _damaged(reason: str) -> UndecodableError:
    return UndecodableError(
        f"the sound cannot be decoded ({reason.rstrip('.')}). Leave such records out with "
        'on_corrupt="skip" (--skip-corrupt), or declare the field as rb.Bytes().'
    )
