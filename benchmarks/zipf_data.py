"""Generators of text-like sparse data and of a click log, whose frequencies follow Zipf's law.

Each returns the features and the dense latent matrix that determines the target. `rng` draws the
rows. The distribution has a fixed seed, so training and test sets share it.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.random import Generator

_TEXT_SEED = 7_321
_TERM_EXPONENT = 1.05
_MEDIAN_DOCUMENT_LENGTH = 50
_TERMS_PER_TOPIC = 60
#: The frequency ranks of informative terms are log-uniform in this range.
_INFORMATIVE_RANKS = (20, 20_000)

_CLICK_SEED = 4_409
_N_COUNT_COLUMNS = 13
_MIN_CARDINALITY = 3
_MAX_CARDINALITY = 20_000_000
_MISSING_RATES = (0, 0, 0, 0.03, 0.2, 0.45, 0.75)
#: Odd, so that multiplication modulo 2**32 maps distinct ranks to distinct ids.
_ID_MULTIPLIER = 0x9E3779B1


def generate_documents(
    rng: Generator, n_rows: int, n_features: int, n_latent: int
) -> tuple[Any, np.ndarray]:
    """Return L2-normalized TF-IDF values in CSR format, and each document's topic scores."""
    from scipy import sparse

    distribution_rng = np.random.default_rng(_TEXT_SEED)
    # The most frequent terms get the outer columns, so that a LibSVM file has the full width.
    column_by_rank = np.r_[0, n_features - 1, 1 + distribution_rng.permutation(n_features - 2)]
    lengths = np.ceil(rng.lognormal(np.log(_MEDIAN_DOCUMENT_LENGTH), 0.6, n_rows)).astype(int)
    ranks = _sample_zipf(rng, n_features, _TERM_EXPONENT, lengths.sum())
    rows = np.repeat(np.arange(n_rows), lengths)
    X = sparse.csr_matrix(
        (np.ones(len(rows)), (rows, column_by_rank[ranks])), shape=(n_rows, n_features)
    )

    topics = np.repeat(np.arange(n_latent), _TERMS_PER_TOPIC)
    topic_ranks = np.exp(distribution_rng.uniform(*np.log(_INFORMATIVE_RANKS), len(topics)))
    weights = distribution_rng.standard_normal(len(topics)) * topic_ranks**0.25 / 4
    loadings = sparse.csr_matrix(
        (weights, (column_by_rank[topic_ranks.astype(int) % n_features], topics)),
        shape=(n_features, n_latent),
    )
    latent = (X.sign() @ loadings).toarray()

    inverse_frequencies = np.log(2 + np.argsort(column_by_rank))
    X.data = (1 + np.log(X.data)) * inverse_frequencies[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    X.data = X.data.round(5)  # Keeps the values short and exact in a LibSVM file.
    return X.astype(np.float32), latent


def generate_click_log(
    rng: Generator, n_rows: int, n_features: int, n_latent: int
) -> tuple[pa.Table, np.ndarray]:
    """Return a table of 13 heavy-tailed counts followed by ids of 8 hexadecimal digits.

    The cardinalities of the id columns are spaced geometrically. About half of the columns have
    missing values. Every column contributes to one latent column.
    """
    distribution_rng = np.random.default_rng(_CLICK_SEED)
    cardinalities = np.geomspace(_MIN_CARDINALITY, _MAX_CARDINALITY, n_features - _N_COUNT_COLUMNS)
    cardinalities = distribution_rng.permutation(cardinalities.round().astype(int))
    columns, latent = {}, np.zeros((n_rows, n_latent), np.float32)
    for index in range(n_features):
        is_missing = rng.random(n_rows) < distribution_rng.choice(_MISSING_RATES)
        if index < _N_COUNT_COLUMNS:
            effects = rng.standard_normal(n_rows)
            mean, std = distribution_rng.uniform((0, 0.8), (5, 2.2))
            counts = np.exp(mean + std * effects).astype(np.int64)
            columns[f"count{index}"] = pa.array(counts, mask=is_missing)
        else:
            id_index = index - _N_COUNT_COLUMNS
            exponent = distribution_rng.uniform(0.8, 1.3)
            ranks = _sample_zipf(rng, cardinalities[id_index], exponent, n_rows)
            effects = distribution_rng.standard_normal(2**16)[ranks % 2**16]
            columns[f"id{id_index}"] = _format_ids(ranks + (index << 26), is_missing)
        latent[:, index % n_latent] += np.where(is_missing, 0, effects / 2)
    return pa.table(columns), latent


def _sample_zipf(rng: Generator, n_values: int, exponent: float, size: int) -> np.ndarray:
    """Return ranks below `n_values`, by inverting the CDF of a truncated power law."""
    power = 1 - exponent
    ranks = (1 + rng.random(size) * ((n_values + 1) ** power - 1)) ** (1 / power)
    return np.minimum(ranks.astype(np.int64), n_values) - 1


def _format_ids(ids: np.ndarray, is_missing: np.ndarray) -> pa.Array:
    digits = (ids * _ID_MULTIPLIER).astype(">u4").tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8"), pa.string(), mask=is_missing)
