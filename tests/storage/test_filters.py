"""Row filters, compared with PyArrow's own filtering and with Python's comparisons."""

import datetime
import math
import operator
import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dtrees_storage.filters import (
    ColumnBounds,
    Match,
    bind_filter,
    list_filter_columns,
    parse_where,
)
from dtrees_storage.filters.predicates import restrict_filter

OPERATORS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
FLOATS = [-math.inf, -1.0, -0.0, 0.0, 0.1, 1.0, math.nan]
DOMAINS = {
    "single": (pa.float32(), FLOATS),
    "double": (pa.float64(), FLOATS),
    "integer": (pa.int64(), [-3, 0, 1, 2, 2**40]),
    "text": (pa.string(), ["", "a", "ab", "abc", "b", "é"]),
    "day": (pa.date32(), DAYS),
    "flag": (pa.bool_(), [False, True]),
}
TABLE = pa.table(
    {
        "x": [1.0, math.nan, None, -0.0],
        "n": pa.array([1, 2, None, 127], pa.int8()),
        "city": pa.array(["Oslo", "it's", None, "Rome"]).dictionary_encode(),
        "day": [*DAYS, None],
        "local time": pa.array(
            pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo"), pa.timestamp("s", "Asia/Tokyo")
        ),
        "nanos": pa.array([0, 1, 2, 3], pa.timestamp("ns")),
        "blank": pa.nulls(4),
    }
)


def find_matching_rows(row_filter):
    bound_filter = pickle.loads(pickle.dumps(bind_filter(row_filter, TABLE.schema)))
    return np.flatnonzero(bound_filter.compute_mask(TABLE)).tolist()


def draw_expression(rng, depth):
    if depth and rng.random() < 0.6:
        left, right = draw_expression(rng, depth - 1), draw_expression(rng, depth - 1)
        return rng.choice([left & right, left | right, ~left])
    name = rng.choice(list(DOMAINS))
    field, values = pc.field(name), DOMAINS[name][1]
    conditions = [
        field.isin(rng.sample(values, 2)),
        field.isin([rng.choice([*values, None])]) if name == "text" else field.is_valid(),
        field.is_null(nan_is_null=rng.random() < 0.5),
        field.cast(pa.string()) > "0",
    ]
    return rng.choice(conditions + [compare(field, rng.choice(values)) for compare in OPERATORS])


def compute_bounds(rng, blocks, dtype):
    """Return the bounds of lists of values. Some are unknown, and text is truncated."""
    rows = []
    for block in blocks:
        values = [value for value in block if value is not None and value == value]
        low, high = min(values, default=None), max(values, default=None)
        if dtype == pa.string() and values and len(high) > 1:
            low, high = low[:1], chr(ord(high[0]) + 1)
        low, high = (None if rng.random() < 0.1 else bound for bound in (low, high))
        rows.append((low, high, None in block, any(x != x for x in block), bool(values)))
    lows, highs, *flags = zip(*rows, strict=True)
    return ColumnBounds(pa.array(lows, dtype), pa.array(highs, dtype), *map(np.array, flags))


def test_classification_agrees_with_the_rows():
    rng, n_blocks, block_rows = random.Random(0), 300, 3
    columns, bounds = {}, {}
    for name, (dtype, values) in DOMAINS.items():
        blocks = [
            rng.choices(rng.sample([*values, None], rng.randint(1, 3)), k=block_rows)
            for _ in range(n_blocks)
        ]
        columns[name] = pa.array([value for block in blocks for value in block], dtype)
        bounds[name] = compute_bounds(rng, blocks, dtype)
    table = pa.table(columns | {"block": np.arange(n_blocks).repeat(block_rows)})
    match_counts = np.zeros(3, int)
    for _ in range(200):
        expression = draw_expression(rng, 2)
        matches = bind_filter(expression, table.schema).classify(bounds, n_blocks)
        counts = np.bincount(table.filter(expression)["block"].to_numpy(), minlength=n_blocks)
        assert not counts[matches == Match.NONE].any(), expression
        assert (counts[matches == Match.ALL] == block_rows).all(), expression
        if (restricted := restrict_filter(expression, ["text", "integer", "day"])) is not None:
            assert (
                bind_filter(restricted, table.schema).compute_mask(table.filter(expression)).all()
            )
        match_counts += np.bincount(matches, minlength=3)
    assert (match_counts > 0.15 * match_counts.sum()).all()


def test_any_expression_is_decided_on_constant_blocks():
    bounds = {"month": ColumnBounds.from_constants(pa.array([1, 2, None]))}
    schema = pa.schema({"month": pa.int64(), "x": pa.float64()})
    matches = bind_filter(pc.field("month") * 2 == 4, schema).classify(bounds, 3)
    assert matches.tolist() == [Match.NONE, Match.ALL, Match.NONE]
    matches = bind_filter([("month", "=", 2), ("x", ">", 0)], schema).classify(bounds, 3)
    assert matches.tolist() == [Match.NONE, Match.SOME, Match.NONE]


@pytest.mark.parametrize(
    "row_filter",
    [
        [("x", "!=", 1)],
        [("x", "not in", [1])],
        [("city", "!=", "Oslo"), ("n", "<", 100)],
        [[("city", "not in", {"Oslo", "Rome"})], [("day", "=", DAYS[0])]],
    ],
)
def test_list_form_treats_null_and_nan_as_pyarrow_does(row_filter):
    table = TABLE.append_column("row", pa.array(range(4)))
    expected = table.filter(pq.filters_to_expression(row_filter))["row"].to_pylist()
    assert find_matching_rows(row_filter) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("n", "<", 1.5), [0]),
        (("n", ">=", 1.5), [1, 3]),
        (("n", "==", 1.5), []),
        (("n", "!=", 1.5), [0, 1, 3]),
        (("n", "<", 1000), [0, 1, 3]),
        (("n", ">", math.inf), []),
        (("n", ">", -1000), [0, 1, 3]),
        (("n", "in", np.array([2, 1.5, 1000])), [1]),
        (("n", "in", []), []),
        (("x", "in", [0]), [3]),
        (("x", "in", [None]), [1, 2]),
        (("x", "not in", pd.Series([np.nan, 1])), [3]),
        (("day", ">=", "2024-01-02"), [1, 2]),
        (("day", ">=", pd.Timestamp("2024-01-02 12:00")), [2]),
        (("day", "in", [np.datetime64("2024-01-02"), pa.scalar(DAYS[0])]), [0, 1]),
        (("local time", "==", DAYS[1]), [1]),
        (("local time", "==", "2024-01-01T15:00Z"), [1]),
        (("local time", "<", pd.Timestamp("2024-01-01 15:00:00.5", tz="UTC")), [0, 1]),
        (("nanos", ">", pd.Timestamp(1)), [2, 3]),
        (("nanos", "<", "9999-01-01"), [0, 1, 2, 3]),
        (("blank", "!=", "a"), []),
        (("blank", "not in", ["a"]), [0, 1, 2, 3]),
    ],
)
def test_values_are_converted_to_the_column_type(condition, expected):
    assert find_matching_rows([condition]) == expected


def test_expression_accepts_a_string_for_a_date():
    assert find_matching_rows((pc.field("day") > "2024-01-01") & (pc.field("n") < 5)) == [1]


def test_columns_of_an_expression_may_have_any_name():
    names = ("it's", "a\nb", "x" * 200, "é: 'y'")
    fields = [pc.field(name) for name in names]
    assert list_filter_columns((fields[0] + fields[1] > fields[2]) | fields[3]) == names


def test_digest_covers_the_whole_set():
    schema = pa.schema({"id": pa.int64()})
    sets = [range(1000), [*range(500), *range(501, 1000)], range(999, -1, -1)]
    digests = [bind_filter([("id", "in", values)], schema).digest for values in sets]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("row_filter", "message"),
    [
        ([], "not a filter"),
        ("n > 1", "not a filter"),
        (("n", ">", 1), "must be in a list"),
        ([[]], "not a list of conditions"),
        ([("n", ">")], "not a condition"),
        ([("n", "=>", 1)], "operator '=>'"),
        ([("city", "in", "Oslo")], "list of values"),
        ([("City", "=", "Oslo")], "Did you mean 'city'"),
        ([("city", "=", 1)], "quoted string"),
        ([("n", "=", "1")], "a number"),
        ([("n", "=", None)], r"'in', \[None\]"),
        ([("day", "=", "01/02/2024")], "ISO 8601"),
        ([("day", "=", 20240102)], "ISO 8601"),
        ([("nanos", "=", "2024-01-01T00:00Z")], "without a time zone"),
        (pc.field("n") + 1, "instead of a boolean"),
        (pc.field("n") + 1 > pc.field("day"), "'day' is date32"),
        (pc.field(0) > 1, "by name"),
        (pc.scalar(True), "no column"),
    ],
)
def test_invalid_filter_names_the_cause(row_filter, message):
    with pytest.raises(ValueError, match=message):
        bind_filter(row_filter, TABLE.schema)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n = 1 or n = 2 and x is null", [0, 1]),
        ("(n = 1 OR n == 2) AND x IS NULL", [1]),
        ("not n <> 2", [1]),
        ("x is not null and x > -1e-3", [0, 3]),
        ("""city in ('it''s', "Rome")""", [1, 3]),
        ("n not in [1, 2]", [2, 3]),
        ('day>=2024-01-02 and "local time" < 2024-01-02 09:00', [1]),
        ("`local time` = '2024-01-04'", [3]),
    ],
)
def test_where_clause(text, expected):
    assert find_matching_rows(parse_where(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a column name, but found the end"),
        ("city = Oslo", "'quoted string', but found 'Oslo' at character 8"),
        ("n = null", "'is null'"),
        ("(n = 1", r"'\)'"),
        ("n = 1 & x = 2", "'and', 'or' or the end"),
        ("len(city) > 1", "a comparison"),
    ],
)
def test_where_syntax_error_gives_the_position(text, message):
    with pytest.raises(ValueError, match=message):
        parse_where(text)
