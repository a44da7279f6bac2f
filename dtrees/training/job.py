"""The training job, and its runner in the client process."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtrees.data.allocator import limit_retained_memory
from dtrees.data.blocks import (
    BlockTable,
)
from dtrees.data.inputs import OpenedInputs
from dtrees.data.memory_planner import estimate_fit_budget
from dtrees.data.task_executor import has_default_budget
from dtrees.model.ensemble import Ensemble
from dtrees.training.context import (
    JobInputs,
    SplitKeyFunction,
    TrainingContext,
)
from dtrees_cluster.protocol import (
    Driver,
    Listener,
    WorkerGroup,
    WorkerResources,
    run_job_on_threads,
)
from dtrees_storage.jit import compile_in_subprocess
from dtrees_storage.temporary import ScratchPaths


@dataclass(frozen=True)
class TrainingJob(JobInputs):
    """Implements `Job` for a fit."""

    @property
    def block_costs(self) -> list[int]:
        return [block.max_rows * self.is_training(index) for index, block in enumerate(self.blocks)]

    def get_block_name(self, block_index: int) -> str:
        return self.blocks[block_index].name

    def create_context(self, resources: WorkerResources) -> TrainingContext:
        return TrainingContext(self, resources)


@dataclass(frozen=True)
class JobRunner:
    """Runs a driver over `inputs`, on `inputs.client` if it is set and locally otherwise."""

    inputs: OpenedInputs
    n_threads: int
    #: The thread count per Dask worker, or None for all of its threads.
    worker_threads: int | None
    memory_budget: int | str | None
    scratch: ScratchPaths
    #: The row subsets set by `with_tables`, which replace `inputs.tables`.
    subset_tables: Sequence[BlockTable] | None = None
    compute_split_keys: SplitKeyFunction | None = None

    @property
    def tables(self) -> Sequence[BlockTable]:
        return self.subset_tables or self.inputs.tables

    def with_tables(self, *tables: BlockTable) -> JobRunner:
        """Return a runner over `tables`, each a row subset of the same training blocks."""
        return replace(self, subset_tables=tables)

    def run[Result](
        self,
        driver: Driver[Result],
        listener: Listener = lambda message: None,
        previous_model: Ensemble | None = None,
        user_function: Callable[..., Any] | None = None,
    ) -> Result:
        tables, client = self.tables, self.inputs.client
        job = TrainingJob(
            tables,
            self.memory_budget,
            self.scratch,
            previous_model,
            user_function,
            self.compute_split_keys,
        )
        if client is None or not job.blocks:
            return run_job_on_threads(job, driver, listener, self.n_threads)
        from dtrees_cluster.remote import run_on_dask  # Local fits must not import Dask.

        rebuild = self._rebuild_blocks if self.inputs.rebuild_blocks else None
        driver = functools.partial(_run_on_scheduler, driver, self.memory_budget)
        return run_on_dask(
            client,
            job,
            driver,
            listener,
            n_threads=self.worker_threads,
            rebuild=rebuild,
            has_capacity=self._make_capacity_check(),
        )

    def _make_capacity_check(self) -> Callable[[Any], bool] | None:
        """Return a test of whether a worker's default budget suffices, if the fit uses it."""
        if self.memory_budget is not None:
            return None
        table = self.tables[0]
        may_be_sparse = not table.n_table_columns
        required_bytes = estimate_fit_budget(len(table.schema), may_be_sparse, 0, 0)
        return functools.partial(has_default_budget, required_bytes)

    def _rebuild_blocks(self, block_indices: Sequence[int]) -> None:
        assert self.inputs.rebuild_blocks is not None
        if self.subset_tables:
            # Each subset table has one block per input block, so map back to input indices.
            block_indices = sorted(
                {block_index % len(self.subset_tables[0].blocks) for block_index in block_indices}
            )
        self.inputs.rebuild_blocks(block_indices)


def _run_on_scheduler[Result](
    driver: Driver[Result], memory_budget: int | str | None, worker_group: WorkerGroup
) -> Result:
    with compile_in_subprocess(), limit_retained_memory(memory_budget):
        return driver(worker_group)
