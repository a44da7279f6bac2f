import bisect
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from sklearn.datasets import dump_svmlight_file

import dtrees
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature, InputSchema
from dtrees.model.tree import Tree
from tests.export.runtimes import (
    export_xgboost,
    load_xgboost,
    parse_strict_json,
)
from tests.model.random_models import NUMERIC_FEATURES, make_random_ensemble, make_stump

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)).astype(np.float32)
Y = X.sum(axis=1, dtype=np.float64)
X_SPARSE = scipy.sparse.csr_array(np.where(RNG.random(X.shape) < 0.3, 0, X))


def make_labels(class_count):
    return np.digitize(Y, np.quantile(Y, np.linspace(0, 1, class_count + 1)[1:-1]))


def make_category_stump(categories, branches, missing_branch=0, metadata=None):
    categories = pa.array(categories)
    feature = Feature("c", "category", str(categories.type), categories)
    tree = replace(make_stump(0, missing_branch), branches=np.array(branches))
    return Ensemble([feature], [tree], [0.0], metadata=metadata or {})


def read_learner(ensemble, directory):
    return parse_strict_json(export_xgboost(ensemble, directory).read_bytes())["learner"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("link", "output_count", "expected"),
    [
        ("identity", 1, 0),
        ("identity", 2, 0),
        ("logistic", 1, 0.5),
        ("exp", 2, 1),
        ("softmax", 3, 0),
    ],
)
def test_base_score_is_a_scalar_for_xgboost_before_3_1(tmp_path, link, output_count, expected):
    model = make_random_ensemble(0, NUMERIC_FEATURES, n_outputs=output_count, link=link)
    assert float(read_learner(model, tmp_path)["learner_model_param"]["base_score"]) == expected


@pytest.mark.parametrize("has_categorical_split", [False, True])
def test_only_models_with_categorical_splits_require_xgboost_3_1(tmp_path, has_categorical_split):
    model = make_category_stump(["a", "b"], [0, 1])
    model = model if has_categorical_split else replace(model, trees=[Tree.from_leaf_values([1.0])])
    tree = read_learner(model, tmp_path)["gradient_booster"]["model"]["trees"][0]
    deleted_count = tree["tree_param"]["num_deleted"]
    assert deleted_count.isdigit() != has_categorical_split
    assert ("requires XGBoost 3.1" in deleted_count) == has_categorical_split


def test_non_ascii_categories_are_matched_by_value(tmp_path):
    model = make_category_stump(["grün", "zz", "日本"], [1, 0, 1])
    frame = pd.DataFrame({"c": pd.Categorical(["日本", "zz", "grün", "gru\u0308n"])})
    assert load_xgboost(model, tmp_path).inplace_predict(frame).tolist() == [2, 1, 2, 2]


@pytest.mark.parametrize(("category", "is_readable"), [("green", True), ("grün", False)])
def test_only_ascii_categories_have_the_entry_of_xgboost_before_3_5(
    tmp_path, category, is_readable
):
    learner = read_learner(make_category_stump([category, "zz"], [0, 1]), tmp_path)
    (entry,) = learner["gradient_booster"]["model"]["cats"]["enc"]
    assert bytes(entry["utf8_bytes"]).startswith(category.encode())
    assert entry.get("values") == (entry["utf8_bytes"] if is_readable else None)


@pytest.mark.parametrize("missing_branch", [0, 1])
@pytest.mark.parametrize(
    ("categories", "unseen"),
    [
        (["b", "bb", "d"], ["", "a", "azzz", "b0", "ba", "c", "cz~"]),
        ([0, 3, 7], [-5, -1, 1, 2, 6]),
        ([-9, 10**6, 10**9], [-10, 0, 10**6 + 1]),
    ],
)
def test_lower_bound_lookup_of_xgboost_3_1_treats_unseen_categories_as_missing(
    tmp_path, categories, unseen, missing_branch
):
    """XGBoost 3.1 and 3.2 select the first key >= the value, without testing for equality."""
    model = make_category_stump(categories, [1 - missing_branch] * 3, missing_branch)
    stored_categories = read_learner(model, tmp_path)["gradient_booster"]["model"]["cats"]
    keys, order = stored_categories["enc"][0]["values"], stored_categories["sorted_idx"]
    if offsets := stored_categories["enc"][0].get("offsets"):
        keys = [bytes(keys[start:stop]).decode() for start, stop in pairwise(offsets)]
    positions = [
        bisect.bisect_left(order, value, key=keys.__getitem__) for value in categories + unseen
    ]
    codes = np.array(order, np.float32)[positions, np.newaxis]
    expected = [2 - missing_branch] * 3 + [1 + missing_branch] * len(unseen)
    assert load_xgboost(model, tmp_path).inplace_predict(codes).tolist() == expected


def test_unseen_category_in_a_data_frame_raises(tmp_path):
    booster = load_xgboost(make_category_stump(["b", "d"], [0, 1]), tmp_path)
    with pytest.raises(xgboost.core.XGBoostError, match="not in the training set"):
        booster.inplace_predict(pd.DataFrame({"c": pd.Categorical(["b", "c"])}))


def test_category_with_surrounding_spaces_matches_its_trimmed_form(tmp_path):
    booster = load_xgboost(make_category_stump([" a", " b"], [0, 1]), tmp_path)
    frame = pd.DataFrame({"c": pd.Categorical([" a", "a", " b", "b"])})
    assert booster.inplace_predict(frame).tolist() == [1, 1, 2, 2]


def test_numeric_categories_are_read_by_value_from_an_array(tmp_path):
    matrix = np.column_stack([X[:, 0], np.resize([30, 1, 0, 94_110], len(X))])
    model = dtrees.GradientBoostingRegressor(n_estimators=5, categorical_features=[1])
    model.fit(matrix, X[:, 0] + 3 * (matrix[:, 1] % 30 == 0))
    matrix[:5, 1] = [2, -1, 94_111, 10**7, np.nan]
    booster = load_xgboost(model.ensemble_, tmp_path)
    assert_close(booster.inplace_predict(matrix), model.predict(matrix))


@pytest.mark.parametrize("categories", [[-1, 2], [0.5, 2.0], [2, 10**6]])
def test_numbers_that_are_invalid_category_codes_raise(tmp_path, categories):
    metadata = {"parameters": {"categorical_features": [0]}}
    with pytest.raises(ValueError, match=r"column 'c'.*category code"):
        export_xgboost(make_category_stump(categories, [0, 1], metadata=metadata), tmp_path)


@pytest.mark.parametrize("names", [["a[0]", "b<1", "c\t\xa0"], ["x0", "x1", "x2"]])
def test_data_frame_with_reordered_columns_raises(tmp_path, names):
    frame = pd.DataFrame(X, columns=names)
    model = dtrees.DecisionTreeRegressor(max_depth=3).fit(frame, Y)
    booster = load_xgboost(model.ensemble_, tmp_path)
    assert_close(booster.inplace_predict(frame), model.predict(frame))
    with pytest.raises(ValueError, match="feature_names mismatch"):
        booster.inplace_predict(frame[names[::-1]])


def test_feature_name_with_a_control_character_raises(tmp_path):
    with pytest.raises(ValueError, match="control character"):
        export_xgboost(Ensemble([Feature("a\fb")], [make_stump(0.0)], [0.0]), tmp_path)


@pytest.mark.parametrize("missing_branch", [0, 1])
@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(np.inf, [1, 1, 1, 1]), (1e300, [1, 1, 1, 2]), (-np.inf, [1, 2, 2, 2])],
)
def test_infinite_thresholds_export_as_strict_json_and_predict_correctly(
    tmp_path, threshold, expected, missing_branch
):
    tree = replace(
        make_stump(threshold, missing_branch), gain=np.full(3, np.inf), weight=np.full(3, np.inf)
    )
    model = Ensemble([Feature("x")], [tree], [0.0], metadata={"history": [np.nan, -np.inf]})
    attribute = read_learner(model, tmp_path)["attributes"]["dtrees"]
    assert parse_strict_json(attribute) == {"history": ["NaN", "-Infinity"]}
    float32_max = np.finfo(np.float32).max
    values = np.array([[-np.inf], [-float32_max], [float32_max], [np.inf], [np.nan]], np.float32)
    actual = load_xgboost(model, tmp_path).inplace_predict(values)
    assert actual.tolist() == [*expected, 1 + missing_branch]


def test_a_leaf_that_overflows_float32_raises(tmp_path):
    with pytest.raises(ValueError, match="overflows float32"):
        export_xgboost(Ensemble(NUMERIC_FEATURES, [Tree.from_leaf_values([1e40])], [0.0]), tmp_path)


PROBABILITY_MODELS = [
    dtrees.DecisionTreeClassifier(max_depth=4),
    dtrees.RandomForestClassifier(n_estimators=6),
    dtrees.RandomForestClassifier(n_estimators=6, max_depth=3, voting="hard"),
    dtrees.BaggingClassifier(n_estimators=6),
    dtrees.AdaBoostClassifier(n_estimators=6),
]
LOG_LOSS_MODEL = dtrees.GradientBoostingClassifier(n_estimators=5)
HINGE_MODEL = dtrees.GradientBoostingClassifier(n_estimators=5, loss="hinge")


@pytest.mark.parametrize(
    ("model", "class_count"),
    [(LOG_LOSS_MODEL, 2), (LOG_LOSS_MODEL, 3), *((model, 3) for model in PROBABILITY_MODELS)],
)
def test_xgbclassifier_predicts_the_same_labels_and_probabilities(tmp_path, model, class_count):
    model.fit(X, make_labels(class_count))
    classifier = xgboost.XGBClassifier(n_jobs=1)
    classifier.load_model(export_xgboost(model.ensemble_, tmp_path))
    rows = X[:, ::-1].copy()
    np.testing.assert_array_equal(classifier.predict(rows), model.predict(rows))
    assert_close(classifier.predict_proba(rows), model.predict_proba(rows))


@pytest.mark.parametrize(
    ("model", "class_count"),
    [(HINGE_MODEL, 2), (HINGE_MODEL, 3), *((model, 2) for model in PROBABILITY_MODELS)],
)
def test_incompatible_classifier_loads_in_booster_but_not_in_xgbclassifier(
    tmp_path, model, class_count
):
    model.fit(X, make_labels(class_count))
    with pytest.raises(TypeError, match="different type"):
        xgboost.XGBClassifier().load_model(export_xgboost(model.ensemble_, tmp_path))
    expected = model.predict_margin(X) if model is HINGE_MODEL else model.predict_proba(X)
    assert_close(load_xgboost(model.ensemble_, tmp_path).predict(xgboost.DMatrix(X)), expected)


def test_a_ranker_loads_as_a_ranker_and_not_as_a_classifier(tmp_path):
    model = dtrees.GradientBoostingRanker(n_estimators=3)
    model.fit(X, make_labels(3), group=np.arange(len(X)) // 10)
    path, ranker = export_xgboost(model.ensemble_, tmp_path), xgboost.XGBRanker(n_jobs=1)
    ranker.load_model(path)
    assert_close(ranker.predict(X), model.predict(X))
    with pytest.raises(TypeError, match="different type"):
        xgboost.XGBClassifier().load_model(path)


@pytest.mark.parametrize(
    "model",
    [
        dtrees.GradientBoostingRegressor(n_estimators=10),
        dtrees.RandomForestRegressor(n_estimators=3),
    ],
)
def test_sparse_trained_model_predictions_match_on_sparse_and_dense_rows(tmp_path, model):
    booster = load_xgboost(model.fit(X_SPARSE, Y).ensemble_, tmp_path)
    for rows in (X_SPARSE, X_SPARSE.toarray()):
        assert_close(booster.predict(xgboost.DMatrix(rows)), model.predict(rows))


def test_libsvm_trained_model_predictions_match_on_sparse_rows(tmp_path):
    dump_svmlight_file(X_SPARSE, Y, str(tmp_path / "rows.libsvm"))
    model = dtrees.DecisionTreeRegressor(max_depth=6).fit(tmp_path / "rows.libsvm", "label")
    actual = load_xgboost(model.ensemble_, tmp_path).predict(xgboost.DMatrix(X_SPARSE))
    assert_close(actual, model.predict(X_SPARSE))


@pytest.mark.parametrize(("categories", "expected_for_absent"), [([0, 5], 2), ([4, 5], 1)])
def test_an_absent_sparse_entry_is_the_category_zero(tmp_path, categories, expected_for_absent):
    schema = InputSchema(False, is_sparse=True, features_with_missing=frozenset())
    model = make_category_stump(categories, [1, 0], metadata={"input_schema": schema.to_json()})
    rows = xgboost.DMatrix(scipy.sparse.csr_array([[0.0], [5.0], [9.0]]))
    assert load_xgboost(model, tmp_path).predict(rows).tolist() == [expected_for_absent, 1, 1]


def test_a_sparse_trained_model_that_separates_nan_from_zero_raises(tmp_path):
    rows = scipy.sparse.csr_array(np.tile([[1, 0], [1, np.nan], [1, 2]], (20, 1)))
    model = dtrees.DecisionTreeRegressor().fit(rows, np.tile([0, 1, 0], 20))
    with pytest.raises(ValueError, match=r"column 'x1'.*NaN values from its zeros"):
        export_xgboost(model.ensemble_, tmp_path)


def test_split_unreachable_by_zero_and_nan_may_assign_them_different_branches(tmp_path):
    tree = Tree(
        feature=np.array([0, -1, 0, -1, -1]),
        child=np.array([1, 0, 3, 1, 2]),
        threshold=np.array([1.0, 0, 3, 0, 0]),
        missing=np.array([0, 0, 1, 0, 0]),
        branches=np.empty(0),
        values=np.array([[10.0], [20.0], [30.0]]),
        weight=np.ones(5),
        gain=np.ones(5),
    )
    schema = InputSchema(False, is_sparse=True, features_with_missing=frozenset([0]))
    model = Ensemble([Feature("x0")], [tree], [0.0], metadata={"input_schema": schema.to_json()})
    rows = xgboost.DMatrix(scipy.sparse.csr_array([[0], [np.nan], [2], [4]]))
    assert load_xgboost(model, tmp_path).predict(rows).tolist() == [10, 10, 20, 30]
