"""Small datasets for the tests of trees, forests and AdaBoost."""

import numpy as np
import pandas as pd


def make_numeric_data(n_rows, seed=0, n_features=6):
    """Return features and a noisy target.

    Each feature has at most 200 distinct values, so every value has its own bin.
    """
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 200, (n_rows, n_features)).astype(float)
    signal = np.sin(X[:, 0] / 30) + (X[:, 1] > 90) * X[:, 2] / 100
    return X, signal + rng.normal(0, 0.4, n_rows)


def make_labels(y, n_classes):
    return np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)


def make_weights(n_rows):
    """Return random weights, so that two splits tie only if they produce the same partition."""
    return np.random.default_rng(7).uniform(0.5, 2, n_rows)


def make_mixed_data(n_rows, seed=0):
    """Return numeric, partly missing, categorical and boolean columns, and a noisy target."""
    rng = np.random.default_rng(seed)
    X, y = make_numeric_data(n_rows, seed, 3)
    colour, shop = rng.integers(0, 5, n_rows), rng.integers(0, 300, n_rows)
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        colour=np.array(["red", "green", "blue", "grey", None])[colour],
        shop=pd.Categorical(shop),
        flag=rng.random(n_rows) < 0.3,
        fine=rng.normal(size=n_rows),
        constant=1.0,
    )
    frame.loc[rng.random(n_rows) < 0.2, "b"] = np.nan
    return frame, y + (colour % 2) + (shop % 3 == 0) * 0.5 + frame["b"].isna().to_numpy()


def have_equal_trees(first, second):
    return first.ensemble_.trees == second.ensemble_.trees
