"""Helpers that read all rows of a `BlockTable` through a job, as training does."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dtrees.data.inputs import FitInput, open_inputs
from dtrees.data.materialization import BlockReader
from dtrees_cluster.protocol import run_job_on_threads
from dtrees_cluster.remote import run_on_dask
from dtrees_cluster.statistics import ContextUsage
from dtrees_storage.temporary import ScratchDirectories


def make_sample_frame(n_rows=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": rng.integers(0, 800, n_rows) / 8,
            "id": np.arange(n_rows) + 2**60,
            "city": np.sort(rng.choice(["Oslo", "Rome", "Lima"], n_rows)),
            "label": rng.choice(["no", "yes"], n_rows),
        }
    )


def write_files(frame, directory, n_files=3, suffix="parquet"):
    directory.mkdir(exist_ok=True)
    for file_index, row_indices in enumerate(np.array_split(np.arange(len(frame)), n_files)):
        write_file = getattr(frame.iloc[row_indices], f"to_{suffix}")
        write_file(directory / f"{file_index}.{suffix}", index=False)
    return directory


def make_expected_rows(X, *metadata_columns, ids=None):
    """Return a tuple (row id, feature values, metadata values) for each row of `X`.

    `metadata_columns` are 1-D, in the alphabetical order of their field names.
    """
    values = X.toarray() if scipy.sparse.issparse(X) else X
    values = values.astype(object).values if isinstance(values, pd.DataFrame) else values
    ids = range(len(values)) if ids is None else ids
    metadata_rows = map(list, zip(*metadata_columns, strict=True))
    return list(zip(ids, values.tolist(), metadata_rows, strict=True))


def convert_to_tuples(batch):
    """Convert a `RowBatch` to the format of `make_expected_rows`."""
    values = batch.features
    if isinstance(values, pa.Table):
        values = [list(row.values()) for row in values.to_pylist()]
    else:
        values = (values.toarray() if scipy.sparse.issparse(values) else values).tolist()
    metadata = [
        column.to_pylist()
        for field in sorted(batch.metadata_columns)
        for column in batch.metadata_columns[field]
    ]
    metadata_rows = map(list, zip(*metadata, strict=True))
    return list(zip(batch.ids.tolist(), values, metadata_rows, strict=True))


@dataclass
class ReadJob:
    table: object

    @property
    def block_costs(self):
        return [block.max_rows for block in self.table.blocks]

    def get_block_name(self, block_index):
        return self.table.blocks[block_index].name

    def create_context(self, resources):
        return ReadContext(self.table, resources)


class ReadContext(BlockReader):
    def __init__(self, table, resources):
        self.scratch = ScratchDirectories(resources.local_directory)
        self.n_features = len(table.schema)
        self.n_threads = resources.thread_pool.n_threads
        super().__init__(table.blocks, resources, self.scratch)

    def get_usage(self):
        return ContextUsage(self.n_threads)

    def retain_blocks(self, blocks):
        pass

    def close(self):
        super().close()
        self.scratch.close()


class ReadRowsStep:
    phase = "sketch"

    def run(self, context, blocks):
        batches = (
            context.read_block(block_index, range(context.n_features)) for block_index in blocks
        )
        return [row for batch in batches for row in convert_to_tuples(batch)]

    def merge(self, first, second):
        return first + second


def collect_rows(worker_group):
    return sorted(worker_group.merge(ReadRowsStep()))


def read_table_rows(table, opened=None):
    if opened and opened.client:
        job = ReadJob(table)
        return run_on_dask(opened.client, job, collect_rows, print, rebuild=opened.rebuild_blocks)
    return run_job_on_threads(ReadJob(table), collect_rows, print, n_threads=2)


def read_input_rows(*arguments, client=None, **options):
    """Open a `FitInput` with these arguments, and return all its rows."""
    with open_inputs([FitInput(*arguments, **options)], n_threads=2, client=client) as opened:
        return read_table_rows(opened.tables[0], opened)


def make_table(*arguments, n_threads=2, model_features=None, memory_budget=None, **options):
    """Open an input, close it and return its table.

    Blocks that were backed by temporary files can no longer be read.
    """
    inputs = [FitInput(*arguments, **options)]
    with open_inputs(
        inputs, n_threads=n_threads, model_features=model_features, memory_budget=memory_budget
    ) as opened:
        return opened.tables[0]
