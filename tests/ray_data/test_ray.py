"""Ray Data, Ray Train and cohort builds, on one real local cluster."""

import os
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from docstrings import check_arguments, run_examples
from genomics.cohorts import Cohort, dense_cohort, everyone
from storage.records import checked_ids, ids_in, names_in, records, shards_in

import ragbag as rb
from ragbag.genomics.building import planning

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_train.py"


def varied(n):
    return {
        "flag": n % 2 == 0,
        "half": np.float16(n),
        "fixed": np.full((2, 3), n, np.uint8),
        "mask": np.arange(3) < n % 4,
        "tokens": np.arange(n % 4, dtype=np.int32),
        "rows": np.full((2, n % 3), n, np.float32),
        "grid": np.full((1 + n % 2, n % 3), n, np.int16),
        "brain": np.full(n % 3, n, ml_dtypes.bfloat16),
        "wave": np.full(2, n * 1j, np.complex64),
        "blob": bytes(n % 3),
        "text": "é" * (n % 3),
        "words": ["a"] * (n % 3),
        "json": {f"k{n % 2}": [n, None]},
    }


def test_every_kind_of_field_survives_a_conversion(ray, tmp_path):
    rb.write(tmp_path / "a.tfrecord", map(varied, range(1, 60)))
    assert rb.ray.write(tmp_path / "b", rb.ray.read(tmp_path / "a.tfrecord")) == 59
    found, expected = rb.open(tmp_path / "b"), rb.open(tmp_path / "a.tfrecord")
    assert found.schema == expected.schema
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            if isinstance(value, np.ndarray | np.generic):
                np.testing.assert_array_equal(ours[name], value, strict=True, err_msg=name)
            else:
                assert ours[name] == value


def test_transforms_see_exact_arrays_and_batches_become_ragged(ray, tmp_path):
    rb.write(tmp_path / "a", records(200), shard_size=800, format="tfrecord", compression="gzip")
    ds = rb.open(tmp_path / "a")
    data = rb.ray.read(ds.select(range(100)))
    assert data.count() == 100
    batches = [rb.ray.as_batch(batch, ds.schema) for batch in data.iter_batches(batch_size=7)]
    assert sorted(n for batch in batches for n in checked_ids(batch)) == list(range(100))

    def add_sums(batch):
        return batch | {"sum": [x.sum() for x in batch["x"]]}

    rb.ray.write(tmp_path / "b", data.map_batches(add_sums, batch_size=16), shard_size=300)
    assert ids_in(tmp_path / "b") == list(range(100))
    assert rb.open(tmp_path / "b")[:]["sum"].tolist() == [n * (1 + n % 5) for n in range(100)]


def test_empty_data_nulls_and_append(ray, tmp_path):
    fields = {"id": rb.Tensor("int64", default=-1)}
    assert rb.ray.write(tmp_path, ray.data.range(4).filter(lambda row: False), fields) == 0
    assert rb.ray.read(tmp_path).count() == 0
    nulls = ray.data.from_items([{"id": 2**60 + 1}, {"id": None}], override_num_blocks=1)
    nulls.write_datasink(rb.ray.Datasink(tmp_path, fields, append=True))
    assert rb.open(tmp_path)[:]["id"].tolist() == [2**60 + 1, -1]


def test_a_killed_worker_duplicates_nothing(ray, tmp_path):
    killed = tmp_path / "killed"

    class Dying(rb.ray.Datasink):
        def write(self, blocks, ctx):
            result = super().write(blocks, ctx)
            if ctx.task_idx == 1 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), 9)
            return result

    data = ray.data.range(4000, override_num_blocks=4)
    data.write_datasink(Dying(tmp_path / "a", shard_size=4000))
    assert killed.exists()
    assert sorted(rb.open(tmp_path / "a")[:]["id"]) == list(range(4000))
    assert len(names_in(tmp_path / "a")) == len(shards_in(tmp_path / "a")) + 1 == 9


def test_a_failed_job_publishes_nothing(ray, tmp_path):
    rb.write(tmp_path, {"id": np.arange(3)})
    data = ray.data.range(400, override_num_blocks=4).map(lambda r: {"id": 1 // (399 - r["id"])})
    with pytest.raises(Exception, match="ZeroDivisionError"):
        rb.ray.write(tmp_path, data, overwrite=True)
    assert rb.open(tmp_path)[:]["id"].tolist() == [0, 1, 2]
    rb.write(tmp_path, {"id": np.arange(3)}, overwrite=True)
    assert len(names_in(tmp_path)) == 2


def test_the_example_trains(ray, torch, tmp_path):
    runpy.run_path(str(EXAMPLE))["main"](str(tmp_path))
    assert len(rb.open(tmp_path / "data")) == 2000


def test_a_cohorts_parts_are_built_by_ray(ray, tmp_path, monkeypatch):
    contigs, variants = {}, []
    for name in "123":
        contigs[name], lines = dense_cohort(name, sites=100)
        variants += [name + line[1:] for line in lines]
    here = Cohort(tmp_path, contigs, variants)
    monkeypatch.setattr(planning, "MIN_PART_BYTES", 1)
    assert rb.genomics.build(here.vcf, here.fasta, tmp_path / "ray", workers="ray") == here.report
    regions = [(name, 0, 1600) for name in contigs]
    assert everyone(tmp_path / "ray", regions) == everyone(here.store, regions)
    with pytest.raises(rb.Error, match="not phased"):
        Cohort(tmp_path / "bad", "ACGT", ["1 2 C T 0/1"], workers="ray")


def test_help_on_each_public_name(ray, tmp_path, monkeypatch):
    for name in rb.ray.__all__:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        check_arguments(getattr(rb.ray, name))
        run_examples(getattr(rb.ray, name))
