"""Conversion and validation of the targets and weights of a block."""

import numpy as np
import pyarrow as pa
import pytest

from dtrees.data.blocks import RowBatch
from dtrees.training.labels import read_class_indices, read_labels, read_numbers, read_weights


def make_rows(**columns):
    """Return three rows with the ids 10, 11 and 12."""
    metadata_columns = {field: [pa.array(values)] for field, values in columns.items()}
    return RowBatch(np.arange(10, 13, dtype=np.uint64), np.empty((3, 0)), metadata_columns)


@pytest.mark.parametrize("value", [None, np.nan, np.inf])
def test_a_non_finite_target_is_reported_with_its_row_id(value):
    with pytest.raises(ValueError, match=r"row 11 .* the target y is missing, NaN or infinite"):
        read_numbers(make_rows(target=[1.0, value, 3.0]), "target")


def test_zero_weights_are_accepted_and_negative_weights_are_rejected():
    assert read_weights(make_rows(weight=[0, 2, 1])).tolist() == [0.0, 2.0, 1.0]
    with pytest.raises(ValueError, match=r"row 12 .* sample_weight is negative"):
        read_weights(make_rows(weight=[0, 2, -1]))


def test_negative_zero_and_zero_are_one_label():
    labels, indices = read_labels(make_rows(target=[0.0, 1.0, -0.0]))
    assert (labels.to_pylist(), indices.tolist()) == ([0.0, 1.0], [0, 1, 0])


def test_an_unknown_label_is_rejected_unless_there_is_a_fallback():
    rows, classes = make_rows(target=["b", "c", "a"]), pa.array(["a", "b"])
    assert read_class_indices(rows, classes, fallback_indices=np.array([7, 8, 9])).tolist() == [
        [1, 8, 0]
    ]
    with pytest.raises(ValueError, match="The label 'c' is not among the classes"):
        read_class_indices(rows, classes)


@pytest.mark.parametrize(
    "target",
    [[True] * 3, [7, 2, 7], [3.0, 0.0, 3.0], [255, 256, 0], [-1, 1, 1], [1, 0, 1]],
    ids=str,
)
def test_labels_and_indices_reconstruct_the_target(target):
    labels, indices = read_labels(make_rows(target=target))
    assert len(labels) == len(set(target))
    assert labels.take(indices).equals(pa.array(target))
