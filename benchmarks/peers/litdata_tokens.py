"""LitData's TokensLoader, which is at its fastest with no workers. It has its own interpreter."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from benchmarks.harness import Timed, drain

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

CHUNK_WINDOWS = 8192


def write(stream_file: str, length: int, folder: str) -> None:
    import torch
    from litdata.streaming import Cache, TokensLoader

    Path(folder).mkdir()
    stream, size = np.load(stream_file, "r"), CHUNK_WINDOWS * length
    cache = Cache(folder, chunk_size=size, item_loader=TokensLoader(length))
    for number, start in enumerate(range(0, len(stream), size)):
        cache[number] = torch.from_numpy(np.array(stream[start : start + size]))
    cache.done()
    cache.merge()


def epoch(folder: str, length: int, batch_size: int) -> Timed:
    from litdata.streaming import StreamingDataLoader, StreamingDataset, TokensLoader

    tokens = StreamingDataset(folder, item_loader=TokensLoader(length), shuffle=True)
    batches = (batch.long() for batch in StreamingDataLoader(tokens, batch_size=batch_size))
    return drain(batches, batch_size * length, len(tokens) * length, seconds=1, skip=1)
