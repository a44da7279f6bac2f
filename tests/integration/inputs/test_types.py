import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.integration.inputs.helpers import (
    IS_HIGH,
    N_ROWS,
    fit_classifier,
    make_binary_column,
    separates_classes,
)

pytestmark = pytest.mark.usefixtures("single_thread")

UNITS = ("s", "ms", "us", "ns")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

#: For each type, two values with the smallest representable difference.
ADJACENT_VALUES = {
    **{pa.type_for_alias(name): (np.iinfo(name).max - 1, np.iinfo(name).max) for name in INTEGERS},
    pa.float16(): (np.float16(1), np.nextafter(np.float16(1), np.float16(2))),
    pa.float32(): (1.0, 1 + 2**-23),
    pa.float64(): (1.0, 1 + 2**-52),
    pa.decimal128(9, 4): (Decimal("1.0001"), Decimal("1.0002")),
    pa.decimal128(19, 0): (Decimal(2**60), Decimal(2**60 + 1)),
    pa.bool_(): (False, True),
    pa.date32(): (19_000, 19_001),
    pa.date64(): (0, 86_400_000),
    **{pa.time32(unit): (5, 6) for unit in UNITS[:2]},
    **{pa.time64(unit): (5, 6) for unit in UNITS[2:]},
    **{pa.timestamp(unit): (10**9, 10**9 + 1) for unit in UNITS},
    pa.timestamp("ns", "Asia/Tokyo"): (2**60, 2**60 + 1),
    **{pa.duration(unit): (10**9, 10**9 + 1) for unit in UNITS},
    pa.string(): ("a", "A"),
    pa.large_string(): ("007", "7"),
    pa.string_view(): ("NA", None),
    pa.dictionary(pa.int8(), pa.string()): ("b", "a"),
}


@pytest.mark.parametrize("dtype", ADJACENT_VALUES, ids=str)
def test_adjacent_values_of_each_dtype_are_separable(tmp_path, dtype):
    table = pa.table(
        {"v": pa.array(make_binary_column(*ADJACENT_VALUES[dtype]), dtype), "y": IS_HIGH}
    )
    path = tmp_path / "t.parquet"
    pq.write_table(table, path)
    assert separates_classes(fit_classifier(table), path)
    assert separates_classes(fit_classifier(path), table)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("Int8", 1),
        ("UInt64", 2**63),
        ("Float32", 0.5),
        ("boolean", False),
        ("string", "a"),
        ("category", 3),
        ("object", dt.date(2024, 1, 2)),
        ("datetime64[ns, UTC]", "2024-01-02"),
        ("timedelta64[ms]", "1h"),
    ],
)
def test_missing_values_are_separable_in_nullable_dtypes(dtype, value):
    frame = pd.DataFrame({"v": pd.Series(make_binary_column(value, None), dtype=dtype)})
    assert separates_classes(fit_classifier(frame, IS_HIGH), frame)


def test_nested_column_is_rejected_unless_dropped():
    table = pa.table({"v": make_binary_column(0, 1), "tags": [[1]] * N_ROWS, "y": IS_HIGH})
    with pytest.raises(ValueError, match=r"'tags' is nested.*drop=\['tags'\]"):
        fit_classifier(table)
    assert separates_classes(fit_classifier(table, drop="tags"), table)


def test_files_may_differ_in_column_order_and_promotable_types(tmp_path):
    full_table = pa.table({"v": make_binary_column(1.0, 2.0), "y": IS_HIGH})
    pq.write_table(full_table[:90].cast(pa.schema({"v": "int8", "y": "bool"})), tmp_path / "a.pq")
    pq.write_table(full_table[90:].select(["y", "v"]), tmp_path / "b.pq")
    assert (
        fit_classifier(tmp_path).predict_proba(tmp_path)
        == fit_classifier(full_table).predict_proba(full_table)
    ).all()
    pq.write_table(pa.table({"v": ["x"], "y": [True]}), tmp_path / "c.pq")
    with pytest.raises(ValueError, match=r"c\.pq.*'v'.*b\.pq"):
        fit_classifier(tmp_path)
