"""The worker's side of a job: the request loop."""

import contextlib
import pickle
import threading
import time
from typing import Any

import numpy as np
from distributed import Worker

from dtrees_cluster import dask_compat, messages
from dtrees_cluster.comm import CommEndpoint, Connection
from dtrees_cluster.messages import RemoteError, RemoteResult, WorkerRequest
from dtrees_cluster.peers import PeerExchange, PeerLostError
from dtrees_cluster.protocol import Step, SumStep, WorkerContext, WorkerResources
from dtrees_cluster.reduction import Reduction, reduce_along_tree, reduce_sum
from dtrees_cluster.task_gate import TaskGate
from dtrees_cluster.thread_pool import SpinThreadPool


def start_session(job_id: str, topic: str, dask_worker: Worker) -> None:
    """Join a job on a dedicated thread, so that the worker's task threads remain available."""
    endpoint = CommEndpoint.from_server(dask_worker)

    def run_session() -> None:
        with contextlib.suppress(OSError):
            connection = endpoint.connect(dask_worker.scheduler.address, topic)
            with contextlib.closing(connection):
                WorkerSession(dask_worker, endpoint, job_id, connection).run()

    threading.Thread(target=run_session, name="dtrees-session", daemon=True).start()


class WorkerSession:
    """Executes the scheduler's requests for one job on a worker context."""

    _context: WorkerContext
    _thread_pool: SpinThreadPool

    def __init__(
        self, worker: Worker, endpoint: CommEndpoint, job_id: str, connection: Connection
    ) -> None:
        self._worker = worker
        self._endpoint = endpoint
        self._peer_exchange = PeerExchange(endpoint, job_id)
        self._connection = connection
        self._block_indices: tuple[int, ...] = ()
        self._rounds: tuple[messages.ReductionRound, ...] = ()
        self._compute_seconds = self._step_start_time = 0.0
        #: The current step, which is suspended while it waits for a peer's partial result.
        self._reduction: Reduction[Any] | None = None
        self._is_sum_step = False
        self._exit_stack = contextlib.ExitStack()
        self._task_gate: TaskGate | None = None

    def run(self) -> None:
        """Handle requests until the connection closes."""
        self._endpoint.require_open()
        with self._exit_stack:
            n_threads = dask_compat.get_thread_count(self._worker)
            self._connection.send(messages.RegisterWorker(n_threads))
            while True:
                self._handle_request(self._connection.receive())

    def _handle_request(self, request: WorkerRequest) -> None:
        try:
            response = self._execute_request(request)
            is_transient = self._is_sum_step and isinstance(response, messages.StepResult)
            self._connection.send(response, is_transient=is_transient)
        except PeerLostError as error:
            self._connection.send(messages.PeerLost(str(error)))
        except BaseException as error:
            self._endpoint.require_open()
            process_name = f"worker {self._worker.address}"
            self._connection.send(RemoteError.from_exception(error, process_name))

    def _execute_request(self, request: WorkerRequest) -> object:
        if isinstance(request.action, messages.OpenContext):
            self._open_context(request.action)
        self._close_task_gate()
        self._apply_state_changes(request)
        if not self._context.n_threads and not isinstance(request.action, messages.CloseContext):
            return self._list_blocks()
        match request.action:
            case messages.RunSumStep() | messages.RunStep() as action:
                self._is_sum_step = isinstance(action, messages.RunSumStep)
                self._reduction = self._run_and_reduce(action)
                return self._continue_reduction()
            case messages.ContinueReduction():
                return self._continue_reduction()
            case messages.RunTasks():
                return RemoteResult(self._run_tasks(request.action))
            case messages.CloseContext():
                with self._exit_stack:
                    return self._make_step_result(None)
            case _:  # OpenContext or ListBlocks.
                return self._list_blocks()

    def _list_blocks(self) -> messages.BlockList:
        context = self._context
        return messages.BlockList(list(context.list_readable_blocks()), context.n_threads)

    def _open_context(self, action: messages.OpenContext) -> None:
        self._thread_pool = SpinThreadPool(action.n_threads)
        self._connection.add_close_callback(self._thread_pool.cancelled.set)
        self._exit_stack.callback(self._thread_pool.close)
        resources = WorkerResources(
            self._thread_pool,
            self._peer_exchange.fetch_block,
            dask_compat.get_memory_limit(self._worker),
            self._worker.local_directory,
            address=self._worker.address,
            fetch_from_worker=self._peer_exchange.fetch_from_worker,
        )
        self._context = pickle.loads(action.job).create_context(resources)
        self._exit_stack.callback(self._context.close)
        if not self._connection.is_closed:
            # With one more export than threads, a single stalled peer cannot block all others.
            max_exports = self._context.n_threads + 1
            self._peer_exchange.start_serving(self._context.export_block, max_exports)
            self._connection.add_close_callback(self._peer_exchange.disconnect)
            self._exit_stack.callback(self._peer_exchange.close)
        self._exit_stack.callback(self._close_task_gate)

    def _apply_state_changes(self, request: WorkerRequest) -> None:
        self._peer_exchange.timeout = request.peer_timeout
        if request.rounds is not None:
            self._rounds = request.rounds
        if request.assignment:
            self._peer_exchange.source_addresses = request.assignment.source_addresses
            if self._block_indices != request.assignment.block_indices:
                self._block_indices = request.assignment.block_indices
                self._context.retain_blocks(self._block_indices)
        for update in request.updates:
            self._context.apply_update(pickle.loads(update))

    def _run_and_reduce(self, action: messages.RunSumStep | messages.RunStep) -> Reduction[Any]:
        step, peers = pickle.loads(action.step), self._peer_exchange
        plan = messages.ReductionPlan(action.attempt_id, self._rounds)
        peers.discard_partial_results()
        result = self._run_step(step)
        if plan.rounds:
            # Connections from block fetches and earlier plans would accumulate to one per worker.
            peers.retain_connections(plan.source_addresses)
        if isinstance(action, messages.RunStep):
            return (yield from reduce_along_tree(result, step.merge, plan, peers))
        # A writable array is unpickled as writable, so the receiver can add to it in place.
        array = np.require(result, requirements=("C", "W"))
        if array.nbytes <= action.max_response_bytes:
            return array
        return (yield from reduce_sum(array, plan, peers))

    def _continue_reduction(self) -> messages.StepResult | messages.ReductionPending:
        assert self._reduction
        try:
            next(self._reduction)
        except StopIteration as stop:
            return self._make_step_result(stop.value)
        return messages.ReductionPending()

    def _run_step(self, step: Step[Any] | SumStep) -> Any:
        self._peer_exchange.fetch_seconds, self._step_start_time = 0.0, time.perf_counter()
        result = step.run(self._context, self._block_indices)
        n_fetching_threads = min(self._thread_pool.n_threads, len(self._block_indices))
        fetch_seconds = self._peer_exchange.fetch_seconds / n_fetching_threads
        self._compute_seconds = max(
            time.perf_counter() - self._step_start_time - fetch_seconds, 0.0
        )
        return result

    def _make_step_result(self, value: Any) -> messages.StepResult:
        bytes_sent = self._connection.bytes_sent + self._peer_exchange.bytes_sent
        peer_seconds = time.perf_counter() - self._step_start_time - self._compute_seconds
        usage = self._context.get_usage()
        return messages.StepResult(value, self._compute_seconds, peer_seconds, bytes_sent, usage)

    def _run_tasks(self, action: messages.RunTasks) -> dict[int, bytes]:
        self._task_gate = TaskGate(self._worker, self._context, self._thread_pool)
        outcomes = self._task_gate.execute_on_pool(action.direct_tasks)
        self._task_gate.open(action.map_id)
        return outcomes

    def _close_task_gate(self) -> None:
        if self._task_gate:
            self._task_gate.close()
            self._task_gate = None
