"""Read and validate the targets, weights and base margins, and resolve the class weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.blocks import MetadataColumn, RowBatch
from dtrees.model.categories import compute_category_codes
from dtrees.numerics.summation import count_values

#: The maximum magnitude of targets, weights and base margins, so that gradients are finite in
#: float32 and their squares are finite in float64.
MAX_ABS_VALUE = 1e30

MULTILABEL_REQUIREMENT = (
    "With several target columns, a classifier is multi-label and requires 0, 1 or booleans. "
    "For targets with other classes, fit one classifier per column."
)

_ARGUMENT_NAMES = {
    "target": "the target y",
    "weight": "sample_weight",
    "base_margin": "base_margin",
}


def read_numbers(rows: RowBatch, metadata_kind: MetadataColumn) -> np.ndarray:
    """Return the (columns, rows) float64 values. Raise ValueError if any is invalid."""
    numbers = np.empty((len(rows.metadata_columns[metadata_kind]), len(rows.ids)))
    for values, column in zip(numbers, rows.metadata_columns[metadata_kind], strict=True):
        try:
            values[:] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            hint = " To predict labels, use a classifier." if metadata_kind == "target" else ""
            raise ValueError(
                f"Expected numbers in {_ARGUMENT_NAMES[metadata_kind]}: {error}.{hint}"
            ) from None
        reject_invalid_rows(rows, metadata_kind, ~np.isfinite(values), "missing, NaN or infinite")
        reject_invalid_rows(
            rows, metadata_kind, np.abs(values) > MAX_ABS_VALUE, f"beyond ±{MAX_ABS_VALUE:g}"
        )
    return numbers


def read_weights(rows: RowBatch) -> np.ndarray | None:
    """Return the (rows,) weights, or None if the rows are unweighted."""
    if "weight" not in rows.metadata_columns:
        return None
    (weights,) = read_numbers(rows, "weight")
    reject_invalid_rows(rows, "weight", weights < 0, "negative")
    return weights


def read_labels(rows: RowBatch) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct labels, and each row's index into them."""
    (column,) = rows.metadata_columns["target"]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.null_count or pa.types.is_floating(column.type):
        is_missing = pc.is_null(column, nan_is_null=True).to_numpy(zero_copy_only=False)
        reject_invalid_rows(rows, "target", is_missing, "missing or NaN")
    if pa.types.is_floating(column.type):
        (numbers,) = read_numbers(rows, "target")
        if len(non_integers := numbers[numbers != np.floor(numbers)]):
            raise ValueError(
                f"Unknown label type: continuous. The target y contains {non_integers[0]}, but a "
                f"classifier needs labels. {_suggest_regressor(numbers)}"
            )
        column = pa.array(numbers + 0.0)  # Arrow treats -0.0 and 0.0 as distinct labels.
    return _encode_small_integers(column) or _encode_by_hashing(column)


def check_indicators(targets: np.ndarray) -> None:
    """Raise ValueError unless all (labels, rows) multi-label `targets` are 0 or 1."""
    if (is_invalid := (targets != 0) & (targets != 1)).any():
        column_index, row_index = np.unravel_index(is_invalid.argmax(), targets.shape)
        raise ValueError(
            f"Column {column_index} (zero-based) of y contains "
            f"{targets[column_index, row_index]}. {MULTILABEL_REQUIREMENT} "
            f"{_suggest_regressor(targets)}"
        )


def check_probabilities(targets: np.ndarray) -> None:
    """Raise ValueError unless all soft labels in `targets` are in [0, 1]."""
    if len(invalid_targets := targets[(targets < 0) | (targets > 1)]):
        raise ValueError(
            f"The target y contains {invalid_targets[0]}, but the log loss of a regressor "
            "requires targets from 0 to 1. Rescale y, or use a classifier for class labels."
        )


def _suggest_regressor(targets: np.ndarray) -> str:
    if targets.min() < 0 or targets.max() > 1:
        return "To predict numbers, use a regressor."
    return (
        "To predict numbers, use a regressor: for soft labels from 0 to 1, "
        "GradientBoostingRegressor(loss='log_loss')."
    )


def _encode_by_hashing(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _encode_small_integers(column: pa.Array) -> tuple[pa.Array, np.ndarray] | None:
    """Return the result of `read_labels`, or None unless all labels are integers from 0 to 255."""
    dtype = column.type
    if not (pa.types.is_boolean(dtype) or pa.types.is_integer(dtype) or dtype == pa.float64()):
        return None
    values = (column.cast(pa.uint8()) if pa.types.is_boolean(dtype) else column).to_numpy()
    if values.min(initial=0) < 0 or (max_value := int(values.max(initial=0))) > 255:
        return None
    integers = values.astype(np.intp)
    is_present = count_values(integers, max_value + 1) > 0
    indices = integers if is_present.all() else (np.cumsum(is_present) - 1).take(integers)
    return pa.array(np.flatnonzero(is_present)).cast(dtype), indices


def read_class_indices(
    rows: RowBatch, class_labels: pa.Array, fallback_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's index in `class_labels`, with shape (1, rows).

    If the label of row i is not in `class_labels`, its index is `fallback_indices[i]`. Raise
    ValueError if a label is unknown and `fallback_indices` is None, or if the label type is
    incompatible with `class_labels`.
    """
    labels, indices = read_labels(rows)
    try:
        codes = compute_category_codes(labels, class_labels)
    except ValueError:
        codes, fallback_indices = np.full(len(labels), -1), None
    if codes.min(initial=0) >= 0:
        return codes.astype(np.uint16).take(indices)[np.newaxis]
    if fallback_indices is None:
        raise ValueError(
            f"The label {labels[codes.argmin()].as_py()!r} is not among the classes of the "
            "training rows. Remove its rows, or add some of them to the training set."
        )
    return np.where(codes[indices] < 0, fallback_indices, codes[indices]).astype(np.uint16)[
        np.newaxis
    ]


def reject_invalid_rows(
    rows: RowBatch, metadata_kind: MetadataColumn, is_invalid: np.ndarray, reason: str
) -> None:
    """Raise ValueError for the first row where `is_invalid` is true, if any."""
    if is_invalid.any():
        raise ValueError(
            f"In row {rows.ids[is_invalid.argmax()]} (zero-based), "
            f"{_ARGUMENT_NAMES[metadata_kind]} is {reason}. Correct or remove such rows."
        )


@dataclass(frozen=True)
class ClassInfo:
    """The class labels of a classifier, and the weights of the classes."""

    labels: pa.Array
    #: The resolved `class_weight` of each class, or None.
    weights: np.ndarray | None
    #: Each class's fraction of the total weight, including `class_weight`.
    fractions: np.ndarray

    @classmethod
    def from_label_weights(
        cls,
        label_weights: Mapping[Any, Fraction],
        class_weight: Mapping[Any, float] | str | None,
        known_labels: Sequence[Any] | None,
    ) -> ClassInfo:
        """Use the sorted labels of the data, or the `known_labels` of a previous model."""
        labels = sorted(label_weights) if known_labels is None else list(known_labels)
        if len(labels) < 2:
            raise ValueError(
                f"The target y has only one class, {labels[0]!r}. A classifier needs two or more."
            )
        total_weight = sum(label_weights.values())
        fractions = np.array(
            [float(label_weights.get(label, 0) / total_weight) for label in labels]
        )
        weights = _resolve_class_weights(class_weight, labels, fractions)
        if weights is not None:
            fractions = fractions * weights
            if not fractions.any():
                raise ValueError(
                    "class_weight makes every weight zero. Set a positive weight for a class in y."
                )
            # `cumsum` adds sequentially, whereas the order of `sum` may depend on the CPU.
            fractions /= np.cumsum(fractions)[-1]
        needs_uint64 = isinstance(labels[-1], int) and labels[-1] >= 2**63
        return cls(pa.array(labels, pa.uint64() if needs_uint64 else None), weights, fractions)


def _resolve_class_weights(
    class_weight: Mapping[Any, float] | str | None, labels: list[Any], fractions: np.ndarray
) -> np.ndarray | None:
    if class_weight is None:
        return None
    if class_weight == "balanced":
        return 1 / (np.count_nonzero(fractions) * np.where(fractions > 0, fractions, 1))
    assert not isinstance(class_weight, str)
    unknown_labels = [label for label in class_weight if label not in labels]
    if unknown_labels and any(label not in class_weight for label in labels):
        raise ValueError(
            f"class_weight has the key {unknown_labels[0]!r}, which is not one of the classes "
            f"{labels[:20]}. Use the class labels as keys."
        )
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)


def read_combined_weights(rows: RowBatch, class_info: ClassInfo | None = None) -> np.ndarray:
    """Return each row's `sample_weight` times its `class_weight`. Both default to 1."""
    weights = read_weights(rows)
    weights = np.ones(len(rows.ids)) if weights is None else weights
    if class_info is None or class_info.weights is None:
        return weights
    return class_info.weights[read_class_indices(rows, class_info.labels)[0]] * weights


def read_targets(rows: RowBatch, class_info: ClassInfo | None) -> np.ndarray:
    """Return (1, rows) class indices, or (targets, rows) numbers if `class_info` is None."""
    return (
        read_numbers(rows, "target")
        if class_info is None
        else read_class_indices(rows, class_info.labels)
    )
