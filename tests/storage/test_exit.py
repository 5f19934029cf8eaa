"""Background threads and pools, when the program ends or is interrupted."""

import signal
import threading

import pytest

from ragbag.storage.threads import TRANSFERS, in_parallel
from storage.records import run_python, start_python

PREAMBLE = """
        import atexit, threading, time
        from ragbag.storage.background import Background
        from ragbag.storage.threads import in_parallel, pause, stop_threads
"""


def test_results_come_in_order_and_nothing_starts_after_an_error():
    assert list(in_parallel(abs, range(0, -500, -1), remote=True)) == list(range(500))
    started, may_go_on = [], threading.Event()

    def work(number):
        started.append(threading.current_thread())
        return [][0] if number == 0 else may_go_on.wait()

    with pytest.raises(IndexError):
        list(in_parallel(work, range(500), remote=True))
    may_go_on.set()
    for thread in list(started):
        thread.join()
    assert len(started) <= TRANSFERS + 1


def test_the_exit_waits_until_each_thread_has_left_its_work():
    code = """
        import pyarrow as pa
        from ragbag.storage.cache import uncached
        began, values = threading.Semaphore(0), pa.array(np.arange(50_000))

        def build(entry):
            while True:
                entry.write(values.cast("string")[0].as_buffer().to_pybytes())

        class Job:
            def work(self, kind):
                try:
                    began.release()
                    uncached(build) if kind == "native" else pause(1000)
                finally:
                    os.write(1, b"left ")

        job, background = Job(), Background("test", 2)
        for kind in ("native", "waiting", "never begun"):
            background.submit(job.work, kind)
        pool = in_parallel(lambda kind: kind and job.work(kind), ["", "native", "-"], remote=True)
        next(pool)
        [began.acquire() for _ in range(4)]
    """
    assert run_python(PREAMBLE + code).split() == ["left"] * 4


def test_ctrl_c_does_not_wait_for_a_thread_that_is_stuck():
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stick(number):
            os.write(1, b"stuck\\n")
            threading.Event().wait()

        list(in_parallel(stick, range(4), remote=True))
    """
    process = start_python(PREAMBLE + code)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGINT


def test_an_exit_handler_can_still_read_and_write(tmp_path):
    code = """
        def last_words():
            rb.write(sys.argv[1], wide(50))
            print(ids_in(sys.argv[1])[-1], *in_parallel(abs, [-1, -2], remote=True))

        atexit.register(last_words)
        atexit.register(stop_threads)
    """
    assert run_python(PREAMBLE + code, tmp_path / "a.tfrecord") == "49 1 2"
