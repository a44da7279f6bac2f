"""A filtered view gives the same models and predictions as a table of its rows."""

import numpy as np
import pyarrow.compute as pc
import pytest

import dtrees
from tests.integration import fits
from tests.integration.fits import ROWS, make_classifier, serialize_model

ROWS_BY_DAY = ROWS.assign(day=np.arange(len(ROWS)) // 100)
FILTER = (pc.field("day") >= 7) & (pc.field("visits") != 2)
EXPECTED_ROWS = ROWS_BY_DAY.query("day >= 7 and visits != 2")[ROWS.columns]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("days")
    dataset = dtrees.ingest(ROWS_BY_DAY[:1500], directory, shard_key="town", n_shards=3)
    return dataset.append(ROWS_BY_DAY[1500:]).select(list(ROWS.columns))


def test_a_view_trains_and_predicts_like_its_rows_on_threads(dataset):
    view, weights = dataset.filter(FILTER), np.linspace(1, 2, len(EXPECTED_ROWS))
    for model, options in [
        (dtrees.GradientBoostingClassifier(learning_rate=0.5, max_depth=2), {}),
        (make_classifier(), {"sample_weight": weights}),
        (dtrees.RandomForestClassifier(n_estimators=2), {}),
    ]:
        expected = serialize_model(model.fit(EXPECTED_ROWS, "label", **options))
        assert serialize_model(model.fit(view, "label", **options)) == expected
    np.testing.assert_array_equal(model.predict_proba(view), model.predict_proba(EXPECTED_ROWS))


def test_a_view_trains_like_its_rows_on_a_cluster(dataset, cluster):
    model_bytes = fits.fit_model(dataset.filter(FILTER), cluster.client)
    assert model_bytes == fits.fit_model(EXPECTED_ROWS, None)


def test_fit_on_an_empty_view_names_the_filter(dataset):
    with pytest.raises(ValueError, match=r"none of the dataset's 3,000 rows matches \(day > 99\)"):
        make_classifier().fit(dataset.filter([("day", ">", 99)]), "label")


def test_a_dataset_is_rejected_as_y(dataset):
    with pytest.raises(ValueError, match="y cannot be a Dataset"):
        make_classifier().fit(dataset, dataset.select("label"))
