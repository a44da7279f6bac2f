"""The loss interface, and its adapters for custom loss functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dtrees.metrics.base import TaskType
from dtrees.model.ensemble import Link
from dtrees.training.labels import check_indicators
from dtrees_storage.jit import kernel


class LossBatch(NamedTuple):
    """The input of `Loss.fill_gradients`. The arrays must not be modified."""

    targets: np.ndarray  # (targets, rows) float64, or (1, rows) uint16 class indices
    margins: np.ndarray  # (outputs, rows) float64 or `Loss.compact_margin_dtype`
    query_codes: np.ndarray | None = None  # (rows,) int64, when ranking
    #: The custom loss function. It is not a field of `Loss`, because `Loss` objects are sent to the
    #: Dask scheduler.
    user_function: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Loss:
    """The base class of losses. Only `fill_gradients` must be overridden."""

    link: ClassVar[Link] = "identity"
    #: The default metric for early stopping.
    metric: ClassVar[str] = "rmse"
    #: The task that metrics are looked up for, or None to derive it from the estimator and classes.
    metric_task: ClassVar[TaskType | None] = None
    #: The maximum absolute leaf value before shrinkage by the learning rate. It applies only if
    #: `max_delta_step` is None. An unclipped Newton step is unbounded as the hessian approaches 0.
    default_max_delta_step: ClassVar[float] = np.inf
    #: The maximum fraction of nonzero derivatives that may underflow in 32-bit quantization.
    max_underflow_fraction: ClassVar[float] = 0.05
    #: An upper bound on the hessian of a row whose weight is 1.
    max_hessian: ClassVar[float] = np.inf
    #: Whether a row's derivatives are independent of the other rows.
    is_pointwise: ClassVar[bool] = True
    #: Whether `fill_gradients` accesses its arrays only through `call_kernel`.
    uses_only_kernels: ClassVar[bool] = False
    #: The type of the training rows' margins in a fit that samples splits. float32 halves their
    #: traffic, and suffices only if the scale of the margins does not depend on the target.
    compact_margin_dtype: ClassVar[type] = np.float64

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        """Fill two (outputs, rows) float32 arrays, ignoring weights. `hessian` must be >= 0."""
        raise NotImplementedError

    def compute_base_score(self, means: np.ndarray) -> np.ndarray | None:
        """Return the (outputs,) initial constant margins, or None if there is no closed form.

        `means` contains the weighted mean of each target, or the weight fraction of each class.
        """
        return None

    def validate_targets(self, targets: np.ndarray) -> None:
        """Raise ValueError if `targets` contains values outside the loss's domain."""

    def count_outputs(self, n_targets: int) -> int:
        """Return the number of margins per row for `n_targets` numeric target columns."""
        return n_targets

    @property
    def leaf_quantile(self) -> float | tuple[float, ...] | None:
        """If not None, a leaf's value is this quantile of its residuals, not a Newton step.

        A tuple has one quantile per output.
        """
        return None

    @property
    def metric_options(self) -> dict[str, Any]:
        """The keyword arguments of `get_metric` that match this loss."""
        return {}


@dataclass(frozen=True)
class QuadraticApproximation(Loss):
    """The second-order expansion of a single-output loss around margins of 0.

    The two rows of `targets` are the gradients and the hessians at the point of expansion.
    """

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        hessian[:] = batch.targets[1]
        np.add(batch.targets[0], hessian * batch.margins, out=gradient)


@dataclass(frozen=True)
class CustomLoss(Loss):
    """Calls `loss(y, margins) -> (gradient, hessian)`, with rows on the first axis."""

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        assert batch.user_function is not None
        is_classifier = batch.targets.dtype.kind == "u"
        targets = _transpose_to_rows_first(
            batch.targets.astype(np.int64 if is_classifier else np.float64)
        )
        margins = _transpose_to_rows_first(batch.margins.copy())
        derivatives = batch.user_function(targets, margins)
        if not isinstance(derivatives, tuple | list) or len(derivatives) != 2:
            raise ValueError("The function passed as loss must return a pair: (gradient, hessian).")
        for destination, values in zip((gradient, hessian), derivatives, strict=True):
            if np.shape(values) not in (margins.shape, ()):
                raise ValueError(
                    f"The loss function returned shape {np.shape(values)} for margins of shape "
                    f"{margins.shape}. Return one gradient and one hessian per margin."
                )
            with np.errstate(over="ignore"):
                destination[:] = np.transpose(values)
        if (hessian < 0).any():
            raise ValueError("The loss function returned a negative hessian. Clip it at zero.")


@dataclass(frozen=True)
class CustomLogisticLoss(CustomLoss):
    link = "logistic"
    metric = "log_loss"


@dataclass(frozen=True)
class CustomMultilabelLoss(CustomLogisticLoss):
    metric_task = "multilabel"

    def validate_targets(self, targets: np.ndarray) -> None:
        check_indicators(targets)


@dataclass(frozen=True)
class CustomSoftmaxLoss(CustomLoss):
    link = "softmax"
    metric = "log_loss"


@kernel
def fill_ones(hessian: np.ndarray) -> None:
    for output in range(len(hessian)):
        for row in range(hessian.shape[1]):
            hessian[output, row] = 1


def _transpose_to_rows_first(values: np.ndarray) -> np.ndarray:
    """Convert (columns, rows) to (rows, columns), or to (rows,) for a single column."""
    return values[0] if len(values) == 1 else values.T
