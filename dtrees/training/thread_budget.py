"""The threads of a worker that has less memory than a fit was planned for.

A plan is made for the smallest budget of the workers that run the first step. Its tile and batch
sizes are then fixed, so a smaller worker that joins later can only use fewer threads, or none.
"""

from dataclasses import dataclass

from dtrees.data.memory_planner import MemoryLimits


@dataclass(frozen=True)
class MemoryRequirement:
    """What a plan assumes of a worker's memory."""

    #: The usable budget for which the plan was made.
    usable_bytes: int = 0
    #: The part of the plan's reserved bytes that each of its threads accounts for.
    reserved_bytes_per_thread: int = 0
    #: The size of the tiles that a thread has open, which the page cache cannot evict.
    tile_bytes_per_thread: int = 0

    def fit_threads(
        self, limits: MemoryLimits, planned_threads: int, reserved_bytes: int, category_bytes: int
    ) -> tuple[int, int]:
        """Return the thread count that fits `limits`, possibly 0, and the bytes to reserve for it.

        `reserved_bytes` is the plan's reservation for `planned_threads`.
        """
        max_threads = min(limits.n_threads, planned_threads)
        if limits.usable_bytes >= self.usable_bytes:
            return max_threads, reserved_bytes
        if limits.bytes_per_thread <= limits.usable_bytes:  # A block can be read.
            for n_threads in range(max_threads, 0, -1):
                freed_bytes = (planned_threads - n_threads) * self.reserved_bytes_per_thread
                n_bytes = max(0, reserved_bytes - freed_bytes)
                capacity = limits.compute_cache_capacity(n_bytes + category_bytes)
                if capacity > n_threads * self.tile_bytes_per_thread:
                    return n_threads, n_bytes
        return 0, 0


#: The requirement that every worker satisfies.
NO_REQUIREMENT = MemoryRequirement()
