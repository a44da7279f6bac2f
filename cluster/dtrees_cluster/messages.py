"""The messages exchanged by the client, the scheduler and the workers.

Fields of type `bytes` are pickles, either serialized once for all workers or opaque to the
scheduler.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np

from dtrees_cluster.config import ClusterConfig
from dtrees_cluster.statistics import ContextUsage


class JobSubmission(NamedTuple):
    """Client to scheduler: the first message, which starts the job."""

    job: bytes
    driver: bytes
    block_costs: Sequence[int]
    n_threads: int | None
    can_rebuild: bool
    config: ClusterConfig
    #: See `run_on_dask`.
    has_capacity: Callable[[Any], bool] | None = None
    #: Whether the cluster is known not to scale adaptively, so the job requests no more workers.
    has_fixed_size: bool = False


class ListenerMessage(NamedTuple):
    """Scheduler to client: pass `message` to the listener."""

    message: Any
    needs_response: bool


class RebuildBlocks(NamedTuple):
    """Scheduler to client: write the blocks again, because no worker can read them."""

    block_indices: Sequence[int]


class FormatBlockNames(NamedTuple):
    """Scheduler to client: describe the blocks for an error message."""

    block_indices: Sequence[int]


class RemoteResult(NamedTuple):
    """The result of a request or of the driver."""

    value: Any


class RemoteError(NamedTuple):
    """An exception in transit to the client. The scheduler may be unable to import its class."""

    pickled_error: bytes
    traceback_text: str

    @classmethod
    def from_exception(cls, error: BaseException, process_name: str) -> Self:
        traceback_text = f"Raised on {process_name}:\n{''.join(traceback.format_exception(error))}"
        try:
            return cls(cloudpickle.dumps(error), traceback_text)
        except Exception:
            return cls(b"", traceback_text)

    def to_exception(self) -> BaseException:
        error: BaseException = RuntimeError("A remote exception could not be pickled or unpickled.")
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled_error)
        error.add_note(self.traceback_text)
        return error


class RegisterWorker(NamedTuple):
    """Worker to scheduler: the first message, which reports the worker's thread count."""

    n_threads: int


class OpenContext(NamedTuple):
    """Create the worker context. The response is a `BlockList`."""

    job: bytes
    n_threads: int


class CloseContext(NamedTuple):
    """Close the worker context. The response is a `StepResult` without a value."""


class ListBlocks(NamedTuple):
    """List the blocks that the worker can read. The response is a `BlockList`."""


class BlockList(NamedTuple):
    """The blocks that a worker can read without fetching, and the threads that its steps use.

    A worker with `n_threads == 0` sends this in response to steps too, without running them.
    """

    block_indices: Sequence[int]
    n_threads: int


class StepResult(NamedTuple):
    """Worker to scheduler: the response to a step, with the worker's measurements."""

    value: Any
    #: The duration of the step's `run` method, excluding the time spent fetching blocks.
    compute_seconds: float
    #: The time spent fetching blocks and reducing the result with other workers.
    peer_seconds: float
    #: The bytes that the worker has sent to the scheduler and to its peers since it joined the job.
    total_bytes_sent: int
    usage: ContextUsage


class TaskResult(NamedTuple):
    """The result of a task, with the measurements of the worker that ran it."""

    value: Any
    address: str
    seconds: float
    usage: ContextUsage


class ReductionRound(NamedTuple):
    """One worker's part in a round of a reduction. The halves are ranges of ranks."""

    own_half: range
    other_half: range
    #: The workers of `other_half` whose partial results this worker fetches: at most two.
    source_addresses: tuple[str, ...]


class ReductionPlan(NamedTuple):
    """One worker's part in the reduction of a step. Without rounds, it sends its own result."""

    #: Unique within the job, so that a retry cannot fetch a result of an earlier attempt.
    attempt_id: int
    rounds: tuple[ReductionRound, ...]

    @property
    def source_addresses(self) -> set[str]:
        return {address for round_ in self.rounds for address in round_.source_addresses}


class RunStep(NamedTuple):
    """Run a `Step` on the assigned blocks. The result is a list of at most one partial result."""

    step: bytes
    attempt_id: int


class RunSumStep(NamedTuple):
    """Run a `SumStep`. The result is the worker's own array, or a `SumSlice` if that is large."""

    step: bytes
    attempt_id: int
    max_response_bytes: float


class SumSlice(NamedTuple):
    """The elements from index `start` of the flattened sum over all workers."""

    shape: tuple[int, ...]
    start: int
    values: np.ndarray


class ReductionPending(NamedTuple):
    """Worker to scheduler: the worker has run the step, but a peer's partial result is not ready.

    The scheduler responds with `ContinueReduction`, unless it has abandoned the attempt.
    """


class ContinueReduction(NamedTuple):
    """Resume the reduction that responded with `ReductionPending`."""


class FetchPartialResult(NamedTuple):
    """Worker to worker: the response is a `RemoteResult`, or None if that is not published yet."""

    #: The attempt id and the round index.
    key: tuple[int, int]
    is_transient: bool


class ExportReceived(NamedTuple):
    """Worker to worker: an export has arrived, so its sender may start another. No response."""


class RunTasks(NamedTuple):
    """Let the Dask tasks of `map_id` use the worker context, until the next request."""

    map_id: str
    #: Tasks for a paused worker to run first, by index. The response contains their outcomes.
    direct_tasks: Mapping[int, bytes]


class PeerLost(NamedTuple):
    """The request failed only because another worker did not respond."""

    reason: str


class BlockAssignment(NamedTuple):
    """The blocks that a worker owns, and the addresses from which it can fetch any block."""

    block_indices: tuple[int, ...]
    #: For each block of the job, the address of a worker that can export it.
    source_addresses: Sequence[str]


type WorkerAction = (
    OpenContext | ListBlocks | RunStep | RunSumStep | ContinueReduction | RunTasks | CloseContext
)


class WorkerRequest(NamedTuple):
    """An action for a worker, with the state changes since its previous request."""

    action: WorkerAction
    updates: Sequence[bytes]
    assignment: BlockAssignment | None
    #: The worker's `ReductionPlan.rounds` for this and later steps, or None if they are unchanged.
    rounds: tuple[ReductionRound, ...] | None
    #: The timeout of requests to other workers, in seconds.
    peer_timeout: float
