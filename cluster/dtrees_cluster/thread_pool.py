"""A low-latency thread pool for the steps of a job."""

import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

import numpy as np

from dtrees_cluster.cancellation import raise_if_cancelled

#: `spin_wait(signals, thread_index, put_count, should_spin)` runs without the GIL. It takes part in
#: the batches of native calls that are published in `signals`. If `should_spin`, it then busy-waits
#: until the thread's PUT_COUNT differs from `put_count`. It returns whether that wait timed out.
type SpinWait = Callable[[np.ndarray, int, int, bool], bool]

#: The columns of `SpinThreadPool.signals`. The last two are used in row 0 only. A thread that
#: IS_AWAKE calls `spin_wait` before it blocks, so it will see a batch that is published now.
PUT_COUNT, IS_AWAKE, IS_IN_BATCH, BATCH_ADDRESS, BATCH_NUMBER = range(5)
#: Two cache lines, so that the threads' signals share none at any alignment.
_SIGNAL_WORDS = 16

#: A queue spins before it blocks only if its previous wait was shorter than this duration.
_MAX_WAIT_FOR_SPIN_SECONDS = 0.002


class SpinThreadPool:
    """A pool of `n_threads` threads, of which the caller is thread 0. Allows one caller at a time.

    A step can take less than a millisecond, so threads are signalled through plain queues: the
    overhead of `concurrent.futures` would be comparable to the duration of the step.
    """

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self.cancelled = threading.Event()
        #: If not None, each thread calls `spin_wait` before it blocks on an empty queue.
        self.spin_wait: SpinWait | None = None
        #: Whether `spin_wait` may busy-wait.
        self.may_spin = False
        self.signals = np.zeros((n_threads, _SIGNAL_WORDS), np.int64)
        self._threads: list[threading.Thread] = []
        #: Each thread's queue. Thread 0 receives completions, and the others receive work.
        self._queues = [_SpinQueue(self, 0)]

    def wake_threads(self, n_threads: int) -> None:
        """Make the sleeping threads below index `n_threads` call `spin_wait`."""
        self._start_threads(n_threads)
        for work_queue in self._queues[1:n_threads]:
            if not work_queue.signals[IS_AWAKE]:
                work_queue.signals[IS_AWAKE] = True
                work_queue.put({})

    def parallel_for[Item](
        self, items: Iterable[Item], function: Callable[[Item, int], object], max_threads: int
    ) -> None:
        """Call `function(item, thread_index)` for each item, on at most `max_threads` threads."""
        n_threads = min(max_threads, self.n_threads)
        if n_threads < 2:
            for item in items:
                raise_if_cancelled(self.cancelled)
                function(item, 0)
            return
        iterator, lock = iter(items), threading.Lock()
        errors: list[BaseException] = []
        completions = self._queues[0]

        def process_items(thread_index: int) -> None:
            try:
                while not errors:
                    raise_if_cancelled(self.cancelled)
                    with lock:
                        item: Any = next(iterator, lock)  # The lock is also the end sentinel.
                    if item is lock:
                        break
                    function(item, thread_index)
            except BaseException as error:
                errors.append(error)
            finally:
                if thread_index:
                    completions.put(None)

        # A thread that starts removes its entry. Those that remain when all items are taken are
        # withdrawn, so that the caller does not wait for a thread to wake up and find no item.
        pending_calls = dict.fromkeys(range(1, n_threads), process_items)
        try:
            self._start_threads(n_threads)
            for work_queue in self._queues[1:n_threads]:
                work_queue.put(pending_calls)
            process_items(0)
            n_started = 0
            for thread_index in range(1, n_threads):
                n_started += pending_calls.pop(thread_index, None) is None
            for _ in range(n_started):
                completions.get()
        except BaseException:
            # Replace the queue, so that the next call does not count this call's late completions.
            self._queues[0] = _SpinQueue(self, 0)
            raise
        if errors:
            raise errors[0]

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], max_threads: int
    ) -> list[Result]:
        """Return `function(item)` for each item, in order."""
        results: list[Any] = list(items)

        def replace_item(index: int, thread_index: int) -> None:
            results[index] = function(results[index])

        self.parallel_for(range(len(results)), replace_item, min(max_threads, len(results)))
        return results

    def close(self) -> None:
        """Cancel the items that have not started, and join the threads."""
        self.cancelled.set()
        for work_queue in self._queues[1:]:
            work_queue.put(None)
        for thread in self._threads:
            thread.join()
        del self._threads[:], self._queues[1:]

    def _start_threads(self, n_threads: int) -> None:
        """Start the threads below index `n_threads` that are not running yet."""
        while len(self._queues) < n_threads:
            work_queue = _SpinQueue(self, len(self._queues))
            thread = threading.Thread(
                target=self._run_worker_loop, args=[work_queue], name="dtrees-pool", daemon=True
            )
            thread.start()
            self._threads.append(thread)
            self._queues.append(work_queue)

    def _run_worker_loop(self, work_queue: _SpinQueue) -> None:
        thread_index = work_queue.thread_index
        while (pending_calls := work_queue.get()) is not None:
            if pending_calls and (process_items := pending_calls.pop(thread_index, None)):
                process_items(thread_index)
                del process_items  # An idle thread must not keep the last step's arrays alive.


class _SpinQueue:
    """A single-consumer queue that spins before it blocks, to avoid thread wake-up latency."""

    def __init__(self, thread_pool: SpinThreadPool, thread_index: int) -> None:
        self.items: SimpleQueue[Any] = SimpleQueue()
        self.thread_index = thread_index
        #: The thread's row of the signals. Indexing a memoryview is faster than indexing an array.
        self.signals = thread_pool.signals[thread_index].data
        self._thread_pool = thread_pool
        self._should_spin = False

    def put(self, item: Any) -> None:
        self.items.put(item)
        self.signals[PUT_COUNT] += 1

    def get(self) -> Any:
        pool, put_count, has_timed_out = self._thread_pool, self.signals[PUT_COUNT], False
        if pool.spin_wait and self.items.empty():
            has_timed_out = pool.spin_wait(
                pool.signals, self.thread_index, put_count, self._should_spin
            )
        if not pool.may_spin:
            return self.items.get()
        start_time = time.perf_counter()
        item = self.items.get()
        # After a long wait, do not spin: the cores are contended or there is little parallel work.
        is_wait_short = time.perf_counter() - start_time < _MAX_WAIT_FOR_SPIN_SECONDS
        self._should_spin = is_wait_short and not has_timed_out
        return item
