import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest

from dtrees.explain.feature_effects import build_importance_table, compute_importances
from dtrees.explain.plots import to_graphviz
from dtrees.explain.rules import build_rules_table, format_rules
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree
from tests.model.random_models import make_stump

TOWN_FEATURE = Feature("town", "category", "string", pa.array(["Oslo", "Rome", "Bern", "Graz"]))
TREE = Tree(
    feature=np.array([0, 0, 1, -1, -1, -1, -1]),
    child=np.array([1, 3, 5, 0, 1, 2, 3]),
    threshold=np.array([30.5, 18.5, 0, 0, 0, 0, 0]),
    missing=np.array([1, 0, 0, 0, 0, 0, 0]),
    branches=np.array([0, 1, 0, 0]),
    values=np.array([[1.0], [2.0], [3.0], [4.0]]),
    weight=np.array([10, 4, 6, 1, 3, 2, 4]),
    gain=np.array([2, 1, 7, 0, 0, 0, 0]),
)
MODEL = Ensemble([Feature("age", "number", "int32"), TOWN_FEATURE], [TREE], [0.0])


def test_format_rules_returns_one_line_per_branch():
    assert format_rules(MODEL).splitlines() == [
        "age <= 30",
        "|   age <= 18 or missing -> 1 (cover 1)",
        "|   age > 18 -> 2 (cover 3)",
        "age > 30 or missing",
        "|   town != 'Rome' or missing -> 3 (cover 2)",
        "|   town = 'Rome' -> 4 (cover 4)",
    ]
    assert format_rules(MODEL, max_depth=1).splitlines()[0] == "age <= 30 -> ... (cover 4)"


def test_rules_table_merges_conditions_on_the_same_feature():
    assert build_rules_table(MODEL).select(["leaf", "rule", "values"]).to_pydict() == {
        "leaf": [3, 4, 5, 6],
        "rule": [
            "age <= 18",
            "18 < age <= 30",
            "(age > 30 or missing) and (town != 'Rome' or missing)",
            "(age > 30 or missing) and town = 'Rome'",
        ],
        "values": [[1], [2], [3], [4]],
    }


@pytest.mark.parametrize(
    ("kind", "dtype", "threshold", "expected"),
    [
        ("number", "double", 0.1, "x <= 0.1"),
        ("number", "float", float(np.float32(0.1)), "x <= 0.1"),
        ("number", "bool", 0.5, "x is false"),
        ("number", "int64", np.inf, "x is present"),
        ("integer", "int64", 2**60 + 1, f"x <= {2**60 + 1}"),
        ("integer", "uint64", 5, f"x <= {2**63 + 5}"),
        ("integer", "date32[day]", 31, "x <= 1970-02-01"),
        ("integer", "timestamp[ns]", 10**9 + 1, "x <= 1970-01-01 00:00:01.000000001"),
        ("integer", "timestamp[ms, tz=+09:00]", 0, "x <= 1970-01-01 09:00:00+0900"),
        ("integer", "time32[s]", 61, "x <= 00:01:01"),
        ("integer", "duration[ms]", 61, "x <= 61 ms"),
    ],
)
def test_thresholds_are_formatted_according_to_the_feature_dtype(kind, dtype, threshold, expected):
    model = Ensemble([Feature("x", kind, dtype)], [make_stump(threshold, missing=1)], [0.0])
    assert build_rules_table(model)["rule"][0].as_py() == expected


@pytest.mark.parametrize(
    ("threshold", "rounded"),
    [(0.1 + 0.2, "0.3"), (-1e-9 / 3, "-3.333333e-10"), (1e9 + 1 / 3, "1000000000.333")],
)
def test_thresholds_are_rounded_in_the_text_but_exact_in_the_table(threshold, rounded):
    model = Ensemble([Feature("x")], [make_stump(threshold, missing=1)], [0.0])
    assert format_rules(model).startswith(f"x <= {rounded} ->")
    assert build_rules_table(model)["rule"][0].as_py() == f"x <= {threshold!r}"


def test_category_sets_are_truncated_in_the_text_but_complete_in_the_table():
    feature = Feature("n", "category", "int64", pa.array(range(40)))
    model = Ensemble([feature], [replace(make_stump(0), branches=np.arange(40) % 2)], [0.0])
    assert "21, 23, and 8 more}" in format_rules(model)
    assert (
        build_rules_table(model)["rule"][1].as_py()
        == f"n in {{{', '.join(map(str, range(1, 40, 2)))}}}"
    )


def test_single_leaf_tree_shows_output_names():
    model = Ensemble([], [Tree.from_leaf_values([0.25, 0.75], weight=8)], [0, 0])
    assert (
        format_rules(model, output_names=["no", "yes"])
        == "all rows -> yes: 0.75, no: 0.25 (cover 8)"
    )


def test_boosted_vector_leaf_shows_its_largest_values_signed_and_in_output_order():
    tree = Tree.from_leaf_values([0.5, -0.01, -2, 0.02, 3, 1, -0.25])
    model = Ensemble([], [tree], np.zeros(7), "softmax", metadata={"resolved": {}})
    assert (
        format_rules(model, output_names="abcdefg")
        == "all rows -> a: +0.5, c: -2, e: +3, f: +1, g: -0.25, ... (cover 1)"
    )


def test_consecutive_ordered_categories_are_formatted_as_a_range():
    feature = Feature("size", "category", "string", pa.array(["XS", "S", "M", "L", "XL", "XXL"]))
    tree = replace(
        TREE,
        feature=np.minimum(TREE.feature, 0),
        threshold=np.array([0, 6, 12, 0, 0, 0, 0]).view(np.float64),
        missing=np.array([1, 0, 1, 0, 0, 0, 0]),
        branches=np.array([np.arange(6) >= first_code for first_code in (4, 2, 5)]).ravel(),
    )
    model = Ensemble([replace(feature, is_ordered=True)], [tree], [0.0])
    assert build_rules_table(model)["rule"].to_pylist() == [
        "size <= 'S'",
        "'M' <= size <= 'L'",
        "size = 'XL'",
        "(size = 'XXL' or missing)",
    ]
    assert "size >= 'XL' or missing" in format_rules(model).splitlines()


def test_out_of_range_tree_index_raises():
    with pytest.raises(ValueError, match=r"index 1 is out of range.*tree count is 1"):
        format_rules(MODEL, 1)


def make_model_with_feature_name(name):
    return Ensemble([Feature(name)], [make_stump(0.5)], [0.0])


def test_control_characters_in_names_are_quoted():
    assert format_rules(make_model_with_feature_name("a\n\x1b[2J")).startswith(
        r"'a\n\x1b[2J' <= 0.5"
    )


def test_graphviz_labels_are_escaped():
    source = to_graphviz(make_model_with_feature_name(r'"];\N &lt;'))
    assert r'2 [label="\"];\\N &amp;lt; > 0.5\n' in source
    assert source.count("->") == 2


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", [r'"];\N &lt;', "<b>日本</b>", "{a|b}\\"])
def test_graphviz_renders_names_verbatim(name):
    svg = subprocess.check_output(
        ["dot", "-Tsvg"], input=to_graphviz(make_model_with_feature_name(name)).encode()
    )
    texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    assert f"{name} > 0.5" in [text.text for text in texts]


def test_importances_are_fractions_of_gain_count_and_cover():
    assert build_importance_table(MODEL).to_pydict() == {
        "feature": ["town", "age"],
        "gain": [0.7, 0.3],
        "count": [1 / 3, 2 / 3],
        "cover": [6 / 20, 14 / 20],
    }


def test_per_tree_importances_weight_trees_equally():
    model = replace(MODEL, trees=[TREE, make_stump(0.5), Tree.from_leaf_values([0.0])])
    np.testing.assert_allclose(compute_importances(model), [4 / 11, 7 / 11])
    per_tree_model = replace(model, metadata={"importance_per_tree": True})
    np.testing.assert_allclose(compute_importances(per_tree_model), [1.3 / 2, 0.7 / 2])


def test_importances_are_zero_without_splits():
    assert compute_importances(MODEL.take_first_trees(0)).tolist() == [0, 0]
