import copy
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import sklearn

import dtrees
from dtrees.binning.encoder import BinEncoder
from dtrees.training.sketch_step import SketchStep
from tests.boosting.problems import is_same_model, make_continuous_data

PEAK_MEMORY_SCRIPT = """
import hashlib, sys, psutil, numpy as np, pyarrow.parquet as pq, dtrees
from pathlib import Path
from numba.core import event
def fit_model(path, budget):
    model = dtrees.GradientBoostingClassifier(n_estimators=3, max_depth=8, memory_budget=budget)
    return model.fit(path, "y")
fit_model(sys.argv[1], sys.argv[3])  # Loads the kernels, which the memory budget excludes.
baseline_rss = psutil.Process().memory_info().rss
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS (VmHWM).
with event.install_recorder("numba:compile") as compilations:
    model = fit_model(sys.argv[2], sys.argv[3])
peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
model.save(sys.argv[4])
print(int(peak) * 1024 - baseline_rss, len(compilations.buffer))
"""


def make_numeric_table():
    X, y = make_continuous_data(4_000_000)
    return pa.table([*X.T, y > 0], [*"abcdefgh", "y"])


def make_string_id_table():
    X, y = make_continuous_data(2_000_000)
    ids = pa.array(np.random.default_rng(0).integers(10**15, size=len(y))).cast(pa.string())
    return pa.table([ids, X[:, 3], y > 0], ["id", "x", "y"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
@pytest.mark.parametrize(
    ("make_table", "budget_mb"), [(make_numeric_table, 64), (make_string_id_table, 96)]
)
def test_peak_rss_of_out_of_core_fit_is_within_memory_budget(tmp_path, make_table, budget_mb):
    table = make_table()
    paths = tmp_path / "small.parquet", tmp_path / "large.parquet"
    pq.write_table(table[:2000], paths[0])
    pq.write_table(table, paths[1], len(table), use_dictionary=False, compression=None)
    model_path = tmp_path / "model"
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *paths, f"{budget_mb}MB", model_path]
    # The budget excludes the compiler, which adds over 15 MB. A run that compiles a kernel for the
    # large file also caches it, so the next run only loads it.
    for _ in range(3):
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        peak_rss_increase, n_compile_events = process.stdout.split()
        if n_compile_events == "0":
            break
    assert int(peak_rss_increase) <= budget_mb * 10**6
    model = dtrees.load(model_path)
    unbudgeted_model = sklearn.clone(model).set_params(memory_budget=None).fit(paths[1], "y")
    assert model.ensemble_.trees == unbudgeted_model.ensemble_.trees


@pytest.mark.parametrize("memory_budget", ["1MB", "12MB"])
def test_insufficient_budget_error_suggests_a_sufficient_budget(memory_budget):
    X, y = make_continuous_data(70_000)
    model = dtrees.GradientBoostingRegressor(n_estimators=1, max_bins=65_535, max_depth=3)
    expected = copy.copy(model).fit(X, y)
    with pytest.raises(ValueError, match="too small") as exc_info:
        model.set_params(memory_budget=memory_budget).fit(X, y)
    sufficient_budget = re.search(r"memory_budget='(\w+)'", str(exc_info.value))[1]
    assert is_same_model(model.set_params(memory_budget=sufficient_budget).fit(X, y), expected)


def test_sketch_batches_of_sparse_columns_are_sized_by_stored_values(monkeypatch):
    X = scipy.sparse.random(100_000, 300, 0.001, "csr", rng=0)
    sketch_calls, run_sketch = [], SketchStep.run
    monkeypatch.setattr(
        SketchStep, "run", lambda *args: sketch_calls.append(None) or run_sketch(*args)
    )
    model = dtrees.GradientBoostingRegressor(n_estimators=1, max_depth=2, memory_budget="300MB")
    model.fit(X, X @ np.ones(300))
    assert len(sketch_calls) == 1  # Dense samples would need 600 MB.


def test_later_fit_reuses_the_cached_bins_of_a_dataset(tmp_path, monkeypatch):
    X, y = make_continuous_data(5000)
    dataset = dtrees.ingest(np.column_stack([X, y]), tmp_path / "data")
    model = dtrees.GradientBoostingRegressor(n_estimators=2, scratch=tmp_path / "scratch")
    expected = model.fit(dataset, "x8").predict(X)
    monkeypatch.setattr(BinEncoder, "encode", lambda *_: pytest.fail("binned again"))
    model.set_params(max_depth=2).fit(dataset, "x8")
    np.testing.assert_array_equal(
        model.set_params(max_depth=6).fit(dataset, "x8").predict(X), expected
    )


def test_scratch_directory_is_empty_after_a_failed_fit(tmp_path):
    X, y = make_continuous_data(5000)
    pq.write_table(pa.table([*X.T], [*"abcdefgh"]), tmp_path / "data.parquet")
    scratch_paths = []

    def interrupt_fit(progress):
        scratch_paths.extend((tmp_path / "scratch").rglob("*"))
        raise KeyboardInterrupt

    model = dtrees.GradientBoostingRegressor(
        scratch=tmp_path / "scratch", callbacks=[interrupt_fit]
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(tmp_path / "data.parquet", y)  # An array y requires a copy of the file.
    assert scratch_paths
    assert not list((tmp_path / "scratch").iterdir())
