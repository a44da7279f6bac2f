"""The temporary arrays of a thread, and of all threads of a kernel batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dtrees.numerics.kernel_batch import KernelBatch
from dtrees_storage.resources import allocate_bytes

_NO_BUFFER = np.zeros(0, np.uint8), 0


class UnbatchableError(Exception):
    """Aborts the recording of a batch. Its tiles are then processed one at a time."""


class Workspace:
    """One thread's temporary arrays, reused to avoid the page faults of new allocations."""

    def __init__(self, thread_index: int = 0) -> None:
        self.thread_indices: Sequence[int] = (thread_index,)
        #: By name: a uint8 buffer, and its address.
        self.buffers: dict[str, tuple[np.ndarray, int]] = defaultdict(lambda: _NO_BUFFER)

    def get_array(self, name: str, shape: tuple[Any, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized array. A later call with the same `name` may overwrite it."""
        try:
            return np.ndarray(shape, dtype, self.buffers[name][0])
        except TypeError:  # The buffer is too small.
            del self.buffers[name]
            buffer = allocate_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
            self.buffers[name] = buffer, buffer.ctypes.data
            return np.ndarray(shape, dtype, buffer)

    def select_thread_row(self, array: np.ndarray) -> np.ndarray:
        """Return this thread's element of an `array` whose first index is the thread."""
        return array[self.thread_indices[0]]

    def require_unbatched(self) -> None:
        """Must precede any access to arrays that is not a `call_kernel`."""

    def clear(self) -> None:
        self.buffers.clear()


class BatchWorkspace(Workspace):
    """Provides the arrays of all `workspaces` as one `ArrayBatch`, for recording a batch."""

    def __init__(self, batch: KernelBatch, workspaces: Sequence[Workspace]) -> None:
        self.thread_indices = range(len(workspaces))
        self._batch, self._workspaces = batch, workspaces

    def get_array(self, name: str, shape: tuple[Any, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an `ArrayBatch`. The last element of `shape` may be a vector, indexed by item."""
        length = max(shape[-1].data) if shape[-1].__class__ is np.ndarray else shape[-1]
        n_bytes = math.prod(shape[:-1], start=length * np.dtype(dtype).itemsize)
        for workspace in self._workspaces:
            if workspace.buffers[name][0].size < n_bytes:
                workspace.get_array(name, (n_bytes,), np.uint8)
        buffers = [workspace.buffers[name] for workspace in self._workspaces]
        addresses = np.array([address for _, address in buffers])
        return self._batch.view_arrays(addresses, shape, dtype, buffers, is_per_thread=True)

    def select_thread_row(self, array: np.ndarray) -> np.ndarray:
        return self._batch.view_rows(array, is_per_thread=True)

    def require_unbatched(self) -> None:
        raise UnbatchableError
