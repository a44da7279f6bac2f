import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from dtrees.numerics.kernel_batch import spin_wait
from dtrees_cluster import thread_pool
from dtrees_cluster.thread_pool import SpinThreadPool
from tests.cluster.harness import run_in_background


@pytest.mark.parametrize("wait_function", [None, spin_wait])
def test_every_item_is_processed_once_with_or_without_spinning(wait_function):
    with contextlib.closing(SpinThreadPool(3)) as pool:
        pool.spin_wait, pool.may_spin = wait_function, True
        for idle_seconds in [0] * 100 + [0.01, 0] * 3:
            time.sleep(idle_seconds)
            assert pool.map(lambda number: number + 1, range(5), 5) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("may_spin", "expected"), [(True, [False, True, False, False, True]), (False, [False] * 5)]
)
def test_queue_spins_only_after_a_short_wait(monkeypatch, may_spin, expected):
    class SlowQueue:
        """Always empty. `get` advances the fake clock by the next wait."""

        def empty(self):
            return True

        def get(self):
            clock.now += next(wait_seconds)

    def get_and_detect_spin():
        calls = []
        pool.spin_wait = lambda signals, index, put_count, should_spin: calls.append(should_spin)
        queue.get()
        return calls[0]

    wait_seconds = iter([0.001, 0.003, 0.003, 0.001, 0.001])
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(thread_pool, "time", clock)
    monkeypatch.setattr(thread_pool, "SimpleQueue", SlowQueue)
    pool = SpinThreadPool(1)
    pool.may_spin, queue = may_spin, thread_pool._SpinQueue(pool, 0)
    assert [get_and_detect_spin() for _ in range(5)] == expected


def test_spin_wait_times_out_if_the_counter_never_changes():
    def measure_cpu_seconds():
        start_time = time.thread_time()  # Unlike wall time, it does not depend on the load.
        assert spin_wait(signals, 1, 0, True)
        return time.thread_time() - start_time

    signals = SpinThreadPool(2).signals
    assert not spin_wait(signals, 1, 1, True)  # Compiles the kernel.
    assert run_in_background(measure_cpu_seconds).result(60) < 0.05


def test_call_after_an_interrupted_call_waits_for_its_own_items():
    def process_item(item, thread_index):
        both_started.wait()
        if thread_index:
            assert may_finish.acquire(timeout=30)
        processed.append(item)

    def interrupt_caller(*arguments):
        if threading.current_thread() is caller:
            raise KeyboardInterrupt

    def unblock_when_caller_waits(*arguments):
        if threading.current_thread() is caller:
            may_finish.release()

    both_started, may_finish = threading.Barrier(2, timeout=30), threading.Semaphore(0)
    caller, processed = threading.current_thread(), []
    with contextlib.closing(SpinThreadPool(2)) as pool:
        pool.spin_wait = interrupt_caller
        with pytest.raises(KeyboardInterrupt):
            pool.parallel_for("ab", process_item, 2)
        may_finish.release()  # The pool thread now completes the interrupted call.
        pool.spin_wait = unblock_when_caller_waits
        pool.parallel_for("cd", process_item, 2)
        assert sorted(processed) == list("abcd")


def test_caller_does_not_wait_for_a_thread_that_has_not_started():
    def delay_pool_thread(*arguments):
        assert threading.current_thread() is not caller, "The caller has no item to wait for."
        is_idle.set()
        may_wake.wait(30)

    caller, is_idle, may_wake = threading.current_thread(), threading.Event(), threading.Event()
    with contextlib.closing(SpinThreadPool(2)) as pool:
        pool.spin_wait = delay_pool_thread
        pool._start_threads(2)
        assert is_idle.wait(30)
        assert pool.map(str, range(3), 2) == ["0", "1", "2"]
        may_wake.set()
