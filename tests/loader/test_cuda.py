"""Delivery to CUDA: first against a model of its streams, then on a GPU where there is one."""

import contextlib
import itertools
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest
from support import run_python

import ragbag as rb
from loader.sources import Memory, token_columns
from ragbag.loader.delivery import to_cuda

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
MIB = 2**20


def rows(count, size):
    """Record `n` has `size` bytes, all of which are `n` modulo 256."""
    values = np.broadcast_to(np.arange(count).astype("uint8")[:, None], (count, size))
    return rb.Dataset(Memory({"id": np.arange(count), "x": values}))


class LateStream:
    """Stands for a CUDA stream whose copies run as late as they may: when something waits."""

    def __init__(self, cuda):
        self.cuda, self.device, self.queued = cuda, "late", []

    def record_event(self):
        self.cuda.note_call()
        copies, self.queued = self.queued, []
        return types.SimpleNamespace(copies=copies, synchronize=self.cuda.wait)

    def wait_event(self, event):
        for target, source in event.copies:
            target.copy_(source)


class ModelOfCuda:
    def __init__(self):
        self.current, self.consumer = threading.local(), LateStream(self)
        self.callers, self.pinned, self.copies, self.waits = set(), [], [], 0

    def wait(self):
        self.note_call()
        self.waits += 1

    def note_call(self):
        self.callers.add(threading.current_thread())

    @contextlib.contextmanager
    def _using(self, name, value):
        setattr(self.current, name, value)
        yield
        delattr(self.current, name)

    def device(self, index):
        return self._using("device", index)

    def stream(self, stream):
        return self._using("stream", stream)

    def device_count(self):
        return 4

    def is_initialized(self):
        return True

    def current_device(self):
        return getattr(self.current, "device", 0)

    def current_stream(self, index):
        return self.consumer

    def Stream(self, index):
        return LateStream(self)

    def copy(self, tensor, non_blocking):
        self.note_call()
        is_pinned = any(tensor.data_ptr() == block.data_ptr() for block in self.pinned)
        target = torch.full_like(tensor, 99)
        self.current.stream.queued.append((target, tensor if is_pinned else tensor.clone()))
        self.copies.append(is_pinned)
        return target


@pytest.fixture
def cuda(monkeypatch):
    cuda, empty = ModelOfCuda(), torch.empty

    def allocate(*arguments, pin_memory=False, **options):
        block = empty(*arguments, **options)
        if pin_memory:
            cuda.note_call()
            cuda.pinned.append(block)
        return block

    monkeypatch.setattr(to_cuda, "_spare_blocks", {})
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda tensor, _, **options: cuda.copy(tensor, **options)
    )
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: setattr(t, "kept_for", s))
    return cuda


def transposed(batch):
    return batch | {"x": torch.from_numpy(batch["x"]).view(-1, 256, 1024).transpose(1, 2)}


@pytest.mark.parametrize("change", [dict, transposed])
def test_the_consumer_alone_calls_cuda_and_sends_one_batch_ahead(cuda, change):
    loader = rb.Loader(rows(200, MIB // 4).map(change), 2, to="torch", device="cuda", threads=2)
    for step, batch in enumerate(loader):
        assert batch["id"].tolist() == [2 * step, 2 * step + 1]
        assert (batch["id"].numpy() == batch["x"].numpy().T).all()
        assert batch["x"].is_contiguous() == (change is dict)
        assert batch["id"].kept_for is batch["x"].kept_for is cuda.consumer
        assert len(cuda.copies) <= 2 * (step + 2)
    assert cuda.callers == {threading.current_thread()}
    assert cuda.waits > 0
    cuda.copies.clear()
    batch = next(iter(loader))
    assert cuda.copies[:2] == [False, True]  # only the large tensor is worth pinning
    assert batch["x"].is_contiguous() == (change is dict)
    assert (batch["x"].numpy().T == [0, 1]).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"to": "torch", "device": "cuda:3"}, 3), ({"to": "torch", "device": "cuda"}, 2), ({}, 2)],
)
def test_maps_run_on_the_loaders_device_or_the_consumers(cuda, options, expected):
    def note_device(batch):
        return {"device": np.full(len(batch["id"]), cuda.current_device())}

    cuda.current.device = 2
    (batch,) = rb.Loader(rows(2, 1).map(note_device), 2, **options)
    assert batch["device"].tolist() == [expected] * 2


@needs_gpu
def test_batches_keep_every_bit():
    bits = np.arange(2**16, dtype=np.uint16).reshape(1, -1).repeat(200, 0)
    columns = token_columns(np.arange(200) % 5) | {"brain": bits.view(ml_dtypes.bfloat16)}
    for batch in rb.Loader(rb.Dataset(Memory(columns)), 1, to="torch", device="cuda", threads=1):
        assert batch["tokens"].offsets.is_cuda
        assert np.array_equal(batch["brain"].cpu().view(torch.uint16), bits[:1])


def slowly_on_the_gpu(batch):
    values = torch.from_numpy(batch["x"]).cuda()
    torch.cuda._sleep(2 * 10**7)
    return batch | {"x": values + 0}


@needs_gpu
@pytest.mark.parametrize("change", [dict, transposed, slowly_on_the_gpu])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_slow_kernels_see_the_same_values_as_the_cpu(change, has_own_stream):
    checks = []
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        for batch in rb.Loader(rows(800, MIB // 4).map(change), 8, to="torch", device="cuda"):
            torch.cuda._sleep(10**7)
            checks.append((batch["x"].flatten(1) == batch["id"][:, None] % 256).all())
            assert batch["x"].is_contiguous() == (change is not transposed)
    torch.cuda.synchronize()
    assert [check.item() for check in checks] == [True] * 100


@needs_gpu
def test_a_process_forked_after_making_a_loader_can_use_the_gpu(tmp_path):
    rb.write(tmp_path / "a.arrow", {"id": np.arange(4)})
    code = """
        import os, sys, ragbag as rb
        loader = rb.Loader(rb.open(sys.argv[1]), 4, to="torch", device="cuda")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(next(iter(loader))["id"].sum().item())
    """
    assert run_python(code, tmp_path / "a.arrow") == "6\n"


@needs_gpu
def test_reading_ahead_does_not_break_the_capture_of_a_graph():
    code = """
        import threading, numpy as np, torch, ragbag as rb
        from loader.test_cuda import MIB, rows

        capturing, read_meanwhile = threading.Event(), threading.Semaphore(0)

        def wait_for_capture(batch):
            if batch["id"][0] > 0:
                capturing.wait()
                read_meanwhile.release()
            return batch

        dataset = rows(40, 16 * MIB).map(wait_for_capture, threads=True)
        batches = iter(rb.Loader(dataset, 1, to="torch", device="cuda", threads=1))
        static, graph = next(batches)["x"], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            capturing.set()
            assert all(read_meanwhile.acquire(timeout=60) for _ in range(3))
            largest = static.max()
        for step, batch in enumerate(batches, 1):
            static.copy_(batch["x"])
            graph.replay()
            assert largest.item() == step
    """
    run_python(code, PYTHONPATH=":".join(sys.path))


@needs_gpu
def test_the_gpu_holds_a_few_batches_however_far_behind_it_is():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    loader = rb.Loader(rows(100, 16 * MIB), 1, to="torch", device="cuda", threads=8)
    for _ in itertools.islice(loader, 60):
        torch.cuda._sleep(10**8)
    del _
    assert torch.cuda.max_memory_reserved() - before[0] <= 7 * 16 * MIB
    assert torch.cuda.memory_allocated() == before[1]
