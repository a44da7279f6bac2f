"""Time the first small fit of a new process: `python -m benchmarks.startup`."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.report import format_table

_IMPORT_SCRIPT = "import numba, numpy as np, sklearn.base"
_FIT_SCRIPT = f"""{_IMPORT_SCRIPT}, dtrees
X = np.random.default_rng(0).standard_normal((1000, 28))
dtrees.{{}}.fit(X, X[:, 0] * X[:, 1] > X[:, 2])
"""
_ESTIMATORS = ("GradientBoostingClassifier(n_estimators=100)", "RandomForestClassifier()")
_N_REPEATS = 3


def main() -> None:
    rows = [("fit on 1,000 rows", "cold compile cache, s", "warm compile cache, s")]
    for estimator in _ESTIMATORS:
        with tempfile.TemporaryDirectory() as cache_directory:
            cold = _time_script(_FIT_SCRIPT.format(estimator), cache_directory)
            warm, import_time = (
                min(_time_script(script, cache_directory) for _ in range(_N_REPEATS))
                for script in (_FIT_SCRIPT.format(estimator), _IMPORT_SCRIPT)
            )
        rows.append((estimator, f"{cold - import_time:.1f}", f"{warm - import_time:.2f}"))
    print(f"Times exclude {import_time:.2f} s for importing Numba and scikit-learn.\n")
    print(format_table(rows))


def _time_script(script: str, cache_directory: str) -> float:
    start_time = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    main()
