"""Helpers for small fits whose result depends on reading every column correctly."""

import numpy as np

import dtrees

N_ROWS = 240
#: Mask of the rows in which `make_binary_column` contains its `high` value.
IS_HIGH = np.arange(N_ROWS) % 3 == 0


def fit_classifier(X, y="y", parameters=None, **arguments):
    model = dtrees.GradientBoostingClassifier(n_estimators=3, **parameters or {})
    return model.fit(X, y, **arguments)


def make_binary_column(low, high):
    return [high if is_high else low for is_high in IS_HIGH]


def separates_classes(model, X):
    """Whether every row in `IS_HIGH` has a higher predicted probability than all other rows."""
    scores = model.predict_proba(X)[:, 1]
    return scores[IS_HIGH].min() > scores[~IS_HIGH].max()
