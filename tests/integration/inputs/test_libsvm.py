"""LibSVM files are read as CSR matrices. scikit-learn's reader gives the expected values."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import dtrees
from dtrees.data.inputs import open_inputs
from dtrees.data.validation import FitInput
from dtrees_storage.sources.discovery import describe_source
from dtrees_storage.sources.options import ReadOptions

N_ROWS, N_COLUMNS = 400, 150_000  # More columns than a dense source may have.


def make_model():
    return dtrees.GradientBoostingRegressor(n_estimators=3, max_depth=3, random_state=0)


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    """Return the path of a file with a qid column, and its features and labels."""
    rng = np.random.default_rng(0)
    frequent = scipy.sparse.random(N_ROWS, 5, 0.5, rng=rng)
    rare = scipy.sparse.random(N_ROWS, N_COLUMNS - 10, 2e-5, rng=rng)
    X = scipy.sparse.hstack([frequent, rare, frequent * 2], "csr")
    path = tmp_path_factory.mktemp("libsvm") / "wide.svm"
    dump_svmlight_file(X, frequent @ np.arange(5), str(path), query_id=np.arange(N_ROWS) // 10)
    return path, *load_svmlight_file(path, zero_based=True)


def read_features(path, **arguments):
    with open_inputs([FitInput(path, "label", **arguments)], n_threads=1) as opened:
        blocks = opened.tables[0].blocks
        return scipy.sparse.vstack(
            [block.read(range(block.n_features)).features for block in blocks]
        )


def test_wide_file_gives_the_model_of_its_csr_matrix(wide_file, tmp_path):
    path, X, y = wide_file
    expected = make_model().fit(X, y).predict(X)
    model = make_model().fit(path, "label", drop="qid", eval_set=(path, "label"))
    np.testing.assert_array_equal(model.predict(path), expected)
    rmse = model.evaluate(path, "label", metrics=["rmse"])["rmse"]
    assert rmse == pytest.approx(np.sqrt(np.mean((expected - y) ** 2)), rel=1e-5)
    model.predict_to(path, tmp_path / "scores.parquet", keep=["qid", "x1"])
    assert pq.read_table(tmp_path / "scores.parquet").to_pydict() == {
        "qid": [row // 10 for row in range(N_ROWS)],
        "x1": X[:, 1].toarray()[:, 0].tolist(),
        "prediction": expected.tolist(),
    }


def test_dropped_features_and_qid_shift_the_sparse_columns(wide_file):
    path, X, _ = wide_file
    query_ids = np.arange(N_ROWS)[:, np.newaxis] // 10
    expected = scipy.sparse.hstack([query_ids, X[:, [0, 2]], X[:, 4:]], "csr")
    assert (read_features(path, drop=["x1", "X3 "]) != expected).nnz == 0


def test_feature_can_be_the_base_margin(wide_file):
    path, X, y = wide_file
    features, margins = X[:, 1:], X[:, 0].toarray()[:, 0]
    expected = make_model().fit(features, y, base_margin=margins)
    model = make_model().fit(path, "label", drop="qid", base_margin="x0")
    np.testing.assert_array_equal(
        model.predict(path), expected.predict(features, base_margin=margins)
    )


def test_values_are_rounded_like_python_floats(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal(300) * 10.0 ** rng.integers(-30, 30, 300)
    tokens = [f"{number:{spec}}" for number in numbers for spec in (".6g", "+.16g", ".17E", ".25f")]
    tokens += [
        "9007199254740993",
        "1e23",
        "5.",
        "-.5",
        "1e-400",
        "1e400",
        "-Infinity",
        "+inf",
        "NaN",
    ]
    path = tmp_path / "values.svm"
    path.write_text("".join(f"1 1:{token} 0:1\n" for token in tokens))
    np.testing.assert_array_equal(read_features(path).toarray()[:, 1], list(map(float, tokens)))


@pytest.mark.parametrize("index", [11_000, 500_000])
def test_ingest_of_a_wide_file_names_the_sparse_alternative(index, tmp_path):
    path = tmp_path / "wide.svm"
    path.write_text(f"1 {index}:1\n" * 20_000)
    with pytest.raises(ValueError, match="Pass the LibSVM files to fit"):
        dtrees.ingest(path, tmp_path / "dataset")


@pytest.mark.parametrize("comment", ["", " # 99:1"])
def test_columns_that_first_occur_after_the_first_chunk_are_found(comment, tmp_path):
    path = tmp_path / "late.svm"
    path.write_text("1 5:0.123456789012345 6:1\n" * 12_000 + f"0 qid:77 2:1 9:1{comment}\n")
    description = describe_source(path, ReadOptions())
    assert description.index_range == range(2, 10)
    assert description.names[:3] == ["label", "qid", "x0"]
