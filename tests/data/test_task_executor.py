import pytest

from dtrees.data.task_executor import (
    MAX_ATTEMPTS,
    DataLostError,
    recompute_outputs,
    retry_on_data_loss,
)
from dtrees_cluster.errors import RepeatedFaultError


def test_retry_returns_the_result_if_only_the_last_attempt_succeeds():
    def fail_until_last_attempt(n_failures):
        if n_failures < MAX_ATTEMPTS - 1:
            raise DataLostError
        return n_failures

    assert retry_on_data_loss("Ingest", fail_until_last_attempt) == MAX_ATTEMPTS - 1


def test_repeated_data_loss_raises_with_the_operation_and_the_last_cause():
    def raise_data_lost_error(n_failures):
        raise DataLostError(f"Block {n_failures} was lost.")

    with pytest.raises(RepeatedFaultError, match=r"Ingest failed.* 5 consecutive.*Block 4 was"):
        retry_on_data_loss("Ingest", raise_data_lost_error)


def test_a_recomputed_output_that_differs_from_the_lost_output_raises():
    def compute_squares(indices):
        return [index**2 for index in indices]

    recompute_outputs({2: 4, 5: 25}, compute_squares, "partition {}".format)
    with pytest.raises(ValueError, match=r"partition 5 was lost.*different rows"):
        recompute_outputs({2: 4, 5: 24}, compute_squares, "partition {}".format)
