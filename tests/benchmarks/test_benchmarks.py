import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import load_svmlight_file

from benchmarks import datasets, disks, report
from benchmarks.config import BenchmarkConfig
from benchmarks.libraries import encoders
from benchmarks.measurement import record_time_and_memory
from dtrees_storage.paging import disk


def make_measurement(seconds, n_rows=100, **overrides):
    defaults = {"peak_bytes": 2e6, "growth_bytes": 1e6, "error": 0.5, "digest": "abc"}
    return defaults | {"seconds": seconds, "config": {"n_rows": n_rows}} | overrides


def test_results_table_reports_min_time_per_row_and_max_memory():
    results = {
        "dtrees": [make_measurement(3), make_measurement(2)],
        "peer": [
            make_measurement(50, 1000, error=0.6),
            make_measurement(60, 1000, peak_bytes=8e6, digest="def"),
        ],
        "failing": [make_measurement(1), {"failure": "crashed"}],
    }
    *_, peer_row, failing_row = report.format_results("title", results).splitlines()
    expected = "peer 1,000 50.000 2.50 8 4.00 1 0.60000 1.2000 varies"
    assert peer_row.replace("|", "").split() == expected.split()
    assert failing_row.replace("|", "").split() == ["failing", "crashed"]


def test_comparison_skips_less_accurate_peers_unless_all_are_less_accurate():
    peers = {
        "inaccurate": [make_measurement(1, error=0.6)],
        "accurate": [make_measurement(8, error=0.504)],
        "slow": [make_measurement(9)],
    }
    comparisons = [
        report.compare_with_peers("a", [make_measurement(1)], peers),
        report.compare_with_peers("b", [make_measurement(2, error=0.25)], peers),
    ]
    first, second = report.format_comparisons(comparisons).replace("|", "").splitlines()[4:6]
    assert first.split() == ["a", "1", "accurate", "8", "8.00", "0.992"]
    assert second.split() == ["b", "2", "inaccurate", "1", "0.50", "0.417"]


def test_summary_reports_the_median_and_cells_over_both_slowdown_margins():
    times = {"a": (1, 100), "b": (1.09, 1), "c": (1.12, 1), "d": (0.005, 0.001), "e": (0.02, 0.01)}
    comparisons = [
        report.Comparison(title, seconds, "peer", peer_seconds, None)
        for title, (seconds, peer_seconds) in times.items()
    ]
    *_, median, _, slower = report.format_comparisons(comparisons).replace("|", "").splitlines()
    assert median.split() == ["Median", "of", "5", "cells", "0.89"]
    assert slower == "Over 10% and 5 ms slower than the peer: c; e."


def test_libsvm_file_has_the_rows_and_width_of_the_csr_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "get_cache_directory", lambda: tmp_path)
    config = BenchmarkConfig(n_rows=50, n_features=9000, feature_type="text", input_format="libsvm")
    data = datasets.load_data(config)
    X, y = load_svmlight_file(datasets.get_data_file(config), dtype=np.float32)
    np.testing.assert_array_equal(X.toarray(), data.X.toarray())
    np.testing.assert_array_equal(y, data.y)


def test_category_encoder_applies_the_training_vocabulary_to_each_chunk():
    encoder = encoders.CategoryEncoder(min_count=2)
    table = pa.table({"id": pa.chunked_array([["a", "b", None], ["c", "b", "c"]])})
    data = encoder.fit_transform(table, np.zeros(6))
    assert data.X[:, 0].tolist() == [1, 2, 0, 3, 2, 3]
    assert data.categorical_columns == [0]
    chunks = [pa.array(ids).dictionary_encode() for ids in (["c", "new"], [None, "b", "c"])]
    X = encoder.transform(pa.table({"id": pa.chunked_array(chunks)}))
    assert X[:, 0].tolist() == [3, 1, 0, 2, 3]


def test_target_encoder_excludes_a_rows_own_target_only_in_training():
    encoder = encoders.TargetEncoder(min_count=1)
    table = pa.table({"id": ["a", "b"], "count": [7, None]})
    training_matrix = encoder.fit_transform(table, np.array([1, 0])).X
    np.testing.assert_array_equal(training_matrix, [[0.5, 7], [0.5, np.nan]])
    assert encoder.transform(table)[:, 0] == pytest.approx([11 / 21, 10 / 21])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can reset a process's peak RSS.")
def test_memory_growth_includes_transient_child_peak_and_excludes_earlier_peaks():
    script = "print(flush=True); input(); b'x' * 50_000_000; print(flush=True); input()"
    result = {}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        child.stdout.readline()
        np.ones(100_000_000, np.uint8)
        with record_time_and_memory(result):
            child.stdin.write(b"\n")
            child.stdout.readline()
        child.stdin.write(b"\n")
    assert result["growth_bytes"] == pytest.approx(50e6, rel=0.2)


def test_throttled_page_read_sleeps_for_its_transfer_time(tmp_path):
    (path := tmp_path / "page").write_bytes(b"x" * 1000)
    with (
        mock.patch.object(disks, "time") as clock,
        disks.throttle_page_reads(BenchmarkConfig(disk_bytes_per_second=4000)),
    ):
        assert disk.read_into_buffer(path, np.empty(1000, np.uint8)) == 1000
    clock.sleep.assert_called_once_with(0.25)


def test_command_line_measures_a_peer_and_writes_json_and_markdown(tmp_path):
    options = ["--cells", "out-of-core", "--variants", "xg*t", "--scale", "0", "--repeats", "1"]
    outputs = ["--json", tmp_path / "out.json", "--markdown", tmp_path / "out.md"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *options, *outputs],
        cwd=Path(__file__).parents[2],
        # Spinning OpenMP threads would compete with concurrent tests for the cores.
        env=os.environ | {"TMPDIR": str(tmp_path), "OMP_THREAD_LIMIT": "1"},
        check=True,
    )
    (measurement,) = json.loads((tmp_path / "out.json").read_text())["out-of-core"]["xgboost"]
    assert measurement["error"] < math.log(2)
    assert measurement["digest"] in (tmp_path / "out.md").read_text()
