"""The ranker's NDCG, and its determinism across input formats and block layouts."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import scipy.sparse
import xgboost
from sklearn.datasets import dump_svmlight_file

import dtrees
from tests.boosting.problems import has_same_trees
from tests.data.ranking_data import (
    EVAL_ROWS,
    FEATURES,
    ROWS,
    compute_reference_ndcg,
    fit_ranker,
    get_reference_model,
    make_ranker,
    make_search_results,
    serialize_model,
    write_files,
)


def write_libsvm(rows, path):
    path = path.with_suffix(".svm")
    X, y, queries = (rows[name].to_numpy(copy=True) for name in (FEATURES, "label", "qid"))
    dump_svmlight_file(X, y, str(path), query_id=queries)
    return path


TABLE_FORMATS = {
    "polars": lambda rows, path: pl.from_pandas(rows),
    "text groups": lambda rows, path: rows.assign(qid=rows["qid"].astype(str)),
    "files": write_files,
    "libsvm": write_libsvm,
    "dataset": lambda rows, path: dtrees.ingest(rows, path, n_shards=3),
    "sharded dataset": lambda rows, path: dtrees.ingest(rows, path, shard_key="qid", n_shards=3),
    "dask": lambda rows, path: dd.from_pandas(rows, 7),
}
MATRIX_FORMATS = {
    "dense": np.asarray,
    "sparse": scipy.sparse.csr_matrix,
    "dask": lambda X: da.from_array(X, (4000, -1)),
    "sparse dask": lambda X: da.from_array(X, (4000, -1)).map_blocks(scipy.sparse.csr_matrix),
}


@pytest.mark.parametrize("input_format", TABLE_FORMATS)
def test_every_table_format_gives_the_same_model(input_format, tmp_path):
    model = fit_ranker(
        TABLE_FORMATS[input_format](ROWS, tmp_path / "train"),
        TABLE_FORMATS[input_format](EVAL_ROWS, tmp_path / "eval"),
    )
    assert has_same_trees(model, get_reference_model())
    assert model.evals_result_ == get_reference_model().evals_result_


@pytest.mark.parametrize("input_format", MATRIX_FORMATS)
def test_every_matrix_format_gives_the_same_trees(input_format):
    X = MATRIX_FORMATS[input_format](ROWS[FEATURES].to_numpy())
    model = make_ranker().fit(X, ROWS["label"].to_numpy(), group=ROWS["qid"].to_numpy())
    assert has_same_trees(model, get_reference_model())


def test_the_model_does_not_depend_on_the_number_of_blocks(monkeypatch):
    multi_block_model = get_reference_model()
    monkeypatch.setattr(
        "dtrees.data.memory_blocks.compute_block_bounds", lambda data, *_: [(0, len(data))]
    )
    assert serialize_model(fit_ranker(ROWS)) == serialize_model(multi_block_model)


def test_the_group_shuffle_preserves_categories(tmp_path):
    rows = ROWS.assign(x3=ROWS["x3"].round().astype(str).where(ROWS["x4"] <= 0).astype("category"))
    directory = write_files(rows, tmp_path / "files")
    assert serialize_model(fit_ranker(directory, directory, max_depth=5)) == serialize_model(
        fit_ranker(rows, rows, max_depth=5)
    )


def test_the_internal_holdout_is_the_same_for_files_and_dataframes(tmp_path):
    def fit_with_internal_holdout(X):
        model = make_ranker(n_estimators=None, learning_rate=1.0, early_stopping_rounds=2)
        return serialize_model(model.fit(X, "label", group="qid"))

    rows = ROWS[:4000]
    directory = write_files(rows, tmp_path / "files")
    assert fit_with_internal_holdout(directory) == fit_with_internal_holdout(rows)


def test_score_matches_scikit_learn_ndcg(tmp_path):
    expected = compute_reference_ndcg(EVAL_ROWS, get_reference_model().predict(EVAL_ROWS))
    for X in (EVAL_ROWS, write_files(EVAL_ROWS, tmp_path / "files")):
        assert get_reference_model().score(X, "label", group="qid") == pytest.approx(
            expected, abs=1e-9
        )


def test_ndcg_is_at_least_99_percent_of_xgboost_ndcg():
    parameters = {"n_estimators": 40, "max_depth": 4, "learning_rate": 0.2, "n_jobs": 1}
    model = dtrees.GradientBoostingRanker(**parameters).fit(ROWS, "label", group="qid")
    train_rows, test_rows = ROWS.sort_values("qid"), make_search_results(20_000, seed=2)
    xgboost_model = xgboost.XGBRanker(objective="rank:ndcg", **parameters)
    xgboost_model.fit(train_rows[FEATURES], train_rows["label"], qid=train_rows["qid"])
    ndcg, xgboost_ndcg = (
        compute_reference_ndcg(test_rows, ranker.predict(test_rows[FEATURES]), 10)
        for ranker in (model, xgboost_model)
    )
    assert ndcg >= 0.99 * xgboost_ndcg
    assert xgboost_ndcg > 1.5 * compute_reference_ndcg(test_rows, 0.0, 10)
