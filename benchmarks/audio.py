"""Shuffled epochs of clips of 2 to 15 seconds, decoded to 16 kHz mono float32, in batches of 32.
The clips are made up: voiced sounds with noise. ragbag reads them from an Arrow file that it opens
anew for each epoch. The others have the bytes in memory. All have a thread for each CPU. The bare
decoder is soundfile, then soxr, and builds no batch. SPDL and torchcodec resample with FFmpeg's
default settings."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import soxr

import ragbag as rb
from benchmarks import jobs
from benchmarks.harness import CPUS, MEDIA, Outside, Row, prepared, race, scaled, wanted

TITLE = "Audio"

BATCH, RATE, DISTINCT = 32, 16_000, 48
CASES = {
    "FLAC, 16 kHz mono": ("flac", 16_000, 1, 1024),
    "WAV, 44.1 kHz stereo": ("wav", 44_100, 2, 384),
    "MP3, 48 kHz mono": ("mp3", 48_000, 1, 384),
}
"""The format, rate, channels and number of clips."""


def run() -> Iterator[Row]:
    with Outside(MEDIA, "benchmarks.peers.sounds") as peers:
        for case, (format, rate, channels, clips) in CASES.items():
            if not wanted(case):
                continue
            count = scaled(clips)
            save = functools.partial(_save, format, rate, channels, min(count, DISTINCT))
            folder = prepared(f"sounds-{format}", save)
            files = [path.read_bytes() for path in sorted(folder.iterdir())]
            files = [files[number % len(files)] for number in range(count)]
            write = functools.partial(rb.write, records={"audio": files})
            path = prepared(f"sounds-{format}.arrow", write)
            rates = race(
                {
                    "ragbag": jobs.new_epoch(path, {"fields": {"audio": rb.Audio(RATE)}}, BATCH),
                    "soundfile and soxr": functools.partial(_bare_epoch, files),
                    "SPDL": peers.contender("spdl_epoch", folder, count, RATE, CPUS),
                    "torchcodec": peers.contender("torchcodec_epoch", folder, count, RATE, CPUS),
                }
            )
            for peer, target in (("soundfile and soxr", 0.85), ("SPDL", 1), ("torchcodec", 1)):
                yield Row(f"{case}, decoded", rates["ragbag"], peer, rates[peer], "clips/s", target)


def _save(format: str, rate: int, channels: int, count: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        time = np.arange(int(rate * rng.uniform(2, 15))) / rate
        pitch = rng.uniform(90, 220) * (1 + 0.2 * np.sin(time * rng.uniform(2, 6)))
        phase = (2 * np.pi * np.cumsum(pitch) / rate).astype(np.float32)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
        syllables = 0.2 * voice * np.sin(time * rng.uniform(8, 14)) ** 2
        samples = syllables[:, None] + rng.normal(0, 0.005, (len(time), channels))
        soundfile.write(folder / f"{number:05}.{format}", samples, rate)


def _bare_epoch(files: list[bytes]) -> int:
    def decode(file: bytes) -> int:
        samples, rate = soundfile.read(io.BytesIO(file), dtype="float32")
        if samples.ndim > 1:
            samples = (samples[:, 0] + samples[:, 1]) / 2
        return len(samples if rate == RATE else soxr.resample(samples, rate, RATE))

    with ThreadPoolExecutor(CPUS) as pool:
        return len(list(pool.map(decode, files)))
