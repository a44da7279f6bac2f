"""Count the blocks that a worker bins, and the data that it fetches."""

import collections
import contextlib
import pickle
from dataclasses import replace
from unittest import mock

from dtrees.training.context import TrainingContext

_patches = contextlib.ExitStack()
_counts = collections.Counter()


def start_counting(lost_request_types=()) -> None:
    """Reset the counts. Requests of `lost_request_types` get no response, as from a lost worker."""
    stop_counting()
    initialize, bin_block = TrainingContext.__init__, TrainingContext.bin_block

    def initialize_counting(context, job, resources):
        def fetch_block(block_index):
            _counts["raw blocks"] += 1
            return resources.fetch_block(block_index)

        def fetch_from_worker(address, request):
            if (name := type(request).__name__) in lost_request_types:
                return None
            response = resources.fetch_from_worker(address, request)
            _counts.update({name: 1, f"{name} bytes": len(pickle.dumps(response))})
            return response

        fetchers = {"fetch_block": fetch_block, "fetch_from_worker": fetch_from_worker}
        initialize(context, job, replace(resources, **fetchers))

    def bin_counting(*arguments):
        _counts["binned blocks"] += 1
        return bin_block(*arguments)

    _patches.enter_context(
        mock.patch.multiple(TrainingContext, __init__=initialize_counting, bin_block=bin_counting)
    )


def stop_counting() -> collections.Counter:
    _patches.close()
    counts = _counts.copy()
    _counts.clear()
    return counts
