"""The prediction for a value is independent of the dtype and container that represent it."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees

pytestmark = pytest.mark.usefixtures("single_thread")

EXPECTED = [0, 10, 5]
DAYS = ["2024-01-01", "2024-02-01", "2024-03-01"]
MIDNIGHTS = pd.to_datetime(DAYS)


def fit_tree(values, **parameters):
    """Return a tree that maps the three `values` to `EXPECTED`."""
    frame = pd.concat([pd.DataFrame({"v": values, "y": EXPECTED})] * 3)
    return dtrees.DecisionTreeRegressor(**parameters).fit(frame, "y")


def predict_rounded(model, rows, **arguments):
    rows = pd.DataFrame({"v": rows}) if isinstance(rows, list | pd.Index | pd.Series) else rows
    return model.predict(rows, **arguments).round(3).tolist()


def write_csv(path, strings):
    rows = "".join(f"{value};{y}\n" for value, y in zip(strings, EXPECTED, strict=True))
    path.write_text("v;y\n" + rows * 3)
    return path


DATE_VARIANTS = [
    DAYS,
    [f"{day}T00:00:00" for day in DAYS],
    [dt.date.fromisoformat(day) for day in DAYS],
    MIDNIGHTS.as_unit("s"),
    MIDNIGHTS.as_unit("ns"),
]
ZONED_VARIANTS = [
    MIDNIGHTS.tz_localize("UTC"),
    MIDNIGHTS.tz_localize("UTC").tz_convert("Asia/Tokyo").as_unit("ms"),
    [f"{day}T01:00:00+01:00" for day in DAYS],
    [f"{day} 00:00:00Z" for day in DAYS],
]
NUMBER_VARIANTS = [
    [0.1, 0.7, 12.0],
    pd.Series([0.1, 0.7, 12], dtype="float32"),
    ["0.10", ".7", "12"],
]


@pytest.mark.parametrize("categorical", [None, ["v"]])
@pytest.mark.parametrize("variants", [DATE_VARIANTS, ZONED_VARIANTS], ids=["dates", "zoned"])
def test_predictions_for_times_are_independent_of_dtype(variants, categorical):
    for training_data in variants:
        model = fit_tree(training_data, categorical_features=categorical)
        assert [predict_rounded(model, variant) for variant in variants] == [EXPECTED] * len(
            variants
        )


@pytest.mark.parametrize("categorical", [None, ["v"]])
def test_predictions_for_numbers_are_independent_of_dtype(categorical):
    for training_data in NUMBER_VARIANTS[:2]:
        model = fit_tree(training_data, categorical_features=categorical)
        for variant in [*NUMBER_VARIANTS, pd.Series([0.1, "0.7", 12], dtype=object)]:
            assert predict_rounded(model, variant) == EXPECTED
    assert predict_rounded(fit_tree(NUMBER_VARIANTS[2]), NUMBER_VARIANTS[1]) == EXPECTED


@pytest.mark.parametrize(
    ("training_data", "test_data", "message"),
    [
        (["blue", "green", "red"], [0, 1, 2], "int64 such as '0'.*'blue'"),
        (["blue", "green", "red"], [True], "bool"),
        (["blue", "green", "red"], MIDNIGHTS, "timestamp"),
        (["007", "7", "x"], [7], r"is ambiguous.*'007', '7'"),
        (pd.Categorical([2**60, 2**60 + 1, 5]), [2.0**60], "is ambiguous"),
        (pd.Categorical([1, 2, 3]), MIDNIGHTS, "timestamp"),
        (pd.Categorical(MIDNIGHTS), [1, 2], "int64"),
        (pd.Categorical(MIDNIGHTS), ZONED_VARIANTS[0], "tz=UTC"),
        (DAYS, ZONED_VARIANTS[2], "text such as"),
        (DAYS, ["01/02/2024"], "'01/02/2024'"),
        (MIDNIGHTS, ["01/02/2024"], "date_format"),
        ([1.5, 2.5, 3.5], ["1.5", "oops"], "'oops'"),
        (MIDNIGHTS.to_period("M"), MIDNIGHTS.to_period("D"), "frequency 'D'.*'M'"),
        ([1, 2, 3], MIDNIGHTS.to_period("M"), "no periods"),
        (MIDNIGHTS.to_period("M"), [2024], "contains no periods"),
    ],
)
def test_column_incompatible_with_training_is_named_in_the_error(training_data, test_data, message):
    with pytest.raises(ValueError, match=f"'v'.*{message}"):
        predict_rounded(fit_tree(training_data), test_data)


def test_integer_codes_for_a_text_feature_are_rejected_in_every_container(tmp_path):
    colors, path = ["blue", "green", "red2"], write_csv(tmp_path / "codes.csv", [0, 1, 2])
    for rows in (np.array([[0], [1]]), path):
        with pytest.raises(ValueError, match=r"'v'.*such as '?0"):
            fit_tree(colors).predict(rows)
    # A numeric string is an unseen category.
    unseen_prediction = predict_rounded(fit_tree(colors), ["new"])
    assert predict_rounded(fit_tree(colors), ["404"]) == unseen_prediction
    assert (
        predict_rounded(fit_tree(colors), path, read_options={"column_types": {"v": "text"}})
        == unseen_prediction * 9
    )
    with pytest.raises(ValueError, match=r"'v'.*'blue'"):
        dtrees.GradientBoostingRegressor(n_estimators=2).fit(
            {"v": colors}, EXPECTED, eval_set=({"v": [0, 1, 2]}, EXPECTED)
        )


def test_periods_keep_their_frequency_in_a_file(tmp_path):
    months = MIDNIGHTS.to_period("M")
    pd.DataFrame({"v": months}).to_parquet(tmp_path / "months.parquet")
    pd.DataFrame({"v": months.asfreq("D")}).to_parquet(tmp_path / "days.parquet")
    assert predict_rounded(fit_tree(months), tmp_path / "months.parquet") == EXPECTED
    for rows in (path := tmp_path / "days.parquet", dtrees.ingest(path, tmp_path / "dataset")):
        with pytest.raises(ValueError, match="frequency 'D'"):
            predict_rounded(fit_tree(months), rows)
    with pytest.raises(ValueError, match="frequency 'M'"):
        rows.append(pd.DataFrame({"v": months}))
    with pytest.raises(ValueError, match=r"months\.parquet.*frequency 'M'"):
        dtrees.ingest([path, tmp_path / "months.parquet"], tmp_path / "both")


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(np.array([2**63, 2**63 + 2, 2**63 + 1], np.uint64)),
        pd.Series([pd.Timestamp(2**60 + offset) for offset in (0, 2, 1)]),
        pd.Series(pd.cut([5, 15, 25], [0, 10, 20, 30])),
    ],
    ids=["uint64", "nanoseconds", "intervals"],
)
def test_values_keep_their_precision_as_text_and_as_python_objects(values, tmp_path):
    model, frame = fit_tree(values), pd.DataFrame({"v": values, "other": 0})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    objects = np.array([[value] for value in values.tolist()], object)
    for rows in (tmp_path / "rows.csv", objects, {"v": values.tolist()}):
        assert predict_rounded(model, rows) == EXPECTED


def test_stored_number_options_apply_to_string_arrays_and_to_base_margin(tmp_path):
    path = write_csv(tmp_path / "rows.csv", ["900", "1.200", "2.400"])
    model = dtrees.GradientBoostingRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    model.fit(path, "y", read_options={"thousands": "."})
    assert predict_rounded(model, np.array([["900"], ["1.200"], ["2.400"]], object)) == EXPECTED
    assert predict_rounded(model, {"v": 900, "offset": "1.000"}, base_margin="offset") == [1000]
    with pytest.raises(ValueError, match=r"base_margin.*'none yet'"):
        model.predict({"v": 900, "offset": "none yet"}, base_margin="offset")


def test_list_of_masked_rows_keeps_its_mask():
    rows = list(np.ma.masked_equal([[1], [-9], [3]], -9))
    assert fit_tree([1, None, 3]).predict(rows).round(3).tolist() == EXPECTED


def test_column_that_was_all_missing_in_training_accepts_text():
    model = dtrees.DecisionTreeRegressor().fit({"v": [1, 2, 3], "note": [None] * 3}, EXPECTED)
    assert predict_rounded(model, {"v": ["1", "2", "3"], "note": ["late", None, "1"]}) == EXPECTED


def test_interval_categories_and_labels_use_the_pandas_format(tmp_path):
    intervals = pd.Series(pd.cut([5, 15, 99], [0, 10, 20]))
    model = fit_tree(intervals)
    assert model.ensemble_.features[0].categories.to_pylist() == ["(0, 10]", "(10, 20]"]
    pd.DataFrame({"v": intervals, "other": 0}).to_csv(tmp_path / "rows.csv", index=False)
    for rows in (intervals, pd.Series(pd.IntervalIndex(intervals[:2])), tmp_path / "rows.csv"):
        assert predict_rounded(model, rows)[:2] == EXPECTED[:2]
    classifier = dtrees.DecisionTreeClassifier().fit([[1], [2]], intervals[:2])
    assert classifier.predict([[2]]).tolist() == ["(10, 20]"]


@pytest.mark.parametrize("token", ["NA", "N/A", "None", "null", "nan"])
def test_missing_token_in_a_csv_file_matches_pandas(token, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("v,y\n" + f"basic,0\npro,10\n{token},4\n,6\n" * 30)
    for rows in (path, dtrees.ingest(path, tmp_path / "dataset")):
        booster = dtrees.GradientBoostingRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
        for model in (dtrees.DecisionTreeRegressor(), booster):
            model.fit(rows, "y")
            for test_data in (path, pd.read_csv(path), pd.read_csv(path, keep_default_na=False)):
                assert predict_rounded(model, test_data)[:4] == [0, 10, 5, 5]


@pytest.mark.parametrize("max_set_categories", [0, 32])
def test_missing_value_is_predicted_as_the_only_missing_token_in_the_training_data(
    max_set_categories,
):
    frame = pd.DataFrame({"v": ["DE", "NA", "FR", "DE"] * 50, "y": [0, 10, 5, 0] * 50})
    booster = dtrees.GradientBoostingRegressor(
        n_estimators=5, max_set_categories=max_set_categories
    )
    booster.fit(frame, "y", eval_set=[(frame, "y"), (frame.replace("NA", None), "y")])
    assert booster.evals_result_["validation_0"] == booster.evals_result_["validation_1"]
    for model in (booster, dtrees.ExtraTreesRegressor(n_estimators=3).fit(frame, "y")):
        germany, namibia, missing = predict_rounded(model, ["DE", "NA", None])
        assert germany < namibia == missing
    assert "v = 'NA' or missing" in fit_tree(["DE", "NA", "FR"]).rules()


def test_missing_token_is_a_category_in_a_data_frame_or_if_declared_as_text(tmp_path):
    path, options = tmp_path / "rows.csv", {"column_types": {"v": "text"}}
    path.write_text("v,y\n" + "DE,0\nNA,10\n,5\n" * 3)
    tree_class = dtrees.DecisionTreeRegressor
    dataset = dtrees.ingest(path, tmp_path / "dataset", **options)
    declared_model = tree_class().fit(path, "y", read_options=options)
    for model in (fit_tree(["DE", "NA", None]), declared_model, tree_class().fit(dataset, "y")):
        assert (
            predict_rounded(model, path)[:3]
            == predict_rounded(model, ["DE", "NA", None])
            == EXPECTED
        )


@pytest.mark.parametrize(
    ("strings", "options", "values"),
    [
        (["-3", "-999", "5"], {"missing_values": ["-999"]}, [-3, None, 5]),
        (["900", "1.200", "2.400"], {"thousands": "."}, [900, 1200, 2400]),
        (["0,5", "1,5", "2,5"], {"decimal": ","}, [0.5, 1.5, 2.5]),
        (["01/01/2024", "01/02/2024", "01/03/2024"], {"date_format": "%d/%m/%Y"}, MIDNIGHTS),
    ],
    ids=str,
)
def test_model_stores_the_value_parsing_options(strings, options, values, tmp_path):
    path, tree = write_csv(tmp_path / "rows.csv", strings), dtrees.DecisionTreeRegressor()
    dataset = dtrees.ingest(path, tmp_path / "dataset", **options)
    for rows, arguments in [(path, {"read_options": options}), (dataset, {})]:
        tree.fit(rows, "y", **arguments).save(tmp_path / "model")
        model = dtrees.load(tmp_path / "model")
        assert predict_rounded(model, path)[:3] == predict_rounded(model, strings) == EXPECTED
        assert predict_rounded(model, values) == EXPECTED
        assert model.score(path, "y") == pytest.approx(1)
    stored_values = dataset.to_arrow()["v"].to_pylist()
    assert dataset.append(path).to_arrow()["v"].to_pylist() == stored_values * 2


def test_explicit_number_options_override_stored_options(tmp_path):
    path = write_csv(tmp_path / "rows.csv", ["0,5", "1,5", "2,5"])
    model = dtrees.DecisionTreeRegressor().fit(path, "y", read_options={"decimal": ","})
    path = write_csv(tmp_path / "rows.csv", ["0.5", "1.5", "2.5"])
    with pytest.raises(ValueError, match=r"'v'.*decimal="):
        model.predict(path)
    assert predict_rounded(model, path, read_options={"decimal": "."})[:3] == EXPECTED


def test_missing_values_option_applies_to_every_container():
    values = np.array([[-3], [-999], [5]])
    options = {"read_options": {"missing_values": [-999, "1900-01-01"]}}
    containers = [
        values,
        values.astype(np.float32),
        scipy.sparse.csr_array(values),
        pa.table({"v": values[:, 0].astype(np.int16)}),
        pd.DataFrame({"v": values[:, 0].astype(float)}),
    ]
    for training_data in containers:
        model = dtrees.DecisionTreeRegressor().fit(training_data, EXPECTED, **options)
        assert [predict_rounded(model, rows) for rows in containers] == [EXPECTED] * len(containers)
        assert predict_rounded(model, [np.nan, -998]) == [10, 0]
    assert values[1, 0] == -999
    days = pd.to_datetime([DAYS[0], "1900-01-01", DAYS[2]])
    model = dtrees.DecisionTreeRegressor().fit({"v": days}, EXPECTED, **options)
    assert predict_rounded(model, pd.to_datetime([None, "1900-01-01", "1900-01-02"])) == [10, 10, 0]


def test_model_stores_no_credentials(tmp_path):
    path = write_csv(tmp_path / "rows.csv", [1, 2, 3])
    options = {"decimal": ",", "storage_options": {"token": "dummy-secret"}}
    model = dtrees.DecisionTreeRegressor().fit(path, "y", read_options=options)
    assert model.ensemble_.input_schema.read_options == {"decimal": ","}
    assert "dummy-secret" not in repr(model.ensemble_.metadata)


@pytest.mark.parametrize("training_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [0.1, 0.01, 1e-20, 1e7 / 3])
def test_value_and_its_float32_rounding_reach_the_same_leaf(scale, training_dtype):
    grid = np.arange(-120, 121)[:, np.newaxis] * scale
    training_data, y = grid[::2].astype(training_dtype), np.arange(121.0)
    model = dtrees.DecisionTreeRegressor().fit(training_data, y)
    np.testing.assert_allclose(model.predict(training_data), y, atol=1e-3)
    thresholds = model.ensemble_.trees[0].threshold[:, np.newaxis]
    test_data = np.vstack([grid, grid.round(2), thresholds, np.nextafter(thresholds, np.inf)])
    np.testing.assert_array_equal(model.apply(test_data), model.apply(test_data.astype(np.float32)))


def test_quantile_cuts_do_not_separate_values_that_are_equal_in_float32():
    rows = np.random.default_rng(0).normal(1000, 0.1, (4000, 1))
    assert len(np.unique(rows.astype(np.float32))) < 3500
    model = dtrees.DecisionTreeRegressor(max_bins=64).fit(rows, rows[:, 0] - 1000)
    assert model.get_n_leaves() == 64
    np.testing.assert_array_equal(model.apply(rows), model.apply(rows.astype(np.float32)))


def test_score_normalizes_labels_and_counts_unknown_labels_as_errors(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("age,income\n" + "25, low\n50, high\n" * 4)
    model = dtrees.DecisionTreeClassifier().fit(path, "income")
    frame = pd.read_csv(path)
    assert model.score(frame[["age"]], frame.income) == 1
    path.write_text("age,income\n25,low\n25,other\n50,other\n50,high\n25,low\n")
    assert model.score(path, "income") == model.score(pd.read_csv(path), "income") == 0.6
    with pytest.raises(ValueError, match="label 0 is not among the classes"):
        model.score([[25], [50]], [0, 1])
