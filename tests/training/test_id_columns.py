"""The categories, passes and columns of tables with many or large id columns."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from dtrees import GradientBoostingRegressor
from dtrees.binning.value_counts import CountLimits, ValueCounter, merge_counts
from dtrees.training import category_sketching, target_encoding
from tests.boosting.problems import has_same_trees


def fit_model(X, y, **parameters):
    defaults = {"n_estimators": 2, "max_depth": 3, "n_jobs": 1}
    return GradientBoostingRegressor(**defaults | parameters).fit(X, y)


def make_id_table(n_features=8, n_rows=3000):
    """Return features with 50 categories each, whose effects on the target descend."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 50, (n_features, n_rows))
    y = np.arange(n_features, 0, -1) @ (ids % 2) + rng.normal(size=n_rows)
    return pa.table({f"id{index}": row.astype(str) for index, row in enumerate(ids)}), y


@pytest.mark.parametrize("n_blocks", [1, 7])
@pytest.mark.parametrize(
    ("limits", "is_complete", "has_overflowed"),
    [
        (CountLimits(100, 300), True, False),
        (CountLimits(99, 300), False, False),
        (CountLimits(100, 150), False, False),
        (CountLimits(100, 149), False, True),
    ],
)
def test_counts_apply_each_limit_exactly(limits, is_complete, has_overflowed, n_blocks):
    ids = np.random.default_rng(0).permutation(np.arange(700) % 100) + 100
    counter = ValueCounter(limits, is_complete=True)
    for block in np.split(ids, n_blocks):
        sample_indices = np.flatnonzero(block < 150)
        counter.add_values(pa.array(block.astype(str)), sample_indices, block[sample_indices])
    counts = merge_counts(counter.parts, limits)
    assert (counts.is_complete, counts.has_overflowed) == (is_complete, has_overflowed)
    n_values = 0 if has_overflowed else 100 if is_complete else 50
    expected = {str(key): 7 * key * (key < 150) for key in range(100, 100 + n_values)}
    assert dict(zip(counts.values.to_pylist(), counts.weights, strict=True)) == expected


@pytest.mark.parametrize("is_dictionary", [False, True])
def test_long_strings_keep_the_most_frequent_within_the_byte_limit(is_dictionary):
    frequent = [f"{index} ".ljust(2**16, "x") for index in range(64)]
    rare = [f"{index} ".ljust(2**16, "y") for index in range(10)]
    column = pa.array([*rare * 2, None, *frequent * 3])
    X = pa.table({"text": column.dictionary_encode() if is_dictionary else column})
    model = fit_model(X, np.arange(len(X)))
    assert model.ensemble_.features[0].categories.to_pylist() == sorted(frequent)


def test_values_of_one_row_are_dropped_only_above_the_automatic_limit():
    repeated = ["a", "b"]
    for n_unique, parameters, expected_count in [
        (65_533, {}, 65_535),
        (65_534, {}, 2),
        (65_534, {"max_categories": 65_535}, 65_535),
    ]:
        X = pa.table({"id": [*repeated * 2, *(f"_{index}" for index in range(n_unique))]})
        categories = fit_model(X, np.zeros(len(X)), **parameters).ensemble_.features[0].categories
        assert len(categories) == expected_count
        assert categories[-2:].to_pylist() == repeated


def test_features_share_passes_and_the_batch_size_does_not_change_the_model(monkeypatch):
    X, y = make_id_table()
    y, step_counts = np.column_stack([y, -y * y]), Counter()
    for step_class in (category_sketching.CategoryCountStep, target_encoding.TargetEncodingStep):

        def run_step(step, *arguments, run=step_class.run):
            step_counts[type(step).__name__] += 1
            return run(step, *arguments)

        monkeypatch.setattr(step_class, "run", run_step)
    expected = fit_model(X, y, memory_budget="1GB")
    assert step_counts == {"CategoryCountStep": 1, "TargetEncodingStep": 1}
    monkeypatch.setattr(target_encoding, "_MAX_BATCH_BYTES", 1)
    assert has_same_trees(fit_model(X, y), expected)
    assert step_counts["TargetEncodingStep"] == 1 + 2 * X.num_columns


def test_the_six_features_with_the_largest_effects_get_set_columns(monkeypatch):
    columns, build_set_columns = [], target_encoding.build_set_columns
    monkeypatch.setattr(
        target_encoding,
        "build_set_columns",
        lambda candidates: columns.extend(build_set_columns(candidates)) or columns,
    )
    X, y = make_id_table()
    fit_model(X.select(range(7, -1, -1)), y)
    assert {column.feature_index for column in columns} == {2, 3, 4, 5, 6, 7}


def test_a_small_budget_counts_all_small_features_in_one_pass(monkeypatch):
    X, y = make_id_table(n_features=40)
    X = X.append_column("text", pa.array([f"{row} ".ljust(200, "x") for row in range(len(y))]))
    expected, batch_sizes = fit_model(X, y, memory_budget="2GB"), []
    run_step = category_sketching.CategoryCountStep.run
    monkeypatch.setattr(
        category_sketching.CategoryCountStep,
        "run",
        lambda step, *arguments: batch_sizes.append(len(step.limits)) or run_step(step, *arguments),
    )
    model = fit_model(X, y, memory_budget="100MB")
    assert batch_sizes == [41, 1]
    assert has_same_trees(model, expected)
    assert model.ensemble_.features == expected.ensemble_.features


def test_counts_of_blocks_with_shared_and_changing_dictionaries():
    counter = ValueCounter(CountLimits(10), is_complete=True)
    shared, other = pa.array(["a", "b", "unused"]), pa.array(["b", "c"])
    for dictionary, indices in [(shared, [0, 0]), (shared, [1, None]), (other, [0, 1])] * 2:
        values = pa.DictionaryArray.from_arrays(pa.array(indices), dictionary)
        counter.add_values(values, np.array([0]), np.array([5]))
    counts = merge_counts(counter.parts, CountLimits(10))
    weights = dict(zip(counts.values.to_pylist(), counts.weights, strict=True))
    assert (weights, counts.has_null) == ({"a": 10, "b": 20, "c": 0}, True)


@pytest.mark.parametrize(("n_features", "max_bins"), [(11, 32), (12, 16)])
def test_many_target_statistics_have_fewer_bins(monkeypatch, n_features, max_bins):
    columns, build_column = [], target_encoding._build_target_encoded_column
    monkeypatch.setattr(
        target_encoding,
        "_build_target_encoded_column",
        lambda *arguments: columns.append(build_column(*arguments)) or columns[-1],
    )
    fit_model(*make_id_table(n_features))
    assert max(column.bin_info.n_bins for column in columns) == max_bins
