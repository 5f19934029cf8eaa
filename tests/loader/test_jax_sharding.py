"""Shardings on one JAX host and on two, which are real processes that talk on loopback."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ragbag as rb

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
COUNT = 19


def length_of(number):
    return number % 5 + 1


def run_hosts(folder, hosts):
    records = ({"id": n, "tokens": np.ones(length_of(n), "int32")} for n in range(COUNT))
    rb.write(folder / "a.arrow", records)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [
        sys.executable,
        Path(__file__).with_name("jax_job.py"),
        folder / "a.arrow",
        str(hosts),
    ]
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    jobs = [
        subprocess.Popen([*command, str(host), address], env=variables, stdout=subprocess.PIPE)
        for host in range(hosts)
    ]
    try:
        return [json.loads(job.communicate(timeout=200)[0].splitlines()[-1]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return run_hosts(tmp_path_factory.mktemp("one"), 1)[0]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run_hosts(tmp_path_factory.mktemp("two"), 2)


def ids(*runs):
    return sorted(number for run in runs for batch in run for number in batch["ids"])


def assert_refused(result, remedy):
    assert remedy in result["error"]
    assert result["after"] == 0


def test_on_one_host_a_short_batch_and_a_ragged_go_whole_to_every_device(one):
    assert ids(one["short"]) == list(range(COUNT))
    everything = ["id", "tokens", "tokens_length"]
    assert [batch["split"] for batch in one["short"]] == [everything] * 4 + [[]]
    assert [batch["split"] for batch in one["ragged"]] == [["id"]] * 4
    assert all(b["total"] == sum(map(length_of, b["ids"])) for b in one["ragged"] + one["longest"])
    assert one["packed"][0]["split"] == ["tokens", "tokens_segment", "tokens_position"]


def test_batches_that_a_sharding_cannot_divide_are_refused_at_once(one, two):
    for host in (one, *two):
        assert_refused(host["budget"], "rb.Pack")
        assert_refused(host["odd size"], "multiple of 2")
        assert_refused(host["odd length"], "multiple=")


def test_each_host_takes_its_rank_from_jax_and_uses_its_own_device(two):
    assert ids(*[host["name"] for host in two]) == list(range(COUNT))
    assert_refused(two[1]["first device"], "jax.local_devices()")


@pytest.mark.parametrize("case", ["even", "dropped", "two axes", "packed"])
def test_hosts_join_their_batches_into_global_arrays(two, case):
    runs = [host[case] for host in two]
    assert len(ids(*runs)) == len(set(ids(*runs))) > 0
    for first, second in zip(*runs, strict=True):
        tokens = sum(map(length_of, first["ids"] + second["ids"]))
        assert first["total"] == second["total"] == tokens
        assert first["shapes"]["tokens"] == [4 if case == "packed" else 8, 6]


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ("short", "drop_last=True"),
        ("ragged", "rb.Pad(length="),
        ("longest", "rb.Pad(length="),
        ("everything", "world_size=2"),
        ("hosts alike", "rank=0, world_size=1"),
    ],
)
def test_what_hosts_cannot_join_is_refused_on_each_before_the_first_batch(two, case, remedy):
    for host in two:
        assert_refused(host[case], remedy)


def test_hosts_that_hold_the_same_part_read_the_same_records(two):
    first, second = (host["hosts alike, as told"] for host in two)
    assert first == second
    assert ids(first) == list(range(COUNT))
