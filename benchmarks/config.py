"""The dataset, model and resource parameters of one benchmark run."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

MAX_DEPTH = 8
LEARNING_RATE = 0.1
REG_LAMBDA = 1.0
MIN_CHILD_WEIGHT = 1.0
MAX_BINS = 255  # Excludes the bin for missing values.
N_THREADS = 2
N_CLASSES = 5
QUANTILE = 0.9
ROWS_PER_QUERY = 20

_MIN_ROWS = 1_000


@dataclass(frozen=True)
class BenchmarkConfig:
    """The defaults define the reference job."""

    n_rows: int = 2_000_000
    n_test_rows: int = 500_000
    n_features: int = 28
    #: Seeds the function that maps features to the target.
    function_seed: int = 0
    #: Keys of `FEATURE_GENERATORS`, `TARGET_GENERATORS` and `INPUT_CONVERTERS` in datasets.py.
    feature_type: str = "dense"
    target_type: str = "binary"
    input_format: str = "numpy"
    #: If set, the rows come from this real table instead of being generated.
    table_name: str | None = None
    table_directory: str | None = None
    is_weighted: bool = False

    #: The dtrees class name without "Classifier", "Regressor" or "Ranker".
    estimator: str = "GradientBoosting"
    #: Additional estimator parameters, by their dtrees names.
    parameters: dict[str, Any] = field(default_factory=dict)
    #: Additional parameters of one peer, by that library's names.
    peer_parameters: dict[str, Any] = field(default_factory=dict)
    n_trees: int = 100

    n_threads: int = N_THREADS
    memory_budget: str | None = None
    worker_memory: str | None = None
    n_disks: int = 1
    disk_bytes_per_second: float | None = None
    is_cache_cold: bool = False

    @property
    def is_classification(self) -> bool:
        return self.target_type in ("binary", "multiclass")

    @property
    def loss(self) -> str:
        defaults = {"binary": "logistic", "multiclass": "softmax", "relevance": "lambdamart"}
        return self.parameters.get("loss") or defaults.get(self.target_type, "squared_error")

    def scale_rows(self, factor: float) -> Self:
        """Return a copy with both row counts multiplied by `factor`, rounded to full queries."""

        def scale_count(n_rows: int) -> int:
            return max(round(n_rows * factor / ROWS_PER_QUERY) * ROWS_PER_QUERY, _MIN_ROWS)

        return replace(
            self, n_rows=scale_count(self.n_rows), n_test_rows=scale_count(self.n_test_rows)
        )

    def make_warmup_config(self) -> Self:
        """Return a copy with the minimum row count and two trees, which loads the same code."""
        return replace(self.scale_rows(0), n_trees=2)
