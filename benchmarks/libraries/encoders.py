"""The preprocessing that peers need for string columns, or that speeds them up on sparse data.

It is part of the measured time. Columns are encoded in parallel, as Arrow releases the GIL.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.config import N_THREADS
from benchmarks.datasets import LabeledData, split_target
from benchmarks.libraries.base import LibraryAdapter

_MISSING_CODE = 0
_RARE_CODE = 1
_N_RESERVED_CODES = 2
_N_FOLDS = 5
#: The weight of the overall mean in a category's target mean, in rows.
_PRIOR_WEIGHT = 20


class Encoder(Protocol):
    def fit_transform(self, X: Any, y: np.ndarray) -> LabeledData: ...

    def transform(self, X: Any) -> Any: ...


class EncodedModel(NamedTuple):
    encoder: Encoder
    model: Any


class EncodingAdapter(LibraryAdapter):
    """Runs `adapter` on the output of an encoder, which is fitted and kept with the model."""

    def __init__(self, adapter: LibraryAdapter, make_encoder: Callable[[], Encoder]) -> None:
        super().__init__(adapter.config, adapter.scratch)
        self.adapter = adapter
        self.make_encoder = make_encoder

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> EncodedModel:
        encoder = self.make_encoder()
        return EncodedModel(encoder, self.adapter.fit(encoder.fit_transform(data.X, data.y)))

    def read_file(self, path: Path) -> LabeledData:
        if path.suffix != ".parquet":
            return super().read_file(path)
        # Reading Parquet's own dictionaries is faster than encoding the strings afterwards.
        names = [field.name for field in pq.read_schema(path) if field.type == pa.string()]
        return split_target(pq.ParquetFile(path, read_dictionary=names).read())

    def predict(self, model: EncodedModel, X: Any) -> np.ndarray:
        return self.adapter.predict(model.model, model.encoder.transform(X))


class RareColumnFilter:
    """Drops the columns of a CSR matrix that have fewer than `min_count` non-zeros."""

    def __init__(self, min_count: int) -> None:
        self.min_count = min_count

    def fit_transform(self, X: Any, y: np.ndarray) -> LabeledData:
        self.columns = np.flatnonzero(np.bincount(X.indices) >= self.min_count)
        return LabeledData(self.transform(X), y)

    def transform(self, X: Any) -> Any:
        return X[:, self.columns]


class CategoryEncoder:
    """Converts an Arrow table to a float32 matrix, in which strings become categorical codes.

    A column's vocabulary has the strings that occur at least `min_count` times. Code 0 is a
    missing value, code 1 is any string outside the vocabulary, and the vocabulary follows.
    """

    def __init__(self, min_count: int) -> None:
        self.min_count = min_count
        self.vocabularies: dict[str, pa.Array] = {}

    def fit_transform(self, X: pa.Table, y: np.ndarray) -> LabeledData:
        matrix = _encode_table(X, self._fit_vocabulary)
        columns = [index for index, name in enumerate(X.column_names) if name in self.vocabularies]
        return LabeledData(matrix, y, categorical_columns=columns)

    def transform(self, X: pa.Table) -> np.ndarray:
        return _encode_table(X, self._look_up_codes)

    def _fit_vocabulary(self, name: str, column: pa.ChunkedArray) -> np.ndarray:
        """Store the vocabulary of the dictionary-encoded `column`, and return each row's code."""
        array = column.combine_chunks()
        indices = array.indices.fill_null(len(array.dictionary)).to_numpy()
        counts = np.bincount(indices, minlength=len(array.dictionary) + 1)
        frequent = np.flatnonzero(counts[:-1] >= self.min_count)
        self.vocabularies[name] = array.dictionary.take(frequent)
        codes = np.full(len(counts), _RARE_CODE, np.int32)
        codes[frequent] = _N_RESERVED_CODES + np.arange(len(frequent))
        codes[-1] = _MISSING_CODE
        return codes[indices]

    def _look_up_codes(self, name: str, column: pa.ChunkedArray) -> np.ndarray:
        """Return each row's code, with one lookup per dictionary entry of `column`."""
        dictionaries = pa.chunked_array([chunk.dictionary for chunk in column.chunks])
        indices = pc.index_in(dictionaries, self.vocabularies[name]).combine_chunks()
        codes = pc.add(indices, pa.scalar(_N_RESERVED_CODES, pa.int32())).fill_null(_RARE_CODE)
        row_codes, offset = [], 0
        for chunk in column.chunks:
            row_codes.append(codes[offset:].take(chunk.indices))
            offset += len(chunk.dictionary)
        return pa.chunked_array(row_codes).fill_null(_MISSING_CODE).to_numpy()


class TargetEncoder(CategoryEncoder):
    """Replaces each string by its smoothed target mean, which is out of fold in training."""

    def __init__(self, min_count: int) -> None:
        super().__init__(min_count)
        self.target_means: dict[str, np.ndarray] = {}

    def fit_transform(self, X: pa.Table, y: np.ndarray) -> LabeledData:
        folds, target = np.arange(len(y), dtype=np.int32) % _N_FOLDS, y.astype(np.float64)
        prior_sum = _PRIOR_WEIGHT * target.mean()

        def fit_column(name: str, column: pa.ChunkedArray) -> np.ndarray:
            keys = self._fit_vocabulary(name, column) * _N_FOLDS + folds
            n_keys = (len(self.vocabularies[name]) + _N_RESERVED_CODES) * _N_FOLDS
            sums = np.bincount(keys, target, n_keys).reshape(-1, _N_FOLDS)
            counts = np.bincount(keys, minlength=n_keys).reshape(-1, _N_FOLDS)
            total_sums = sums.sum(axis=1, keepdims=True) + prior_sum
            total_counts = counts.sum(axis=1, keepdims=True) + _PRIOR_WEIGHT
            self.target_means[name] = (total_sums / total_counts).astype(np.float32).ravel()
            return ((total_sums - sums) / (total_counts - counts)).astype(np.float32).ravel()[keys]

        return LabeledData(_encode_table(X, fit_column), y)

    def transform(self, X: pa.Table) -> np.ndarray:
        return _encode_table(
            X, lambda name, column: self.target_means[name][self._look_up_codes(name, column)]
        )


def _encode_table(
    X: pa.Table, encode_strings: Callable[[str, pa.ChunkedArray], np.ndarray]
) -> np.ndarray:
    """Return a row-major float32 matrix. `encode_strings` gets dictionary-encoded columns."""

    def encode_column(name: str) -> pa.Array:
        if pa.types.is_integer(X[name].type):
            return X[name].cast(pa.float32(), safe=False).combine_chunks()
        values = encode_strings(name, X[name].dictionary_encode())
        return pa.array(values.astype(np.float32, copy=False))

    with ThreadPoolExecutor(N_THREADS) as pool:
        batch = pa.record_batch(list(pool.map(encode_column, X.column_names)), X.column_names)
    return batch.to_tensor(null_to_nan=True).to_numpy()
