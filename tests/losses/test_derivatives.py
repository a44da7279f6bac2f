"""Derivatives of each loss, compared with finite differences of its formula."""

import numpy as np
import pytest
from scipy.special import huber, logsumexp

from dtrees.losses.base import LossBatch
from dtrees.losses.pointwise import (
    AbsoluteError,
    Hinge,
    Huber,
    Logistic,
    Quantile,
    Softmax,
    SquaredError,
    Tweedie,
)

N_ROWS, STEP_SIZE = 700, 1e-4
RNG = np.random.default_rng(0)
POSITIVE_Y = RNG.gamma(2, size=(1, N_ROWS))
BINARY_Y, MULTICLASS_Y = (RNG.integers(0, n, (1, N_ROWS)).astype(np.uint16) for n in (2, 3))
MARGINS = RNG.normal(size=(3, N_ROWS))


def get_label_signs(y, n_outputs):
    return np.where(y == (np.arange(3)[:, np.newaxis] if n_outputs == 3 else 1), 1, -1)


# Each case is (loss, y, n_outputs, formula, hessian_factor). `hessian_factor` is the ratio of the
# hessian to the second derivative, or None if the hessian is only an upper bound.
CASES = [
    (SquaredError(), POSITIVE_Y, 1, lambda y, m: (y - m) ** 2 / 2, 1),
    (AbsoluteError(), POSITIVE_Y, 1, lambda y, m: abs(y - m), None),
    (Quantile(0.8), POSITIVE_Y, 1, lambda y, m: np.maximum(0.8 * (y - m), 0.2 * (m - y)), None),
    (Huber(1.5), POSITIVE_Y, 1, lambda y, m: huber(1.5, y - m), None),
    (Tweedie(1), POSITIVE_Y, 1, lambda y, m: np.exp(m) - y * m, 1),
    (Tweedie(2), POSITIVE_Y, 1, lambda y, m: m + y / np.exp(m), 1),
    (
        Tweedie(1.3),
        POSITIVE_Y,
        1,
        lambda y, m: y * np.exp(-0.3 * m) / 0.3 + np.exp(0.7 * m) / 0.7,
        1,
    ),
    (Logistic(), BINARY_Y, 1, lambda y, m: np.logaddexp(0, m) - y * m, 1),
    (Softmax(), MULTICLASS_Y, 3, lambda y, m: logsumexp(m, 0) - np.take_along_axis(m, y, 0), 2),
    (Hinge(), BINARY_Y, 1, lambda y, m: np.maximum(0, 1 - get_label_signs(y, 1) * m), None),
    (Hinge(), MULTICLASS_Y, 3, lambda y, m: np.maximum(0, 1 - get_label_signs(y, 3) * m), None),
]


def compute_derivatives(loss, targets, margins):
    gradient, hessian = np.empty((2, *margins.shape), np.float32)
    loss.fill_gradients(LossBatch(targets, margins), gradient, hessian)
    return gradient, hessian


@pytest.mark.parametrize(("loss", "y", "n_outputs", "formula", "hessian_factor"), CASES)
def test_derivatives_match_finite_differences(loss, y, n_outputs, formula, hessian_factor):
    margins = MARGINS[:n_outputs]
    gradient, hessian = compute_derivatives(loss, y, margins)
    for output, perturbation in enumerate(STEP_SIZE * np.eye(n_outputs)[:, :, np.newaxis]):
        low, middle, high = (formula(y, margins + k * perturbation).sum(axis=0) for k in (-1, 0, 1))
        slope, curvature = (high - low) / (2 * STEP_SIZE), (high - 2 * middle + low) / STEP_SIZE**2
        np.testing.assert_allclose(gradient[output], slope, rtol=1e-5, atol=1e-6)
        assert (hessian[output] >= curvature - 1e-4).all()
        if hessian_factor:
            np.testing.assert_allclose(
                hessian[output], hessian_factor * curvature, rtol=1e-4, atol=1e-5
            )


def test_logistic_derivatives_do_not_round_to_zero_for_large_margins():
    labels, margins = np.array([[1, 0]], np.uint16), np.array([[50.0, -50.0]])
    gradient, hessian = compute_derivatives(Logistic(), labels, margins)
    np.testing.assert_allclose(gradient[0], [-np.exp(-50), np.exp(-50)], rtol=1e-6)
    np.testing.assert_allclose(hessian[0], np.exp(-50), rtol=1e-6)
