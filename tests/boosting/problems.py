"""Synthetic datasets, and predicates that compare fitted models."""

import numpy as np
import pandas as pd

from dtrees.model.serialization import to_bytes


def make_discrete_data(n_rows=3000, n_columns=6, seed=0, missing_fraction=0.1):
    """Return (X, noisy target). X has 12 distinct values, so binning is exact in every library."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 12, (n_rows, n_columns)).astype(float)
    target = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 40 - 0.75 + rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    return X, target


def make_continuous_data(n_rows, seed=0, n_columns=8):
    """Return (X, noise-free target), with standard normal float32 features."""
    X = np.random.default_rng(seed).standard_normal((n_rows, n_columns)).astype(np.float32)
    return X, (X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] * (X[:, 4] > 0)).astype(float)


def make_mixed_frame(n_rows=20_000, seed=0):
    """Return (frame, noisy target), with one column for each code path of binning."""
    rng = np.random.default_rng(seed)
    shops = rng.integers(0, 300, n_rows)
    frame = pd.DataFrame(
        {
            "price": np.where(rng.random(n_rows) < 0.1, np.nan, rng.lognormal(size=n_rows)),
            "single": rng.standard_normal(n_rows).astype(np.float32),
            "month": rng.integers(1, 13, n_rows),
            "flag": rng.random(n_rows) < 0.3,
            "colour": rng.choice(["red", "green", "blue", "grey", None], n_rows),
            "shop": [f"shop {shop}" for shop in shops],
            "time": pd.to_datetime(1_700_000_000 * 10**9 + rng.integers(0, 10**15, n_rows)),
            "constant": 1.0,
        }
    )
    target = frame["single"] * frame["flag"] + np.sin(shops) + (frame["colour"] == "red")
    target += frame["price"].isna() + frame["month"] / 6 + rng.normal(size=n_rows)
    return frame, target.to_numpy()


def is_same_model(first, second):
    return to_bytes(first.ensemble_) == to_bytes(second.ensemble_)


def has_same_trees(first, second):
    left, right = first.ensemble_, second.ensemble_
    return left.trees == right.trees and np.array_equal(left.base, right.base)
