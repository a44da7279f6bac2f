import datetime as dt
import math

import pyarrow as pa
import pytest

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.source import run_with_type_promotion
from dtrees_storage.sources.text.chunking import HEAD_BYTES
from tests.storage.sources.helpers import iter_source_batches, read_source, write_file

PADDING = "p" * 250
N_HEAD_ROWS = HEAD_BYTES // len(PADDING) + 10  # Exceeds the sample used for type inference.


@pytest.fixture
def parse_column(read_text):
    def parse_column(strings, **options):
        rows = "".join(f'{PADDING},"{value}"\n' for value in strings)
        return read_text("pad,v\n" + rows, columns=["v"], header=True, **options)["v"]

    return parse_column


def pair_with_types(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["1", "?", "n/a", "NULL", " NA ", "", "None", "-"], [1, *[None] * 7]),
        (["+1", "-2", "\N{MINUS SIGN}3"], [1, -2, -3]),
        (["1e3", ".5", "inf", "-Infinity"], [1000.0, 0.5, math.inf, -math.inf]),
        (["9007199254740993", "9007199254740992"], [2**53 + 1, 2**53]),
        (["NA", "DE", "", "?"], ["NA", "DE", None, "?"]),
        (["007", "12"], ["007", "12"]),
        (["01", "09", "12"], [1, 9, 12]),
        (["01", "010"], ["01", "010"]),
        (["36 months", "60 months"], ["36 months", "60 months"]),
        (["01.5", "12"], [1.5, 12.0]),
        (["1" * 25, "2"], ["1" * 25, "2"]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["1", "A", "B", "2", "C"], ["1", "A", "B", "2", "C"]),
        (["1.2.3", "10.0.0.1"], ["1.2.3", "10.0.0.1"]),
        (["2024-02-29", "NULL"], [dt.date(2024, 2, 29), None]),
        (["2024-01-02 03:04:05"], [dt.datetime(2024, 1, 2, 3, 4, 5)]),
        (["9:30", "", "23:59:01"], [dt.time(9, 30), None, dt.time(23, 59, 1)]),
        (["2024-01-02T03:00+01:00"], [dt.datetime(2024, 1, 2, 2, tzinfo=dt.UTC)]),
    ],
)
def test_column_type_is_inferred_from_the_values(parse_column, strings, expected):
    assert pair_with_types(parse_column(strings)) == pair_with_types(expected)


def test_nanosecond_precision_is_preserved(tmp_path):
    path = write_file(tmp_path / "t.csv", "t\n1970-01-01 00:00:00.000000001\n1970-01-01 00:00:00\n")
    assert read_source(path)["t"].cast(pa.int64()).to_pylist() == [1, 0]


@pytest.mark.parametrize(
    ("strings", "hint", "options", "expected"),
    [
        (["1,5", "2"], "decimal=", {"decimal": ","}, [1.5, 2.0]),
        (["1,234", "12"], "thousands=", {"thousands": ","}, [1234, 12]),
        (["1.234,5", "7"], "thousands=", {"thousands": "."}, [1234.5, 7.0]),
        (["1\xa0234.5", "7"], "thousands=", {"thousands": " "}, [1234.5, 7.0]),
        (["01/02/2024"], "date_format=", {"date_format": "%d/%m/%Y"}, [dt.date(2024, 2, 1)]),
        (["Jan 2, 2024"], "date_format=", {"date_format": "%b %d, %Y"}, [dt.date(2024, 1, 2)]),
        (["kg", "1", "2"], "line 2.*'kg'", {"missing_values": ["kg"]}, [None, 1, 2]),
        (["1", "2", "3+"], r"line 4.*'3\+'", {"column_types": {"v": "text"}}, ["1", "2", "3+"]),
        (["5%", "6%"], "unit", {"column_types": {"V": "text"}}, ["5%", "6%"]),
    ],
)
def test_ambiguous_values_require_an_option(parse_column, strings, hint, options, expected):
    with pytest.raises(ValueError, match=hint):
        parse_column(strings)
    assert pair_with_types(parse_column(strings, **options)) == pair_with_types(expected)


@pytest.mark.parametrize(
    ("strings", "options", "message"),
    [
        (["1,23"], {"thousands": ","}, "'1,23'"),
        (["1.5"], {"decimal": ","}, "'1.5'"),
        (["01/02/2024", "31/02/2024"], {"date_format": "%d/%m/%Y"}, "line 3.*'31/02/2024'"),
        (["2024-01-01", "2024-01-02", "soon"], {}, "line 4.*'soon'"),
        ([*range(30), *["unknown"] * 60], {}, "line 32.*'unknown'"),
        ([f"{n} kg" for n in range(30)], {}, "line 2.*unit.*'0 kg'"),
        (["unknown"] * N_HEAD_ROWS + [*range(30)], {}, "line 2.*'unknown'.*missing_values"),
        (["x"], {"column_types": {"v": "number"}}, "line 2.*'x'"),
    ],
)
def test_values_that_do_not_match_the_column_type_are_rejected(
    parse_column, strings, options, message
):
    with pytest.raises(ValueError, match=message):
        parse_column(strings, **options)


def test_ambiguous_dot_in_a_semicolon_file_requires_an_option(read_text):
    content = "a;b\n1.234;x\n950;y\n"
    with pytest.raises(ValueError, match="thousands="):
        read_text(content)
    assert read_text(content, thousands=".")["a"] == [1234, 950]
    assert read_text(content, decimal=".")["a"] == [1.234, 950]


@pytest.mark.parametrize(
    ("head_value", "last_value", "expected"),
    [
        ("1", "1.5", [1.0, 1.5]),
        ("", "9007199254740993", [None, 2**53 + 1]),
        ("", "x", [None, "x"]),
        ("NA", "DE", ["NA", "DE"]),
        ("12", "007", ["12", "007"]),
        ("12", "1" * 25, ["12", "1" * 25]),
        ("True", "maybe", ["True", "maybe"]),
        ("2024-01-02", "2024-01-02 03:00", [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 3)]),
    ],
)
def test_values_after_the_inference_sample_promote_the_column_type(
    parse_column, set_partition_bytes, head_value, last_value, expected
):
    set_partition_bytes(100_000)
    values = parse_column([head_value] * N_HEAD_ROWS + [last_value])
    assert pair_with_types(values) == pair_with_types([expected[0]] * N_HEAD_ROWS + [expected[1]])


@pytest.mark.parametrize("invalid_value", ["1O", "0x1F"])
def test_invalid_number_after_the_inference_sample_is_reported_with_its_line(
    parse_column, set_partition_bytes, invalid_value
):
    set_partition_bytes(100_000)
    with pytest.raises(ValueError, match=f"line {N_HEAD_ROWS + 2}, column 'v'.*'{invalid_value}'"):
        parse_column(["1"] * N_HEAD_ROWS + [invalid_value, "2"])


@pytest.mark.parametrize("id_value", ["007", "1" * 25])
def test_one_id_in_the_inference_sample_makes_the_entire_column_text(parse_column, id_value):
    strings = [id_value, *map(str, range(3 * N_HEAD_ROWS))]
    assert parse_column(strings) == strings


def test_seat_numbers_are_not_numbers_with_units(parse_column):
    seats = [f"{row}{letter}" for row in range(1, 30) for letter in "ABCDEF"]
    assert parse_column(seats) == seats


@pytest.mark.parametrize("n_rows", [10, 3 * N_HEAD_ROWS])
def test_unlabeled_totals_row_is_rejected_but_an_outlier_is_not(
    parse_column, set_partition_bytes, n_rows
):
    set_partition_bytes(100_000)
    values = [n % 7 + 0.25 for n in range(n_rows)]
    with pytest.raises(ValueError, match=f"line {n_rows + 2}.*totals.*column_types"):
        parse_column([*values, sum(values)])
    assert len(parse_column([*values, sum(values)], column_types={"v": "number"})) == n_rows + 1
    assert len(parse_column([*values, 2 * sum(values)])) == n_rows + 1


def test_mixed_naive_and_zoned_timestamps_are_rejected(tmp_path):
    write_file(tmp_path / "1.csv", "t\n2024-01-02 03:00\n")
    write_file(tmp_path / "2.csv", "t\n2024-01-02 03:00Z\n")
    with pytest.raises(ValueError, match=r"2\.csv: On line 2.*UTC.*1\.csv"):
        read_source(tmp_path)


def test_type_promotion_restarts_at_most_twice(tmp_path, set_partition_bytes):
    set_partition_bytes(20_000)
    rows = [["1"] * 6] * N_HEAD_ROWS
    for float_column in range(6):
        rows += [["1.5" if index == float_column else "1" for index in range(6)]] * 100
    text = "pad,a,b,c,d,e,f\n" + "".join(f"{PADDING},{','.join(row)}\n" for row in rows)
    attempted_schemas = []

    def count_rows(source):
        attempted_schemas.append(source.schema)
        return sum(map(len, iter_source_batches(source, 2**20)))

    source = open_source(write_file(tmp_path / "data.csv", text), drop=["pad"])
    assert run_with_type_promotion(source, count_rows) == len(rows)
    assert len(attempted_schemas) == 3
    assert attempted_schemas[-1].types == [pa.float64()] * 6


def test_declared_types_override_inference(tmp_path):
    path = write_file(tmp_path / "new.csv", " ID ,Country,n,t,s,Padded\n12,NA,,,,007\n")
    column_types = {
        "padded": "number",
        "id": "text",
        "country": "text",
        "n": "number",
        "t": "time",
        "s": "text",
    }
    table = read_source(path, columns=list(column_types), column_types=column_types)
    assert list(table.to_pylist()[0].items()) == list(
        zip(column_types, [7, "12", "NA", None, None, None], strict=True)
    )
    assert table.schema.types[3:] == [pa.float64(), pa.timestamp("us"), pa.string()]
