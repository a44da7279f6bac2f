"""Matching a model's features to the columns of the prediction input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import dtrees

pytestmark = pytest.mark.usefixtures("single_thread")

X = np.random.default_rng(0).integers(3, size=(120, 4)).astype(float)
# Y encodes each row in base 3, so a tree predicts Y exactly only if the column order is correct.
Y = X @ [1, 3, 9, 27]
NO_HEADER = {"read_options": {"header": False}}


def fit_tree(rows, y=Y, **arguments):
    return dtrees.DecisionTreeRegressor().fit(rows, y, **arguments)


def assert_predicts_y(model, rows, expected=Y, **arguments):
    np.testing.assert_allclose(model.predict(rows, **arguments), expected, atol=1e-4)


def write_headerless_csv(path, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", fmt="%g")
    return path


def write_libsvm(path, matrix, zero_based):
    dump_svmlight_file(matrix, matrix @ [1, 3, 9, 27], str(path), zero_based=zero_based)
    return path


@pytest.mark.parametrize(
    "labels",
    [
        [2021, 2022, 2023, 2024],
        [0, 1, 2, 3],
        [1, 0, 3, 2],
        [0.5, 1.5, 2.5, 3.5],
        pd.date_range("2024-01-01", periods=4),
        pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
    ],
    ids=str,
)
def test_column_labels_of_any_type_are_matched_by_name(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    fit_tree(frame).save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model")
    assert_predicts_y(model, frame.iloc[:, ::-1])
    assert_predicts_y(model, frame.sort_index(axis=1))
    assert_predicts_y(model, X)
    assert model.score(frame.iloc[:, ::-1], Y) == pytest.approx(1)
    with pytest.raises(ValueError, match="no column"):
        model.predict(frame.set_axis([*frame.columns[1:], "other"], axis=1))


def test_evaluation_set_and_a_warm_start_match_integer_labels_by_name():
    frame = pd.DataFrame(X, columns=[2021, 2022, 2023, 2024])
    model = dtrees.GradientBoostingRegressor(n_estimators=4, warm_start=True)
    model.fit(frame, Y, eval_set=[(frame, Y), (frame.iloc[:, ::-1], Y)])
    assert model.evals_result_["validation_0"] == model.evals_result_["validation_1"]
    model.set_params(n_estimators=6).fit(frame.iloc[:, ::-1], Y)
    model.set_params(n_estimators=8).fit(X, Y)
    expected = dtrees.GradientBoostingRegressor(n_estimators=8).fit(X, Y).predict(X)
    np.testing.assert_array_equal(model.predict(frame.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(list(model.staged_predict(frame.iloc[:, ::-1]))[-1], expected)


@pytest.mark.parametrize(
    "names", [["x1", "x2", "x3", "x4"], ["x3", "x2", "x1", "x0"], [3, 2, 1, 0]]
)
def test_model_fitted_on_an_array_matches_columns_by_position(names):
    assert_predicts_y(fit_tree(X), pd.DataFrame(X, columns=names))


def test_positional_input_must_contain_exactly_the_feature_columns(tmp_path):
    path = write_headerless_csv(tmp_path / "rows.csv", Y, X)
    for model in (
        fit_tree(X),
        fit_tree(pd.DataFrame(X)),
        fit_tree(dtrees.ingest(X, tmp_path / "d")),
    ):
        assert model.score(path, "x0", **NO_HEADER) == pytest.approx(1)
        with pytest.raises(ValueError, match=r"5 features.*expecting 4.*'x0'"):
            model.predict(path, **NO_HEADER)
        with pytest.raises(ValueError, match=r"5 features.*expecting 4"):
            model.predict(pd.read_csv(path, header=None))
        model.predict_to(path, tmp_path / "out.csv", keep="x0", overwrite=True, **NO_HEADER)
        np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").prediction, Y, atol=1e-4)


def test_model_fitted_on_a_headerless_file_accepts_all_columns_or_only_features(tmp_path):
    path = write_headerless_csv(tmp_path / "rows.csv", X[:, :2], Y, X[:, 2:], Y)
    model = fit_tree(path, "x2", drop="x5", **NO_HEADER)
    assert_predicts_y(model, path, **NO_HEADER)
    assert_predicts_y(model, write_headerless_csv(tmp_path / "features.csv", X), **NO_HEADER)
    with pytest.raises(ValueError, match=r"5 features.*expecting 4"):
        model.predict(write_headerless_csv(tmp_path / "no_target.csv", X, Y), **NO_HEADER)


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_index_base_is_inferred_from_the_feature_count(zero_based, tmp_path):
    model, path = fit_tree(scipy.sparse.csr_array(X)), tmp_path / "rows.svm"
    assert_predicts_y(model, write_libsvm(path, X, zero_based))
    assert model.score(path, "label") == pytest.approx(1)
    with pytest.raises(ValueError, match=r"could be 0-based or 1-based.*load_svmlight_file"):
        model.predict(write_libsvm(path, X * [0, 1, 1, 0], zero_based))
    path.write_text("1 0:1 4:1\n")
    with pytest.raises(
        ValueError, match="indices 0 to 4, which are out of range for the 4 features"
    ):
        model.predict(path)


@pytest.mark.parametrize("zero_based", [True, False])
def test_index_absent_from_a_libsvm_file_is_zero(zero_based, tmp_path):
    model = fit_tree(write_libsvm(tmp_path / "all.svm", X, zero_based), "label")
    rows = X[X[:, 3] == 0]
    path = write_libsvm(tmp_path / "some.svm", rows, zero_based)
    assert_predicts_y(model, path, rows @ [1, 3, 9, 27])
    assert model.score(path, "label") == pytest.approx(1)
    assert model.ensemble_.input_schema.is_sparse


def test_partial_dependence_accepts_a_file_for_a_model_fitted_on_an_array(tmp_path):
    pd.DataFrame(X, columns=list("abcd")).to_parquet(tmp_path / "rows.parquet")
    model = dtrees.GradientBoostingRegressor(n_estimators=5).fit(X, Y)
    expected = [model.predict(X * [1, 1, 1, 0] + [0, 0, 0, value]).mean() for value in range(3)]
    assert model.partial_dependence(tmp_path / "rows.parquet", 3).average == pytest.approx(expected)


@pytest.mark.parametrize("write_frame", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_stored_index_is_not_a_feature_but_can_be_kept(write_frame, tmp_path):
    frame = pd.DataFrame(X, pd.Index(np.argsort(Y), name="row"), list("abcd"))
    write_frame(frame, path := tmp_path / "rows")
    for rows in (path, pa.table(frame), dtrees.ingest(path, tmp_path / "dataset")):
        model = fit_tree(rows)
        assert model.feature_names_in_.tolist() == list("abcd")
        assert_predicts_y(model, frame)
        assert_predicts_y(fit_tree(X), rows)
    model.predict_to(path, tmp_path / "out.csv", keep="row")
    assert pd.read_csv(tmp_path / "out.csv").row.tolist() == frame.index.tolist()


def test_numeric_categorical_stays_categorical_in_every_container(tmp_path):
    frame = pd.DataFrame({"store": pd.Categorical([10, 20, 30] * 40)})
    frame.to_parquet(tmp_path / "pandas.parquet")
    frame.to_feather(tmp_path / "pandas.arrow")
    pq.write_table(pa.table(frame).replace_schema_metadata(), tmp_path / "arrow.parquet")
    files = list(tmp_path.iterdir())
    sources = [frame, *files, dd.from_pandas(frame, 2)]
    datasets = [dtrees.ingest(rows, tmp_path / str(n)) for n, rows in enumerate(sources)]
    copied_dataset = dtrees.ingest(datasets[0], tmp_path / "copy")
    for rows in [*sources, *datasets, copied_dataset]:
        (feature,) = fit_tree(rows).ensemble_.features
        assert (feature.kind, feature.categories.to_pylist()) == ("category", [10, 20, 30])


def test_predict_accepts_a_dict_of_scalars_or_a_list_of_dicts():
    frame = pd.DataFrame({"answer": ["no", "yes"] * 4, "size": [0.5, 0.5, 1.5, None] * 2})
    model = fit_tree(frame, [0, 1, 2, 3] * 2)
    assert_predicts_y(model, {"size": np.float32(0.5), "answer": "yes"}, [1])
    assert_predicts_y(model, {"size": None, "answer": np.str_("yes")}, [3])
    assert_predicts_y(model, [{"answer": "no", "size": 1.5}, {"answer": "yes"}], [2, 3])
    with pytest.raises(ValueError, match="'answer' is a single value"):
        model.predict({"size": [1, 2, 3], "answer": "yes"})


@pytest.mark.parametrize("name", ["dok_array", "dok_matrix", "lil_array", "coo_array", "csc_array"])
def test_every_sparse_format_is_accepted(name):
    matrix = getattr(scipy.sparse, name)(X)
    assert_predicts_y(fit_tree(matrix), X)
    assert_predicts_y(fit_tree(X), matrix)


def test_dask_and_pandas_rows_with_the_same_index_labels_are_aligned_by_label():
    frame = pd.DataFrame(X, range(5, 125), list("abcd")).sample(frac=1, random_state=0)
    y = frame @ [1, 3, 9, 27]
    dask_frame = dd.from_pandas(frame, 3)
    for rows, target in [
        (dask_frame, y),
        (dask_frame.shuffle("a"), y),
        (frame, dd.from_pandas(y, 2)),
    ]:
        assert_predicts_y(fit_tree(rows, target), X)
    assert fit_tree(frame, y).score(dask_frame, y) == pytest.approx(1)
    y_with_other_index = pd.Series(Y, np.arange(1000, 880, -1))
    assert_predicts_y(fit_tree(dask_frame, y_with_other_index), X)


def test_ambiguous_index_alignment_is_rejected():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y).sample(frac=1, random_state=0)
    duplicate_index_frame, dask_frame = frame.set_axis(frame.index // 2), dd.from_pandas(frame, 3)
    for rows, y in [
        (dask_frame, frame.y),
        (dd.from_pandas(frame.reset_index(drop=True), 3), frame.y),
        (dd.from_pandas(duplicate_index_frame, 3), duplicate_index_frame.y),
        (dask_frame.sort_values("a"), dask_frame.y),
        (dask_frame.shuffle("a"), dask_frame.y),
    ]:
        with pytest.raises(ValueError, match=r"same index.* in different orders"):
            fit_tree(rows, y, drop="y")
    assert_predicts_y(fit_tree(dask_frame, dd.from_pandas(frame.y, 7), drop="y"), X)


def test_integer_column_labels_do_not_match_named_features():
    with pytest.raises(ValueError, match="no column 'a'"):
        fit_tree(pd.DataFrame(X, columns=list("abcd"))).predict(pd.DataFrame(X)[[3, 2, 1, 0]])


def test_kept_column_of_a_headerless_file_is_not_used_as_a_feature(tmp_path):
    model = fit_tree(write_headerless_csv(tmp_path / "rows.csv", Y, X), "x0", **NO_HEADER)
    path = write_headerless_csv(tmp_path / "new.csv", X, Y)
    with pytest.raises(ValueError, match="feature columns are ambiguous"):
        model.predict_to(path, tmp_path / "out.csv", keep="x4", **NO_HEADER)
    assert_predicts_y(model, pd.read_csv(tmp_path / "rows.csv", header=None).drop(columns=0))


def test_names_such_as_x0_are_not_libsvm_indices(tmp_path):
    model = fit_tree(dtrees.ingest(X, tmp_path / "dataset"))
    assert_predicts_y(model, write_libsvm(tmp_path / "rows.svm", X, zero_based=False))


def test_warm_start_uses_the_weight_column_of_the_first_fit():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y, weight=1 + X[:, 0] * 9)
    expected = dtrees.GradientBoostingRegressor(n_estimators=6).fit(frame, "y", "weight")
    model = dtrees.GradientBoostingRegressor(n_estimators=3, warm_start=True)
    model.fit(frame, "y", "weight").set_params(n_estimators=6).fit(frame, "y")
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.score(frame, "y") == expected.score(frame, "y", frame.weight)
