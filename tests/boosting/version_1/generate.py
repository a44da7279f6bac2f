"""Write the fixtures in this directory. Run it only with the dtrees of commit 28762ca.

For each case it writes the checkpoint of an interrupted fit, and the predictions of a complete one.
"""

import contextlib
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import dtrees

DIRECTORY = Path(__file__).parent
FEATURES = ["first", "second", "shop"]
FIXED = {"n_estimators": 4}
SAME_BINS = FIXED | {"max_set_categories": None}
#: Estimator parameters, the columns for the arguments of `fit`, and the stage to interrupt.
CASES = {
    "fixed": (FIXED, {"y": "amount"}, 1),
    "default_first_stage": ({}, {"y": "amount"}, 1),
    "default_second_stage": ({}, {"y": "amount"}, 2),
    "weights": (FIXED, {"y": "amount", "sample_weight": "exposure"}, 1),
    "offsets": (FIXED, {"y": "amount", "base_margin": "exposure"}, 1),
    # With these parameters the bins do not depend on the weights, so the digests are equal.
    "weights_same_bins": (SAME_BINS, {"y": "amount", "sample_weight": "exposure"}, 1),
    "offsets_same_bins": (SAME_BINS, {"y": "amount", "base_margin": "exposure"}, 1),
    "poisson": (FIXED | {"loss": "poisson"}, {"y": "claim"}, 1),
    "huber": ({"loss": "huber"}, {"y": ["amount", "claim"]}, 1),
    "several_targets": ({}, {"y": ["amount", "claim"]}, 1),
    "class_weight": ({"class_weight": "balanced"}, {"y": "label"}, 2),
}


def fit_case(rows, parameters, columns, checkpoint=None):
    is_classifier = columns["y"] == "label"
    estimator_class = getattr(
        dtrees, "GradientBoostingClassifier" if is_classifier else "GradientBoostingRegressor"
    )
    model = estimator_class(max_depth=2, learning_rate=0.5, **parameters)
    arguments = {name: rows[column] for name, column in columns.items()}
    return model.fit(rows[FEATURES], **arguments, checkpoint=checkpoint)


def predict_margins(model, rows):
    offsets = np.zeros((len(rows), model.ensemble_.n_outputs))
    return model.predict_margin(rows[FEATURES], base_margin=offsets)


def make_rows():
    """Return rows that are all duplicated, with a column that is split by target statistics."""
    random = np.random.default_rng(0)
    first, second, noise = random.normal(size=(3, 150))
    shops = random.integers(0, 40, 150)
    rows = pd.DataFrame(
        {
            "first": first,
            "second": second.astype(np.float32),
            "shop": [f"shop {shop}" for shop in shops],
            "amount": 100 * (first + np.sin(shops) + noise),
            "claim": np.where(second > 0.5, np.exp(second + noise / 4), 0),
            "exposure": random.uniform(0.1, 9, 150),
            "label": first + noise > 1,
        }
    )
    return pd.concat([rows, rows], ignore_index=True)


def interrupt_stage(stage):
    # These names are those of commit 28762ca, so the tests must not import them.
    from dtrees.boosting.checkpoint import Checkpoint

    add_round = Checkpoint.add

    def add_or_interrupt(checkpoint, result):
        add_round(checkpoint, result)
        if checkpoint._n_begun == stage and len(checkpoint._stages[-1][1]) == 2:
            raise InterruptedError

    return mock.patch.object(Checkpoint, "add", add_or_interrupt)


def write_fixtures():
    rows, expected = make_rows(), {}
    rows.to_parquet(DIRECTORY / "rows.parquet")
    for name, (parameters, columns, stage) in CASES.items():
        expected[name] = predict_margins(fit_case(rows, parameters, columns), rows)
        with interrupt_stage(stage), contextlib.suppress(InterruptedError):
            fit_case(rows, parameters, columns, DIRECTORY / f"{name}.checkpoint")
            raise AssertionError(f"The fit of {name} ended before it was interrupted.")
    np.savez_compressed(DIRECTORY / "expected.npz", **expected)
    model = fit_case(rows, *CASES["default_first_stage"][:2])
    model.save(DIRECTORY / "model.dtrees")
    (DIRECTORY / "model.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    write_fixtures()
