"""LitData, streaming from S3. It runs in an interpreter of its own."""

from __future__ import annotations

import os
import shutil
import time
from typing import Any

import numpy as np

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def version() -> str:
    import litdata

    return str(litdata.__version__)


def write(folder: str, count: int, width: int) -> None:
    from litdata.streaming import Cache

    cache, rng = Cache(folder, chunk_bytes="64MB"), np.random.default_rng(0)
    for index in range(count):
        cache[index] = {"x": rng.random(width // 4, np.float32), "label": index}
    cache.done()
    cache.merge()


def epoch(
    url: str, options: dict[str, Any], cache: str, batch: int, workers: int
) -> tuple[int, float]:
    import litdata
    from litdata.streaming import downloader

    # The server on loopback has no certificate, and LitData has no option for that.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    os.environ.update(
        AWS_ENDPOINT_URL=options["endpoint_url"],
        AWS_ACCESS_KEY_ID=options["key"],
        AWS_SECRET_ACCESS_KEY=options["secret"],
        AWS_DEFAULT_REGION="us-east-1",
    )
    shutil.rmtree(cache, ignore_errors=True)
    start = time.perf_counter()
    dataset = litdata.StreamingDataset(
        url,
        cache_dir=cache,
        shuffle=True,
        storage_options={"endpoint_url": options["endpoint_url"]},
    )
    loader = litdata.StreamingDataLoader(dataset, batch_size=batch, num_workers=workers)
    count = sum(len(each["label"]) for each in loader)
    return count, time.perf_counter() - start
