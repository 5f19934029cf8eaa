import importlib
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, run_python

import ragbag as rb
from ragbag.workers import WorkerPool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")


def test_results_keep_their_order_and_few_are_made_ahead():
    asked = []

    def arguments():
        for number in range(50):
            asked.append(number)
            yield number

    pool, pids = WorkerPool(lambda number: (number**2, os.getpid()), 3), set()
    for number, (square, pid) in enumerate(pool.map(arguments())):
        assert square == number**2
        assert len(asked) <= number + 1 + pool.capacity
        pids.add(pid)
    assert len(pids - {os.getpid()}) == 3


def test_results_of_any_size_belong_to_the_caller():
    def make(size):
        values = np.arange(size) % 251
        return {"a": values, "b": values.astype("bfloat16")[::2], "text": "é" * size}

    sizes = [2**20, 0, 5, 2**18, 2**20 + 1, 3] * 2
    with WorkerPool(make, 2) as pool, ThreadPoolExecutor(6) as threads:
        results = list(threads.map(pool.call, sizes))
    for size, result in zip(sizes, results, strict=True):
        assert_same(result, make(size))
        result["a"][:] = 0


def test_tensors_stay_tensors(torch):
    grid = torch.arange(2**16).reshape(256, 256)
    values = [grid, grid.T[3:], grid.bfloat16(), grid.to_sparse(), torch.ones(2).requires_grad_()]
    for result, value in zip(WorkerPool(lambda x: x, 1).map(values), values, strict=True):
        assert (result.layout, result.requires_grad) == (value.layout, value.requires_grad)
        assert torch.equal(result.to_dense(), value.to_dense())


def test_an_error_comes_back_with_its_traceback_and_the_worker_goes_on():
    def fail(kind):
        if kind == "unpicklable":
            raise ValueError(threading.Lock())
        return threading.Lock() if kind == "result" else 1 / kind

    with WorkerPool(fail, 1) as pool:
        with pytest.raises(ZeroDivisionError, match=r"(?s)In worker 0.*in fail"):
            pool.call(0)
        with pytest.raises(rb.Error, match=r"(?s)cannot be pickled.*ValueError"):
            pool.call("unpicklable")
        with pytest.raises(TypeError, match="pickle"):
            pool.call("result")
        assert pool.call(2) == 0.5


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os._exit(3), "exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "SIGTERM"),
    ],
)
def test_a_dead_worker_is_an_error(die, message):
    with pytest.raises(rb.Error, match=f"worker 1 .* died .*{message}"):
        list(WorkerPool(lambda number: die() if number == 5 else number, 2).map(range(20)))
    assert not multiprocessing.active_children()


def test_no_two_workers_draw_the_same_numbers(torch):
    def draw(_):
        return np.random.rand(), torch.rand(()).item()

    draws = [each for _ in range(2) for each in WorkerPool(draw, 2).map(range(2))]
    assert len({number for pair in draws for number in pair}) == 8


def test_a_spawned_worker_runs_a_lambda_from_a_script_with_no_guard():
    code = """
        import multiprocessing, sys
        from ragbag.workers import WorkerPool
        class Refusal(Exception):
            pass
        def refuse():
            raise Refusal
        multiprocessing.set_start_method("spawn")
        sys.is_parent, offset = True, 10
        pool = WorkerPool(lambda n: (n + offset, hasattr(sys, "is_parent")) if n else refuse(), 1)
        print(pool.call(1))
        try:
            pool.call(0)
        except Refusal:
            print("refused")
    """
    assert run_python(code).split("\n") == ["(11, False)", "refused", ""]


def test_a_worker_can_have_workers():
    with WorkerPool(lambda n: list(WorkerPool(abs, 1).map([n])), 1) as pool:
        assert pool.call(-2) == [2]


def test_what_cannot_be_pickled_or_loaded_is_forked(spawning):
    class Unloadable:
        def __reduce__(self):
            return importlib.import_module, ("no_such_module",)

    for held, cause in ((threading.Lock(), "pickle"), (Unloadable(), "no_such_module")):
        with pytest.warns(RuntimeWarning, match=f"forked.*{cause}"):
            assert list(WorkerPool(lambda _, held=held: id(held), 1).map([0])) == [id(held)]


@linux_only
def test_closing_frees_the_descriptors_and_shared_memory():
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    pool = WorkerPool(np.ones, 2)
    results = pool.map([2**16] * 10)
    next(results)
    results.close()
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
    with pytest.raises(rb.Error, match="stopped"):
        pool.call(1)


BUSY_PROGRAM = """
import multiprocessing, os, re, signal, sys
from ragbag.workers import WorkerPool
signal.signal(signal.SIGINT, signal.default_int_handler)
multiprocessing.set_start_method(sys.argv[1])
def hold_the_gil(_):
    os.write(1, b"%d\\n" % os.getpid())
    re.match("(a*)*b", "a" * 100)
list(WorkerPool(hold_the_gil, int(sys.argv[2])).map(range(4)))
"""


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this build of Python lacks pidfd_open")
@pytest.mark.parametrize(
    ("method", "count", "ending"),
    [("fork", 2, signal.SIGKILL), ("fork", 2, signal.SIGINT), ("spawn", 1, signal.SIGKILL)],
)
def test_busy_workers_end_with_their_parent(method, count, ending):
    segments = set(Path("/dev/shm").iterdir())
    command = [sys.executable, "-c", BUSY_PROGRAM, method, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        workers = [os.pidfd_open(int(parent.stdout.readline())) for _ in range(count)]
        try:
            assert set(Path("/dev/shm").iterdir()) <= segments
            parent.send_signal(ending)
            assert all(select.select([worker], [], [], 60)[0] for worker in workers)
            assert parent.stderr.read().count(b"Traceback") == (ending == signal.SIGINT)
        finally:
            for worker in workers:
                if not select.select([worker], [], [], 0)[0]:
                    signal.pidfd_send_signal(worker, signal.SIGKILL)
                os.close(worker)
