"""The resolved settings of a boosting fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dtrees.binning.bin_mapper import BinningConfig
from dtrees.losses.base import Loss
from dtrees.tree.gradient_gain import Regularization
from dtrees.tree.grower import TreeGrower


@dataclass(frozen=True)
class BoostingParams:
    """The settings of one fit, resolved from the estimator's parameters and the data."""

    #: Only "classification" has class indices as targets. "multilabel" has numeric 0/1 targets.
    task: Literal["classification", "multilabel", "regression", "ranking"]
    #: (binary loss, multiclass loss). Unless `task` is "classification", both are the same loss.
    losses: tuple[Loss, Loss]
    n_targets: int
    binning: BinningConfig
    grower: TreeGrower
    penalties: Regularization
    #: The names of the `penalties` fields whose estimator parameter is "auto". These fields are
    #: expressed in units of a typical row's hessian.
    relative_penalties: frozenset[str]
    #: Whether leaf values are clipped to `Loss.default_max_delta_step`.
    uses_default_max_delta_step: bool
    #: Per feature: 1 (increasing), -1 (decreasing) or 0 (unconstrained).
    monotonic_constraints: np.ndarray
    n_rounds: int
    learning_rate: float
    #: Whether a model with several outputs gets one tree with vector leaves per round.
    uses_vector_leaves: bool
    min_samples_leaf: int
    random_threshold_fraction: float
    path_smoothing: float
    #: The estimator's `newton` parameter. If False, the split search uses hessians of 1.
    uses_newton_step: bool
    subsample: float
    uses_gradient_sampling: bool
    split_sample_size: int | Literal["auto"] | None
    class_weight: Mapping[Any, float] | str | None
    seed: int
    metrics: Sequence[str]
    early_stopping_rounds: int | None
    #: The minimum improvement of the metric, as a fraction of its value in the first round.
    early_stopping_tolerance: float
    #: The estimator's parameters, which a checkpoint must match.
    parameters_json: str
    #: Whether the training table has a sample weight column.
    has_weights: bool
    n_base_margins: int
    n_eval_sets: int = 0
    #: Whether the evaluation set is held out from the training table.
    has_internal_holdout: bool = False
    #: For a warm start, `first_round`, `classes` and `hessian_units` are from the previous model.
    first_round: int = 0
    classes: Sequence[Any] | None = None
    hessian_units: Sequence[float] | None = None

    @property
    def is_resuming_version_1(self) -> bool:
        """Whether the fit resumes a version 1 checkpoint, which has no weight unit, for example."""
        return self.binning.checkpoint_version == 1

    def count_min_leaf_rows(self, loss: Loss) -> float:
        """Return a lower bound on a leaf's rows, from `min_samples_leaf` and `min_child_weight`."""
        is_weighted = self.has_weights or self.class_weight is not None
        if is_weighted or "min_child_weight" in self.relative_penalties:
            return self.min_samples_leaf
        max_hessian = loss.max_hessian if self.uses_newton_step else 1
        return max(self.min_samples_leaf, self.penalties.min_child_weight / max_hessian)

    def scale_penalties(
        self, relative_factor: float, absolute_divisor: float = 1.0
    ) -> Regularization:
        """Return `penalties` converted to the unit of the hessian sums.

        Fields in `relative_penalties` are multiplied by `relative_factor`. All other fields except
        `max_delta_step` are divided by `absolute_divisor`.
        """
        relative_names = self.relative_penalties
        scaled = {
            name: value * relative_factor if name in relative_names else value / absolute_divisor
            for name, value in self.penalties._asdict().items()
        }
        return Regularization(**scaled | {"max_delta_step": self.penalties.max_delta_step})
