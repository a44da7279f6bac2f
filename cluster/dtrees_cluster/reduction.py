"""The reduction of a step's results among the workers, in ceil(log2(n_workers)) rounds.

The workers are numbered by rank. Each round divides a group of consecutive ranks into a lower and
an upper half, and pairs the workers across the halves. Each half is a group of the next round. An
arrow leads from a worker to the one that fetches its partial result:

    round 0    0 1 2 | 3 4          0 <-> 3,  1 <-> 4,  2 -> 4
    round 1    0 1 | 2     3 | 4    0 <-> 2,  1 -> 2,   3 <-> 4
    round 2    0 | 1                0 <-> 1

A sum uses recursive halving. The array is divided into one slice for each rank. In each round a
worker keeps the slices of its own half and hands over those of the other half, so it ends with the
complete sum of its own slice, and has sent less than one array.

Other results cannot be sliced, so they follow only the arrows to the lower half, which form a tree.

The functions that run on a worker are generators. They yield whenever a peer is still computing,
so that the scheduler can abandon the attempt, and they return the worker's response.
"""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from dtrees_cluster.messages import ReductionPlan, ReductionRound, SumSlice
from dtrees_cluster.peers import PeerExchange

type Reduction[Result] = Generator[None, None, Result]

#: The scheduler reduces this many results faster than the workers can in one more round.
MAX_SCHEDULER_INPUTS = 3


@functools.lru_cache(maxsize=8)
def plan_rounds(addresses: tuple[str, ...]) -> list[tuple[ReductionRound, ...]]:
    """Return the rounds of each worker. A worker's rank is its index in `addresses`."""
    if len(addresses) <= MAX_SCHEDULER_INPUTS:
        return [()] * len(addresses)
    return [tuple(_iter_rounds(addresses, rank)) for rank in range(len(addresses))]


def _iter_rounds(addresses: Sequence[str], rank: int) -> Iterable[ReductionRound]:
    group = range(len(addresses))
    while len(group) > 1:
        n_lower = (len(group) + 1) // 2
        lower, upper = group[:n_lower], group[n_lower:]
        group, other_half = (lower, upper) if rank in lower else (upper, lower)
        index = group.index(rank)
        # If the lower half has one more worker, the last worker of the upper half fetches from two.
        sources = other_half[index:] if rank == group[-1] else other_half[index : index + 1]
        yield ReductionRound(group, other_half, tuple(addresses[source] for source in sources))


def reduce_sum(array: np.ndarray, plan: ReductionPlan, peers: PeerExchange) -> Reduction[SumSlice]:
    """Return this worker's slice of the sum of all workers' arrays. `array` is not modified."""
    n_workers = len(plan.rounds[0].own_half) + len(plan.rounds[0].other_half)
    partial_sum, offset = array.reshape(-1), 0

    def get_slice(ranks: range) -> slice:
        start, stop = (array.size * rank // n_workers for rank in (ranks.start, ranks.stop))
        return slice(start - offset, stop - offset)

    for round_index, (own_half, other_half, source_addresses) in enumerate(plan.rounds):
        key = (plan.attempt_id, round_index)
        peers.publish_partial_result(key, partial_sum[get_slice(other_half)])
        own_slice = get_slice(own_half)
        partial_sum, offset = partial_sum[own_slice], offset + own_slice.start
        for address in source_addresses:
            received = yield from peers.fetch_partial_result(address, key, is_transient=True)
            # No address occurs twice in a plan, so its buffer stays valid until the next step.
            partial_sum = np.add(partial_sum, received, out=received)
    return SumSlice(array.shape, offset, partial_sum)


def reduce_along_tree[Result](
    result: Result,
    merge: Callable[[Result, Result], Result],
    plan: ReductionPlan,
    peers: PeerExchange,
) -> Reduction[list[Result]]:
    """Return the merged result of this worker's subtree, or nothing if its parent fetches it."""
    for round_index, (own_half, other_half, source_addresses) in enumerate(plan.rounds):
        if len(own_half) + len(other_half) <= MAX_SCHEDULER_INPUTS:
            break
        key = (plan.attempt_id, round_index)
        if own_half.start > other_half.start:
            peers.publish_partial_result(key, result)
            return []
        for address in source_addresses:
            received: Any = yield from peers.fetch_partial_result(address, key, is_transient=False)
            result = merge(result, received)
    return [result]
