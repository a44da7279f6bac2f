"""Long loops stop when their thread is cancelled, as they must for Ctrl-C to take effect."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import dtrees
from dtrees.data.task_executor import TaskSpec, ThreadExecutor
from dtrees.explain import shap
from dtrees.forest.trainer import GrowTreesTask
from dtrees.tree import depth_first_grower
from dtrees_cluster import protocol
from dtrees_cluster.cancellation import (
    JobCancelledError,
    cancel_on,
    make_cancellable,
    raise_if_cancelled,
)
from dtrees_cluster.statistics import ContextUsage
from tests.cluster.harness import wait_until

X = np.random.default_rng(0).random((40_000, 28), np.float32)


def run_until_cancelled(*arguments):
    wait_until(raise_if_cancelled)


def test_an_error_cancels_the_other_calls_and_is_the_one_raised():
    with (
        pytest.raises(ZeroDivisionError),
        ThreadPoolExecutor(2) as executor,
        make_cancellable(
            lambda should_wait: run_until_cancelled() if should_wait else 1 / 0
        ) as call,
    ):
        list(executor.map(call, [True, False]))


def test_an_interrupt_cancels_the_trees_in_progress(monkeypatch):
    run_task, has_started, outcomes = GrowTreesTask.run, threading.Event(), []

    def run_or_wait(task, context):
        if task.samplers[0].tree_index:
            has_started.wait(60)
            return run_task(task, context)
        has_started.set()
        with pytest.raises(JobCancelledError):
            run_until_cancelled()
        outcomes.append("cancelled")
        return {}

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(GrowTreesTask, "run", run_or_wait)
    monkeypatch.setattr("dtrees.forest.trainer._ForestListener._add_tree", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dtrees.RandomForestRegressor(n_estimators=2, n_jobs=2).fit(X[:100], X[:100, 0])
    wait_until(lambda: outcomes == ["cancelled"])


def test_an_interrupt_does_not_wait_for_a_task_that_cannot_be_cancelled(monkeypatch):
    start_event, release_event, events = threading.Event(), threading.Event(), []

    def block_until_released(context):
        start_event.set()
        release_event.wait(10)
        events.append("task ended")

    def raise_interrupt(worker_group):
        for _ in worker_group.map([Mock(), Mock(run=block_until_released)]):
            start_event.wait(10)
            raise KeyboardInterrupt

    context = Mock(close=lambda: events.append("context closed"))
    context.get_usage.return_value = ContextUsage(1, 0)
    job = Mock(block_costs=[1], create_context=lambda resources: context)
    monkeypatch.setattr(protocol, "_INTERRUPT_TIMEOUT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        protocol.run_job_on_threads(job, raise_interrupt, print, 1)
    assert not events
    release_event.set()
    wait_until(lambda: events == ["task ended", "context closed"])


def test_the_kernels_of_a_large_tree_return_to_python_repeatedly(monkeypatch):
    checks = []
    for module in (depth_first_grower, shap):
        monkeypatch.setattr(module, "raise_if_cancelled", lambda: checks.append(None))
    # A classifier's pure leaves need no buffer that could fill up and cause a return.
    model = dtrees.BaggingClassifier(n_estimators=1, bootstrap=False).fit(X, np.arange(len(X)) % 2)
    assert len(checks) > 1
    checks.clear()
    monkeypatch.setattr(shap, "_MAX_STEPS_PER_CALL", 1000)
    explanation = model.shap_values(X[:2])
    assert len(checks) > 10
    margins = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(margins, model.predict_margin(X[:2]), atol=1e-9)


def test_a_cancelled_thread_stops_scoring():
    model, event = dtrees.DecisionTreeRegressor().fit(X[:100], X[:100, 0]), threading.Event()
    event.set()
    for method in (model.predict, model.apply, model.shap_values):
        with cancel_on(event), pytest.raises(JobCancelledError):
            method(X)


def test_large_predictions_reuse_their_threads(monkeypatch):
    model, threads = dtrees.DecisionTreeRegressor(n_jobs=2).fit(X[:100], X[:100, 0]), []
    start_thread = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: threads.append(start_thread(self)))
    for _ in range(30):
        model.predict(X)
    assert len(threads) < 15


def test_an_interrupt_cancels_the_partitions_in_progress():
    barrier, outcomes = threading.Barrier(2, timeout=60), []

    def interrupt_or_wait():
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        with pytest.raises(JobCancelledError):
            run_until_cancelled()
        outcomes.append("cancelled")

    with pytest.raises(KeyboardInterrupt):
        ThreadExecutor("1GB", 2).run_tasks("score", [TaskSpec(interrupt_or_wait)] * 2)
    assert outcomes == ["cancelled"]
