"""Fit a BinMapper, and transpose and decode binned rows."""

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.binning.bin_mapper import BinningConfig
from dtrees.binning.transposed_bins import CHUNK_ROWS
from dtrees.data.inputs import FitInput, open_inputs
from dtrees.estimators.parameter_validation import make_initial_features
from dtrees.training.job import JobRunner
from dtrees.training.preparation import compute_fit_statistics, fit_bin_mapper


def build_bin_mapper(X, weights=None, max_bins=255, n_threads=2):
    with open_inputs([FitInput(X, np.zeros(X.shape[0]), weights)], n_threads=n_threads) as inputs:
        binning = BinningConfig(make_initial_features(inputs.tables[0], None), max_bins)

        def run_driver(worker_group):
            return fit_bin_mapper(
                worker_group, binning, compute_fit_statistics(worker_group, False).all_rows, None, 1
            )

        return JobRunner(inputs, n_threads, None, None, None).run(run_driver)


def decode_bins(buffer, layout, n_rows):
    """Return the (rows, columns) bins. This is a reference decoder for `bin_layout`."""
    binned = BinnedRows.view(buffer, layout, n_rows)
    records = binned.records[: n_rows * layout.record_bytes].reshape(n_rows, -1).astype(int)
    bins = np.empty((n_rows, len(layout.columns)), int)
    for column, location in enumerate(layout.columns):
        if location["width"]:
            offset, width = location["byte"], location["width"]
            code = records[:, offset : offset + width] @ [1, 256][:width]
            bins[:, column] = code // location["divisor"] % location["radix"]
        else:
            rows = np.repeat(np.arange(n_rows), np.diff(binned.sparse_indptr))
            codes = binned.sparse_bins.astype(int) - location["start"]
            is_in_column = (codes >= 0) & (codes < location["radix"])
            bins[:, column] = location["default"]
            bins[rows[is_in_column], column] = codes[is_in_column]
    return bins


def transpose_bins(buffer, layout, n_rows):
    """Return a transposed copy of a row-major tile. This is a reference for `transposed_bins`."""
    binned, n_padding_rows = BinnedRows.view(buffer, layout, n_rows), -n_rows % CHUNK_ROWS
    records = binned.records[: n_rows * layout.record_bytes].reshape(n_rows, -1)
    chunks = np.pad(records, [(0, n_padding_rows), (0, 0)]).reshape(-1, CHUNK_ROWS, len(records.T))
    new_buffer = BinnedRows.allocate(layout, n_rows + n_padding_rows, len(binned.sparse_bins))
    transposed = BinnedRows.view(new_buffer, layout, n_rows + n_padding_rows)
    transposed.records[: chunks.size] = chunks.transpose(0, 2, 1).ravel()
    transposed.sparse_indptr[: len(binned.sparse_indptr)] = binned.sparse_indptr
    transposed.sparse_bins[:] = binned.sparse_bins
    return new_buffer
