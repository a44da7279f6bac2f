"""The summaries of all outputs' derivatives on which a tree with vector leaves is grown.

The split search uses a few random projections of the gradients, as in SketchBoost (Iosipoi and
Vakhrushev, 2022), and the mean of the hessians. Each output is added to one projection, with a
random sign. The projections' squared sums then add up to an unbiased estimate of the outputs'
squared sums, which is exact if there are no more outputs than projections.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dtrees.losses.base import Loss
from dtrees.losses.pointwise import MultiQuantile
from dtrees.numerics.random import hash_array
from dtrees.training.workspace import Workspace
from dtrees.tree.gradient_gain import Regularization
from dtrees_storage.jit import kernel

#: Rows are processed in chunks of this size, so that the partial sums stay in the L1 cache.
_CHUNK_ROWS = 1024
_MAX_OUTPUTS_FOR_3_PROJECTIONS = 16


@dataclass(frozen=True)
class GradientProjector:
    #: An odd number, since the projections and the hessian are stored in pairs.
    n_projections: int
    #: Per output: log2 of the factor that gives the gradients of all outputs a similar magnitude.
    scale_exponents: tuple[int, ...]

    @classmethod
    def from_loss(cls, loss: Loss, n_outputs: int, has_row_counts: bool) -> GradientProjector:
        """Return a projector whose sums, with the hessian and the row count, fill up to 4 pairs."""
        if isinstance(loss, MultiQuantile):  # The gradients are so correlated that one suffices.
            n_projections = 1
        elif n_outputs <= _MAX_OUTPUTS_FOR_3_PROJECTIONS:
            n_projections = 3
        else:
            n_projections = 5 if has_row_counts else 7
        return cls(n_projections, (0,) * n_outputs)

    @cached_property
    def output_scales(self) -> np.ndarray:
        return np.ldexp(np.float32(1), np.array(self.scale_exponents, np.int32))

    def compute_norms(self, derivatives: np.ndarray, workspace: Workspace) -> np.ndarray:
        """Reduce (2, outputs, rows) `derivatives` to (2, 1, rows) float32 in `workspace`.

        The result contains each row's sum of scaled absolute gradients, which bounds all of its
        projections, and its mean hessian. Quantization and sampling treat these like the
        derivatives of a single output.
        """
        norms = workspace.get_array("norms", (2, 1, derivatives.shape[2]), np.float32)
        _fill_norms(derivatives, self.output_scales, norms[0, 0], norms[1, 0])
        return norms

    def project(self, gradients: np.ndarray, salt: int, workspace: Workspace) -> np.ndarray:
        """Reduce (outputs, rows) `gradients` to (n_projections, rows) float32 in `workspace`."""
        hashes = hash_array(np.arange(len(gradients), dtype=np.uint64), salt)
        # Ranks give the projections equal numbers of outputs.
        projection_indices = hashes.argsort(kind="stable").argsort() % self.n_projections
        factors = np.where(hashes & 1, self.output_scales, -self.output_scales)
        shape = self.n_projections, gradients.shape[1]
        projections = workspace.get_array("projections", shape, np.float32)
        projections.fill(0)
        _add_to_projections(gradients, projection_indices, factors, projections)
        return projections

    def adjust_penalties(self, output_penalties: Sequence[Regularization]) -> Regularization:
        """Return the regularization of the split search, which has no L1 penalty or clipping."""
        # A projection has the variance of several outputs, but is paired with their mean hessian.
        factor = min(1.0, self.n_projections / len(output_penalties))
        minimums = Regularization(*np.min(output_penalties, axis=0).tolist())
        return minimums._replace(
            reg_lambda=factor * minimums.reg_lambda,
            category_smoothing=factor * minimums.category_smoothing,
            reg_alpha=0.0,
            max_delta_step=np.inf,
        )

    def compute_output_scales(self, norm_scales: np.ndarray) -> np.ndarray:
        """Convert the norms' (2,) quantization scales to the outputs' (outputs, 2) scales."""
        n_outputs = len(self.scale_exponents)
        hessian_factors = np.full(n_outputs, 2.0 ** -n_outputs.bit_length())
        # The scaled norms are below 2^61, and `round_small_value` requires less than 2^51.
        return np.column_stack([self.output_scales, hessian_factors]) * (norm_scales / 2**11)


@kernel
def _fill_norms(
    derivatives: np.ndarray,
    scales: np.ndarray,
    gradient_norms: np.ndarray,
    mean_hessians: np.ndarray,
) -> None:
    """Fill two (rows,) arrays from (2, outputs, rows) `derivatives` and (outputs,) `scales`."""
    for start in range(0, len(gradient_norms), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        gradient_sums, hessian_sums = gradient_norms[chunk], mean_hessians[chunk]
        for row in range(len(gradient_sums)):
            gradient_sums[row] = hessian_sums[row] = 0
        for output in range(len(scales)):
            gradients, hessians = derivatives[0, output][chunk], derivatives[1, output][chunk]
            scale = scales[output]
            for row in range(len(gradient_sums)):
                gradient_sums[row] += abs(gradients[row]) * scale
                hessian_sums[row] += hessians[row]
        for row in range(len(hessian_sums)):
            hessian_sums[row] /= np.float32(len(scales))


@kernel
def _add_to_projections(
    gradients: np.ndarray,
    projection_indices: np.ndarray,
    factors: np.ndarray,
    projections: np.ndarray,
) -> None:
    """Add each row i of `gradients`, times `factors[i]`, to row `projection_indices[i]`."""
    for start in range(0, gradients.shape[1], _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        for output in range(len(gradients)):
            source, target = (
                gradients[output][chunk],
                projections[projection_indices[output]][chunk],
            )
            factor = factors[output]
            for row in range(len(source)):
                target[row] += source[row] * factor
