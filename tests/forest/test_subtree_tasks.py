"""The subtree tasks of a single tree scale with the threads."""

import dtrees
from dtrees.forest import trainer
from dtrees_cluster.protocol import LocalWorkerGroup
from tests.forest.problems import have_equal_trees, make_numeric_data


def test_one_tree_has_a_subtree_task_for_each_thread(monkeypatch):
    X, y = make_numeric_data(25_000)
    expected = dtrees.DecisionTreeRegressor(min_samples_leaf=20).fit(X, y)
    map_tasks, task_counts = LocalWorkerGroup.map, []

    def count_and_map(worker_group, tasks):
        task_counts.append(len(tasks))
        return map_tasks(worker_group, tasks)

    monkeypatch.setattr(LocalWorkerGroup, "map", count_and_map)
    monkeypatch.setattr(trainer._ThreadCountStep, "run", lambda *arguments: 40)
    assert have_equal_trees(dtrees.DecisionTreeRegressor(min_samples_leaf=20).fit(X, y), expected)
    assert task_counts == [40]
