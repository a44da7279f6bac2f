import numpy as np
import pytest
from sklearn.metrics import log_loss, mean_squared_error

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.boosting.quantization import (
    N_EXPONENTS,
    GradientQuantizer,
    count_exponents,
    quantize_gradients,
)
from tests.boosting.problems import make_continuous_data

pytestmark = pytest.mark.usefixtures("single_thread")

PARAMS = {"n_estimators": 30, "max_depth": 4, "learning_rate": 0.2}


def compute_exponent_counts(gradients, hessians):
    counts = np.zeros((1, 2, N_EXPONENTS), np.int64)
    count_exponents(np.float32([[gradients], [hessians]]), counts.reshape(-1))
    return counts


@pytest.mark.parametrize("n_rows", [10**3, 10**6, 2**30, 2**31 + 7, 2**45])
def test_sums_do_not_overflow_for_any_row_count(n_rows):
    max_value = float(np.nextafter(np.float32(4), 0))
    quantizer = GradientQuantizer.from_exponent_counts(
        n_rows * compute_exponent_counts([max_value], [max_value]), n_rows, 0.5
    )
    limits = (2**31, 2**32) if quantizer.is_packed_32 else (2**62, 2**62)
    for scale, limit in zip(quantizer.scales[0], limits, strict=True):
        assert limit / 64 < n_rows * int(np.ceil(max_value * scale)) < limit
    assert quantizer.is_packed_32 == (n_rows <= 10**6)


def test_stochastic_rounding_is_unbiased():
    gradients, hessians = np.full((2, 400_000), [[-2.3], [0.01]], np.float32)
    keys = np.arange(400_000, dtype=np.uint32)
    statistics = np.empty(400_000, np.int64)
    quantize_gradients(gradients, hessians, np.zeros(0), keys, np.uint32(7), np.ones(2), statistics)
    sums = GradientQuantizer(True, ((0, 0),)).dequantize(statistics.sum(keepdims=True), [0])
    np.testing.assert_allclose(np.ravel(sums) / 400_000, [-2.3, 0.01], atol=2e-3)


@pytest.mark.parametrize(("first_gradient", "is_packed_32"), [(1.0, True), (1e9, False)])
def test_extreme_gradient_selects_int64_sums(first_gradient, is_packed_32):
    gradients = np.r_[first_gradient, np.random.default_rng(0).normal(size=9_999)]
    counts = compute_exponent_counts(gradients, np.ones(10_000))
    assert GradientQuantizer.from_exponent_counts(counts, 10_000, 0.05).is_packed_32 == is_packed_32


@pytest.mark.parametrize("case", ["default", "extreme target", "extreme weights", "rare positives"])
def test_loss_with_automatic_quantization_is_within_half_a_percent_of_int64(case, monkeypatch):
    rng = np.random.default_rng(0)
    X, signal = make_continuous_data(160_000)
    train_rows, test_rows = slice(0, None, 2), slice(1, None, 2)
    weights = 10 ** rng.uniform(-6, 6, len(X)) if case == "extreme weights" else np.ones(len(X))
    y = signal - 8 * (case == "rare positives") > rng.logistic(size=len(X))
    model, method, loss = GradientBoostingClassifier(**PARAMS), "predict_proba", log_loss
    if case == "extreme target":
        y = np.r_[1e9, signal[1:]]
        model, method, loss = GradientBoostingRegressor(**PARAMS), "predict", mean_squared_error

    def compute_test_loss():
        model.fit(X[train_rows], y[train_rows], weights[train_rows] if "weights" in case else None)
        return loss(
            y[test_rows], getattr(model, method)(X[test_rows]), sample_weight=weights[test_rows]
        )

    automatic_loss = compute_test_loss()
    monkeypatch.setattr("dtrees.boosting.quantization._MAX_ROWS_FOR_PACKED_32", 0)
    assert automatic_loss <= 1.005 * compute_test_loss()


# The two outliers have equal features, so their gradients remain large in every round.
@pytest.mark.parametrize("outliers", [[1e9], [1e12, -1e12]], ids=["single", "cancelling_pair"])
def test_outlier_targets_do_not_reduce_the_precision_of_other_rows(outliers):
    X = np.random.default_rng(0).integers(0, 2, (20_000, 3)).astype(float)
    y = X @ [1, 0.1, 0.01]
    X[: len(outliers)], y[: len(outliers)] = 100, outliers
    model = GradientBoostingRegressor(n_estimators=20, learning_rate=0.5, max_depth=4, reg_lambda=0)
    # If each leaf has one target value, each round halves every residual.
    expected = y + (y.mean() - y) * 0.5**20
    actual = model.fit(X, y).predict(X)
    np.testing.assert_allclose(actual[len(outliers) :], expected[len(outliers) :], atol=1e-4)
