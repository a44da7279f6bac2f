import numpy as np
import pyarrow as pa

from dtrees import ingest
from dtrees_storage.dataset.bounds import decode_bounds
from tests.storage.dataset.tables import TYPES, ingest_partitions, make_random_table


def test_bounds_of_every_type_equal_those_that_python_computes(tmp_path):
    table = make_random_table(np.random.default_rng(1), 60, TYPES * 2)
    dataset = ingest_partitions(table, tmp_path, (1, 30))
    for name in table.column_names:
        bounds = decode_bounds(dataset.snapshot.manifest, name)
        for index, column in enumerate([table[name][:1], table[name][1:30], table[name][30:]]):
            minimum, maximum = bounds.minimum[index], bounds.maximum[index]
            if pa.types.is_temporal(column.type):
                values, actual = [item.value for item in column], (minimum.value, maximum.value)
            else:
                values, actual = column.to_pylist(), (minimum.as_py(), maximum.as_py())
            is_nan = [isinstance(value, float) and np.isnan(value) for value in values]
            ordered = sorted(
                v for v, nan in zip(values, is_nan, strict=True) if not nan and v is not None
            )
            if ordered and not any(len(str(value)) > 40 for value in (ordered[0], ordered[-1])):
                assert actual == (ordered[0], ordered[-1])
            assert (actual[0] is None) == (not ordered)
            assert bounds.has_nulls[index] == (None in values)
            assert bounds.has_nans[index] == any(is_nan)


def test_long_text_bounds_enclose_the_values_or_are_unknown(tmp_path):
    strings = ["x" * 50, "\ud7ff" * 50, "a" + "\U0010ffff" * 50, "\U0010ffff" * 50]
    dataset = ingest_partitions(pa.table({"text": strings}), tmp_path, (1, 2, 3))
    bounds = decode_bounds(dataset.snapshot.manifest, "text")
    assert bounds.minimum.to_pylist()[:3] == [text[:40] for text in strings[:3]]
    assert bounds.maximum.to_pylist()[:3] == ["x" * 39 + "y", "\ud7ff" * 39 + "\ue000", "b"]
    assert bounds.maximum.is_valid().to_pylist() == [True, True, True, False]
    assert bounds.has_values.all()
    assert bounds.has_nulls.tolist() == [False, False, False, True]


def test_floats_are_the_first_columns_to_have_no_bounds(tmp_path):
    columns = {f"x{index}": [0.5] for index in range(70)} | {"user": ["a"], "count": [1]}
    manifest = ingest(pa.table(columns), tmp_path, shard_key="x69").snapshot.manifest
    unbounded_names = [name for name in columns if decode_bounds(manifest, name).minimum.null_count]
    assert unbounded_names == [f"x{index}" for index in range(61, 69)]
