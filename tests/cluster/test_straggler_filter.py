"""The exclusion of slow workers from the last tasks, on a simulated clock."""

from dataclasses import dataclass

import pytest

from dtrees_cluster.straggler_filter import StragglerFilter


@dataclass(eq=False)
class SimulatedWorker:
    task_seconds: int
    #: The additional duration of the first task.
    load_seconds: int = 0
    n_threads = 1


def simulate_tasks(workers, n_tasks, is_speed_known):
    """Return the seconds in which `workers` finish `n_tasks`, if each takes one when it is idle."""
    straggler_filter = StragglerFilter(lambda w: 1 / w.task_seconds if is_speed_known else 1.0)
    running_tasks, n_unstarted, now = {}, n_tasks, 0
    while True:
        excluded = straggler_filter.find_excluded_workers(workers, n_unstarted + len(running_tasks))
        for worker in workers:
            if n_unstarted and worker not in running_tasks and worker not in excluded:
                seconds = worker.task_seconds + (0 if now else worker.load_seconds)
                running_tasks[worker] = now + seconds, seconds
                n_unstarted -= 1
        if not running_tasks:
            assert not n_unstarted
            return now
        worker = min(running_tasks, key=running_tasks.get)
        now, seconds = running_tasks.pop(worker)
        straggler_filter.record_task(worker, seconds)


@pytest.mark.parametrize(("is_speed_known", "min_tasks"), [(True, 1), (False, 12)])
def test_slow_worker_does_not_delay_the_last_task(is_speed_known, min_tasks):
    workers = [SimulatedWorker(1), SimulatedWorker(5)]
    for n_tasks in range(min_tasks, 60):
        assert simulate_tasks(workers, n_tasks, is_speed_known) <= n_tasks


def test_slow_worker_runs_tasks_while_many_remain():
    # 100 s is the optimum at 1.2 tasks per second, and the fast worker alone needs 120 s.
    assert simulate_tasks([SimulatedWorker(1), SimulatedWorker(5)], 120, True) <= 102


def test_long_first_task_does_not_exclude_a_worker():
    workers = [SimulatedWorker(1), SimulatedWorker(1, load_seconds=10)]
    assert simulate_tasks(workers, 30, False) == (30 + 10) / 2


def test_excluded_worker_is_used_if_no_other_remains():
    fast, slow = SimulatedWorker(1), SimulatedWorker(5)
    straggler_filter = StragglerFilter(lambda worker: 1 / worker.task_seconds)
    assert straggler_filter.find_excluded_workers([fast, slow], 2) == {slow}
    assert not straggler_filter.find_excluded_workers([slow], 2)
