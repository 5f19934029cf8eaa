"""SPDL and torchcodec on sound files. This runs in their interpreter, through `harness.Outside`."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import spdl.io
import torch
from torchcodec.decoders import AudioDecoder

from benchmarks.harness import Timed


def spdl_epoch(folder: str, count: int, rate: int, threads: int) -> Timed:
    steps = spdl.io.get_audio_filter_desc(sample_rate=rate, num_channels=1)

    def decode(file: bytes) -> int:
        return spdl.io.to_numpy(spdl.io.load_audio(file, filter_desc=steps)).size

    return _epoch(decode, folder, count, threads)


def torchcodec_epoch(folder: str, count: int, rate: int, threads: int) -> Timed:
    torch.set_num_threads(1)

    def decode(file: bytes) -> int:
        return AudioDecoder(file, sample_rate=rate, num_channels=1).get_all_samples().data.numel()

    return _epoch(decode, folder, count, threads)


def _epoch(decode: Callable[[bytes], int], folder: str, count: int, threads: int) -> Timed:
    files = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        sizes = list(pool.map(decode, (files[n % len(files)] for n in range(count))))
        return Timed(len(sizes), time.perf_counter() - start)
