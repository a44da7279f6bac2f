"""`cross_validate` with given folds, with ordered folds, and on inputs other than a Dataset."""

import datetime

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.model_selection import KFold

import dtrees
from dtrees.estimators.cross_validation import FoldScores
from dtrees_storage.sources.discovery import FilePartition
from tests.estimators.fitted_models import FEATURES, TRAIN, make_estimator

pytestmark = pytest.mark.usefixtures("single_thread")

ROWS = TRAIN[[*FEATURES, "weight", "query", "amount"]]


@pytest.fixture
def estimator(tmp_path):
    """An estimator whose scratch directory must be empty after the test."""
    yield make_estimator("GradientBoostingRegressor", n_estimators=2, scratch=tmp_path / "scratch")
    assert not list(tmp_path.glob("scratch/*"))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return dtrees.ingest(ROWS, tmp_path_factory.mktemp("rows") / "dataset", n_shards=2)


def compute_errors(estimator, data, y="amount", **options):
    scores = dtrees.cross_validate(estimator, data, y, metrics="mse", **{"cv": 2} | options)
    return scores["mse"].tolist()


def compute_dataset_errors(dataset, y="amount", **options):
    estimator = make_estimator("GradientBoostingRegressor", n_estimators=2)
    return compute_errors(estimator, dataset, y, **options)


def test_ordered_folds_do_not_train_on_later_days(tmp_path):
    days = np.random.default_rng(0).permutation(np.arange(90) // 10)
    rows = pa.table({"day": np.datetime64("2024-01-01") + days, "amount": days})
    tree, options = dtrees.DecisionTreeRegressor(), {"by": "day", "ordered": True}
    # The tree predicts its last training day. The test days are 3 to 5, and then 6 to 8.
    assert compute_errors(tree, rows, **options) == pytest.approx([(1 + 4 + 9) / 3] * 2)
    data = dtrees.ingest(rows, tmp_path / "dataset")
    folds = data.folds(2, gap=datetime.timedelta(days=1), **options)
    expected = pytest.approx([(4 + 9 + 16) / 3] * 2)
    assert compute_errors(tree, data, cv=folds) == expected
    assert compute_errors(tree, rows, gap=1, **options) == expected


def test_the_key_column_is_a_feature_unless_it_is_dropped_or_passed_as_values():
    keys = np.arange(200) // 2
    rows, tree = pd.DataFrame({"key": keys, "x": 0, "amount": keys}), dtrees.DecisionTreeRegressor()
    assert max(compute_errors(tree, rows, by="key")) < 10
    errors = compute_errors(tree, rows, by="key", drop="key")
    assert min(errors) > np.var(keys) / 2
    assert compute_errors(tree, rows[["x"]], keys, by=keys) == errors


def test_frames_give_the_scores_of_a_dataset(estimator, dataset):
    expected = compute_dataset_errors(dataset, sample_weight="weight", group="query")
    frame = dd.from_pandas(ROWS, npartitions=2)
    options = {"sample_weight": "weight", "group": "query"}
    assert compute_errors(estimator, pa.table(ROWS).to_reader(), **options) == expected
    for rows in (ROWS, frame):
        options = {"sample_weight": rows.weight, "group": rows["query"]}
        assert compute_errors(estimator, rows[FEATURES], rows.amount, **options) == expected


def test_arrays_give_the_scores_of_a_dataset(estimator, dataset):
    expected = compute_dataset_errors(dataset.select(["size", "amount"]))
    X, y = ROWS[["noise", "size"]].to_numpy(), ROWS.amount.to_numpy()
    assert compute_errors(estimator, X, y, drop=[0]) == expected
    assert compute_errors(estimator, da.from_array(X, (250, 1)), y, drop=[0]) == expected


def test_a_file_is_read_once_with_its_read_options(estimator, tmp_path, monkeypatch):
    ROWS.to_csv(tmp_path / "rows.csv", sep="|", index=False)
    options = {"delimiter": "|", "filters": [("noise", "<", 0.5)]}
    read_batches, partitions = FilePartition.iter_batches, []

    def record_read(partition, *arguments, **keywords):
        partitions.append(partition)
        return read_batches(partition, *arguments, **keywords)

    monkeypatch.setattr(FilePartition, "iter_batches", record_read)
    errors = compute_errors(estimator, tmp_path / "rows.csv", drop="noise", read_options=options)
    assert len(partitions) == 1
    selected = pd.read_csv(tmp_path / "rows.csv", sep="|")
    selected = selected.query("noise < 0.5").astype({"day": "datetime64[s]"})
    data = dtrees.ingest(selected.reset_index(drop=True), tmp_path / "dataset")
    assert errors == compute_dataset_errors(data, drop="noise")


def test_temporary_files_are_removed_after_an_error(estimator, tmp_path):
    with pytest.raises(ValueError, match="no metric 'error42'") as caught:
        dtrees.cross_validate(estimator, ROWS, "amount", metrics="error42")
    assert caught.traceback  # It keeps the frames alive, so no finalizer has removed the files.
    assert list((tmp_path / "scratch").iterdir()) == []


def test_invalid_arguments_are_rejected_before_the_input_is_copied(estimator, dataset, tmp_path):
    folds = dataset.folds(2)
    for data, options, message in [
        (ROWS, {"cv": 1}, "cv must be 2 or more"),
        (ROWS, {"cv": KFold()}, r"list of \(train, test\) Datasets"),
        (ROWS, {"ordered": True}, "requires by"),
        (ROWS, {"by": "days"}, "no column 'days'"),
        (ROWS, {"y": [1.0, 2.0]}, "600 rows but y has 2"),
        (scipy.sparse.eye(2), {"y": [1.0, 2.0]}, "sparse matrix"),
        (dataset, {"y": ROWS.amount}, "Pass y as the name"),
        (dataset, {"cv": folds, "by": "day"}, "only if cv is a number"),
        (dataset.select(["size", "amount"]), {"cv": folds}, "do not have the columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            compute_errors(estimator, data, **options)
    with pytest.raises(TypeError, match=r"scoring is a parameter of neither.*Use metrics"):
        compute_errors(estimator, ROWS, scoring="r2")
    assert not (tmp_path / "scratch").exists()


def test_empty_fold_is_named(estimator):
    with pytest.raises(ValueError, match=r"Fold 0 has no (training|test) rows.*Reduce cv"):
        compute_errors(estimator, ROWS, by=np.zeros(len(ROWS), int))


def test_scores_are_displayed_as_a_table():
    scores = FoldScores({"mae": np.array([1.0, 3.0])})
    assert repr(scores).split() == [
        "fold",
        "mae",
        "0",
        "1.0000",
        "1",
        "3.0000",
        "mean",
        "2.0000",
        "std",
        "1.0000",
    ]
    assert scores._repr_html_().count("<tr>") == 5
