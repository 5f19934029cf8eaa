"""Targets for Parquet. Damage that pyarrow does not expect can make it abort the process."""

import contextlib
import decimal
import io

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import ragbag as rb
from fuzz.mutation import mutate, overwrite
from fuzz.reading import opened, readable


def parquet_files(folder):
    """Footers and pages. What is read is what pyarrow reads."""
    columns = {"id": [7, 8, 9], "text": ["a", "", "é" * 40], "tokens": [[1, 2], [], [3]]}
    seeds = []
    for codec in ("none", "zstd"):
        parquet.write_table(pa.table(columns), file := io.BytesIO(), 2, compression=codec)
        seeds.append(file.getvalue())

    def case(random):
        seed = random.choice(seeds)
        data = random.choice([seed, mutate(random, seed), *[overwrite(random, seed)] * 6])
        with opened(folder, data, "case.parquet") as dataset:
            records = readable(random, dataset)
        assert data != seed or len(records) == 3
        try:
            rows = parquet.ParquetFile(io.BytesIO(data)).read().to_pylist()
        except (pa.ArrowException, OSError, ValueError):
            return
        for number, record in records.items():
            for name in columns.keys() & record.keys():
                assert np.array(record[name], object).tolist() == rows[number][name]

    return case


def parquet_footers(folder):
    """The statistics of every physical type, the schema, and what pandas and Hugging Face add."""
    columns = {
        "flag": [True, False, True],
        "small": pa.array([1, 2, 3], pa.uint8()),
        "holes": [1, None, 3],
        "real": [0.5, None, 2.0],
        "time": pa.array([1, 2, 3], pa.timestamp("ms")),
        "money": [decimal.Decimal("1.5")] * 3,
        "code": pa.array([b"ab", b"cd", b"ef"], pa.binary(2)),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "point": [{"x": 1, "tags": ["t"]}] * 3,
    }
    metadata = {
        "pandas": '{"index_columns":[{"kind":"range","name":"n","start":0,"stop":3,"step":1}]}',
        "huggingface": '{"info":{"features":{"small":{"names":["a"],"_type":"ClassLabel"}}}}',
    }
    table, seeds = pa.table(columns, metadata=metadata), []
    for options in ({"write_page_index": True}, {"use_deprecated_int96_timestamps": True}):
        parquet.write_table(table, file := io.BytesIO(), 2, store_schema=not seeds, **options)
        seeds.append(file.getvalue())
    readable_fields = dict.fromkeys(["flag", "small", "real", "time", "code", "kind", "point/x"])
    choices = [None, readable_fields, readable_fields | {"holes": rb.Tensor("int64", default=0)}]

    def case(random):
        seed, fields = random.choice(seeds), random.choice(choices)
        footer = len(seed) - 8 - int.from_bytes(seed[-8:-4], "little")
        data = random.choice([seed, *[overwrite(random, seed, footer, len(seed) - 8)] * 9])
        with opened(folder, data, "case.parquet", fields=fields) as dataset:
            records = readable(random, dataset)
            with contextlib.suppress(rb.Error):
                assert dataset is None or isinstance(dataset.metadata, dict)
        assert data != seed or not fields or len(records) == 3

    return case
