"""Picklable functions that compute predictions from rows and margins.

Workers import this module, so it must not import scikit-learn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.matrix import FeatureMatrix, is_sparse
from dtrees.data.metadata_columns import is_zero, parse_column_names
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import add_column_name_to_errors, convert_to_floats

#: Takes a model, rows and a thread count, and returns (n_rows, n_outputs) margins.
type MarginFunction = Callable[[Ensemble, FeatureMatrix, int], np.ndarray]
#: Takes a model and its margins, and returns a result for each row.
type OutputFunction = Callable[[Ensemble, np.ndarray], Any]


@dataclass(frozen=True)
class PredictionFunction:
    """Predicts from a feature matrix. Any columns after the features are base margins."""

    ensemble: Ensemble
    compute_margins: MarginFunction
    make_output: OutputFunction
    n_threads: int

    def __call__(self, X: FeatureMatrix) -> Any:
        X, offsets = split_offsets(X, len(self.ensemble.features))
        margins = self.compute_margins(self.ensemble, X, self.n_threads)
        return self.make_output(self.ensemble, margins if offsets is None else margins + offsets)


def split_offsets(X: FeatureMatrix, n_features: int) -> tuple[FeatureMatrix, np.ndarray | None]:
    """Split `X` into its feature columns and its trailing base margin columns.

    The base margins have shape (n_rows, n_outputs), or are None if `X` has only the features.
    """
    if X.shape[1] == n_features:
        return X, None
    if is_sparse(X):
        return X[:, :n_features], _check_finite_offsets(X[:, n_features:].toarray())
    if not isinstance(X, pa.Table):
        return X[:, :n_features], X[:, n_features:]
    with add_column_name_to_errors("base_margin"):
        offsets = np.column_stack([convert_to_floats(column) for column in X.columns[n_features:]])
    return X.select(range(n_features)), _check_finite_offsets(offsets)


def is_base_margin_array(base_margin: object) -> bool:
    """Return whether `base_margin` is an array of values, rather than None, 0 or column names."""
    return not (base_margin is None or is_zero(base_margin) or parse_column_names(base_margin))


def check_margin_count(n_columns: int, ensemble: Ensemble) -> None:
    if n_columns != ensemble.n_outputs:
        raise ValueError(
            f"base_margin has {n_columns} columns, but the model has {ensemble.n_outputs} "
            "outputs. Pass one column for each output."
        )


def convert_offsets(base_margin: object, margins: np.ndarray) -> np.ndarray:
    """Return `base_margin` as a float64 array that can be added to `margins`."""
    offsets = np.ma.filled(np.asanyarray(base_margin, np.float64), np.nan)
    offsets = offsets[:, np.newaxis] if offsets.ndim == 1 else offsets
    if offsets.ndim and offsets.shape != margins.shape:
        raise ValueError(
            f"base_margin has shape {offsets.shape}, but must have shape {margins.shape}."
        )
    return _check_finite_offsets(offsets)


def _check_finite_offsets(offsets: np.ndarray) -> np.ndarray:
    if not np.isfinite(offsets).all():
        raise ValueError(
            "base_margin is missing, NaN or infinite in some rows. Pass a finite base_margin "
            "for every row."
        )
    return offsets


def get_margins(ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
    """Return `margins` unchanged. This is the identity `OutputFunction`."""
    return margins


def squeeze_margins(ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
    """Return `margins`, as a 1-D array if the model has one output."""
    return margins[:, 0] if margins.shape[1] == 1 else margins


def compute_predictions(ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
    """Apply the link function to `margins`. The result is 1-D if the model has one output."""
    return squeeze_margins(ensemble, ensemble.apply_link(margins))


def compute_probabilities(ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
    if margins.shape[1] == 1:  # A binary classifier has one margin, for class 1.
        return ensemble.compute_binary_probabilities(margins)
    return ensemble.apply_link(margins)


def compute_class_indices(margins: np.ndarray) -> np.ndarray:
    return (margins[:, 0] > 0).view(np.uint8) if margins.shape[1] == 1 else margins.argmax(1)


@dataclass(frozen=True)
class LabelOutput:
    """An `OutputFunction` that returns the predicted labels."""

    classes: np.ndarray

    def __call__(self, ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
        return self.classes[compute_class_indices(margins)]


def is_multilabel(ensemble: Ensemble) -> bool:
    return "multilabel" in ensemble.metadata


def get_label_names(ensemble: Ensemble) -> list[Any]:
    """Return the target column names of a multi-label model, or indices if it has no names."""
    return ensemble.metadata["multilabel"]["names"] or list(range(ensemble.n_outputs))


def compute_indicators(ensemble: Ensemble, margins: np.ndarray) -> np.ndarray:
    """Return a multi-label model's (n_rows, n_labels) predictions, in the dtype of its targets."""
    return (margins > 0).astype(ensemble.metadata["multilabel"]["dtype"])


def make_multilabel_table(ensemble: Ensemble, margins: np.ndarray) -> pa.Table:
    """Return a table of each label's predicted indicator, then of each label's probability."""
    labels = get_label_names(ensemble)
    names = make_output_names("prediction", labels) + make_output_names("proba", labels)
    indicators, probabilities = compute_indicators(ensemble, margins), ensemble.apply_link(margins)
    return pa.table([*indicators.T, *probabilities.T], names)


def is_multiquantile(ensemble: Ensemble) -> bool:
    return ensemble.link == "sort"


def get_quantile_names(ensemble: Ensemble) -> list[float]:
    """Return the quantile of each output, rounded unless that makes two of them equal."""
    quantiles = ensemble.metadata["resolved"]["quantile"]
    rounded_quantiles = [float(f"{quantile:.7g}") for quantile in quantiles]
    return rounded_quantiles if len(set(rounded_quantiles)) == len(quantiles) else quantiles


def make_prediction_table(ensemble: Ensemble, margins: np.ndarray) -> pa.Table:
    """Return the regression or ranking predictions as a table with a column for each output."""
    outputs = (
        get_quantile_names(ensemble) if is_multiquantile(ensemble) else range(ensemble.n_outputs)
    )
    names = make_output_names("prediction", outputs)
    return pa.table(list(ensemble.apply_link(margins).T), names)


@dataclass(frozen=True)
class LabelTableOutput:
    """An `OutputFunction` that returns a table of the predicted labels and probabilities."""

    labels: pa.Array
    has_probabilities: bool

    def __call__(self, ensemble: Ensemble, margins: np.ndarray) -> pa.Table:
        columns = {"prediction": self.labels.take(compute_class_indices(margins))}
        if self.has_probabilities:
            names = make_output_names("proba", self.labels.to_pylist())
            columns |= zip(names, compute_probabilities(ensemble, margins).T, strict=True)
        return pa.table(columns)


def make_output_names(name: str, outputs: Sequence[Any]) -> list[str]:
    """Return a column name for each output. A single output has no suffix."""
    return [name] if len(outputs) == 1 else [f"{name}_{output}" for output in outputs]


def find_first_tree_leaves(ensemble: Ensemble, X: FeatureMatrix, n_threads: int) -> np.ndarray:
    return ensemble.predict_leaves(X, n_threads)[:, 0]
