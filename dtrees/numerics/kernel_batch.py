"""Kernel calls that are recorded once, and then made for many items on a pool without the GIL.

Python code that calls kernels on one item's arrays also works on `ArrayBatch` objects, each of
which stands for an array of every item. `call_kernel` then records the call, and `KernelBatch.run`
makes the recorded calls for each item. The cost in Python depends on neither the number of items
nor, while the threads spin, the number of threads.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types

from dtrees.numerics.intrinsics import (
    add_atomically,
    allocate_on_stack,
    load_atomically,
    pause,
    store_atomically,
)
from dtrees.numerics.native_calls import (
    CALLBACK,
    KERNEL,
    RECORD_WORDS,
    RETURNED_FALSE,
    RETURNED_TRUE,
    TRAMPOLINE,
    ArrayTable,
    RowTable,
    call_address,
    resolve_types,
    store_arguments,
    view_words,
)
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_cluster.thread_pool import (
    BATCH_ADDRESS,
    BATCH_NUMBER,
    IS_AWAKE,
    IS_IN_BATCH,
    PUT_COUNT,
    SpinThreadPool,
)
from dtrees_storage.jit import (
    compile_for_native_calls,
    compute_type_key,
    frequent_kernel,
    get_numba_types,
    inline,
    kernel,
)

#: The words of a running batch. `_NEXT_ITEM` changes often, so it has its own cache line. The
#: addresses of the call records follow `_CALLS`.
_N_ITEMS, _N_THREADS, _N_CALLS, _HAS_FAILED, _NEXT_ITEM, _CALLS = 0, 1, 2, 3, 12, 20
_MAX_SPIN_COUNT = 50_000  # About 1 to 2 ms.
_SPINS_PER_YIELD = 256
#: The calling thread returns to Python at this interval, to handle signals and cancellation.
_RETURN_INTERVAL_NANOSECONDS = 100_000_000
_SLEEP_DURATION = 1 if os.name == "nt" else 50  # In milliseconds on Windows, else microseconds.

_yield_cpu: Any = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)
_sleep: Any = types.ExternalFunction(
    "Sleep" if os.name == "nt" else "usleep", types.void(types.int64)
)
_read_clock: Any = types.ExternalFunction(
    "PyTime_MonotonicRaw", types.int32(types.CPointer(types.int64))
)
_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)

#: By kernel and argument types: the overload of `_fill_record`, and the address of the kernel.
_overloads: dict[tuple[Any, bytes], tuple[Callable[..., int], int]] = {}


class ArrayBatch:
    """Stands for one array of each item of `batch`. Only its leading dimensions can be indexed."""

    __slots__ = ("batch", "table")

    def __init__(self, batch: KernelBatch, table: Any) -> None:
        self.batch, self.table = batch, table

    @property
    def dtype(self) -> np.dtype:
        return self.table.template.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The leading dimensions, followed by the vector of last dimensions."""
        return *self.table.template.shape[:-1], self.table.lengths

    def __len__(self) -> int:
        template = self.table.template
        return len(template) if template.ndim > 1 else int(self.table.lengths.max())

    def __getitem__(self, index: int) -> ArrayBatch:
        template, addresses, lengths, row_offset, is_per_thread = self.table
        row = template[index, :]
        row_offset += index * math.prod(row.shape[:-1])
        table = ArrayTable(row, addresses, lengths, row_offset, is_per_thread)
        return ArrayBatch(self.batch, table)

    def __iter__(self) -> Iterator[ArrayBatch]:
        return map(self.__getitem__, range(len(self)))


class KernelBatch:
    """A sequence of kernel calls to make for each of `n_items` items.

    Arguments that are not an `ArrayBatch` are shared by all items and threads.
    """

    def __init__(self, n_items: int) -> None:
        self._n_items = n_items
        self._record_addresses: list[int] = []
        #: The objects whose memory the records refer to.
        self._references: list[object] = []
        self._errors: list[BaseException] = []

    def view_arrays(
        self,
        addresses: np.ndarray,
        shape: tuple[Any, ...],
        dtype: Any,
        owner: object,
        *,
        is_per_thread: bool = False,
    ) -> Any:
        """Return the `ArrayBatch` at `addresses`, whose memory lives as long as `owner`.

        The last element of `shape` is an integer, or an int64 vector with an element per item.
        """
        self._references.append(owner)
        template, lengths = _get_template(shape[:-1], dtype), shape[-1]
        if lengths.__class__ is not np.ndarray:
            lengths = np.array([lengths], np.int64)
        return ArrayBatch(self, ArrayTable(template, addresses, lengths, 0, is_per_thread))

    def view_rows(self, array: np.ndarray, *, is_per_thread: bool = False) -> Any:
        """Return an argument that stands for `array[index]`, with the item's or thread's index."""
        assert array.flags.c_contiguous
        return ArrayBatch(self, RowTable(array, is_per_thread))

    def add_call(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        prepare_retry: Callable[[int], object] | None = None,
    ) -> None:
        """Record a call of the kernel `function`. See `call_kernel` for `prepare_retry`."""
        arguments = tuple(
            [value.table if value.__class__ is ArrayBatch else value for value in arguments]
        )
        key = function, compute_type_key(arguments)
        record = np.empty(RECORD_WORDS, np.int64)
        if key not in _overloads:
            argument_types = get_numba_types((record, 0, 0, arguments))
            address = compile_for_native_calls(function, resolve_types(argument_types[-1]))
            _overloads[key] = _fill_record.compile(argument_types), address  # type: ignore[attr-defined]
        fill_record, address = _overloads[key]
        callback = prepare_retry and _make_callback(prepare_retry, self._errors)
        callback_address = ctypes.cast(callback, ctypes.c_void_p).value if callback else 0
        self._record_addresses.append(fill_record(record, address, callback_address, arguments))
        self._references.append((record, arguments, callback))

    def run(self, thread_pool: SpinThreadPool, max_threads: int) -> None:
        """Make the calls in order for each item. Each thread takes one item at a time."""
        n_threads = min(max_threads, thread_pool.n_threads, self._n_items)
        header = [self._n_items, n_threads, len(self._record_addresses)] + [0] * (_CALLS - 3)
        state, signals = np.array(header + self._record_addresses), thread_pool.signals
        try:
            if n_threads > 1:
                thread_pool.spin_wait = spin_wait
                if _publish_batch(state, signals):
                    thread_pool.wake_threads(n_threads)
            while not _run_on_caller(state, signals):
                raise_if_cancelled(thread_pool.cancelled)
        except BaseException:
            _stop_batch(state, signals)
            raise
        if self._errors:
            raise self._errors[0]
        if state[_HAS_FAILED]:
            raise IndexError("A kernel of a batch accessed an array out of bounds.")


def call_kernel(
    function: Any,
    *arguments: Any,
    prepare_retry: Callable[[int], object] | None = None,
    thread_index: int = 0,
) -> None:
    """Call the kernel `function`, or record the call if an argument is an `ArrayBatch`.

    If the kernel returns True, it is called again after `prepare_retry(thread_index)`. A batch
    passes the index of the thread that made the call.
    """
    for argument in arguments:
        if argument.__class__ is ArrayBatch:
            argument.batch.add_call(function, arguments, prepare_retry)
            return
    while function(*arguments):
        assert prepare_retry is not None
        prepare_retry(thread_index)


def call_for_each_row(
    function: Any,
    rows: np.ndarray,
    arguments: tuple[Any, ...],
    thread_pool: SpinThreadPool,
    max_threads: int,
) -> None:
    """Call the kernel `function(row, *arguments)` for each of `rows`, in parallel."""
    if len(rows) == 1:
        function(rows[0], *arguments)
    elif len(rows):
        batch = KernelBatch(len(rows))
        batch.add_call(function, (batch.view_rows(rows), *arguments))
        batch.run(thread_pool, max_threads)


@functools.lru_cache
def _get_template(leading_dimensions: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.empty((*leading_dimensions, 0), dtype)


def _make_callback(function: Callable[[int], object], errors: list[BaseException]) -> Any:
    """Return a C function that calls `function(thread_index)`, and returns whether it succeeded."""

    def call_function(record_address: int, item_index: int, thread_index: int) -> bool:
        try:
            function(thread_index)
        except BaseException as error:
            errors.append(error)
        return not errors

    return _Callback(call_function)


@kernel
def _fill_record(record: np.ndarray, address: int, callback_address: int, arguments: Any) -> int:
    """Describe a call of the kernel at `address` in `record`, and return the record's address."""
    record[TRAMPOLINE] = store_arguments(record, arguments)
    record[KERNEL], record[CALLBACK] = address, callback_address
    return np.int64(record.ctypes.data)  # type: ignore[return-value]


@frequent_kernel()
def _publish_batch(state: np.ndarray, signals: np.ndarray) -> bool:
    """Let the spinning threads join the batch. Return whether one of its threads is asleep."""
    store_atomically(signals[0], BATCH_ADDRESS, np.int64(state.ctypes.data))
    add_atomically(signals[0], BATCH_NUMBER, 1)
    n_awake = 0
    for thread_index in range(1, state[_N_THREADS]):
        n_awake += load_atomically(signals[thread_index], IS_AWAKE)
    return n_awake < state[_N_THREADS] - 1


@frequent_kernel()
def _run_on_caller(state: np.ndarray, signals: np.ndarray) -> bool:
    """Process items for a limited time as thread 0. Return whether the batch has ended."""
    clock = allocate_on_stack(1, np.int64)
    _read_clock(clock)
    deadline = clock[0] + _RETURN_INTERVAL_NANOSECONDS
    while _process_next_item(state, 0):
        _read_clock(clock)
        if clock[0] > deadline:
            return False
    _stop_batch(state, signals)
    return True


@kernel
def _stop_batch(state: np.ndarray, signals: np.ndarray) -> None:
    """Skip the remaining items, and wait until no other thread can access the batch."""
    store_atomically(state, _NEXT_ITEM, state[_N_ITEMS])
    store_atomically(signals[0], BATCH_ADDRESS, 0)
    n_spins = 0
    for thread_index in range(1, len(signals)):
        while load_atomically(signals[thread_index], IS_IN_BATCH):
            n_spins += 1
            if n_spins > _MAX_SPIN_COUNT:
                _sleep(_SLEEP_DURATION)
            else:
                _spin_once(n_spins)


@frequent_kernel()
def spin_wait(signals: np.ndarray, thread_index: int, put_count: int, should_spin: bool) -> bool:
    """Implement `dtrees_cluster.thread_pool.SpinWait`."""
    shared_signals, thread_signals = signals[0], signals[thread_index]
    batch_number, n_spins = -1, 0
    while True:
        if load_atomically(shared_signals, BATCH_NUMBER) != batch_number:
            store_atomically(thread_signals, IS_AWAKE, 1)
            batch_number, n_spins = load_atomically(shared_signals, BATCH_NUMBER), 0
            _join_batch(signals, thread_index)
        if load_atomically(thread_signals, PUT_COUNT) != put_count:
            return False
        n_spins += 1
        if should_spin and n_spins <= _MAX_SPIN_COUNT:
            _spin_once(n_spins)
            continue
        # Either this thread then sees a new batch, or its publisher sees that it is asleep.
        store_atomically(thread_signals, IS_AWAKE, 0)
        if load_atomically(shared_signals, BATCH_NUMBER) == batch_number:
            return should_spin


@inline
def _spin_once(n_spins: int) -> None:
    pause()
    if n_spins % _SPINS_PER_YIELD == 0:
        _yield_cpu()  # On a busy machine, the awaited thread may be queued on this core.


@inline
def _join_batch(signals: np.ndarray, thread_index: int) -> None:
    store_atomically(signals[thread_index], IS_IN_BATCH, 1)
    address = load_atomically(signals[0], BATCH_ADDRESS)
    if address:
        state = view_words(address, _CALLS + view_words(address, _CALLS)[_N_CALLS])
        while thread_index < state[_N_THREADS] and _process_next_item(state, thread_index):
            pass
    store_atomically(signals[thread_index], IS_IN_BATCH, 0)


@inline
def _process_next_item(state: np.ndarray, thread_index: int) -> bool:
    """Make all calls for one item. Return False if no item was left or a call failed."""
    item_index = add_atomically(state, _NEXT_ITEM, 1)
    if item_index >= state[_N_ITEMS]:
        return False
    for address in state[_CALLS:]:
        record = view_words(address, RECORD_WORDS)
        result = RETURNED_TRUE
        while result == RETURNED_TRUE:
            result = call_address(record[TRAMPOLINE], address, item_index, thread_index)
            if result == RETURNED_TRUE and not (
                record[CALLBACK]
                and call_address(record[CALLBACK], address, item_index, thread_index)
            ):
                break
        if result != RETURNED_FALSE:
            state[_HAS_FAILED] = 1
            store_atomically(state, _NEXT_ITEM, state[_N_ITEMS])
            return False
    return True
