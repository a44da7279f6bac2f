"""Exceptions raised when a Dask cluster cannot complete a job."""

from collections.abc import Iterable
from typing import Self


class ClusterError(OSError):
    """Base class of the errors raised when the cluster cannot complete a job."""


class PackageMismatchError(ClusterError):
    """The scheduler or a worker lacks this package, or has a different version of it."""


class SchedulerLostError(ClusterError):
    """The connection between the client and the scheduler closed or timed out."""

    def __str__(self) -> str:
        return (
            "The connection to the scheduler was lost. The scheduler has stopped, was unresponsive "
            "for longer than dtrees.scheduler-silence, or received no heartbeat from this process "
            "for longer than dtrees.client-silence. Run the job again, from a checkpoint if there "
            "is one."
        )


class NoWorkersError(ClusterError):
    """No worker became available within ``dtrees.wait-for-workers``."""

    @classmethod
    def from_timeout(cls, seconds: float, n_paused: int = 0, reasons: Iterable[str] = ()) -> Self:
        """Create the error for a timeout that expired after `seconds`.

        `reasons` has a sentence for each connected worker that is unusable but not paused.
        """
        sentences = [f"The Dask cluster has had no usable worker for {seconds:g} s.", *reasons]
        if n_paused:
            sentences.append(
                f"Dask has paused {n_paused} worker(s) for high memory use: release data that "
                "they store, or increase their memory_limit."
            )
        sentences.append(
            "Start workers, or increase dtrees.wait-for-workers in Dask's configuration."
        )
        return cls(" ".join(sentences))


class BlocksLostError(ClusterError):
    """Some blocks are not readable by any worker, and could not be rebuilt."""


class RepeatedFaultError(ClusterError):
    """A step or task reached its retry limit."""
