"""Conversion of the `SPARSE_COLUMN` of LibSVM files to a CSR matrix of the selected features."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import scipy.sparse

from dtrees.data.matrix import FeatureMatrix, make_csr_view
from dtrees_storage.sources.positional_names import (
    POSITIONAL_NAME_PATTERN,
    PositionalNames,
    to_index_array,
)
from dtrees_storage.sources.schema import SPARSE_COLUMN


def parse_sparse_names(columns: Sequence[str]) -> PositionalNames | None:
    """Return `columns` if they are "label" or "qid" and then ascending features, or else None."""
    if isinstance(columns, PositionalNames):
        names = columns
    else:
        leading_names = tuple(name for name in columns[:2] if name in ("label", "qid"))
        features = columns[len(leading_names) :]
        if not all(map(POSITIONAL_NAME_PATTERN.fullmatch, features)):
            return None
        names = PositionalNames(np.array([int(name[1:]) for name in features]), leading_names)
    is_ascending = isinstance(names.indices, range) or (np.diff(names.indices) > 0).all()
    return names if len(names.indices) and is_ascending and not names.trailing_names else None


def extract_sparse_features(table: pa.Table, names: PositionalNames) -> scipy.sparse.csr_matrix:
    """Return the columns `names`, a result of `parse_sparse_names`, as a float64 matrix."""
    parts = [_select_entries(rows, names.indices) for rows in table[SPARSE_COLUMN].chunks]
    values, indices, row_lengths = map(np.concatenate, zip(*parts, strict=True))
    matrix = make_csr_view(values, indices, np.append(0, row_lengths.cumsum()), len(names.indices))
    if not names.leading_names:
        return matrix
    leading_columns = [_to_csr(table[name]) for name in names.leading_names]
    return scipy.sparse.hstack([*leading_columns, matrix], "csr")


def append_column(features: FeatureMatrix, name: str, values: pa.ChunkedArray) -> FeatureMatrix:
    """Append a numeric column to a table or a CSR matrix."""
    if isinstance(features, pa.Table):
        return features.append_column(name, values)
    return scipy.sparse.hstack([features, _to_csr(values)], "csr")


def _select_entries(
    rows: pa.LargeListArray, feature_indices: range | np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values, the positions in `feature_indices` and the entry count of each row."""
    row_offsets = rows.offsets.to_numpy() - rows.offsets[0].as_py()
    file_indices, values = (field.to_numpy() for field in rows.flatten().flatten())
    if feature_indices[-1] - feature_indices[0] + 1 == len(feature_indices):
        indices = file_indices - feature_indices[0]
        is_selected = (indices >= 0) & (indices < len(feature_indices))
    else:
        selected_indices = to_index_array(feature_indices)
        indices = np.searchsorted(selected_indices, file_indices)
        is_selected = selected_indices.take(indices, mode="clip") == file_indices
    if not is_selected.all():
        indices, values = indices[is_selected], values[is_selected]
        row_offsets = np.append(0, np.cumsum(is_selected))[row_offsets]
    return values, indices.astype(np.int32), np.diff(row_offsets)


def _to_csr(column: pa.ChunkedArray) -> scipy.sparse.csr_matrix:
    return scipy.sparse.csr_matrix(column.cast(pa.float64(), safe=False).to_numpy()[:, np.newaxis])
