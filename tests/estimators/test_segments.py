"""`evaluate` with `by`, compared with scikit-learn and with `evaluate` on each segment's rows."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

import dtrees
from dtrees.data.memory_blocks import MemoryBlock
from tests.estimators.fitted_models import (
    FEATURES,
    TEST,
    TRAIN,
    get_fitted_model,
    get_fitted_ranker,
    get_offset_model,
    make_estimator,
    write_parquet_files,
)

pytestmark = pytest.mark.usefixtures("single_thread")

CLASSIFIER, REGRESSOR = "GradientBoostingClassifier", "GradientBoostingRegressor"
ROWS = TEST.assign(
    shop=np.array(["$b$", "<a>", None])[TEST.id % 3],
    is_large=TEST["size"] > 0,
    is_high=TEST.grade == 2,
)


def fit_multilabel_model():
    return make_estimator(CLASSIFIER).fit(ROWS[FEATURES], ROWS[["is_large", "is_high"]])


def fit_quantile_model():
    model = make_estimator(REGRESSOR, loss="quantile", quantile=[0.1, 0.5, 0.9])
    return model.fit(TRAIN[FEATURES], TRAIN.amount)


@pytest.mark.parametrize(
    ("get_model", "y", "options"),
    [
        (lambda: get_fitted_model(CLASSIFIER), "answer", {}),
        (lambda: get_fitted_model("RandomForestClassifier", "grade"), "grade", {}),
        (get_offset_model, "amount", {}),
        (get_fitted_ranker, "grade", {"group": "query"}),  # The queries span segments.
        (fit_multilabel_model, ["is_large", "is_high"], {}),
        (fit_quantile_model, "amount", {}),
    ],
)
def test_each_segment_equals_evaluate_on_its_rows(get_model, y, options):
    model = get_model()
    report = model.evaluate(ROWS, y, "weight", by="shop", **options)
    assert report == model.evaluate(ROWS, y, "weight", **options)
    assert list(report.segments) == ["$b$", "<a>", None]
    for index, segment in enumerate(report.segments.values()):
        assert segment == model.evaluate(ROWS[index::3], y, "weight", **options)


def test_segments_of_a_feature_match_scikit_learn():
    model = get_fitted_model(CLASSIFIER)
    table = model.evaluate(ROWS, "answer", by="day", metrics=["auc", "log_loss"]).to_pandas()
    days = ROWS.assign(score=model.predict_proba(ROWS)[:, 1]).groupby("day")
    assert table.day.tolist() == list(days.groups)
    assert table.n_rows.tolist() == days.size().tolist()
    assert table.auc.isna().tolist() == (days.answer.nunique() == 1).tolist()
    assert table.auc.isna().any()
    for row in table.dropna()[::30].itertuples():
        day = days.get_group(row.day)
        assert row.auc == pytest.approx(metrics.roc_auc_score(day.answer, day.score))
        assert row.log_loss == pytest.approx(metrics.log_loss(day.answer, day.score))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (np.array([0.0, np.nan, -0.0, -1.5]), {-1.5: 1, 0.0: 2, None: 1}),
        (pa.array([2**60 + 1, 2**60, None, 2**60]), {2**60: 2, 2**60 + 1: 1, None: 1}),
        ([True, None, False, True], {False: 1, True: 2, None: 1}),
        (pd.Series(["b", "a", "b", None], dtype="category"), {"a": 1, "b": 2, None: 1}),
        ([datetime.date(2024, 1, 2)] * 4, {datetime.date(2024, 1, 2): 4}),
        ([None] * 4, {None: 4}),
    ],
)
def test_keys_of_any_type_can_be_passed_as_values(keys, expected):
    report = get_fitted_model(REGRESSOR).evaluate(ROWS[:4], "amount", by=keys)
    table = report.to_arrow().to_pydict()
    assert list(zip(table["segment"], table["n_rows"], strict=True)) == list(expected.items())
    assert report.plot(ax=Figure().subplots()).get_title().startswith("overall")


def test_a_period_is_reported_as_its_start_time(tmp_path):
    rows = ROWS.assign(month=ROWS.day.dt.to_period("M").where(ROWS.day < "2024-03"))
    rows.to_parquet(tmp_path / "rows.parquet")
    for X, by in [(rows, "month"), (rows, rows.month), (tmp_path / "rows.parquet", "month")]:
        table = get_fitted_model(REGRESSOR).evaluate(X, "amount", by=by).to_arrow()
        expected = [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 2, 1), None]
        assert table["month"].to_pylist() == expected


@pytest.mark.parametrize("by", ["noise", "id"])
def test_features_that_are_matched_by_position_may_include_the_key(by):
    X = ROWS[["size", "noise"]].round()
    model = make_estimator(REGRESSOR).fit(X.to_numpy(), ROWS.amount)
    rows = X.assign(id=ROWS.id % 2) if by == "id" else X
    expected = model.evaluate(X.to_numpy(), ROWS.amount, by=rows[by])
    assert model.evaluate(rows, ROWS.amount, by=by).segments == expected.segments


def test_every_input_gives_the_same_segments(tmp_path):
    model, files = get_fitted_model(CLASSIFIER), write_parquet_files(ROWS, tmp_path / "files")
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    expected = model.evaluate(ROWS, "answer", by="shop").segments
    dataset = dtrees.ingest(files, tmp_path / "dataset", n_shards=2)
    for X in (files, tmp_path / "rows.csv", dataset, dd.from_pandas(ROWS, npartitions=3)):
        assert model.evaluate(X, "answer", by="shop").segments == expected


def test_a_small_budget_divides_the_segments_among_passes(monkeypatch):
    rng = np.random.default_rng(0)
    X, y, days = np.zeros((200_000, 1)), rng.random(200_000) < 0.3, np.arange(200_000) % 20
    arguments = {"base_margin": rng.normal(size=len(y)), "sample_weight": rng.random(len(y))}
    model = make_estimator(CLASSIFIER, n_estimators=1).fit([[0], [0]], [False, True])
    read_block, row_counts = MemoryBlock.read, []

    def count_rows(block, features):
        row_counts.append(block.max_rows * len(features))
        return read_block(block, features)

    monkeypatch.setattr(MemoryBlock, "read", count_rows)
    expected = model.evaluate(X, y, by=days, metrics="auc", **arguments)
    assert sum(row_counts) == len(y)
    model.set_params(memory_budget="80MB")
    assert model.evaluate(X, y, by=days, metrics="auc", **arguments).segments == expected.segments
    assert sum(row_counts) > 2 * len(y)


def test_too_many_segments_are_refused_before_any_prediction(monkeypatch):
    model = get_fitted_model(REGRESSOR)
    monkeypatch.setattr("dtrees.inference.evaluation.BlockEvaluator.predict_rows", None)
    with pytest.raises(ValueError, match=r"more than 10,000 distinct values.*coarser column"):
        model.evaluate(pd.concat([ROWS] * 17), "amount", by=np.arange(17 * len(ROWS)))
    with pytest.raises(ValueError, match="no column 'shops'"):
        model.evaluate(ROWS, "amount", by="shops")


def test_the_report_is_displayed_as_a_table_and_plotted():
    model = get_fitted_model(REGRESSOR)
    report = model.evaluate(ROWS, "amount", by="shop", metrics="mae")
    assert [line.split()[:2] for line in repr(report).splitlines()] == [
        ["shop", "n_rows"],
        ["$b$", "200"],
        ["<a>", "200"],
        ["(missing)", "200"],
        ["(overall)", "600"],
    ]
    assert "&lt;a&gt;" in report._repr_html_()
    ax = report.plot("mae", Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == report.to_arrow()["mae"].to_pylist()
    assert not ax.get_yticklabels()[0].get_parse_math()

    report = model.evaluate(ROWS, "amount", by="day", metrics="mae")
    assert repr(report).splitlines()[1].split()[0] == "2024-01-01"
    assert len(repr(report).splitlines()) == 23
    assert len(report.to_string().splitlines()) == ROWS.day.nunique() + 2
    line = report.plot(ax=Figure().subplots()).lines[0]
    assert line.get_ydata().tolist() == report.to_arrow()["mae"].to_pylist()
    report = model.evaluate(ROWS, "amount", by=ROWS.day.dt.strftime("%Y-%m-%d"))
    assert (report.plot(ax=Figure().subplots()).lines[0].get_xdata() == line.get_xdata()).all()


def test_list_of_one_name_names_the_key_column():
    report = get_fitted_model(CLASSIFIER).evaluate(ROWS, "answer", metrics="log_loss", by=["shop"])
    assert report.to_arrow().column_names == ["shop", "n_rows", "log_loss"]
