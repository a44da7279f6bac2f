import numpy as np
import pytest

from dtrees_cluster.placement import UNASSIGNED, assign_blocks, choose_sources


def assign_shared_blocks(costs, speeds, owners=None):
    """Assign blocks that every worker can read."""
    owners = np.full(len(costs), UNASSIGNED) if owners is None else owners
    is_readable = np.ones((len(speeds), len(costs)), bool)
    return assign_blocks(np.array(costs), np.array(speeds), is_readable, owners)


def test_block_counts_are_proportional_to_speeds():
    assert np.bincount(assign_shared_blocks([1] * 12, [1, 2, 3])).tolist() == [2, 4, 6]


def test_large_block_gets_a_dedicated_worker():
    assert assign_shared_blocks([1, 1, 4, 1, 1], [1, 1]).tolist() == [1, 1, 0, 1, 1]


def test_blocks_move_only_to_the_new_worker():
    old_owners = assign_shared_blocks([1] * 120, [1, 1, 1])
    new_owners = assign_shared_blocks([1] * 120, [1, 1, 1, 1], old_owners)
    assert new_owners[new_owners != old_owners].tolist() == [3] * 30


def test_small_imbalance_causes_no_fetch():
    is_readable = np.array([np.arange(100) < 52, np.arange(100) >= 52])
    owners = assign_blocks(np.ones(100), np.ones(2), is_readable, np.full(100, UNASSIGNED))
    assert owners.tolist() == [0] * 52 + [1] * 48


@pytest.mark.parametrize("seed", range(20))
def test_assignment_is_balanced_and_idempotent(seed):
    rng = np.random.default_rng(seed)
    n_workers, n_blocks = rng.integers(1, 9), rng.integers(1, 200)
    costs, speeds = rng.integers(0, 100, n_blocks), np.ones(n_workers)
    is_readable = rng.random((n_workers, n_blocks)) < 0.2
    is_readable[0] |= ~is_readable.any(axis=0)
    initial_owners = rng.integers(UNASSIGNED, n_workers, n_blocks)
    owners = assign_blocks(costs, speeds, is_readable, initial_owners)
    assert np.bincount(owners, costs).max() <= 1.05 * (costs.sum() + n_blocks) / n_workers + 100
    assert (assign_blocks(costs, speeds, is_readable, owners) == owners).all()
    assert is_readable[choose_sources(is_readable), np.arange(n_blocks)].all()


def test_worker_of_speed_zero_loses_even_the_blocks_that_only_it_can_read():
    is_readable = np.repeat(np.eye(3, dtype=bool), 2, axis=1)
    old_owners = np.array([0, 0, 1, 1, 2, 2])
    owners = assign_blocks(np.ones(6), np.array([1, 0, 1]), is_readable, old_owners)
    assert owners.tolist() == [0, 0, 0, 2, 2, 2]


def test_training_and_evaluation_blocks_are_both_balanced():
    owners = assign_shared_blocks([5, 5, 5, 0, 0, 0, 0, 0, 0], [1, 1, 1])
    assert np.bincount(owners[:3]).tolist() == [1, 1, 1]
    assert np.bincount(owners[3:]).tolist() == [2, 2, 2]


def test_avoided_worker_serves_only_the_blocks_that_no_other_can_read():
    is_readable = np.array([[True, True, True], [True, True, False]])
    assert choose_sources(is_readable, np.array([True, False])).tolist() == [1, 1, 0]
