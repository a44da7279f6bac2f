"""The benchmark matrix. To add a benchmark, add a Cell. Its first variant is the baseline.

Most cells change one parameter of the reference job. To limit the total run time, they use a
quarter of its rows. Those also use a different target function from the one on which the kernels
were first tuned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import jobs
from benchmarks.config import N_CLASSES, QUANTILE, BenchmarkConfig
from benchmarks.libraries import encoders, others
from benchmarks.libraries.base import LibraryAdapter
from benchmarks.libraries.dtrees import DtreesAdapter
from benchmarks.libraries.lightgbm import LightGBMAdapter, QuantizedLightGBMAdapter
from benchmarks.libraries.xgboost import HessboostAdapter, XGBoostAdapter


@dataclass(frozen=True)
class Variant:
    """A library to measure, with overrides of the cell's config and of environment variables."""

    adapter_class: type[LibraryAdapter]
    overrides: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    #: If set, the library receives the encoder's output.
    make_encoder: Callable[[], encoders.Encoder] | None = None

    def make_adapter(self, config: BenchmarkConfig, scratch: Path) -> LibraryAdapter:
        adapter = self.adapter_class(config, scratch)
        return (
            encoders.EncodingAdapter(adapter, self.make_encoder) if self.make_encoder else adapter
        )


@dataclass(frozen=True)
class Cell:
    """One cell of the benchmark matrix: a job and a config, measured for each variant."""

    title: str
    job: jobs.Job
    config: BenchmarkConfig
    variants: dict[str, Variant]
    uses_dask: bool = False


_ADAPTERS = {
    "dtrees": DtreesAdapter,
    "hessboost": HessboostAdapter,
    "xgboost": XGBoostAdapter,
    "lightgbm": LightGBMAdapter,
    "lightgbm-quantised": QuantizedLightGBMAdapter,
    "onedal": others.OneDalAdapter,
    "catboost": others.CatBoostAdapter,
    "scikit-learn": others.ScikitLearnAdapter,
    "intelex": others.IntelexAdapter,
    "pyarrow": others.PyArrowAdapter,
    "pyarrow-flushing": others.FlushingPyArrowAdapter,
    "pyarrow-reading": others.ReadOnlyPyArrowAdapter,
}
_REFERENCE = BenchmarkConfig()
_QUARTER_SIZE = BenchmarkConfig(n_rows=500_000, n_test_rows=100_000, function_seed=1)
_OUT_OF_CORE = BenchmarkConfig(n_rows=20_000_000, n_trees=50, memory_budget="256MB")
_AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}

#: The two fastest peers on the reference job. A cell in which another may be faster lists it too.
_FASTEST_PEERS = "hessboost lightgbm-quantised"
_MAIN_PEERS = f"{_FASTEST_PEERS} xgboost"
_INGEST_PEERS = "pyarrow pyarrow-flushing pyarrow-reading"
_ALL_PEERS = f"{_MAIN_PEERS} lightgbm onedal catboost"


def _make_variants(peers: str = "") -> dict[str, Variant]:
    """Return the variants for dtrees and for `peers`, space-separated keys of `_ADAPTERS`."""
    return {name: Variant(_ADAPTERS[name]) for name in ["dtrees", *peers.split()]}


def _make_cell(
    title: str, peers: str = _FASTEST_PEERS, job: jobs.Job = jobs.fit_in_memory, **overrides: Any
) -> Cell:
    return Cell(title, job, replace(_QUARTER_SIZE, **overrides), _make_variants(peers))


def _make_loss_cell(
    loss: str, target_type: str, peers: str = _FASTEST_PEERS, **parameters: Any
) -> Cell:
    title, parameters = f"Loss: {loss.replace('_', ' ')}", {"loss": loss, **parameters}
    return _make_cell(title, peers, target_type=target_type, n_trees=50, parameters=parameters)


def _make_estimator_cell(
    name: str, target_type: str, n_rows: int, n_trees: int, job: jobs.Job = jobs.fit_in_memory
) -> Cell:
    peers = "scikit-learn intelex" if name in ("RandomForest", "ExtraTrees") else "scikit-learn"
    suffix = "Classifier" if target_type == "binary" else "Regressor"
    title = f"{name}{suffix}, {n_rows // 1000}k rows"
    title += f", {n_trees} trees" * (n_trees > 1) + ": predict" * (job is jobs.predict_batch)
    return _make_cell(
        title, peers, job, estimator=name, target_type=target_type, n_rows=n_rows, n_trees=n_trees
    )


def _make_reference_cell(title: str, job: jobs.Job, peers: str) -> Cell:
    return Cell(title, job, _REFERENCE, _make_variants(peers))


_LEAFWISE = {"grow_policy": "leafwise", "max_leaf_nodes": 255, "max_depth": None}
_DATASET_CELLS = {
    "threads": _make_reference_cell("The reference job: 2M x 28", jobs.fit_in_memory, _ALL_PEERS),
    "1k-rows": _make_cell("1k rows", f"{_MAIN_PEERS} lightgbm onedal", n_rows=1_000),
    "50k-rows": _make_cell("50k rows", f"{_MAIN_PEERS} onedal", n_rows=50_000),
    "500k-rows": _make_cell("500k rows", _MAIN_PEERS),
    "20m-rows": _make_cell("20M rows, 10 trees", n_rows=20_000_000, n_trees=10),
    "8-columns": _make_cell("8 columns", n_features=8),
    "500-columns": _make_cell(
        "100k x 500, 20 trees", n_rows=100_000, n_test_rows=20_000, n_features=500, n_trees=20
    ),
    "5000-columns": _make_cell(
        "10k x 5,000, 5 trees", n_rows=10_000, n_test_rows=5_000, n_features=5_000, n_trees=5
    ),
    "missing": _make_cell("90% missing", _MAIN_PEERS, feature_type="missing"),
    "sparse": _make_cell(
        "Sparse: 500 columns, 2% set", _MAIN_PEERS, feature_type="sparse", n_features=500
    ),
    "few-categories": _make_cell("8 columns of 12 categories", feature_type="few categories"),
    "many-categories": _make_cell(
        "8 columns of 2,000 categories, 50 trees", feature_type="many categories", n_trees=50
    ),
    "flights": _make_cell(
        "Flights, 245k x 24",
        _MAIN_PEERS,
        table_name="flights_delay",
        n_rows=245_000,
        n_test_rows=82_000,
    ),
    "covertype": _make_cell(
        "Covertype, 37k x 54, 7 classes",
        _MAIN_PEERS,
        table_name="covertype_sample",
        target_type="multiclass",
        n_rows=37_500,
        n_test_rows=12_500,
    ),
}
_BOOSTING_CELLS = {
    "softmax": _make_cell(f"{N_CLASSES} classes, 20 rounds", target_type="multiclass", n_trees=20),
    "hinge": _make_loss_cell("hinge", "binary", "hessboost xgboost"),
    "squared": _make_loss_cell("squared_error", "continuous"),
    "absolute": _make_loss_cell("absolute_error", "continuous"),
    "huber": _make_loss_cell("huber", "continuous", huber_delta=1.0),
    "quantile": _make_loss_cell("quantile", "continuous", quantile=QUANTILE),
    "poisson": _make_loss_cell("poisson", "poisson"),
    "gamma": _make_loss_cell("gamma", "gamma"),
    "tweedie": _make_loss_cell("tweedie", "poisson"),
    "ranking": _make_cell("LambdaMART, 50 trees", target_type="relevance", n_trees=50),
    "leaf-wise": Cell(
        "The reference job, leaf-wise to 255 leaves",
        jobs.fit_in_memory,
        replace(_REFERENCE, parameters=_LEAFWISE),
        _make_variants(f"{_FASTEST_PEERS} lightgbm"),
    ),
    "symmetric": _make_cell("Symmetric trees", "catboost", parameters={"grow_policy": "symmetric"}),
    "weights": _make_cell("Sample weights", is_weighted=True),
    "sampling": _make_cell(
        "Half the rows and columns", parameters={"subsample": 0.5, "colsample_bynode": 0.5}
    ),
    "early-stopping": _make_cell("Early stopping", parameters={"early_stopping_rounds": 10}),
}
_ESTIMATOR_CELLS = {
    "tree": _make_estimator_cell("DecisionTree", "binary", 500_000, 1),
    "forest": _make_estimator_cell("RandomForest", "binary", 500_000, 8),
    "forest-regressor": _make_estimator_cell("RandomForest", "continuous", 100_000, 4),
    "small-forest": _make_estimator_cell("RandomForest", "binary", 1_000, 100),
    "extra-trees": _make_estimator_cell("ExtraTrees", "binary", 500_000, 8),
    "bagging": _make_estimator_cell("Bagging", "continuous", 100_000, 4),
    "adaboost": _make_estimator_cell("AdaBoost", "binary", 500_000, 8),
    "forest-predict": _make_estimator_cell(
        "RandomForest", "binary", 500_000, 8, jobs.predict_batch
    ),
}
_INFERENCE_CELLS = {
    "predict": _make_reference_cell("Predict 500k rows", jobs.predict_batch, _ALL_PEERS),
    "single-rows": _make_reference_cell(
        f"Predict {jobs.N_SINGLE_ROWS:,} rows one by one", jobs.predict_single_rows, _MAIN_PEERS
    ),
    "evaluate": _make_reference_cell("Evaluate 500k rows", jobs.evaluate_model, "hessboost"),
    "shap": _make_reference_cell(
        f"SHAP of {jobs.N_SHAP_ROWS:,} rows", jobs.compute_shap_values, "hessboost xgboost"
    ),
    "save-load": _make_reference_cell("Save and load", jobs.save_and_load, _MAIN_PEERS),
}
_INPUT_CELLS = {
    "pandas": _make_cell("From pandas", input_format="pandas"),
    "polars": _make_cell("From Polars", input_format="polars"),
    "parquet": _make_cell("From Parquet", job=jobs.fit_from_file, input_format="parquet"),
    "csv": _make_cell("From CSV", job=jobs.fit_from_file, input_format="csv"),
    "command": _make_cell(
        "From a shell, on CSV", job=jobs.fit_from_command_line, input_format="csv"
    ),
    "ingest-parquet": _make_cell(
        "Ingest Parquet, 2M rows",
        _INGEST_PEERS,
        jobs.ingest_file,
        n_rows=2_000_000,
        input_format="parquet",
    ),
    "ingest-csv": _make_cell("Ingest CSV", _INGEST_PEERS, jobs.ingest_file, input_format="csv"),
    "dask": Cell(
        "The reference job on two Dask workers",
        jobs.fit_on_dask,
        _REFERENCE,
        _make_variants("xgboost lightgbm"),
        uses_dask=True,
    ),
}

#: Target means are more accurate than native categorical splits, and faster to score. CatBoost's
#: own encoding is left out, because it would take minutes.
_TARGET_MEAN_VARIANTS = _make_variants() | {
    f"{peer}-target-means": Variant(
        _ADAPTERS[peer], make_encoder=partial(encoders.TargetEncoder, min_count=10)
    )
    for peer in ("hessboost", "catboost")
}
_CATEGORICAL_LIGHTGBM = Variant(
    QuantizedLightGBMAdapter,
    {"peer_parameters": {"min_child_samples": 20}},
    make_encoder=partial(encoders.CategoryEncoder, min_count=200),
)
_CLICK_LOG = BenchmarkConfig(
    n_rows=1_000_000,
    n_features=39,
    function_seed=3,
    feature_type="click log",
    input_format="parquet",
)


def _make_sparse_lightgbm_variant(min_child_samples: int) -> dict[str, Variant]:
    """Return LightGBM without the columns that have too few non-zeros for any split.

    Dropping them in SciPy is faster than LightGBM's own pre-filter. It allocates a histogram for
    each of `num_leaves`, and trees on sparse data are unbalanced, so 63 loses no accuracy.
    """
    parameters = {"min_child_samples": min_child_samples, "num_leaves": 63, "force_row_wise": True}
    return {
        f"lightgbm-min-{min_child_samples}": Variant(
            QuantizedLightGBMAdapter,
            {"peer_parameters": parameters},
            make_encoder=partial(encoders.RareColumnFilter, min_child_samples),
        )
    }


def _make_text_cell(
    n_features: int, input_format: str = "numpy", extra_variants: dict[str, Variant] | None = None
) -> Cell:
    """Return a cell whose peer is LightGBM with `min_child_samples=100`.

    That reaches the loss of its default of 20 in under a third of the time. XGBoost and hessboost
    are left out: even on filtered columns they are at least twice as slow as LightGBM.
    """
    # The hessian of the logistic loss is at most 1/4, so this is the same limit on a leaf.
    variants = {"dtrees": Variant(DtreesAdapter, {"parameters": {"min_child_weight": 100 / 4}})}
    variants["dtrees-min-weight-1"] = Variant(DtreesAdapter)
    variants |= _make_sparse_lightgbm_variant(100) | (extra_variants or {})
    source, job = (
        ("LibSVM", jobs.fit_from_file) if input_format == "libsvm" else ("CSR", jobs.fit_in_memory)
    )
    config = BenchmarkConfig(
        n_rows=100_000,
        n_test_rows=50_000,
        n_features=n_features,
        function_seed=2,
        feature_type="text",
        input_format=input_format,
        n_trees=30,
    )
    return Cell(f"Text, 100k x {n_features:,}, 30 trees, from {source}", job, config, variants)


_SHAPE_CELLS = {
    "text-100k": _make_text_cell(100_000),
    "text-100k-libsvm": _make_text_cell(100_000, "libsvm"),
    "text-1m": _make_text_cell(1_000_000, extra_variants=_make_sparse_lightgbm_variant(20)),
    "text-1m-libsvm": _make_text_cell(1_000_000, "libsvm"),
    "clicks": Cell(
        "Click log, 1M x 39, from Parquet",
        jobs.fit_from_file,
        _CLICK_LOG,
        _TARGET_MEAN_VARIANTS | {"lightgbm-categories": _CATEGORICAL_LIGHTGBM},
    ),
    "clicks-predict": Cell(
        "Click log: predict 500k rows from Parquet",
        jobs.predict_from_file,
        _CLICK_LOG,
        _TARGET_MEAN_VARIANTS,
    ),
    # LightGBM takes twice as long as hessboost on this shape, which is over a minute.
    "wide-parquet": _make_cell(
        "200k x 2,000, 10 trees, from Parquet",
        "hessboost",
        jobs.fit_from_file,
        n_rows=200_000,
        n_test_rows=20_000,
        n_features=2_000,
        function_seed=4,
        input_format="parquet",
        n_trees=10,
    ),
    # The values take 560 MB and their bins 140 MB. The peers have no budget.
    "wide-forest": _make_cell(
        "Forest, 200k x 700, 8 trees, 128 MB budget",
        "scikit-learn intelex",
        jobs.fit_from_file,
        n_rows=200_000,
        n_test_rows=50_000,
        n_features=700,
        function_seed=5,
        input_format="parquet",
        estimator="RandomForest",
        n_trees=8,
        memory_budget="128MB",
    ),
    # scikit-learn takes four times as long as intelex in the cell "forest".
    "dask-forest": Cell(
        "Forest, 600k x 40, 12 trees, on two Dask workers",
        jobs.fit_on_dask,
        replace(
            _QUARTER_SIZE,
            n_rows=600_000,
            n_features=40,
            function_seed=6,
            estimator="RandomForest",
            n_trees=12,
        ),
        _make_variants("intelex"),
        uses_dask=True,
    ),
}
MATRIX = (
    _DATASET_CELLS
    | _BOOSTING_CELLS
    | _ESTIMATOR_CELLS
    | _INFERENCE_CELLS
    | _INPUT_CELLS
    | _SHAPE_CELLS
)

_SAMPLED_SPLITS = {"parameters": {"split_sample_size": "auto"}}
_LARGE = BenchmarkConfig(n_rows=8_000_000)


def _make_subsampled_variants(
    peer: str, *fractions: float, **parameters: Any
) -> dict[str, Variant]:
    suffix = "-by-gradient" if parameters else ""
    return {
        f"{peer}-{fraction}{suffix}": Variant(
            _ADAPTERS[peer], {"parameters": {"subsample": fraction, **parameters}}
        )
        for fraction in fractions
    }


def _make_sampled_variants(*tree_counts: int) -> dict[str, Variant]:
    """Return dtrees with sampled splits. Extra trees may be needed to reach a peer's loss."""
    return {
        f"dtrees-sampled-{n_trees}": Variant(DtreesAdapter, _SAMPLED_SPLITS | {"n_trees": n_trees})
        for n_trees in tree_counts
    }


CELLS = MATRIX | {
    "sampled-splits": Cell(
        "8M x 28 with sampled splits, against each peer's row sampling",
        jobs.fit_in_memory,
        _LARGE,
        _make_sampled_variants(100, 125)
        | _make_variants()
        | _make_subsampled_variants("hessboost", 0.02, 0.06, 0.2)
        | _make_subsampled_variants("lightgbm-quantised", 0.02, 0.06)
        | _make_subsampled_variants("xgboost", 0.02, 0.06)
        | _make_subsampled_variants("hessboost", 0.02, sampling_method="gradient_based")
        | _make_subsampled_variants("lightgbm", 0.06, sampling_method="gradient_based")
        | _make_subsampled_variants("catboost", 0.06, sampling_method="gradient_based"),
    ),
    "sampled-dask": Cell(
        "8M x 28 with sampled splits, on two Dask workers",
        jobs.fit_on_dask,
        _LARGE,
        _make_sampled_variants(100, 125)
        | {"xgboost": Variant(XGBoostAdapter)}
        | _make_subsampled_variants("xgboost", 0.06),
        uses_dask=True,
    ),
    "subsampling": Cell(
        "The reference job on half the rows and columns",
        jobs.fit_in_memory,
        _REFERENCE,
        _make_variants()
        | {
            f"dtrees-{name}": Variant(DtreesAdapter, {"parameters": {"subsample": 0.5, name: 0.5}})
            for name in ("colsample_bytree", "colsample_bynode")
        },
    ),
    "hardware": Cell(
        "The reference job on one thread, and with AVX2 only",
        jobs.fit_in_memory,
        _REFERENCE,
        _make_variants()
        | {"dtrees-1-thread": Variant(DtreesAdapter, {"n_threads": 1})}
        | {"dtrees-avx2": Variant(DtreesAdapter, environment=_AVX2_ENVIRONMENT)},
    ),
    "out-of-core": Cell(
        "20M x 28 from Parquet with memory_budget=256MB, against XGBoost's external memory",
        jobs.fit_out_of_core,
        _OUT_OF_CORE,
        _make_sampled_variants(50, 60)
        | _make_variants("xgboost")
        | _make_subsampled_variants("xgboost", 0.06)
        | {"dtrees-unbounded": Variant(DtreesAdapter, {"memory_budget": "1TB"})},
    ),
    "cold-cache": Cell(
        "Out of core, evicting the page cache before every round",
        jobs.fit_out_of_core,
        replace(_OUT_OF_CORE, is_cache_cold=True),
        _make_sampled_variants(50) | {"xgboost": Variant(XGBoostAdapter)},
    ),
    "ten-times": Cell(
        "Out of core with ten times the rows, and half the columns to limit disk usage",
        jobs.fit_out_of_core,
        replace(_OUT_OF_CORE, n_features=14, n_trees=5),
        _make_variants()
        | {"dtrees-10x": Variant(DtreesAdapter, {"n_rows": 10 * _OUT_OF_CORE.n_rows})},
    ),
    "slow-disks": Cell(
        "Out of core on scratch disks that read 250 MB/s each",
        jobs.fit_out_of_core,
        replace(_OUT_OF_CORE, n_trees=3, disk_bytes_per_second=250e6),
        {
            "dtrees-2-disks": Variant(DtreesAdapter, {"n_disks": 2}),
            "dtrees-1-disk": Variant(DtreesAdapter),
        },
    ),
    "paged-forest": Cell(
        "Four full-depth trees on 4M x 28 from Parquet, with memory_budget=96MB and unlimited",
        jobs.fit_out_of_core,
        BenchmarkConfig(
            n_rows=4_000_000, estimator="RandomForest", n_trees=4, memory_budget="96MB"
        ),
        {"dtrees-unbounded": Variant(DtreesAdapter, {"memory_budget": "1TB"})} | _make_variants(),
    ),
    "small-workers": Cell(
        "8 GB of Parquet on two workers of 1 GB, with the default budget",
        jobs.fit_out_of_core,
        BenchmarkConfig(n_rows=72_000_000, n_trees=5, worker_memory="1GB"),
        _make_variants(),
        uses_dask=True,
    ),
}
