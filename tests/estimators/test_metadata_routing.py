"""scikit-learn's metadata routing passes `group` and `base_margin` to `fit` and `score`."""

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.metrics import accuracy_score, ndcg_score, r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import dtrees

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3))
GROUP = np.arange(400) // 10
BASE_MARGIN = 2 * RNG.normal(size=400)
RELEVANCE = np.digitize(X[:, 0] + RNG.normal(size=400), [-1, 0, 1])
FOLDS = list(KFold(2).split(X))


@pytest.fixture(autouse=True)
def enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize("is_explicitly_requested", [False, True])
def test_grid_search_scores_a_ranker_by_query(is_explicitly_requested):
    ranker = dtrees.GradientBoostingRanker(n_estimators=3)
    if is_explicitly_requested:
        ranker.set_fit_request(group=True).set_score_request(group=True)
    search = GridSearchCV(ranker, {"max_depth": [2]}, cv=FOLDS).fit(X, RELEVANCE, group=GROUP)
    expected = []
    for train, test in FOLDS:
        model = clone(search.best_estimator_).fit(X[train], RELEVANCE[train], group=GROUP[train])
        predictions = model.predict(X[test]).reshape(-1, 10)
        expected.append(ndcg_score(RELEVANCE[test].reshape(-1, 10), predictions))
    assert search.best_score_ == pytest.approx(np.mean(expected))


@pytest.mark.parametrize(
    ("estimator_class", "y", "metric"),
    [
        (dtrees.GradientBoostingRegressor, X[:, 0] + BASE_MARGIN, r2_score),
        (dtrees.GradientBoostingClassifier, X[:, 0] + BASE_MARGIN > 0, accuracy_score),
    ],
)
def test_cross_validation_scores_with_base_margin(estimator_class, y, metric):
    model = estimator_class(n_estimators=3)
    scores = cross_val_score(
        model, X, y, cv=FOLDS, params={"base_margin": BASE_MARGIN, "group": GROUP}
    )
    for score, (train, test) in zip(scores, FOLDS, strict=True):
        model.fit(X[train], y[train], base_margin=BASE_MARGIN[train], group=GROUP[train])
        predictions = model.predict(X[test], base_margin=BASE_MARGIN[test])
        assert score == pytest.approx(metric(y[test], predictions))


def test_forest_does_not_request_metadata_that_fit_rejects():
    routing = dtrees.RandomForestRegressor().get_metadata_routing()
    assert not routing.consumes("fit", ["group", "base_margin"])
