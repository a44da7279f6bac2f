"""The timeouts, retry limits and package version check of jobs on Dask."""

import importlib.metadata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from dtrees_cluster.errors import PackageMismatchError, RepeatedFaultError

#: The number of worker deaths on one block or task that raises RepeatedFaultError. It is equivalent
#: to Dask's default of `allowed-failures: 3`.
_MAX_WORKER_FAILURES = 4
_MAX_PEER_FAILURES = 6

DISTRIBUTION = "dask-dtrees"
VERSION = importlib.metadata.version(DISTRIBUTION)


@dataclass(frozen=True)
class ClusterConfig:
    """The `dtrees.*` keys of Dask's configuration (docs/clusters.md), in seconds and bytes."""

    worker_timeout: float
    client_timeout: float
    scheduler_timeout: float
    wait_for_workers: float
    merge_above: int

    @classmethod
    def from_dask_config(cls) -> Self:
        def get_seconds(key: str, default: str) -> float:
            return parse_timedelta(dask.config.get(f"dtrees.{key}", default))

        return cls(
            worker_timeout=get_seconds("worker-silence", "10s"),
            client_timeout=get_seconds("client-silence", "20s"),
            scheduler_timeout=get_seconds("scheduler-silence", "2 minutes"),
            wait_for_workers=get_seconds("wait-for-workers", "10 minutes"),
            merge_above=parse_bytes(dask.config.get("dtrees.merge-above", "1MB")),
        )


class RetryCounter:
    """Counts the failures in one step or `map` call, and raises RepeatedFaultError at the limit.

    `format_indices` describes a list of block or task indices for the error message.
    """

    def __init__(self, format_indices: Callable[[Sequence[int]], str]) -> None:
        self.n_peer_failures = 0
        self._failure_counts: Counter[int] = Counter()
        self._format_indices = format_indices

    def record_worker_failure(self, indices: Iterable[int]) -> None:
        """Count a failure against each block or task that the dead worker was processing."""
        self._failure_counts.update(indices)
        counts = self._failure_counts.items()
        if failed_indices := sorted(
            index for index, count in counts if count >= _MAX_WORKER_FAILURES
        ):
            raise RepeatedFaultError(
                f"{_MAX_WORKER_FAILURES} consecutive workers died while processing "
                f"{self._format_indices(failed_indices)}. If their logs show that they ran out of "
                "memory, decrease memory_budget or increase the workers' memory_limit."
            )

    def record_peer_failure(self, reason: str) -> None:
        self.n_peer_failures += 1
        if self.n_peer_failures >= _MAX_PEER_FAILURES:
            raise RepeatedFaultError(
                f"Connections between workers failed in {_MAX_PEER_FAILURES} consecutive attempts "
                f"({reason}). Every worker must be able to connect to every other worker's address."
            )


def check_version_and_install(
    process_name: str, run_remotely: Callable[..., Any], install: Callable[[], object]
) -> None:
    """Call `install` if a remote process has the same version of this package as this process.

    Otherwise raise PackageMismatchError. `run_remotely(function, *args)` must call `function` in
    the remote process.
    """
    try:
        # Send a standard library function, which the remote process can unpickle even if this
        # package is not installed there.
        remote_version = run_remotely(importlib.metadata.version, DISTRIBUTION)
        if remote_version == VERSION:
            install()
            return
        reason = f"has {DISTRIBUTION} {remote_version}"
    except ImportError as error:
        reason = f"cannot import {DISTRIBUTION} ({error})"
    raise PackageMismatchError(
        f"{process_name} {reason}. Install {DISTRIBUTION} {VERSION} on the client, the scheduler "
        "and every worker, and restart them."
    )
