"""Arrow streams, DuckDB relations and Polars lazy frames as inputs."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dtrees
from dtrees.data.inputs import FitInput, open_inputs

RNG = np.random.default_rng(0)
SIZES = pa.array(["small", "medium", "large"])
TABLE = pa.table(
    {
        "x": RNG.standard_normal(3000),
        "city": RNG.choice(["Oslo", "Lima", "Pune"], 3000),
        "y": RNG.integers(0, 3, 3000),
    }
)
STREAM_FACTORIES = {
    "reader": lambda table: table.to_reader(max_chunksize=700),
    "duckdb": duckdb.from_arrow,
    "polars": lambda table: pl.from_arrow(table).lazy(),
}


def make_classifier(**parameters):
    return dtrees.GradientBoostingClassifier(n_estimators=3, max_depth=3, **parameters)


@pytest.mark.parametrize("make_stream", STREAM_FACTORIES.values(), ids=STREAM_FACTORIES)
def test_every_method_gives_the_same_result_for_a_stream_as_for_its_table(make_stream, tmp_path):
    expected = make_classifier().fit(TABLE, "y", eval_set=[(TABLE[:500], "y")])
    model = make_classifier(scratch=tmp_path / "scratch")
    model.fit(make_stream(TABLE), TABLE["y"], drop="y", eval_set=[(make_stream(TABLE[:500]), "y")])
    assert model.ensemble_.trees == expected.ensemble_.trees
    assert model.evals_result_ == expected.evals_result_
    for method in ("predict", "predict_proba", "apply", "shap_values"):
        np.testing.assert_array_equal(
            getattr(model, method)(make_stream(TABLE)), getattr(expected, method)(TABLE)
        )
    np.testing.assert_array_equal(
        list(model.staged_predict(make_stream(TABLE))), list(expected.staged_predict(TABLE))
    )
    assert dict(model.evaluate(make_stream(TABLE), "y")) == dict(expected.evaluate(TABLE, "y"))
    model.predict_to(make_stream(TABLE), tmp_path / "scores.parquet", keep="y")
    scores = pq.read_table(tmp_path / "scores.parquet")
    assert scores["y"] == TABLE["y"]
    np.testing.assert_array_equal(scores["prediction"], expected.predict(TABLE))
    assert model.predict_proba(make_stream(TABLE[:0])).shape == (0, 3)
    assert model.predict_to(make_stream(TABLE[:0]), tmp_path / "empty.parquet") == 0
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("name", ["reader", "polars"])
def test_a_stream_keeps_the_order_of_an_ordered_categorical(name):
    frame = pl.DataFrame(
        {"size": pl.Series(SIZES.take(TABLE["y"]), dtype=pl.Enum(SIZES.to_pylist()))}
    )
    fit_input = FitInput(STREAM_FACTORIES[name](frame.to_arrow()), TABLE["x"])
    with open_inputs([fit_input], n_threads=1) as opened:
        assert opened.tables[0].category_orders == {"size": SIZES}


def test_a_stream_is_never_in_memory_as_a_whole(tmp_path):
    model = dtrees.GradientBoostingRegressor(n_estimators=1).fit(TABLE.select(["x"]), TABLE["y"])
    pool, allocated_bytes = pa.default_memory_pool(), []

    def iter_batches():  # 32 MB in total.
        for _ in range(40):
            allocated_bytes.append(pool.bytes_allocated())
            yield pa.record_batch({"x": pa.repeat(1.0, 100_000, pool)})

    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.float64()}), iter_batches())
    assert len(model.set_params(memory_budget="24MB").predict(stream)) == 4_000_000
    assert max(allocated_bytes) - allocated_bytes[0] < 8_000_000


def test_a_frame_whose_conversion_exceeds_the_budget_is_converted_in_blocks():
    text = np.array(["a" * 2000, "b" * 2000, "c" * 2000])[TABLE["y"]]
    frame = pl.DataFrame({"x": TABLE["x"], "text": text})
    with open_inputs([FitInput(frame, TABLE["y"])], n_threads=1, memory_budget="24MB") as opened:
        assert opened.rebuild_blocks  # The blocks are on scratch.
    expected = make_classifier().fit(frame, TABLE["y"])
    np.testing.assert_array_equal(
        make_classifier(memory_budget="46MB").fit(frame, TABLE["y"]).predict_proba(frame),
        expected.predict_proba(frame),
    )


def test_column_names_of_a_lazy_frame_are_not_patterns():
    table = TABLE.rename_columns(["*", "^city$", "y"])
    model = make_classifier().fit(pl.from_arrow(table).lazy(), "y")
    assert model.ensemble_.trees == make_classifier().fit(table, "y").ensemble_.trees
