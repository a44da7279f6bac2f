"""The same rows in every supported input format.

Each value of `INPUT_FORMATS` is a function that takes an output directory and returns `(X, y)`.
"""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse

from dtrees.data.ingest import ingest
from tests.data.table_readers import make_expected_rows, make_sample_frame, write_files

FRAME = make_sample_frame()
FEATURES, LABELS = FRAME.drop(columns="label"), FRAME["label"].to_numpy()
MATRIX = np.random.default_rng(1).integers(0, 3, (600, 4)).astype(np.float32)
TARGET = np.arange(600.0)


def make_dask_frame(*partitions, meta=None):
    meta = partitions[0][:0] if meta is None else meta
    return dd.from_delayed(list(map(dask.delayed, partitions)), meta, verify_meta=False)


def make_array_with_unknown_chunks(array, chunk_rows):
    padded = da.from_array(np.concatenate([array, array]), (chunk_rows, *array.shape[1:]))
    return padded[da.arange(2 * len(array), chunks=chunk_rows) < len(array)]


def make_categorical_dask_frame():
    """Return `FRAME` as three partitions with different categories. The second is empty."""
    partitions = [FRAME[:150], FRAME[150:150], FRAME[150:]]
    return make_dask_frame(
        *(partition.astype({"city": "category", "label": "category"}) for partition in partitions)
    )


def select_columns_of_one_dask_frame(directory):
    frame = dd.read_parquet(write_files(FRAME, directory, 9))
    return frame[list(FEATURES)], frame["label"]


TABLE_FORMATS = {
    "pandas": lambda directory: (FRAME, "label"),
    "polars": lambda directory: (pl.from_pandas(FEATURES), pl.Series(list(LABELS))),
    "arrow stream": lambda directory: (pa.table(FRAME).to_reader(100), "label"),
    "parquet": lambda directory: (write_files(FRAME, directory), "label"),
    "csv, numpy y": lambda directory: (write_files(FEATURES, directory, suffix="csv"), LABELS),
    "parquet, dask y": lambda directory: (
        write_files(FEATURES, directory),
        dd.from_pandas(FRAME, 4)["label"],
    ),
    "dataset": lambda directory: (ingest(FRAME, directory, shard_key="id", n_shards=3), "label"),
    "dataset path": lambda directory: (ingest(FRAME, directory).roots[0], "label"),
    "dataset, numpy y": lambda directory: (ingest(FEATURES, directory, n_shards=3), LABELS),
    "categories and an empty partition": lambda directory: (make_categorical_dask_frame(), "label"),
    "columns of one dask frame": select_columns_of_one_dask_frame,
    "dask frame, numpy y": lambda directory: (dd.from_pandas(FEATURES, 3), LABELS),
    "same partition count, different lengths": lambda directory: (
        make_dask_frame(FEATURES[:100], FEATURES[100:]),
        make_dask_frame(FRAME[:400], FRAME[400:])["label"],
    ),
    "pandas, dask y": lambda directory: (FEATURES, dd.from_pandas(pd.Series(LABELS), 2)),
}
MATRIX_FORMATS = {
    "numpy": lambda directory: (MATRIX, TARGET),
    "fortran order, big-endian": lambda directory: (np.asfortranarray(MATRIX, ">f4"), list(TARGET)),
    "csc": lambda directory: (scipy.sparse.csc_array(MATRIX), TARGET),
    "dask": lambda directory: (da.from_array(MATRIX, (200, 4)), da.from_array(TARGET, 200)),
    "column chunks, y chunked differently": lambda directory: (
        da.from_array(MATRIX, (250, 3)),
        da.from_array(TARGET, 70),
    ),
    "unknown sizes": lambda directory: (
        make_array_with_unknown_chunks(MATRIX, 250),
        make_array_with_unknown_chunks(TARGET, 400),
    ),
    "sparse chunks, numpy y": lambda directory: (
        da.from_array(MATRIX, (200, 4)).map_blocks(scipy.sparse.csr_matrix),
        TARGET,
    ),
}
INPUT_FORMATS = TABLE_FORMATS | MATRIX_FORMATS


def get_expected_schema_and_rows(input_format):
    """Return the schema and the rows that `input_format` must produce."""
    if input_format in TABLE_FORMATS:
        schema = pa.schema({"size": "float64", "id": "int64", "city": "string"})
        return schema, make_expected_rows(FEATURES, LABELS)
    schema = pa.schema({f"x{index}": "float32" for index in range(4)})
    return schema, make_expected_rows(MATRIX, TARGET)
