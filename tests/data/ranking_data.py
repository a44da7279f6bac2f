"""Synthetic search results with graded relevance, and helpers for ranking tests."""

import functools

import numpy as np
import pandas as pd
from sklearn.metrics import ndcg_score

import dtrees
from dtrees.model.serialization import to_bytes

FEATURES = [f"x{index}" for index in range(5)]


def make_search_results(n_rows, seed=0, n_queries=None):
    """Return unsorted rows. Relevance includes a per-query offset that is independent of X."""
    rng = np.random.default_rng(seed)
    queries = rng.integers(n_queries or n_rows // 20, size=n_rows)
    X = rng.standard_normal((n_rows, len(FEATURES))).round(2)
    X[:, 4] *= rng.random(n_rows) < 0.3
    latent_score = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * (X[:, 3] > 0) + np.sin(queries)
    relevance = np.digitize(latent_score + rng.normal(size=n_rows), [0, 1, 2, 3])
    return pd.DataFrame(X, columns=FEATURES).assign(label=relevance, qid=queries)


# `ROWS` and `EVAL_ROWS` are large enough to be split into several in-memory blocks.
ROWS = make_search_results(18_000)
EVAL_ROWS = make_search_results(17_000, seed=1)


def write_files(rows, directory, n_files=5):
    directory.mkdir()
    for file_index, row_indices in enumerate(np.array_split(range(len(rows)), n_files)):
        rows.iloc[row_indices].to_parquet(directory / f"{file_index:03}.parquet", index=False)
    return directory


def make_ranker(**parameters):
    # Subsampling makes the model depend on the row ids.
    defaults = {"n_estimators": 4, "max_depth": 3, "subsample": 0.8}
    return dtrees.GradientBoostingRanker(**defaults | parameters)


def fit_ranker(X, eval_X=EVAL_ROWS, client=None, **parameters):
    eval_set = (eval_X, "label")
    return make_ranker(**parameters).fit(X, "label", group="qid", eval_set=eval_set, client=client)


@functools.cache
def get_reference_model():
    return fit_ranker(ROWS)


def serialize_model(model):
    return to_bytes(model.ensemble_)


def compute_reference_ndcg(rows, scores, k=None):
    """Return scikit-learn's mean NDCG, calling `ndcg_score` once per distinct query length."""
    rows = rows.assign(score=scores, length=rows.groupby("qid")["qid"].transform("size"))
    ndcg_sum = 0.0
    for length, same_length_rows in rows.sort_values("qid").groupby("length"):
        relevance, query_scores = (
            same_length_rows[name].to_numpy().reshape(-1, length) for name in ("label", "score")
        )
        ndcg_sum += len(query_scores) * ndcg_score(relevance, query_scores, k=k)
    return ndcg_sum / rows["qid"].nunique()
