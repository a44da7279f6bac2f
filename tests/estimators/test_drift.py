"""`check_drift` against histograms that NumPy and pandas compute."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees
from dtrees.model import serialization
from dtrees.training import data_statistics, preparation


def make_frame(seed, n_rows=1000):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "price": rng.normal(size=n_rows),
            "count": rng.choice([0, 1, 5], n_rows, p=[0.02, 0.95, 0.03]),
            "town": rng.choice(["a", "b", "c", None], n_rows, p=[0.5, 0.3, 0.1, 0.1]),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 8, n_rows), "D"),
            "ratio": rng.choice([-np.inf, 0.1, 0.7, np.nan], n_rows).astype(np.float32),
            "constant": 5.0,
            "empty": np.nan,
        }
    )


TRAIN = make_frame(0)
TARGET = (TRAIN.price > 0).to_numpy().astype(int)
NEW = make_frame(1, 800).assign(
    price=lambda frame: (frame.price + 1).mask(frame.index < 80),
    count=lambda frame: frame["count"].mask(frame.index % 4 == 0, 0),
    town=lambda frame: frame.town.replace("b", "z"),
    day=lambda frame: frame.day + pd.Timedelta(days=2),
    constant=6.0,
    empty=lambda frame: frame["empty"].mask(frame.index < 200, 1.0),
)


def fit_stump(X, y=None, sample_weight=None, **parameters):
    y = np.arange(X.shape[0]) % 2 if y is None else y
    model = dtrees.GradientBoostingRegressor(n_estimators=1, max_depth=1, **parameters)
    return model.fit(X, y, sample_weight)


def get_results(model, X, **options):
    return model.check_drift(X, **options).to_pandas().set_index("feature")


def compute_psi(training_bins, new_bins):
    fractions = [pd.Series(bins).value_counts(normalize=True) for bins in (training_bins, new_bins)]
    floor = 0.5 / min(len(training_bins), len(new_bins))
    expected, actual = pd.concat(fractions, axis=1).fillna(0).clip(lower=floor).to_numpy().T
    return np.sum((actual - expected) * np.log(actual / expected))


@pytest.fixture(scope="module")
def model():
    return fit_stump(TRAIN, TARGET)


def test_fractions_and_indices_equal_those_of_pandas(model):
    results = get_results(model, NEW)
    assert results.psi.is_monotonic_decreasing
    np.testing.assert_allclose(results.missing[NEW.columns], NEW.isna().mean())
    np.testing.assert_allclose(results.training_missing[NEW.columns], TRAIN.isna().mean(), 1e-6)
    assert results.unseen.dropna().to_dict() == {"town": (NEW.town == "z").mean()}
    assert results.training_unseen.dropna().to_dict() == {"town": 0}
    for name in TRAIN:
        training, new = TRAIN[name], NEW[name]
        is_novel = new.notna() & ~new.isin(training)
        training_bins, new_bins = training.astype(str), new.astype(str)
        if name == "price":
            deciles = np.quantile(training, np.arange(1, 10) / 10, method="midpoint")
            training_bins, new_bins = (
                pd.cut(values, [-np.inf, *deciles, np.inf]).astype(str)
                for values in (training, new)
            )
            is_novel = (new < training.min()) | (new > training.max())
        if name != "town":
            assert results.out_of_range[name] == is_novel.mean()
        new_bins = new_bins.mask(is_novel, "novel")
        expected = compute_psi(training_bins.fillna("nan"), new_bins.fillna("nan"))
        assert results.psi[name] == pytest.approx(expected, 1e-4), name


@pytest.mark.parametrize(
    "estimator",
    [
        dtrees.GradientBoostingClassifier(max_depth=1, learning_rate=1.0),
        dtrees.GradientBoostingRanker(n_estimators=1, max_depth=1),
        dtrees.DecisionTreeClassifier(max_depth=1),
        dtrees.RandomForestRegressor(n_estimators=1, max_depth=1),
        dtrees.AdaBoostClassifier(n_estimators=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_every_estimator_describes_all_training_rows(estimator, model):
    is_ranker = isinstance(estimator, dtrees.GradientBoostingRanker)
    estimator.fit(TRAIN, TARGET, **({"group": TRAIN.index // 10} if is_ranker else {}))
    assert not get_results(estimator, TRAIN).psi.any()
    assert estimator.check_drift(NEW).to_arrow() == model.check_drift(NEW).to_arrow()


def test_every_input_and_a_restored_model_give_the_same_report(model, tmp_path):
    expected = model.check_drift(NEW).to_arrow()
    NEW.to_parquet(tmp_path / "new.parquet", row_group_size=300)
    NEW.astype({"ratio": str}).to_csv(tmp_path / "new.csv", index=False, sep=";", na_rep="NA")
    table = pa.table(NEW[NEW.columns[::-1]])
    for X in (tmp_path / "new.parquet", tmp_path / "new.csv", table.to_reader(100)):
        assert model.check_drift(X).to_arrow() == expected
    model.save(tmp_path / "model")
    for restored in (dtrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert restored.check_drift(NEW).to_arrow() == expected


def test_a_feature_that_was_always_missing_may_become_text(model):
    results = get_results(model, TRAIN.assign(empty=["a", None, "", "b"] * 250))
    assert results.loc["empty", ["missing", "out_of_range"]].tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="column 'constant'"):
        model.check_drift(TRAIN.assign(constant="a"))


def test_rounding_to_float32_is_not_drift():
    X = np.tile([[0.1], [0.2], [0.3], [0.7], [1.1]], (4, 1))
    for training, new in ((X, X.astype(np.float32)), (X.astype(np.float32), X)):
        for sign in (1, -1):
            assert not get_results(fit_stump(sign * training), sign * new).psi.any()


def test_weights_apply_to_both_distributions():
    weights = np.where(TRAIN.town == "a", 0.25, 3) * (TRAIN.price < 2)
    frame = TRAIN.assign(weight=weights)
    model = fit_stump(frame, TARGET, "weight")
    results = get_results(model, frame)
    expected = np.average(TRAIN.town.isna(), weights=weights)
    assert results.loc["town", ["missing", "training_missing"]].tolist() == pytest.approx(
        [expected] * 2
    )
    assert results.psi.max() < 1e-12
    assert results.equals(get_results(model, TRAIN, sample_weight=weights))
    assert "Pass sample_weight" not in repr(model.check_drift(frame))
    assert "Pass sample_weight" in repr(model.check_drift(TRAIN))
    assert get_results(model, TRAIN).out_of_range["price"] == (TRAIN.price >= 2).mean()
    with pytest.raises(ValueError, match="Every sample_weight is zero"):
        model.check_drift(TRAIN, sample_weight=0 * weights)
    with pytest.raises(TypeError, match="positional"):  # A target must not be taken for weights.
        model.check_drift(TRAIN, TARGET)


def test_a_warm_start_describes_its_own_rows():
    model = fit_stump(TRAIN, TARGET).set_params(warm_start=True, n_estimators=2)
    new = NEW.assign(empty=np.nan)
    assert not get_results(model.fit(new, new.index % 2), new).psi.any()


@pytest.mark.parametrize("max_categories", [300, 1000])
def test_sampled_training_rows_show_no_drift(monkeypatch, max_categories):
    for module in (data_statistics, preparation):
        monkeypatch.setattr(module, "SAMPLE_ROWS", 4000)
    rng = np.random.default_rng(0)
    frame = make_frame(0, 30_000).assign(user=rng.integers(0, 4000, 30_000).astype(str))
    model = fit_stump(frame, max_categories=max_categories)
    results = get_results(model, frame)
    assert not results.out_of_range.any()
    assert results.psi.max() < 0.05
    unseen = 1 - frame.user.isin(model.ensemble_.features[-1].categories.to_pylist()).mean()
    assert results.unseen["user"] == pytest.approx(unseen)
    assert results.training_unseen["user"] == pytest.approx(unseen, abs=0.02)
    matrix = rng.normal(size=(30_000, 3))
    assert not get_results(fit_stump(matrix), matrix).out_of_range.any()


def test_wide_data_stores_only_frequent_columns_and_checks_all():
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 4, (400, 1100)) * (rng.random((400, 1100)) < 0.001) * 1.0
    dense[::2, 7], dense[::4, 9] = 2, np.nan
    model = fit_stump(scipy.sparse.csr_array(dense))
    frequent = np.flatnonzero(np.count_nonzero(dense, axis=0) >= 4).tolist()
    assert model.ensemble_.distributions.histograms.feature_indices.tolist() == frequent
    assert get_results(model, dense).psi.max() < 0.001
    new = dense.copy()
    new[:100, 500], new[:40, 7] = -1, 9
    results = get_results(model, scipy.sparse.csr_array(new))
    assert results.index[:2].tolist() == ["x500", "x7"]
    assert results.out_of_range.dropna().to_dict() == {
        f"x{index}": 0.1 * (index == 7) for index in frequent
    }
    assert results.equals(get_results(fit_stump(dense), new))


def test_a_model_without_distributions_names_the_remedy():
    model = dtrees.load(Path(__file__).parents[1] / "boosting/version_1/model.dtrees")
    with pytest.raises(ValueError, match="Fit it again"):
        model.check_drift(TRAIN)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("feature_indices", lambda indices: indices + (indices == 6), "feature indices"),
        ("minima", lambda minima: minima + 100, "range"),
        ("edges", np.negative, "not ascending"),
        ("edges", lambda edges: edges + 3, "category code"),
        ("fractions", lambda fractions: fractions * np.nan, "not in"),
        ("fractions", lambda fractions: fractions / 2, "sum to 1"),
        ("fractions", lambda fractions: fractions[1:], "a section has"),
    ],
)
def test_loading_rejects_invalid_distributions(model, monkeypatch, field, change, message):
    distributions = model.ensemble_.distributions
    histograms = distributions.histograms
    histograms = histograms._replace(**{field: change(getattr(histograms, field))})
    ensemble = replace(model.ensemble_, distributions=replace(distributions, histograms=histograms))
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "validate_ensemble", lambda ensemble: None)
        data = serialization.to_bytes(ensemble)
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes(data)


def test_text_html_and_plot_show_the_largest_indices_with_literal_names():
    from matplotlib.figure import Figure

    names = [f"<b>${index}$" for index in range(30)]
    frame = pd.DataFrame(np.tile([[0.0], [1.0]], (10, 30)), columns=names)
    report = fit_stump(frame).check_drift(frame.assign(**{names[25]: np.nan}))
    lines = repr(report).splitlines()
    assert lines[4].split()[::2] == [names[25], "100%", "-", "0%"]
    assert "and 10 more" in lines[24]
    assert all(name in report.format(max_features=None) for name in names)
    assert "&lt;b&gt;$25$" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    ax = report.plot(Figure().subplots(), max_features=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == [names[25], names[0]]
    assert ax.patches[0].get_width() == report.to_arrow()["psi"][0].as_py()


def test_a_loaded_model_of_a_date_matrix_compares_dates():
    days = np.arange(20).astype("datetime64[D]").reshape(10, 2)
    model = pickle.loads(pickle.dumps(fit_stump(days)))
    results = get_results(model, (days + np.timedelta64(4, "D")).astype("datetime64[s]"))
    assert results.out_of_range.tolist() == [0.2, 0.2]


def test_a_text_column_without_values_is_missing_in_a_dataset(tmp_path):
    table = pa.table({"note": pa.nulls(10, pa.string()), "price": range(10)})
    results = get_results(fit_stump(table), dtrees.ingest(table, tmp_path / "dataset"))
    assert results.loc["note", ["psi", "missing", "unseen"]].tolist() == [0, 1, 0]
