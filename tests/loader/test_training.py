"""Real torchrun jobs on loopback. Each does several things, as starting one is slow."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import ragbag as rb
from ragbag.integrations.torch_store import default_store

COUNT, EPOCHS, KILL_AT_STEP = 97, 3, 17
FRAMEWORKS = [name for name in ("accelerate", "lightning") if importlib.util.find_spec(name)]


def torchrun(world, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("job.py"), *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)


@pytest.fixture(scope="module")
def reports(tmp_path_factory, torch):
    """`reports(part, world)` lists what each rank reported."""
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    rb.write(folder / "data.arrow", ({"id": n, "x": rng.random(3, "f4")} for n in range(COUNT)))
    for world in (2, 3):
        killed = torchrun(world, folder, "unbroken", "killed")
        assert "SIGKILL" in killed.stderr, killed.stderr
    for world, more in ((2, FRAMEWORKS), (3, ["drift", "disagree"])):
        resumed = torchrun(world, folder, "resumed", "resized", *more)
        assert resumed.returncode == 0, resumed.stderr
    return lambda part, world: [
        json.loads((folder / f"{part}-{world}-{rank}.json").read_text()) for rank in range(world)
    ]


def assert_each_record_once_an_epoch(*runs):
    for run in runs:
        assert len({len(rank["seen"]) for rank in run}) == 1
    batches = [batch for run in runs for rank in run for batch in rank["seen"]]
    for epoch in range(EPOCHS):
        assert sorted(n for at, ids in batches if at == epoch for n in ids) == list(range(COUNT))


def assert_continues(resumed, unbroken, steps):
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert ours["seen"] == theirs["seen"][steps:]
        assert ours["weights"] == theirs["weights"]


@pytest.mark.parametrize("world", [2, 3])
def test_job_sees_each_record_once_though_one_rank_peeks(reports, world):
    assert_each_record_once_an_epoch(reports("unbroken", world))


@pytest.mark.parametrize("world", [2, 3])
def test_killed_job_resumes_to_the_same_weights(reports, world):
    assert_continues(reports("resumed", world), reports("unbroken", world), KILL_AT_STEP)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_job_resumed_on_other_ranks_sees_each_record_once(reports, before, after):
    assert_each_record_once_an_epoch(reports("killed", before), reports("resized", after))


def test_ranks_that_drift_onto_different_epochs_are_caught(reports):
    first, *others = ranks = reports("drift", 3)
    for name in ("first loop", "later loop"):
        assert any("differ in their epoch" in (rank[name] or "") for rank in ranks)
    assert first["loops at different lines"] is None
    assert all("set_epoch" in rank["loops at different lines"] for rank in others)


def test_ranks_that_differ_all_get_an_error_at_the_first_batch(reports):
    for errors in reports("disagree", 3):
        assert [errors.pop(name) for name in ("nothing", "unused seed", "own data")] == [None] * 3
        assert len(errors) == 9
        for name, error in errors.items():
            assert f"the ranks differ in their {name.split()[0]} " in error


def test_torch_that_hides_its_store_costs_only_the_check():
    with pytest.warns(UserWarning, match="cannot check that the ranks agree"):
        assert default_store(types.SimpleNamespace()) is None


@pytest.mark.skipif("accelerate" not in FRAMEWORKS, reason="needs accelerate")
def test_accelerate_shards_once_and_resumes(reports):
    assert_continues(reports("accelerate", 2), reports("unbroken", 2), 0)
    assert_continues(reports("accelerate-resumed", 2), reports("unbroken", 2), KILL_AT_STEP)


@pytest.mark.skipif("lightning" not in FRAMEWORKS, reason="needs lightning")
@pytest.mark.parametrize(("place", "steps"), [("middle", KILL_AT_STEP), ("last", 13), ("end", 13)])
def test_lightning_shards_once_and_resumes(reports, place, steps):
    assert_continues(reports("lightning", 2), reports("unbroken", 2), 0)
    assert_continues(reports(f"lightning-{place}", 2), reports("unbroken", 2), steps)
