"""Assign blocks to workers: balance the load, prefer local reads and minimize reassignment."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dtrees_cluster import messages
from dtrees_cluster.errors import BlocksLostError, NoWorkersError
from dtrees_cluster.events import logger
from dtrees_cluster.membership import WorkerHandle, WorkerRegistry
from dtrees_cluster.messages import BlockAssignment, JobSubmission
from dtrees_cluster.speed_monitor import SpeedMonitor

UNASSIGNED = -1
#: A block is moved to a worker that must fetch it only if the makespan (the latest finish time of
#: any worker) exceeds the perfectly balanced finish time by this factor.
_MAX_IMBALANCE = 1.05
_MAX_REBUILDS = 3


def assign_blocks(
    costs: np.ndarray, speeds: np.ndarray, is_readable: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Return the worker index of each block's new owner.

    `costs` has shape (n_blocks,) and `speeds` has shape (n_workers,). A worker of speed 0 gets no
    blocks. `is_readable` is an (n_workers, n_blocks) bool array. `owners` has shape (n_blocks,) and
    contains each block's current worker index, or UNASSIGNED. Blocks of cost 0 are processed by
    other steps than the rest, so they are balanced separately, by count.
    """
    used_workers = np.flatnonzero(speeds)
    used_indices = np.full(len(speeds) + 1, UNASSIGNED)  # The last element is for UNASSIGNED.
    used_indices[used_workers] = np.arange(len(used_workers))
    owners, is_readable = used_indices[owners], is_readable[used_workers]
    is_readable |= ~is_readable.any(axis=0)  # Every candidate must fetch these blocks.
    for group in (costs > 0, costs == 0):
        owners[group] = _balance_blocks(
            np.maximum(costs[group], 1.0),
            speeds[used_workers],
            is_readable[:, group],
            owners[group],
        )
    return used_workers[owners]


def _balance_blocks(
    costs: np.ndarray, speeds: np.ndarray, is_readable: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Like `assign_blocks`, for positive costs and speeds. Modifies and returns `owners`."""
    is_assigned = owners != UNASSIGNED
    loads = np.bincount(owners[is_assigned], costs[is_assigned], len(speeds)).astype(np.float64)
    unassigned_indices = np.flatnonzero(~is_assigned)
    # Greedy assignment: blocks that fewer workers can read come first, then higher costs.
    order = np.lexsort((-costs[unassigned_indices], is_readable[:, unassigned_indices].sum(axis=0)))
    for block_index in unassigned_indices[order]:
        finish_times = np.where(
            is_readable[:, block_index], (loads + costs[block_index]) / speeds, np.inf
        )
        owners[block_index] = finish_times.argmin()
        loads[owners[block_index]] += costs[block_index]
    while move := _find_best_move(costs, speeds, is_readable, owners, loads):
        block_index, target_worker = move
        loads[owners[block_index]] -= costs[block_index]
        loads[target_worker] += costs[block_index]
        owners[block_index] = target_worker
    return owners


def _find_best_move(
    costs: np.ndarray,
    speeds: np.ndarray,
    is_readable: np.ndarray,
    owners: np.ndarray,
    loads: np.ndarray,
) -> tuple[int, int] | None:
    """Return a (block index, target worker) move that reduces the makespan, or None."""
    source_worker = (loads / speeds).argmax()
    makespan = loads[source_worker] / speeds[source_worker]
    block_indices = np.flatnonzero(owners == source_worker)
    source_times = (loads[source_worker] - costs[block_indices]) / speeds[source_worker]
    target_times = (loads[:, None] + costs[block_indices]) / speeds[:, None]
    finish_times = np.maximum(target_times, source_times)  # (n_workers, len(block_indices))
    is_allowed = finish_times < makespan
    is_local_move = is_allowed & is_readable[:, block_indices]
    if is_local_move.any() or makespan <= _MAX_IMBALANCE * loads.sum() / speeds.sum():
        is_allowed = is_local_move
    if not is_allowed.any():
        return None
    target_worker = np.where(is_allowed.any(axis=1), loads / speeds, np.inf).argmin()
    candidate_index = np.where(
        is_allowed[target_worker], finish_times[target_worker], np.inf
    ).argmin()
    return int(block_indices[candidate_index]), int(target_worker)


def choose_sources(is_readable: np.ndarray, is_avoided: np.ndarray | bool = False) -> np.ndarray:
    """Return for each block the index of a worker that can read it, and will serve fetches.

    The choice is round-robin, so that fetches are spread over the workers. A worker for which the
    (n_workers,) `is_avoided` is true serves only the blocks that no other worker can read.
    """
    n_workers, n_blocks = is_readable.shape
    cyclic_distances = (np.arange(n_workers)[:, None] - np.arange(n_blocks)) % n_workers
    cyclic_distances += n_workers * np.reshape(is_avoided, (-1, 1))
    return np.where(is_readable, cyclic_distances, 2 * n_workers).argmin(axis=0)


class BlockAssigner:
    """Ensures before each step that active workers own and can read every block."""

    def __init__(
        self, submission: JobSubmission, registry: WorkerRegistry, call_client: Callable[[Any], Any]
    ) -> None:
        #: The workers that own at least one block.
        self.owner_workers: list[WorkerHandle] = []
        #: For each block, the address of a worker that can export it.
        self.source_addresses: list[str] = []
        self._monitor = SpeedMonitor(registry)
        self.slow_addresses = self._monitor.slow_addresses
        self.get_relative_speed = self._monitor.get_relative_speed
        #: For each block, its owner. Empty until the first assignment.
        self._block_owners: list[WorkerHandle] = []
        self._submission = submission
        self._config = submission.config
        self._costs = np.asarray(submission.block_costs, np.float64)
        self._registry = registry
        self._call_client = call_client

    def update_assignments(self, use_new_workers: bool) -> None:
        """Assign blocks on the first call, and reassign them after a worker is lost.

        `use_new_workers` marks the start of a round. Blocks are then also reassigned after a worker
        joins, or is found to be slow, paused or recovered.
        """
        registry = self._registry
        registry.drain_events()
        self.wait_until_idle()
        self._request_block_lists(filter(registry.lacks_first_update, registry.source_workers))
        if not registry.has_started:
            self._wait_for_starting_workers()
            self._monitor.exclude_starved_workers(self._costs.sum())
        elif not registry.has_lost_workers and not (use_new_workers and self._should_rebalance()):
            return
        # A worker can be lost, or report that it has no threads, during the reassignment.
        while True:
            self._ensure_blocks_readable()
            self._reassign_blocks()
            if not registry.has_lost_workers:
                return

    def record_step(self, phase: str, seconds: Mapping[WorkerHandle, float]) -> None:
        """Record each owner's response time in a step, without its waits for other workers."""
        self._monitor.balancer.record_step(phase, seconds)

    def wait_until_idle(self) -> None:
        while any(worker.is_busy and worker.is_active for worker in self._registry.workers):
            self._registry.poll_event()

    def format_block_names(self, block_indices: Sequence[int]) -> str:
        """Request the block names from the client: the scheduler never unpickles the job."""
        return self._call_client(messages.FormatBlockNames(block_indices))

    def _should_rebalance(self) -> bool:
        def predict_loads(speeds: np.ndarray) -> np.ndarray:
            return np.bincount(self._compute_owners(speeds), self._costs, len(speeds))

        return self._registry.has_new_workers or self._monitor.update_speeds(predict_loads)

    def _wait_for_starting_workers(self) -> None:
        while any(
            not worker.is_active and worker.heartbeat_age < self._config.worker_timeout
            for worker in self._registry.workers
        ):
            self._registry.poll_event()

    def _wait_until(
        self, condition: Callable[[], object], get_timeout: Callable[[], float]
    ) -> bool:
        """Process events until `condition()` is true. Return False on timeout."""
        start_time = time.monotonic()
        while not condition():
            if time.monotonic() - start_time >= get_timeout():
                return False
            self._registry.poll_event()
        return True

    def _ensure_blocks_readable(self) -> None:
        """Rebuild blocks or wait for workers until an active worker can read each block."""
        n_rebuilds, timeout = 0, self._config.wait_for_workers
        while True:
            if not self._wait_until(lambda: self._registry.active_workers, lambda: timeout):
                reasons = self._registry.rejection_reasons.values()
                raise NoWorkersError.from_timeout(timeout, reasons=reasons)
            if self._find_lost_blocks():
                self._refresh_block_lists()
            if not self._registry.active_workers:
                continue
            if not (lost_blocks := self._find_lost_blocks()):
                return
            if self._submission.can_rebuild and n_rebuilds < _MAX_REBUILDS:
                n_rebuilds += 1
                self._call_client(messages.RebuildBlocks(lost_blocks))
            elif not self._wait_until(
                lambda: not self._find_lost_blocks(), self._get_rejoin_timeout
            ):
                names = self.format_block_names(self._find_lost_blocks())
                raise BlocksLostError(
                    f"No live worker can read {names}. Start a worker on a machine that has "
                    "these blocks, or ingest the data again."
                )

    def _get_rejoin_timeout(self) -> float:
        """Return the seconds to wait for a worker that has the lost blocks on its disk.

        The timeout is `wait_for_workers` if a worker is inactive or there are no workers. Otherwise
        it allows a lost worker time to restart, and is 0 if no worker was lost.
        """
        registry = self._registry
        if len(registry.source_workers) < len(registry.workers) or not registry.active_workers:
            return self._config.wait_for_workers
        return 3 * self._config.worker_timeout if registry.n_lost_workers else 0.0

    def _refresh_block_lists(self) -> None:
        self._registry.drain_events()
        self._wait_for_starting_workers()
        self._request_block_lists(self._registry.source_workers)

    def _request_block_lists(self, workers: Iterable[WorkerHandle]) -> None:
        for worker in workers:
            self._registry.send_request(worker, messages.ListBlocks())
        self.wait_until_idle()

    def _build_readable_mask(self, workers: Sequence[WorkerHandle]) -> np.ndarray:
        """Return an (n_workers, n_blocks) bool array: which worker can read which block."""
        is_readable = np.zeros((len(workers), len(self._costs)), bool)
        for row, worker in zip(is_readable, workers, strict=True):
            row[list(worker.readable_block_indices)] = True
        return is_readable

    def _find_lost_blocks(self) -> list[int]:
        is_readable = self._build_readable_mask(self._registry.source_workers)
        return np.flatnonzero(~is_readable.any(axis=0)).tolist()

    def _compute_owners(self, speeds: np.ndarray) -> np.ndarray:
        """Return each block's new owner, as an index in the active workers."""
        workers = self._registry.active_workers
        owners = np.full(len(self._costs), UNASSIGNED)
        for index, worker in enumerate(workers):
            owners[list(worker.assignment.block_indices)] = index
        return assign_blocks(self._costs, speeds, self._build_readable_mask(workers), owners)

    def _reassign_blocks(self) -> None:
        registry, balancer = self._registry, self._monitor.balancer
        workers, sources = registry.active_workers, registry.source_workers
        registry.has_lost_workers = registry.has_new_workers = False
        registry.has_started = True
        self._monitor.exclude_paused_workers()
        owners = self._compute_owners(balancer.get_speeds(workers))
        self._log_moves([workers[index] for index in owners])
        is_excluded = np.array([worker in balancer.exclusions for worker in sources])
        source_indices = choose_sources(self._build_readable_mask(sources), is_excluded)
        self.source_addresses = [sources[index].address for index in source_indices]
        indices_by_worker = {
            worker: tuple(np.flatnonzero(owners == index).tolist())
            for index, worker in enumerate(workers)
        }
        for worker in sources:
            had_blocks = bool(worker.assignment.block_indices)
            block_indices = indices_by_worker.get(worker, ())
            worker.set_assignment(BlockAssignment(block_indices, self.source_addresses))
            if had_blocks and not block_indices:
                # A worker without blocks receives no step requests, so send its empty assignment
                # with a ListBlocks request.
                registry.send_request(worker, messages.ListBlocks())
        self.owner_workers = [worker for worker in workers if worker.assignment.block_indices]
        self.wait_until_idle()
        loads = np.bincount(owners, self._costs, len(workers)).tolist()
        balancer.set_loads(dict(zip(workers, loads, strict=True)), time.monotonic())

    def _log_moves(self, block_owners: list[WorkerHandle]) -> None:
        if n_moved := sum(map(operator.is_not, self._block_owners, block_owners, strict=False)):
            logger.info("Moving %d of %d blocks to other workers.", n_moved, len(block_owners))
        self._block_owners = block_owners
