"""Stub prediction functions that return twice the first feature."""

import numpy as np
import pyarrow as pa
import scipy.sparse

from dtrees.model.features import Feature

NAMED_FEATURES = [Feature("size"), Feature("city", "category", "string", ["Oslo"])]
POSITIONAL_FEATURES = [Feature(f"x{index}") for index in range(4)]


def predict_array(data):
    if isinstance(data, pa.Table):
        assert data.column_names in (["size", "city"], ["x0", "x1", "x2", "x3"])
        return 2 * data.column(0).to_numpy().astype(float)
    return 2 * (data.toarray() if scipy.sparse.issparse(data) else data)[:, 0].astype(float)


def predict_table(data):
    return pa.table({"prediction": predict_array(data)})


def predict_with_shape(shape, data):
    return predict_array(data).reshape(-1, *[1] * len(shape)) * np.ones(shape)
