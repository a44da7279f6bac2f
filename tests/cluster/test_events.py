"""The log messages and statistics that a job sends to the user's process."""

import logging

from dtrees_cluster.events import logger, observe_events
from dtrees_cluster.statistics import ContextUsage, JobStatistics, PagingStarted
from tests.cluster.example_job import ExampleJob, ignore_message, run_all_phases, run_job


def test_scheduler_messages_obey_the_log_level_of_the_client(cluster, caplog):
    def run_driver(worker_group):
        logger.debug("hidden")
        logger.info("%d%% done", 50)

    caplog.set_level(logging.INFO, "dtrees")
    run_job(cluster.client, ExampleJob(), run_driver, ignore_message)
    assert ("dtrees", logging.INFO, "50% done") in caplog.record_tuples
    assert "hidden" not in caplog.text


def test_statistics_name_every_worker(cluster):
    events = []
    with observe_events(events.append):
        run_job(cluster.client, ExampleJob(), run_all_phases, ignore_message, n_threads=2)
    workers = events[-1].workers
    assert workers.keys() == cluster.client.nthreads().keys()
    assert all(worker.bytes_sent and worker.usage.n_threads == 2 for worker in workers.values())


def test_waiting_is_the_rest_of_a_step_and_paging_is_reported_once():
    events, statistics = [], JobStatistics()
    with observe_events(events.append):
        for n_bytes in (10, 30):
            statistics.record_usage("slow", ContextUsage(1, 100, True, n_bytes))
            statistics.record_step("round", 5.0, {"fast": 1.0, "slow": 4.5})
    assert statistics.phase_seconds["round"] == 10
    assert [statistics.workers[name].wait_seconds for name in ("fast", "slow")] == [8, 1]
    assert statistics.workers["slow"].usage.bytes_paged_out == 30
    assert [event for event in events if isinstance(event, PagingStarted)] == [
        PagingStarted("slow", 100)
    ]
