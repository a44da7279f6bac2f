import threading

import numpy as np
import pytest

from dtrees.numerics.kernel_batch import KernelBatch, call_kernel
from dtrees_cluster.cancellation import JobCancelledError, cancel_on
from dtrees_cluster.thread_pool import SpinThreadPool
from dtrees_storage.jit import kernel


@kernel
def add_scaled_rows(matrix, factor, offsets, thread_totals):
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            matrix[row, column] = factor * matrix[row, column] + offsets[row]
            thread_totals[0] += 1


@kernel
def negate_values(values):
    for index in range(len(values)):
        values[index] = -values[index]


@kernel
def consume_credit(credits):
    has_credit = credits[0] > 0
    credits[0] -= has_credit
    return not has_credit


@pytest.fixture(params=[1, 2, 16])
def thread_pool(request):
    thread_pool = SpinThreadPool(request.param)
    thread_pool.may_spin = request.param == 2
    yield thread_pool
    thread_pool.close()


def test_the_recorded_calls_are_made_in_order_for_arrays_of_any_length(thread_pool):
    offsets = np.array([10.0, 20.0])
    for _ in range(20):
        originals = [np.arange(2.0 * length).reshape(2, -1) for length in range(1, 200)]
        matrices = [matrix.copy() for matrix in originals]
        addresses = np.array([matrix.ctypes.data for matrix in matrices])
        totals, batch = np.zeros((thread_pool.n_threads, 1), np.int64), KernelBatch(len(matrices))
        arrays = batch.view_arrays(addresses, (2, np.arange(1, 200)), np.float64, matrices)
        call_kernel(
            add_scaled_rows, arrays, 0.5, offsets, batch.view_rows(totals, is_per_thread=True)
        )
        call_kernel(negate_values, arrays[1])
        assert not totals.any()
        batch.run(thread_pool, 16)
        assert totals.sum() == 199 * 200
        expected = (0.5 * np.hstack(originals) + offsets[:, None]) * [[1], [-1]]
        np.testing.assert_array_equal(np.hstack(matrices), expected)


def test_a_kernel_that_returns_true_is_called_again_after_the_callback(thread_pool):
    credits, batch, calls = np.zeros((thread_pool.n_threads, 1), np.int64), KernelBatch(100), []

    def add_credits(thread_index):
        calls.append(thread_index)
        credits[thread_index] += 7

    thread_credits = batch.view_rows(credits, is_per_thread=True)
    call_kernel(consume_credit, thread_credits, prepare_retry=add_credits)
    batch.run(thread_pool, 16)
    assert 7 * len(calls) - credits.sum() == 100


def test_an_error_in_the_callback_ends_the_batch_and_is_raised(thread_pool):
    batch, calls = KernelBatch(1000), []

    def raise_error(thread_index):
        calls.append(thread_index)
        raise OSError("The disk is full.")

    credits = batch.view_rows(np.zeros((1000, 1), np.int64))
    call_kernel(consume_credit, credits, prepare_retry=raise_error)
    with pytest.raises(OSError, match="disk is full"):
        batch.run(thread_pool, 16)
    assert len(calls) <= thread_pool.n_threads


@pytest.mark.parametrize("is_pool_cancelled", [True, False])
def test_cancellation_ends_a_long_batch(thread_pool, is_pool_cancelled):
    batch = KernelBatch(2**62)
    values = batch.view_rows(np.zeros((thread_pool.n_threads, 100)), is_per_thread=True)
    call_kernel(negate_values, values)
    thread_event = threading.Event()
    threading.Timer(
        0.01, (thread_pool.cancelled if is_pool_cancelled else thread_event).set
    ).start()
    with cancel_on(thread_event), pytest.raises(JobCancelledError):
        batch.run(thread_pool, 16)
