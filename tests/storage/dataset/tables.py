"""Tables for the dataset tests, and helpers to ingest and compare them."""

import numpy as np
import pyarrow as pa

from dtrees import Dataset
from dtrees_storage.dataset.ingest import IngestOptions, ingest_source, plan_ingest
from dtrees_storage.dataset.transaction import Snapshot
from dtrees_storage.sources.source import Source, TablePartition

NUMERIC_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMERIC_TYPES += ["float32", "float64"]
TEMPORAL_TYPES = [
    pa.date32(),
    pa.time32("ms"),
    pa.time64("ns"),
    pa.duration("us"),
    pa.timestamp("s"),
]
TEMPORAL_TYPES += [pa.timestamp("ns", "Asia/Tokyo")]
TYPES = [*map(pa.type_for_alias, NUMERIC_TYPES), *TEMPORAL_TYPES, pa.bool_(), *[pa.string()] * 4]
STRINGS = ["", "NA", "007", "naïve", "東京", "a\x00b", "line\nbreak", "x" * 300]


def make_events(n_rows=300, start=0):
    """Return rows whose values depend only on `id`. `amount` is null if `id % 7 == 0`."""
    ids = np.arange(start, start + n_rows)
    return pa.table(
        {
            "id": ids,
            "user": [f"user{row_id % 101}" for row_id in ids],
            "amount": pa.array(np.sin(ids).astype("float32"), mask=ids % 7 == 0),
        }
    )


def make_random_table(rng, n_rows, types):
    return pa.table(
        {f"c{i}": make_random_column(rng, n_rows, data_type) for i, data_type in enumerate(types)}
    )


def make_random_column(rng, n_rows, data_type):
    nulls = rng.random(n_rows) < rng.choice([0, 0, 0.01, 0.5, 1])
    if data_type == pa.string():
        strings = STRINGS if rng.random() < 0.5 else [f"w{i}" for i in range(n_rows)]
        return pa.array(
            [strings[i] for i in rng.integers(len(strings), size=n_rows)], data_type, mask=nulls
        )
    if data_type == pa.bool_():
        return pa.array(rng.random(n_rows) < 0.5, mask=nulls)
    width = data_type.bit_width // 8
    if pa.types.is_temporal(data_type) or rng.random() < 0.5:
        bits = rng.integers(100, size=n_rows).astype(f"i{width}")
    else:  # Random bit patterns, which include extremes, infinities and NaNs.
        bits = np.frombuffer(rng.bytes(n_rows * width), f"i{width}")
    return pa.array(bits, mask=nulls).view(data_type)


def assert_tables_equal(actual, expected):
    """Compare bit for bit, since NaN does not equal itself."""
    assert actual.schema == expected.schema
    for actual_column, expected_column in zip(actual.columns, expected.columns, strict=True):
        actual_column, expected_column = (
            actual_column.combine_chunks(),
            expected_column.combine_chunks(),
        )
        if pa.types.is_floating(actual_column.type):
            bits = pa.type_for_alias(f"int{actual_column.type.bit_width}")
            actual_column, expected_column = actual_column.view(bits), expected_column.view(bits)
        assert actual_column.equals(expected_column)


def make_source(table, boundaries=()):
    """Return a source that splits `table` into partitions at the row indices `boundaries`."""
    bounds = [0, *boundaries, len(table)]
    partitions = [
        TablePartition(table[bounds[i] : bounds[i + 1]], f"{i}") for i in range(len(boundaries) + 1)
    ]
    return Source(table.schema, tuple(partitions))


def ingest_partitions(table, roots, boundaries=(), **options):
    return Dataset(
        ingest_source(make_source(table, boundaries), roots, IngestOptions(n_threads=2), **options)
    )


def plan_for_schema(schema, roots, **options):
    return plan_ingest(Source(schema, ()), roots, IngestOptions(), **options)


def open_uncommitted(plan, results):
    return Dataset(Snapshot(plan.roots, plan.build_manifest(results)))


def read_all_files(*directories):
    return {
        path: path.read_bytes()
        for directory in directories
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.suffix != ".lock"
    }
