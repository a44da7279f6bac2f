import itertools

import numpy as np
import pandas as pd
import pytest

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor

pytestmark = pytest.mark.usefixtures("single_thread")


def make_stump(**parameters):
    return GradientBoostingRegressor(
        n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0, **parameters
    )


@pytest.mark.parametrize("seed", range(3))
def test_categorical_split_matches_exhaustive_subset_search(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 7, 400)
    y = rng.normal(size=7)[codes] + rng.normal(size=400)
    frame = pd.DataFrame({"category": np.array([*"abcdef", None])[codes]})

    def predict_subset(subset):
        is_left = np.isin(codes, subset)
        return np.where(is_left, y[is_left].mean(), y[~is_left].mean())

    subsets = [subset for size in range(1, 4) for subset in itertools.combinations(range(7), size)]
    expected = min(map(predict_subset, subsets), key=lambda values: ((values - y) ** 2).sum())
    model = make_stump(category_smoothing=0).fit(frame, y)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-6)


def test_unseen_category_is_treated_as_missing():
    frame = pd.DataFrame({"category": ["a", "a", "a", "b", None]})
    model = make_stump().fit(frame, [0, 0, 0, 6, 6])
    test_frame = pd.DataFrame({"category": ["new", None, "a"]})
    np.testing.assert_allclose(model.predict(test_frame), [6, 6, 0], atol=1e-6)


def test_categories_that_differ_in_trailing_spaces_use_the_shortest_observed_form():
    frame = pd.DataFrame({"category": ["WD ", "WD  ", " b", "a ", "a", " "]})
    model = make_stump().fit(frame, [6, 6, 0, 0, 0, 0])
    assert model.ensemble_.features[0].categories.to_pylist() == ["WD ", "a", " b"]
    test_frame = pd.DataFrame({"category": ["WD", "WD ", "b"]})
    np.testing.assert_allclose(model.predict(test_frame), [6, 6, 0], atol=1e-6)


def test_integer_columns_are_numeric_unless_declared_categorical():
    X, y = np.array([[1], [2], [3]] * 2), [0, 9, 0] * 2
    assert len(set(make_stump().fit(X, y).predict(X[[0, 2]]))) == 2
    np.testing.assert_allclose(
        make_stump(categorical_features=[0]).fit(X, y).predict(X), y, atol=1e-6
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_target_encoding_avoids_overfitting_a_high_cardinality_feature(n_classes):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(100, n_classes))

    def make_data(n_rows):
        shops, users = rng.integers(0, 100, n_rows), rng.integers(0, 5000, n_rows)
        y = (effects[shops] + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)
        return pd.DataFrame({"shop": shops.astype(str), "user": users.astype(str)}), y, shops

    def compute_log_loss(probabilities):
        return -np.log(probabilities[np.arange(len(y)), y]).mean()

    training_data, (frame, y, shops) = make_data(20_000)[:2], make_data(20_000)
    bayes_loss = compute_log_loss(
        np.exp(effects[shops]) / np.exp(effects[shops]).sum(axis=1, keepdims=True)
    )
    model = GradientBoostingClassifier(n_estimators=40, max_depth=3, learning_rate=0.2)
    assert compute_log_loss(model.fit(*training_data).predict_proba(frame)) < 1.03 * bayes_loss
    model.set_params(max_set_categories=None)
    assert compute_log_loss(model.fit(*training_data).predict_proba(frame)) > 1.05 * bayes_loss


def test_target_statistics_do_not_leak_between_the_rows_of_a_group():
    rng = np.random.default_rng(0)
    customers = np.tile(np.arange(500), 4)
    X = pd.DataFrame({"noise": rng.integers(0, 400, 500).astype(str)[customers]})
    X["visit"] = rng.random(len(X))  # Otherwise the rows would be detected as copies.
    y = rng.normal(size=500)[customers]
    model = GradientBoostingRegressor(n_estimators=20, max_depth=2, learning_rate=0.3)
    assert model.fit(X, y).score(X, y) > 0.4
    assert model.fit(X, y, group=customers).score(X, y) < 0.15


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss"])
def test_target_statistics_are_taken_on_what_the_base_margin_leaves(loss):
    rng = np.random.default_rng(0)
    brokers = rng.integers(60, size=30_000)
    offsets, effects = rng.normal(0, 1.2, 60)[brokers], rng.choice([-0.4, 0.4], 60)[brokers]
    X, margins = pd.DataFrame({"broker": brokers.astype(str)}), offsets + effects
    y = {
        "squared_error": rng.normal(margins),
        "poisson": rng.poisson(np.exp(margins - 1)),
        "log_loss": rng.logistic(margins) > 0,
    }[loss]
    estimator_class = GradientBoostingClassifier if y.dtype == bool else GradientBoostingRegressor
    model = estimator_class(loss=loss, n_estimators=1, max_depth=1)
    predictions = model.fit(X, y, base_margin=offsets).predict_margin(X, base_margin=0)
    assert np.corrcoef(predictions, effects)[0, 1] > 0.9
