"""The interface between an algorithm and its workers, and the implementation on local threads.

A `Driver` is the algorithm's main loop. It uses a `WorkerGroup` to run steps over all blocks and
to reduce their results. Each worker has a `WorkerContext`, which caches its blocks and the state
derived from them. Steps are idempotent and specify the state that they need, so a block can move
to another worker between steps, and a step interrupted by a worker failure can be retried.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol

import numpy as np

from dtrees_cluster.cancellation import cancel_on
from dtrees_cluster.statistics import LOCAL_ADDRESS, ContextUsage, JobStatistics
from dtrees_cluster.thread_pool import SpinThreadPool

#: The time that an interrupted job waits for its threads. A kernel call cannot be cancelled, and
#: the split search of a node with tens of millions of rows takes seconds.
_INTERRUPT_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True)
class WorkerResources:
    """The resources that a Dask worker, or the local process, provides to a worker context."""

    thread_pool: SpinThreadPool
    #: Takes a block index, and returns the result of `export_block` from a worker that can read the
    #: block.
    fetch_block: Callable[[int], Any]
    #: The Dask worker's memory limit in bytes and its spill directory. None in a local process.
    memory_limit: int | None = None
    local_directory: str | None = None
    #: The address under which other workers reach this one. Empty in a local process.
    address: str = ""
    #: Takes a worker's address and a request, and returns that worker's `export_block(request)`, or
    #: None if it does not respond.
    fetch_from_worker: Callable[[str, Any], Any] = lambda address, request: None


class WorkerContext(Protocol):
    """One worker's state for one job. It can be rebuilt from the data and the update log."""

    #: The threads that steps and tasks use, which an update may reduce. With 0, the worker has too
    #: little memory for the job, and only exports blocks.
    n_threads: int

    def list_readable_blocks(self) -> Sequence[int]:
        """Return the blocks that this worker can read without fetching."""

    def export_block(self, request: Any, /) -> Any:
        """Serialize data for another worker. May be called while a step runs.

        `request` is the index of a readable block, or an argument of `fetch_from_worker`.
        """

    def apply_update(self, update: Any, /) -> None:
        """Apply the next broadcast update. Every context receives each update once, in order."""

    def retain_blocks(self, block_indices: Sequence[int], /) -> None:
        """Free the state of all blocks except `block_indices`, which the next steps process."""

    def get_usage(self) -> ContextUsage:
        """Return the context's resources and paging totals. Called after every step and task."""

    def close(self) -> None:
        """Free all memory and scratch files."""


class Job(Protocol):
    """The immutable description of a computation. It is pickled and sent to every worker."""

    @property
    def block_costs(self) -> Sequence[int]:
        """The rows that a "round" step visits in each block, or 0 if those steps skip it.

        A block is identified by its index in this sequence.
        """

    def get_block_name(self, block_index: int, /) -> str:
        """Return a description of `block_index` for error messages."""

    def create_context(self, resources: WorkerResources, /) -> WorkerContext: ...


class Step[Result](Protocol):
    """One pass over all blocks. `context` has the type that the job creates."""

    @property
    def phase(self) -> str:
        """The label in logs and reports: "sketch", "bin", "round" or "evaluation"."""

    def run(self, context: Any, block_indices: Sequence[int], /) -> Result:
        """Process the worker's `block_indices`, never empty, on the context's thread pool."""

    def merge(self, first: Result, second: Result, /) -> Result:
        """Combine the results of two disjoint sets of blocks.

        Must be commutative and associative, and must not modify `first` or `second`.
        """


class SumStep(Protocol):
    """A step whose results are int64 arrays of equal shape, summed with wrap-around."""

    @property
    def phase(self) -> str: ...

    def run(self, context: Any, block_indices: Sequence[int], /) -> np.ndarray:
        """Return the sum over the blocks. The array must stay unmodified until the next step."""


class Task[Result](Protocol):
    """A unit of work for one thread of any worker. It is retried if that worker is lost."""

    def run(self, context: Any, /) -> Result:
        """Run the task, which may read or fetch any block.

        Concurrent tasks share `context`, and each runs on one thread of its pool.
        """


class WorkerGroup(Protocol):
    """The driver's interface to the workers. It hides the worker count and worker failures."""

    #: The thread pool of the process that runs the driver.
    thread_pool: SpinThreadPool
    #: Whether the driver runs inside a Dask scheduler.
    is_on_scheduler: bool

    def sum(self, step: SumStep) -> np.ndarray:
        """Run `step` on all blocks and sum the results. The array is valid until the next step."""

    def merge[Result](self, step: Step[Result]) -> Result:
        """Run `step` on all blocks and reduce the results with `step.merge`."""

    def map[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        """Yield each task's result once, in order of completion.

        Until the iterator is exhausted or discarded, call no method except `notify_listener`.
        """

    def broadcast(self, update: Any) -> None:
        """Append `update` to the update log, which every worker context applies in order.

        Also allows workers that have joined to be assigned blocks, from the next step on.
        """

    def notify_listener(self, message: Any, *, should_wait: bool = False) -> Any:
        """Pass `message` to the listener in the user's process.

        With `should_wait`, block until the listener returns, and return its result.
        """


type Driver[Result] = Callable[[WorkerGroup], Result]
type Listener = Callable[[Any], Any]


def run_job_on_threads[Result](
    job: Job, driver: Driver[Result], listener: Listener, n_threads: int
) -> Result:
    """Run `driver` with a single worker context that owns every block."""

    def fetch_block(block_index: int) -> NoReturn:
        raise FileNotFoundError(f"Cannot read {job.get_block_name(block_index)} from this process.")

    block_indices, statistics = range(len(job.block_costs)), JobStatistics()
    with contextlib.ExitStack() as stack:
        thread_pool = SpinThreadPool(n_threads)
        context = job.create_context(WorkerResources(thread_pool, fetch_block))
        stack.callback(context.close)
        stack.callback(thread_pool.close)
        executor = stack.enter_context(ThreadPoolExecutor(1, "dtrees-tasks"))
        stack.callback(thread_pool.cancelled.set)
        context.retain_blocks(block_indices)
        worker_group = LocalWorkerGroup(
            thread_pool, executor, context, block_indices, listener, statistics
        )
        try:
            result = driver(worker_group)
        except KeyboardInterrupt:
            # The context must outlive the running tasks, so another thread waits and closes it.
            cleanup_thread = threading.Thread(target=stack.pop_all().close, name="dtrees-cleanup")
            cleanup_thread.start()
            cleanup_thread.join(_INTERRUPT_TIMEOUT_SECONDS)
            raise
        statistics.emit_totals()
        return result


@dataclass(eq=False)
class LocalWorkerGroup:
    """The WorkerGroup of a single process."""

    thread_pool: SpinThreadPool
    _executor: ThreadPoolExecutor
    _context: WorkerContext
    _block_indices: range
    _listener: Listener
    _statistics: JobStatistics
    is_on_scheduler: bool = False
    #: The latest `map` call. Its cancelled tasks may still run after its iterator is discarded.
    _map_future: Future[None] | None = None

    def sum(self, step: SumStep) -> np.ndarray:
        return self._run_step(step)

    def merge[Result](self, step: Step[Result]) -> Result:
        return self._run_step(step)

    def map[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        return self._statistics.measure_tasks(self._run_tasks(tasks))

    def _run_step(self, step: Step[Any] | SumStep) -> Any:
        self._wait_for_tasks()
        start_time = time.perf_counter()
        result = step.run(self._context, self._block_indices)
        seconds = time.perf_counter() - start_time
        self._statistics.record_usage(LOCAL_ADDRESS, self._context.get_usage())
        self._statistics.record_step(step.phase, seconds, {LOCAL_ADDRESS: seconds})
        return result

    def _run_tasks[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        result_queue: SimpleQueue[Any] = SimpleQueue()
        pending_tasks = itertools.takewhile(lambda _: not stop_event.is_set(), tasks)
        stop_event = threading.Event()

        def run_task(task: Task[Result], thread_index: int) -> None:
            start_time = time.perf_counter()
            with cancel_on(stop_event, self.thread_pool.cancelled):
                result = task.run(self._context)
            result_queue.put((result, time.perf_counter() - start_time))

        # parallel_for uses its caller as thread 0, and this thread must stay free to yield.
        future = self._map_future = self._executor.submit(
            self.thread_pool.parallel_for, pending_tasks, run_task, self.thread_pool.n_threads
        )
        # The future itself is the sentinel that marks the end of the results.
        future.add_done_callback(result_queue.put)
        try:
            while (item := result_queue.get()) is not future:
                result, seconds = item
                self._statistics.record_task(LOCAL_ADDRESS, seconds, self._context.get_usage())
                yield result
            future.result()
        finally:
            stop_event.set()

    def _wait_for_tasks(self) -> None:
        if self._map_future:
            self._map_future.exception()
            self._map_future = None

    def broadcast(self, update: Any) -> None:
        self._wait_for_tasks()
        self._context.apply_update(update)

    def notify_listener(self, message: Any, *, should_wait: bool = False) -> Any:
        return self._listener(message)
