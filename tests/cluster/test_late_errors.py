"""The error response of a worker that the scheduler had deactivated."""

import contextlib
from unittest.mock import Mock

from dtrees_cluster import messages
from dtrees_cluster.config import ClusterConfig
from dtrees_cluster.event_queue import EventQueue
from dtrees_cluster.membership import WorkerRegistry


def test_a_worker_that_may_have_skipped_updates_does_not_rejoin_with_its_context():
    with contextlib.closing(EventQueue()) as events:
        registry = WorkerRegistry(Mock(config=ClusterConfig.from_dask_config()), events)
        worker = Mock(is_active=True, is_closed=False, is_busy=True, heartbeat_age=1e9)
        registry.workers.append(worker)
        error = messages.RemoteError.from_exception(OSError("The disk is full."), "a worker")
        events.put((worker, error))
        assert registry.poll_event() is None
    worker.close.assert_called_once()
