"""Benchmark datasets: the reference data, its variations and real tables.

Generated data are deterministic, and are cached in the temporary directory between runs.
pandas, Polars and SciPy are imported on demand, to keep them out of other measurements.
"""

import getpass
import hashlib
import itertools
import json
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.random import Generator

from benchmarks import zipf_data
from benchmarks.config import N_CLASSES, ROWS_PER_QUERY, BenchmarkConfig

TARGET_COLUMN = "y"
FILE_FORMATS = ("csv", "libsvm", "parquet")

_CHUNK_ROWS = 250_000
_CHUNKS_PER_FILE = 4
_N_INFORMATIVE = 24
_N_CATEGORICAL = 8
_N_TERMS = 40
_COEFFICIENT_STD = 0.45
_TERMS = (
    lambda first, second: first * second,
    lambda first, second: np.sin(2 * first),
    lambda first, second: first * (second > 0),
    lambda first, second: first,
)

#: The features that a library receives, and the dense latent matrix that determines the target.
type Features = tuple[Any, np.ndarray]


class LabeledData(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    query_ids: np.ndarray | None = None
    #: The indices of the columns of a NumPy `X` that hold category codes.
    categorical_columns: Sequence[int] = ()


def load_data(config: BenchmarkConfig, *, is_test: bool = False) -> LabeledData:
    """Return the training or test set. For a CSV or Parquet `input_format`, X is a table."""
    n_rows = config.n_test_rows if is_test else config.n_rows
    if config.table_name:
        return _sample_real_table(config, n_rows, is_test)
    if (config.function_seed, config.feature_type, config.target_type) == (0, "dense", "binary"):
        X, y = load_reference_arrays(n_rows, config.n_features, seed=int(is_test))
    else:
        X, y = _load_variation(config, n_rows, seed=int(is_test))
    weights = np.random.default_rng(0).gamma(2, 0.5, n_rows) if config.is_weighted else None
    query_ids = np.arange(n_rows) // ROWS_PER_QUERY if config.target_type == "relevance" else None
    return LabeledData(INPUT_CONVERTERS[config.input_format](X), y, weights, query_ids)


def get_data_file(config: BenchmarkConfig, *, is_test: bool = False) -> Path:
    """Return the path of the training or test set as one file, written on first use."""
    filename = f"rows.{config.input_format}"

    def write_file(directory: Path) -> None:
        X, y, *_ = load_data(config, is_test=is_test)
        if config.input_format == "libsvm":
            _write_libsvm(X, y, directory / filename)
            return
        table = X if isinstance(X, pa.Table) else pa.Table.from_pandas(X, preserve_index=False)
        table = table.append_column(TARGET_COLUMN, pa.array(y))
        writers = {"csv": pyarrow.csv.write_csv, "parquet": pq.write_table}
        writers[config.input_format](table, directory / filename)

    key = _make_variation_key(config, config.n_test_rows if is_test else config.n_rows, is_test)
    return _get_cache_entry(f"{key}-{config.table_name}-{filename}", write_file) / filename


def read_file(path: Path) -> pa.Table:
    return (pyarrow.csv.read_csv if path.suffix == ".csv" else pq.read_table)(path)


def read_libsvm(path: Path) -> LabeledData:
    """Use XGBoost's parser, which is several times as fast as scikit-learn's and LightGBM's."""
    import xgboost

    with warnings.catch_warnings(action="ignore"):  # Its text input is deprecated.
        matrix = xgboost.DMatrix(f"{path}?format=libsvm")
    return LabeledData(matrix.get_data(), matrix.get_label())


def split_target(table: pa.Table) -> LabeledData:
    return LabeledData(table.drop_columns(TARGET_COLUMN), table[TARGET_COLUMN].to_numpy())


def generate_reference_arrays(
    n_rows: int, n_features: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 features and 0/1 labels. Every `seed` samples the same distribution."""
    X = np.empty((n_rows, n_features), np.float32)
    y = np.empty(n_rows, np.int8)
    for index, chunk in enumerate(_generate_reference_chunks(n_rows, n_features, seed)):
        rows = slice(index * _CHUNK_ROWS, (index + 1) * _CHUNK_ROWS)
        X[rows], y[rows] = chunk
    return X, y


def load_reference_arrays(
    n_rows: int, n_features: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `generate_reference_arrays`, through the cache."""

    def write_arrays(directory: Path) -> None:
        X, y = generate_reference_arrays(n_rows, n_features, seed)
        np.save(directory / "X.npy", X)
        np.save(directory / "y.npy", y)

    directory = _get_cache_entry(f"{n_rows}x{n_features}-{seed}.arrays", write_arrays)
    return np.load(directory / "X.npy"), np.load(directory / "y.npy")


def get_reference_parquet(n_rows: int, n_features: int) -> Path:
    """Return a directory of the reference data as Parquet files of 1,000,000 rows.

    The files are written on first use, one at a time, so the data need not fit in memory.
    """

    def write_files(directory: Path) -> None:
        tables = (
            pa.table([*X.T, y], [*_make_column_names(X), TARGET_COLUMN])
            for X, y in _generate_reference_chunks(n_rows, n_features, seed=0)
        )
        for index, batch in enumerate(itertools.batched(tables, _CHUNKS_PER_FILE, strict=False)):
            table, path = pa.concat_tables(batch), directory / f"{index:05}.parquet"
            pq.write_table(table, path, row_group_size=_CHUNK_ROWS, use_dictionary=False)

    return _get_cache_entry(f"{n_rows}x{n_features}.parquet", write_files)


def get_cache_directory() -> Path:
    return Path(tempfile.gettempdir()) / f"dtrees-benchmarks-{getpass.getuser()}"


def _get_cache_entry(name: str, write_entry: Callable[[Path], None]) -> Path:
    """Return the directory cached as `name`, calling `write_entry` to fill it if it is missing."""
    # Any edit of the generators invalidates the cache.
    source = Path(__file__).read_bytes() + Path(zipf_data.__file__).read_bytes()
    source_hash = hashlib.sha256(source).hexdigest()[:8]
    directory = get_cache_directory() / f"{source_hash}-{name}"
    if not directory.exists():
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            write_entry(Path(temporary_directory))
            Path(temporary_directory).rename(directory)
    return directory


def _generate_reference_chunks(
    n_rows: int, n_features: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, n_rows, _CHUNK_ROWS):
        rng = np.random.default_rng([1, seed, start])
        X = rng.standard_normal((min(_CHUNK_ROWS, n_rows - start), n_features), np.float32)
        yield X, (_compute_logit(X, function_seed=0) > rng.logistic(size=len(X))).astype(np.int8)


def _compute_logit(X: np.ndarray, function_seed: int) -> np.ndarray:
    """Sum `_N_TERMS` product, sine, gated and linear terms, so that trees reach full depth."""
    rng = np.random.default_rng(function_seed)
    columns = np.ascontiguousarray(X[:, :_N_INFORMATIVE].T)
    logit = np.zeros(len(X), np.float32)
    for term in range(_N_TERMS):
        first, second = (columns[index] for index in rng.choice(len(columns), 2, replace=False))
        logit += rng.normal(0, _COEFFICIENT_STD) * _TERMS[term % len(_TERMS)](first, second)
    return logit


def _load_variation(config: BenchmarkConfig, n_rows: int, seed: int) -> tuple[Any, np.ndarray]:
    def write_pickle(directory: Path) -> None:
        rng = np.random.default_rng([config.function_seed, seed])
        X, latent = FEATURE_GENERATORS[config.feature_type](rng, n_rows, config.n_features)
        y = TARGET_GENERATORS[config.target_type](rng, _compute_logit(latent, config.function_seed))
        (directory / "rows").write_bytes(pickle.dumps((X, y), pickle.HIGHEST_PROTOCOL))

    directory = _get_cache_entry(_make_variation_key(config, n_rows, seed), write_pickle)
    with (directory / "rows").open("rb") as file:
        return pickle.load(file)


def _make_variation_key(config: BenchmarkConfig, n_rows: int, seed: int) -> str:
    variation = f"{config.function_seed}-{config.feature_type}-{config.target_type}"
    return f"{variation}-{n_rows}x{config.n_features}-{seed:d}"


def _write_libsvm(X: Any, y: np.ndarray, path: Path) -> None:
    """Write zero-based indices, and the shortest decimal that reads back as each float32 value."""
    indices, values, labels = (
        pa.array(array).cast(pa.string()) for array in (X.indices, X.data, y)
    )
    entries = pa.ListArray.from_arrays(X.indptr, pc.binary_join_element_wise(indices, values, ":"))
    lines = pc.binary_join_element_wise(labels, pc.binary_join(entries, " "), " ")
    path.write_text("\n".join(lines.to_pylist()) + "\n")


def _sample_real_table(config: BenchmarkConfig, n_rows: int, is_test: bool) -> LabeledData:
    """Return the first `n_rows` of a fixed permutation, or the last `n_rows` if `is_test`."""
    from benchmarks.accuracy import read_table

    assert config.table_directory
    directory = Path(config.table_directory)
    specs = {spec["name"]: spec for spec in json.loads((directory / "index.json").read_text())}
    X, y = read_table(directory, specs[config.table_name])
    permutation = np.random.default_rng(0).permutation(len(y))
    indices = np.sort(permutation[-n_rows:] if is_test else permutation[:n_rows])
    return LabeledData(X.iloc[indices].set_axis(_make_column_names(X), axis=1), y[indices])


def _generate_dense(rng: Generator, n_rows: int, n_features: int) -> Features:
    X = rng.standard_normal((n_rows, n_features), np.float32)
    return X, X


def _generate_with_missing(rng: Generator, n_rows: int, n_features: int) -> Features:
    X, _ = _generate_dense(rng, n_rows, n_features)
    X[rng.random(X.shape, np.float32) < 0.9] = np.nan
    return X, 2 * np.nan_to_num(X)


def _generate_sparse(rng: Generator, n_rows: int, n_features: int) -> Features:
    X = import_module("scipy.sparse").random(n_rows, n_features, 0.02, "csr", np.float32, rng)
    projection = np.eye(_N_INFORMATIVE)[np.arange(n_features) % _N_INFORMATIVE]
    return X, 2 * (X @ projection)


def _generate_categorical(
    rng: Generator, n_rows: int, n_features: int, n_categories: int
) -> Features:
    latent, _ = _generate_dense(rng, n_rows, n_features)
    frame = _to_pandas(latent.copy())
    labels = [f"c{code}" for code in range(n_categories)]
    for column in range(_N_CATEGORICAL):
        codes = rng.integers(n_categories, size=n_rows)
        latent[:, column] = np.random.default_rng(column).standard_normal(n_categories)[codes]
        frame[f"x{column}"] = import_module("pandas").Categorical.from_codes(codes, labels)
    return frame, latent


def _add_noise(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return logit + rng.logistic(size=len(logit))


def _sample_ordinal_labels(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return np.digitize(_add_noise(rng, logit), np.linspace(-3, 3, N_CLASSES - 1))


def _make_column_names(X: Any) -> list[str]:
    return [f"x{column}" for column in range(X.shape[1])]


def _to_pandas(X: Any) -> Any:
    if not isinstance(X, np.ndarray):
        return X
    return import_module("pandas").DataFrame(X, columns=_make_column_names(X))


FEATURE_GENERATORS: dict[str, Callable[[Generator, int, int], Features]] = {
    "dense": _generate_dense,
    "missing": _generate_with_missing,
    "sparse": _generate_sparse,
    "few categories": partial(_generate_categorical, n_categories=12),
    "many categories": partial(_generate_categorical, n_categories=2_000),
    "text": partial(zipf_data.generate_documents, n_latent=_N_INFORMATIVE),
    "click log": partial(zipf_data.generate_click_log, n_latent=_N_INFORMATIVE),
}
TARGET_GENERATORS: dict[str, Callable[[Generator, np.ndarray], np.ndarray]] = {
    "binary": lambda rng, logit: (_add_noise(rng, logit) > 0).astype(np.int8),
    "multiclass": _sample_ordinal_labels,
    "relevance": _sample_ordinal_labels,
    "continuous": _add_noise,
    "poisson": lambda rng, logit: rng.poisson(np.exp(logit / 4)),
    "gamma": lambda rng, logit: rng.gamma(4, np.exp(logit / 4) / 4),
}
INPUT_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "numpy": lambda X: X,
    "pandas": _to_pandas,
    "polars": lambda X: import_module("polars").DataFrame(X, _make_column_names(X)),
    "parquet": _to_pandas,
    "csv": _to_pandas,
    "libsvm": lambda X: X,
}
