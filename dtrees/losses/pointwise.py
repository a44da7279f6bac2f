"""Regression and classification losses, and their lookup by name.

Each target or class has its own margin, except that binary classification has a single margin,
where a positive value predicts class 1, and that `MultiQuantile` has one margin per quantile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dtrees.losses.base import (
    CustomLogisticLoss,
    CustomLoss,
    CustomMultilabelLoss,
    CustomSoftmaxLoss,
    Loss,
    LossBatch,
    fill_ones,
)
from dtrees.metrics.base import TaskType
from dtrees.model.ensemble import Link
from dtrees.numerics.elementary import exp, exp_of_non_positive, log_array
from dtrees.numerics.intrinsics import allocate_on_stack
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.training.labels import check_indicators, check_probabilities
from dtrees_storage.jit import kernel

#: Keeps the base score finite for a class whose total weight is zero.
_MIN_CLASS_FRACTION = 1e-15
_SOFTMAX_CHUNK_ROWS = 512


@dataclass(frozen=True)
class SquaredError(Loss):
    """Half the squared residual."""

    max_hessian = 1.0
    uses_only_kernels = True

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        call_kernel(_compute_residuals, batch.targets, batch.margins, gradient)
        call_kernel(fill_ones, hessian)

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        return means


@kernel
def _compute_residuals(targets: np.ndarray, margins: np.ndarray, gradient: np.ndarray) -> None:
    for output in range(len(margins)):
        for row in range(margins.shape[1]):
            gradient[output, row] = margins[output, row] - targets[output, row]


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss. Its gradient selects the splits; leaf values are residual quantiles."""

    quantile: float | tuple[float, ...]
    metric = "pinball_loss"
    uses_only_kernels = True

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        quantiles = np.full(len(gradient), self.quantile, np.float64)
        call_kernel(_compute_pinball_gradients, *batch[:2], quantiles, 1.0, gradient)
        call_kernel(fill_ones, hessian)

    @property
    def leaf_quantile(self) -> float | tuple[float, ...]:
        return self.quantile

    @property
    def metric_options(self) -> dict[str, Any]:
        return {"quantile": self.quantile}


@kernel
def _compute_pinball_gradients(
    targets: np.ndarray,
    margins: np.ndarray,
    quantiles: np.ndarray,
    scale: float,
    gradient: np.ndarray,
) -> None:
    """Fill (outputs, rows) `gradient`. `targets` is (outputs or 1, rows)."""
    for output in range(len(margins)):
        output_targets, output_margins = targets[min(output, len(targets) - 1)], margins[output]
        slope_above = np.float32(scale * (1 - quantiles[output]))
        slope_below = np.float32(scale * -quantiles[output])
        for row in range(len(output_margins)):
            slope = slope_below if output_margins[row] < output_targets[row] else np.float32(0)
            gradient[output, row] = (
                slope_above if output_margins[row] > output_targets[row] else slope
            )


@dataclass(frozen=True)
class MultiQuantile(Quantile):
    """The pinball losses of several quantiles of one target, with one margin per quantile.

    Each margin minimizes its own loss. The link sorts them, which removes quantile crossing and
    never increases a row's total loss (Chernozhukov, Fernandez-Val and Galichon, 2010).
    """

    #: Strictly increasing.
    quantile: tuple[float, ...]
    link = "sort"
    metric_task = "multiquantile"

    def count_outputs(self, n_targets: int) -> int:
        if n_targets > 1:
            raise ValueError(
                f"quantile={list(self.quantile)} requires a single target, but y has {n_targets} "
                "columns. Fit one model per target, or set quantile to a number."
            )
        return len(self.quantile)

    @property
    def metric_options(self) -> dict[str, Any]:
        return {"quantiles": self.quantile}


@dataclass(frozen=True)
class AbsoluteError(Loss):
    metric = "mae"
    uses_only_kernels = True

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        medians = np.full(len(gradient), 0.5)
        call_kernel(_compute_pinball_gradients, *batch[:2], medians, 2.0, gradient)
        call_kernel(fill_ones, hessian)

    @property
    def leaf_quantile(self) -> float:
        return 0.5


@dataclass(frozen=True)
class Huber(Loss):
    """Quadratic where |residual| <= `delta`, and linear elsewhere.

    The hessian is the curvature of the tightest quadratic upper bound on the loss, so a Newton step
    cannot overshoot.
    """

    #: A scalar, or one value per target. If None, the trainer computes it from the residuals.
    delta: float | tuple[float, ...] | None
    metric = "huber_loss"

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        assert self.delta is not None
        residuals, delta = batch.margins - batch.targets, np.reshape(self.delta, (-1, 1))
        np.clip(residuals, -delta, delta, out=gradient)
        np.divide(delta, np.maximum(np.abs(residuals), delta), out=hessian)

    @property
    def metric_options(self) -> dict[str, Any]:
        return {} if self.delta is None else {"delta": self.delta}


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the Tweedie deviance, with a log link. `power` 1 is Poisson and 2 is gamma."""

    power: float
    link = "exp"
    metric = "tweedie_deviance"
    default_max_delta_step = 2.0
    uses_only_kernels = True

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        for arrays in zip(batch.targets, batch.margins, gradient, hessian, strict=True):
            call_kernel(_compute_tweedie_derivatives, *arrays, float(self.power))

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        if not means.all():
            raise ValueError(
                "The target y has a mean of 0, but this loss requires a positive mean. "
                "Choose loss='squared_error'."
            )
        return log_array(means)

    def validate_targets(self, targets: np.ndarray) -> None:
        min_target = targets.min()
        if min_target < 0 or (min_target == 0 and self.power == 2):
            requirement = "positive" if self.power == 2 else "non-negative"
            raise ValueError(
                f"The target y contains {min_target:g}, but this loss needs {requirement} targets. "
                "Remove those rows, or choose loss='squared_error'."
            )

    @property
    def metric_options(self) -> dict[str, float]:
        return {"power": self.power}


@kernel
def _compute_tweedie_derivatives(
    targets: np.ndarray,
    margins: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    power: float,
) -> None:
    """Fill `gradient` and `hessian`. All arrays are (rows,)."""
    for index in range(len(margins)):
        target_term = targets[index] * exp((1 - power) * margins[index])
        mean_term = exp((2 - power) * margins[index])
        gradient[index] = mean_term - target_term
        hessian[index] = (2 - power) * mean_term - (1 - power) * target_term


@dataclass(frozen=True)
class Logistic(Loss):
    link: ClassVar[Link] = "logistic"
    metric = "log_loss"
    default_max_delta_step = 10.0
    # Underflow is harmless here: only confidently classified rows have tiny derivatives.
    max_underflow_fraction = 0.5
    max_hessian = 0.25
    compact_margin_dtype = np.float32
    uses_only_kernels = True

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        for arrays in zip(batch.targets, batch.margins, gradient, hessian, strict=True):
            call_kernel(_compute_logistic_derivatives, *arrays)

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        return np.diff(log_array(np.maximum(means, _MIN_CLASS_FRACTION)))


@dataclass(frozen=True)
class SoftLabelLogistic(Logistic):
    """Binary cross-entropy for numeric targets in [0, 1], with one margin per target."""

    metric_task: ClassVar[TaskType] = "soft-label"

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        class_fractions = np.column_stack([1 - means, means])
        return super().compute_base_score(class_fractions).ravel()

    def validate_targets(self, targets: np.ndarray) -> None:
        check_probabilities(targets)


@dataclass(frozen=True)
class MultilabelLogistic(SoftLabelLogistic):
    """Binary cross-entropy for an indicator matrix, with one margin per label."""

    metric_task = "multilabel"

    def validate_targets(self, targets: np.ndarray) -> None:
        check_indicators(targets)


@dataclass(frozen=True)
class Softmax(Logistic):
    """Cross-entropy. `hessian` is twice the diagonal of the Hessian matrix, an upper bound."""

    link = "softmax"
    max_hessian = 0.5

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        call_kernel(
            _compute_softmax_derivatives, batch.targets[0], batch.margins, gradient, hessian
        )

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        return log_array(np.maximum(means, _MIN_CLASS_FRACTION))


@dataclass(frozen=True)
class Hinge(Loss):
    """One-vs-rest hinge loss. The hessian is 1 where the loss is positive, and 0 elsewhere."""

    metric = "hinge_loss"

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        classes = np.arange(len(gradient))[:, np.newaxis] if len(gradient) > 1 else 1
        signs = np.where(batch.targets == classes, np.float32(1), np.float32(-1))
        hessian[:] = signs * batch.margins < 1
        np.multiply(-signs, hessian, out=gradient)

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        # The weighted mean of each output's signs (+1 or -1), not the minimizer of the loss.
        return 2 * (means[1:] if len(means) == 2 else means) - 1


@kernel
def _compute_logistic_derivatives(
    labels: np.ndarray, margins: np.ndarray, gradient: np.ndarray, hessian: np.ndarray
) -> None:
    """Fill `gradient` and `hessian` for `labels` in [0, 1]. All arrays are (rows,)."""
    one = margins.dtype.type(1)
    for row in range(len(margins)):
        # Compute both probabilities directly, since 1 - max_probability can round to zero.
        odds = exp_of_non_positive(-abs(margins[row]))
        max_probability = one / (one + odds)
        min_probability = odds * max_probability
        positive_probability = max_probability if margins[row] > 0 else min_probability
        negative_probability = min_probability if margins[row] > 0 else max_probability
        label = margins.dtype.type(labels[row])
        gradient[row] = (one - label) * positive_probability - label * negative_probability
        hessian[row] = max_probability * min_probability


@kernel
def _compute_softmax_derivatives(
    labels: np.ndarray, margins: np.ndarray, gradient: np.ndarray, hessian: np.ndarray
) -> None:
    """Fill (classes, rows) `gradient` and `hessian` from `margins` and (rows,) `labels`.

    Rows are processed in chunks, so that each loop vectorizes and stays in cache. `gradient`
    temporarily stores the exponentials.
    """
    max_margins = allocate_on_stack(_SOFTMAX_CHUNK_ROWS, margins.dtype)
    exp_sums, one = allocate_on_stack(_SOFTMAX_CHUNK_ROWS, margins.dtype), margins.dtype.type(1)
    for start in range(0, len(labels), _SOFTMAX_CHUNK_ROWS):
        chunk = slice(start, start + _SOFTMAX_CHUNK_ROWS)
        chunk_labels = labels[chunk]
        for row in range(len(chunk_labels)):
            max_margins[row], exp_sums[row] = -np.inf, 0.0
        for output in range(len(margins)):
            chunk_margins = margins[output][chunk]
            for row in range(len(chunk_margins)):
                # `max` compiles to a masked store, which is slow on AMD CPUs.
                max_margins[row] = np.fmax(max_margins[row], chunk_margins[row])
        for output in range(len(margins)):
            chunk_margins, gradients = margins[output][chunk], gradient[output][chunk]
            for row in range(len(chunk_margins)):
                gradients[row] = exp_of_non_positive(chunk_margins[row] - max_margins[row])
                exp_sums[row] += gradients[row]
        for output in range(len(margins)):
            gradients, hessians = gradient[output][chunk], hessian[output][chunk]
            for row in range(len(gradients)):
                probability = gradients[row] / exp_sums[row]
                gradients[row] = probability - one if chunk_labels[row] == output else probability
                hessians[row] = (probability + probability) * (one - probability)


def _freeze_parameter(value: Any) -> Any:
    """Convert an array-like `value` to a tuple of floats, so that its loss is hashable."""
    return tuple(map(float, value)) if np.ndim(value) else value


def _make_quantile_loss(estimator: Any) -> Quantile:
    quantile = _freeze_parameter(estimator.quantile)
    return MultiQuantile(quantile) if isinstance(quantile, tuple) else Quantile(quantile)


#: Factories that read the loss's parameters from the estimator.
REGRESSION_LOSSES: dict[str, Callable[[Any], Loss]] = {
    "squared_error": lambda _: SquaredError(),
    "absolute_error": lambda _: AbsoluteError(),
    "huber": lambda estimator: Huber(_freeze_parameter(estimator.huber_delta)),
    "quantile": _make_quantile_loss,
    "poisson": lambda _: Tweedie(1.0),
    "gamma": lambda _: Tweedie(2.0),
    "tweedie": lambda estimator: Tweedie(estimator.tweedie_power),
    "log_loss": lambda _: SoftLabelLogistic(),
}
#: Maps each loss-specific parameter to (loss name, default value).
LOSS_PARAMETERS = {
    "quantile": ("quantile", 0.5),
    "huber_delta": ("huber", None),
    "tweedie_power": ("tweedie", 1.5),
}
#: Maps each name to (binary loss, multiclass loss).
CLASSIFICATION_LOSSES: dict[str, tuple[Loss, Loss]] = {
    "log_loss": (Logistic(), Softmax()),
    "hinge": (Hinge(), Hinge()),
}


def make_regression_loss(estimator: Any) -> Loss:
    if callable(estimator.loss):
        return CustomLoss()
    return REGRESSION_LOSSES[estimator.loss](estimator)


def get_classification_losses(loss: str | Callable[..., Any]) -> tuple[Loss, Loss]:
    if callable(loss):
        return CustomLogisticLoss(), CustomSoftmaxLoss()
    return CLASSIFICATION_LOSSES[loss]


def get_multilabel_loss(loss: str | Callable[..., Any]) -> Loss:
    if callable(loss):
        return CustomMultilabelLoss()
    if loss != "log_loss":
        raise ValueError(
            f"loss={loss!r} does not support a multi-label y. Set loss='log_loss', or fit one "
            "classifier per column of y."
        )
    return MultilabelLogistic()
