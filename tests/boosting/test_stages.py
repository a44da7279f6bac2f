"""The work that the two stages of a default fit share, and what the first must not depend on."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.binning.encoder import BinEncoder
from dtrees.data.blocks import Holdout, RowBatch
from dtrees.data.memory_blocks import MemoryBlock
from dtrees.training.data_statistics import StatisticsStep
from dtrees.training.sketch_step import SketchStep
from tests.boosting.problems import has_same_trees

pytestmark = pytest.mark.usefixtures("single_thread")

N_ROWS = 1000
FAST_PARAMS = {"learning_rate": 0.5, "max_depth": 4, "early_stopping_rounds": 2, "n_jobs": 1}


def make_shop_data():
    """Return a target-encoded feature, and dense, bundled and sparse features."""
    rng = np.random.default_rng(0)
    shops, prices = rng.integers(0, 60, N_ROWS), rng.normal(size=N_ROWS)
    sparse = rng.normal(size=(N_ROWS, 40)) * (rng.random((N_ROWS, 40)) < 0.05)
    frame = pd.DataFrame(sparse).add_prefix("sparse")
    frame = frame.assign(shop=shops.astype(str), price=prices, day=rng.integers(0, 7, N_ROWS))
    signal = np.sin(shops) + prices + frame["day"] / 3 + 3 * sparse[:, 0]
    return frame, signal.to_numpy() + rng.normal(size=N_ROWS) / 2


@pytest.fixture
def call_counts(monkeypatch):
    """Count the steps, the rows that are binned, and the reads of each feature index."""
    counts = Counter()

    def count_calls(owner, name, get_keys):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args: counts.update(get_keys(*args[1:])) or method(*args)
        )

    count_calls(MemoryBlock, "read", list)
    count_calls(StatisticsStep, "run", lambda *_: ["statistics"])
    count_calls(SketchStep, "run", lambda *_: ["sketch"])
    count_calls(BinEncoder, "encode", lambda features, n_rows, folds: {"binned_rows": n_rows})
    return counts


@pytest.mark.parametrize("n_copies", [1, 2])
@pytest.mark.parametrize("max_set_categories", [None, 32])
def test_both_stages_share_one_sketch_and_one_binning(n_copies, max_set_categories, call_counts):
    frame, y = make_shop_data()
    frame, y = pd.concat([frame] * n_copies, ignore_index=True), np.tile(y, n_copies)
    model = GradientBoostingRegressor(**FAST_PARAMS, max_bins=600)
    model.set_params(max_set_categories=max_set_categories).fit(frame, y)
    assert model.n_estimators_ > model.best_iteration_
    assert call_counts["statistics"] == call_counts["sketch"] == 1
    assert call_counts["binned_rows"] == len(frame)
    # The dependence test, the sketch and the binning, and with copies also the split keys.
    n_reads = 3 + (n_copies > 1)
    assert call_counts[frame.columns.get_loc("price")] == n_reads
    # The first pass that sums the targets by category keeps the codes for all later passes.
    assert call_counts[frame.columns.get_loc("shop")] == n_reads
    assert has_same_trees(GradientBoostingRegressor(**model.params_).fit(frame, y), model)


@pytest.mark.parametrize(
    ("model", "convert_target"),
    [
        (GradientBoostingRegressor(loss="poisson"), np.exp),
        (GradientBoostingRegressor(loss="huber"), np.asarray),
        (GradientBoostingClassifier(class_weight="balanced"), lambda y: y > 2),
    ],
    ids=["poisson", "huber", "class_weight"],
)
def test_early_stopping_stage_is_independent_of_the_held_out_targets(model, convert_target):
    frame, y = make_shop_data()
    rows = RowBatch(np.arange(N_ROWS, dtype=np.uint64), None, {})
    training_indices, held_out_indices = Holdout.from_fraction(0.15, 0).split_rows(rows)
    model.set_params(**FAST_PARAMS, random_state=0, callbacks=[lambda progress: True])

    def predict_after_shift(indices):
        shifted_y = y.copy()
        shifted_y[indices] += 20
        return model.fit(frame, convert_target(shifted_y)).predict_margin(frame)

    expected = predict_after_shift([])
    np.testing.assert_array_equal(predict_after_shift(held_out_indices), expected)
    assert not np.array_equal(predict_after_shift(training_indices[:20]), expected)
