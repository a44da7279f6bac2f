"""Textbook examples with independently calculated expected values."""

import io

import numpy as np
import pandas as pd
import pytest

from dtrees import BaggingClassifier, DecisionTreeClassifier, DecisionTreeRegressor

# Han, Kamber and Pei, Data Mining, 2011.
BUYERS = pd.read_csv(
    io.StringIO("""age,income,student,credit,buys
youth,high,no,fair,no
youth,high,no,excellent,no
middle_aged,high,no,fair,yes
senior,medium,no,fair,yes
senior,low,yes,fair,yes
senior,low,yes,excellent,no
middle_aged,low,yes,excellent,yes
youth,medium,no,fair,no
youth,low,yes,fair,yes
senior,medium,yes,fair,yes
youth,medium,yes,excellent,yes
middle_aged,medium,no,excellent,yes
middle_aged,high,yes,fair,yes
senior,medium,no,excellent,no""")
)
# The mtcars dataset (Henderson and Velleman, 1981).
CYLINDERS = "6 6 4 6 8 6 8 4 4 6 6 8 8 8 8 8 8 4 4 4 4 8 8 8 8 4 4 4 8 6 8 4"
HORSEPOWER = """110 110 93 110 175 105 245 62 95 123 123 180 180 180 205 215 230 66 52 65 97 150
150 245 175 66 91 113 264 175 335 109"""
MILES_PER_GALLON = """21 21 22.8 21.4 18.7 18.1 14.3 24.4 22.8 19.2 17.8 16.4 17.3 15.2 10.4 10.4
14.7 32.4 30.4 33.9 21.5 15.5 15.2 13.3 19.2 27.3 26 30.4 15.8 19.7 15 21.4"""


def get_root_feature(model):
    return model.feature_names_in_[model.ensemble_.trees[0].feature[0]]


def compute_root_gain(model):
    (tree,) = model.ensemble_.trees
    return tree.gain[0] / tree.weight[0]


def make_multiway_tree(criterion="entropy", **parameters):
    return DecisionTreeClassifier(criterion=criterion, categorical_split="multiway", **parameters)


@pytest.mark.parametrize(
    ("column", "expected_gain_bits"),
    [("age", 0.2467), ("student", 0.1518), ("credit", 0.0481), ("income", 0.0292)],
)
def test_information_gain_of_a_multiway_split_matches_the_textbook(column, expected_gain_bits):
    model = make_multiway_tree().fit(BUYERS[[column, "buys"]], "buys")
    assert compute_root_gain(model) == pytest.approx(expected_gain_bits, abs=5e-5)


def test_root_impurity_is_the_entropy_of_the_labels():
    path = make_multiway_tree().cost_complexity_pruning_path(BUYERS, "buys")
    assert path.impurities[-1] == pytest.approx(0.9403, abs=5e-5)


def test_the_multiway_tree_has_five_leaves():
    model = make_multiway_tree().fit(BUYERS, "buys")
    (tree,) = model.ensemble_.trees
    ages = model.ensemble_.features[0].categories.to_pylist()
    child_features = tree.feature[tree.child[0] + tree.get_branch_table(0, 3)]
    assert (get_root_feature(model), model.get_n_leaves(), model.get_depth()) == ("age", 5, 2)
    assert dict(zip(ages, child_features, strict=True)) == {
        "youth": 2,
        "senior": 3,
        "middle_aged": -1,
    }
    assert model.predict(BUYERS).tolist() == BUYERS["buys"].tolist()


def test_goodness_criterion_ranks_the_student_split_above_the_middle_aged_split():
    model = DecisionTreeClassifier(criterion="goodness", max_depth=1)
    # The goodness is 0.4286 for "student" and 0.4082 for "age".
    assert get_root_feature(model.fit(BUYERS, "buys")) == "student"
    leaves = model.fit(BUYERS, "buys", drop=["student"]).apply(BUYERS)
    assert ((leaves == leaves[2]) == (BUYERS["age"] == "middle_aged")).all()
    assert get_root_feature(DecisionTreeClassifier(max_depth=1).fit(BUYERS, "buys")) == "age"


def test_gain_ratio_penalizes_a_high_cardinality_column():
    # The gain ratio (gain / split information) is 0.7974 / 2.807 = 0.284 for "seven_categories",
    # and 0.3949 / 0.9852 = 0.401 for "two_categories", which separates 6 rows of one class.
    seven_categories = BUYERS["buys"].rank(method="first").sub(1).floordiv(2).astype(str)
    two_categories = (BUYERS["buys"] == "yes") & (BUYERS.groupby("buys").cumcount() < 6)
    table = pd.DataFrame(
        {
            "seven_categories": seven_categories,
            "two_categories": two_categories.astype(str),
            "buys": BUYERS["buys"],
        }
    )
    assert get_root_feature(make_multiway_tree().fit(table, "buys")) == "seven_categories"
    assert get_root_feature(make_multiway_tree("gain_ratio").fit(table, "buys")) == "two_categories"


def test_information_gain_of_a_binary_split_matches_the_calculated_value():
    X, y = np.repeat([[0], [1]], 40, axis=0), np.repeat([0, 1, 0, 1], [35, 5, 5, 35])
    model = DecisionTreeClassifier(criterion="entropy").fit(X, y)
    assert compute_root_gain(model) == pytest.approx(0.4564, abs=5e-5)


def test_variance_reduction_on_mtcars_produces_the_expected_thresholds_and_means():
    *columns, y = (
        np.array(text.split(), float) for text in (CYLINDERS, HORSEPOWER, MILES_PER_GALLON)
    )
    model = DecisionTreeRegressor(max_depth=2).fit(np.column_stack(columns), y)
    assert model.ensemble_.trees[0].threshold[:3].tolist() == [5, 78.5, 192.5]
    means = model.predict(np.array([[4, 70], [4, 100], [8, 150], [8, 200]]))
    np.testing.assert_allclose(means, [29.68, 24.15, 18.2643, 13.4143], atol=5e-5)


def test_a_majority_vote_of_five_independent_trees_has_the_binomial_error_rate():
    rng = np.random.default_rng(0)
    y = rng.random(30_000) < 0.5
    X = y[:, np.newaxis] ^ (rng.random((30_000, 60)) < 0.2)
    model = BaggingClassifier(n_estimators=5, max_features=1, voting="hard").fit(X[:500], y[:500])
    assert len({tree.feature[0] for tree in model.ensemble_.trees}) == 5
    assert 1 - model.score(X[500:], y[500:]) == pytest.approx(0.05792, abs=0.004)
