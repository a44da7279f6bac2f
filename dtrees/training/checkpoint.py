"""Checkpoint writing, progress reporting and data fingerprints, shared by all trainers."""

import contextlib
import logging
import operator
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.binning.bin_mapper import BinMapper
from dtrees.binning.transposed_bins import restore_row_major
from dtrees.numerics.random import derive_salt, hash_array, mix_bits
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.jit import kernel
from dtrees_storage.progress import show_progress
from dtrees_storage.urls import redact_secrets

CHECKPOINT_VERSION = 2
#: The minimum delay after a write, as a multiple of the write's duration. This limits writing to
#: about 5% of the fit time.
_WRITE_INTERVAL_FACTOR = 20


class ThrottledCheckpoint:
    """Base class of checkpoint files, rewritten at intervals proportional to the write time."""

    format_name: ClassVar[str]

    def __init__(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
    ) -> None:
        self._path, self._storage_options = os.fspath(path), storage_options or {}
        self._next_write_time, self._is_saved = 0.0, True

    def flush(self) -> None:
        """Write the file now if it has unsaved changes."""
        if not self._is_saved:
            start_time = time.monotonic()
            self._write_checkpoint()
            self._is_saved = True
            end_time = time.monotonic()
            self._next_write_time = end_time + _WRITE_INTERVAL_FACTOR * (end_time - start_time)

    def log_resume(self, restored_work: str) -> None:
        message = "Resuming from the checkpoint %s, which contains %s."
        logging.getLogger("dtrees").info(message, redact_secrets(self._path), restored_work)

    def make_error(self, reason: str) -> ValueError:
        location = redact_secrets(self._path)
        return ValueError(
            f"The checkpoint {location!r} {reason}. To restart, delete it or pass another path."
        )

    def _validate_format(self, header: Mapping[str, Any]) -> None:
        name, latest_version = self.format_name, CHECKPOINT_VERSION
        if header["format"] != name or header["version"] not in (1, latest_version):
            raise ValueError(f"this release reads only {name} versions 1 and {latest_version}")

    def _validate_fingerprints(
        self, stored_fingerprints: Mapping[str, Any], **fingerprints: str
    ) -> None:
        for name, fingerprint in fingerprints.items():
            if stored_fingerprints.get(name) != fingerprint:
                raise self.make_error(f"was created with different {name}")

    def _mark_modified(self) -> None:
        self._is_saved = False
        if time.monotonic() >= self._next_write_time:
            self.flush()

    def _write_checkpoint(self) -> None:
        raise NotImplementedError


class FitListener:
    """Displays the phase names that a driver reports. `_handle_result` receives other messages."""

    @contextlib.contextmanager
    def track_progress(
        self,
        total: int | None,
        unit: str,
        verbose: int | None,
        checkpoint: ThrottledCheckpoint | None,
    ) -> Iterator[None]:
        """Show a progress bar, and flush `checkpoint` on exit, even after an exception."""
        with show_progress("checking rows", total, unit, verbose) as self.progress:
            try:
                yield
            finally:
                if checkpoint:
                    checkpoint.flush()

    def __call__(self, message: Any) -> Any:
        handler = self.progress.set_phase if isinstance(message, str) else self._handle_result
        return handler(message)

    def _handle_result(self, message: Any) -> Any:
        raise NotImplementedError


def compute_data_fingerprint(worker_group: WorkerGroup, bin_mapper: BinMapper, version: int) -> str:
    """Return a fingerprint of `bin_mapper` and all rows, as defined by checkpoint `version`."""
    is_version_1 = version == 1
    prefix = bin_mapper.compute_version_1_fingerprint() if is_version_1 else bin_mapper.fingerprint
    return f"{prefix} {worker_group.sum(FingerprintStep(version))[0]:x}"


@dataclass(frozen=True)
class FingerprintStep:
    """Sums a hash of each row, so the result is independent of the partitioning.

    The step must run before the first boosting round, which deletes the tiles' "offsets" arrays.
    """

    checkpoint_version: int
    phase = "bin"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        def hash_tile(tile: Tile) -> np.ndarray:
            with context.store.open(tile.key, ["bins", *tile.row_arrays]) as arrays:
                row_hashes = _hash_rows(context, tile, arrays, self.checkpoint_version)
            return row_hashes.view(np.int64).sum(keepdims=True)

        evaluation_tiles = context.get_tiles(block_indices, is_training=False)
        tiles = context.get_tiles(block_indices) + evaluation_tiles
        return context.reduce_tiles(tiles, ["bins"], hash_tile, operator.add, np.zeros(1, np.int64))


def _hash_rows(
    context: TrainingContext, tile: Tile, arrays: dict[str, np.ndarray], checkpoint_version: int
) -> np.ndarray:
    layout = context.config.bin_mapper.layout
    hashes = hash_array(arrays["keys"].astype(np.uint64), tile.table_index)
    for name in ("targets", "weights", "offsets"):
        # These names are salts, so renaming them invalidates checkpoints. Version 1 has one salt
        # for all three arrays, so it does not distinguish weights from offsets.
        array_salt = len(name) if checkpoint_version == 1 else derive_salt(name)
        for values in np.atleast_2d(arrays[name]) if name in arrays else ():
            hashes = hash_array(hashes + values.astype(np.float64).view(np.uint64), array_salt)
    if "queries" in arrays:
        # Query codes depend on the block, so hash the key of each query's first row instead.
        _, first_rows, query_indices = np.unique(
            arrays["queries"], return_index=True, return_inverse=True
        )
        hashes = hash_array(hashes + arrays["keys"][first_rows][query_indices], 0)
    bins = arrays["bins"]
    if tile.is_transposed:
        bins = restore_row_major(bins, layout, tile.n_rows)
    _hash_bins(BinnedRows.view(bins, layout, tile.n_rows), layout.record_bytes, hashes)
    return hashes


@kernel
def _hash_bins(binned: BinnedRows, record_bytes: int, row_hashes: np.ndarray) -> None:
    """Mix the bins of each row into the (rows,) uint64 `row_hashes`."""
    multiplier = np.uint64(0x100000001B3)  # The 64-bit FNV prime.
    for row in range(len(row_hashes)):
        bits = row_hashes[row]
        for code in binned.records[row * record_bytes : (row + 1) * record_bytes]:
            bits = (bits ^ code) * multiplier
        if len(binned.sparse_indptr):
            start, stop = binned.sparse_indptr[row], binned.sparse_indptr[row + 1]
            for sparse_bin in binned.sparse_bins[start:stop]:
                bits = (bits ^ sparse_bin) * multiplier
        row_hashes[row] = mix_bits(bits)
