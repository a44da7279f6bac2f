import bz2
import csv
import gzip
import io
import lzma
import random
import unicodedata
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.schema import MAX_ROW_BYTES, MAX_VALUE_BYTES
from dtrees_storage.sources.text.scanning import find_normalized_rows_end, normalize_rows
from tests.storage.sources.helpers import read_source, write_file

HEADER = "id,città,price\n"
ROWS = "1,Zürich,1.5\n2,NA,\n3,Köln,-20.25\n"
REFERENCE_CSV = HEADER + ROWS
EXPECTED = {"id": [1, 2, 3], "città": ["Zürich", "NA", "Köln"], "price": [1.5, None, -20.25]}


def quote_fields(text, separator):
    rows = (separator.join(f'"{field}"' for field in line.split(",")) for line in text.splitlines())
    return "\n".join(rows)


DIALECT_VARIANTS = {
    "semicolons": REFERENCE_CSV.replace(",", ";"),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "pipes": REFERENCE_CSV.replace(",", "|"),
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "cr": REFERENCE_CSV.replace("\n", "\r"),
    "mixed line ends": REFERENCE_CSV.replace("\n", "\r\n", 2),
    "no last line end": REFERENCE_CSV.rstrip(),
    "bom": "\ufeff" + quote_fields(REFERENCE_CSV, ","),
    "blank rows": "\n" + REFERENCE_CSV.replace("\n", "\n\n  \n"),
    "only delimiters": ",,\n" + REFERENCE_CSV.replace("\n", '\n,,\n, ,,,\n"","",""\n'),
    "trailing delimiter": REFERENCE_CSV.replace("\n", ",\n"),
    "trailing delimiter on rows": HEADER + ROWS.replace("\n", ",\n"),
    "trailing delimiter on header": HEADER.replace("\n", ",\n") + ROWS,
    "spaces": REFERENCE_CSV.replace(",", " , ").replace("\n", " \n "),
    "spaces around quotes": quote_fields(REFERENCE_CSV, " , "),
    "decomposed accents": unicodedata.normalize("NFD", REFERENCE_CSV),
    "excel's sep line": "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
}


@pytest.mark.parametrize("batch_bytes", [2, 2**20])
@pytest.mark.parametrize("variant", DIALECT_VARIANTS)
def test_dialect_variants_parse_to_the_same_table(read_text, variant, batch_bytes):
    assert read_text(DIALECT_VARIANTS[variant], batch_bytes=batch_bytes) == EXPECTED


AMBIGUOUS_FILES = {
    "title": ("Sales 2024\n\n" + REFERENCE_CSV, "skip_rows=2", {"skip_rows": 2}),
    "padded title": ("Sales,,\nBy,Ann,\n" + REFERENCE_CSV, "skip_rows=2", {"skip_rows": 2}),
    "no header": (ROWS, "header=False", {"column_names": list(EXPECTED)}),
    "duplicates": (
        "id,id,price\n" + ROWS,
        "column_names",
        {"column_names": list(EXPECTED), "header": True},
    ),
    "cp1252": (REFERENCE_CSV.encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
    "utf-16": (REFERENCE_CSV.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    "decimal commas": (
        REFERENCE_CSV.replace(",", ";").replace(".", ","),
        "decimal=','",
        {"decimal": ","},
    ),
}


@pytest.mark.parametrize("variant", AMBIGUOUS_FILES)
def test_ambiguous_file_error_names_the_resolving_option(read_text, variant):
    content, hint, options = AMBIGUOUS_FILES[variant]
    with pytest.raises(ValueError, match=rf"data\.csv.*{hint}"):
        read_text(content)
    assert read_text(content, **options) == EXPECTED


def test_full_width_title_above_text_columns_is_rejected(read_text):
    rows = "".join(f"{('red', 'blue')[n % 2]},{'SML'[n % 3]}\n" for n in range(30))
    with pytest.raises(ValueError, match="skip_rows=1"):
        read_text("Shirts,Spring\ncolour,size\n" + rows)
    assert list(read_text("colour,size\ngreen,S\n" + rows)) == ["colour", "size"]


def test_fast_row_scan_matches_normalize_rows_or_returns_none():
    rng, n_fast_scans = random.Random(0), 0
    tokens = [b"x", b"xy", b",", b'"', b'"x"', b'""', b"\n", b"\r\n", b" ", b"\t", b',"x,\n"\n']
    for _ in range(20_000):
        text = b"".join(rng.choices(tokens, k=rng.randrange(12)))
        data = np.frombuffer(bytearray(text), np.uint8)
        if rows_end := find_normalized_rows_end(data, ord(",")):
            assert normalize_rows(data, ord(","), False, 99) == rows_end, text
            assert data.tobytes() == text
            n_fast_scans += 1
    assert n_fast_scans > 500


def compress_zip(data):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner.csv", data)
    return sink.getvalue()


COMPRESSORS = {
    "GZ": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": compress_zip,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_unless_truncated(read_text, suffix):
    compressed = COMPRESSORS[suffix](REFERENCE_CSV.encode())
    assert read_text(compressed, f"data.CSV.{suffix}") == EXPECTED
    with pytest.raises((ValueError, OSError), match=r"data\.CSV"):
        read_text(compressed[:-12], f"data.CSV.{suffix}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"x\ny"\n\n2,z\n3\n4,z\n', "line 6, the row has 1 fields, but the file has 2"),
        ("a,b\n1,x\n2,y\n3,y,z\n", "line 4, the row has 3 fields"),
        ('a,b\n1,x\n2,"y\n3,z\n', "Line 3 opens a quote"),
        ('a,b\n1,x\n2,"y\n3,z\n4,"w\n', "Line 3 opens a quote"),
        ("a,b\n" + "1,x,\n" * 60 + "2,y,z\n", "line 62, there is a value after"),
        (b"a,b\n1,x\n2,\xe9\n", "line 3.*encoding="),
        ("a,b\nx,1\ny,2\na,b\nz,3\n", "line 4, column 'b'"),
        ("a,b;c\n1,2;3\n", "delimiter="),
        ("red,big\nblue,big\nred,small\n", "header=False"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4.*totals"),
        ("<!DOCTYPE HTML>\n<html>\n</html>\n", "HTML page"),
        ("", "no rows"),
        ("\n\n", "no rows"),
    ],
)
def test_malformed_file_error_names_the_line_or_cause(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("total,2019\n5,1\n", {"total": [5], "2019": [1]}),
        ("a,b\n", {"a": [], "b": []}),
        ('a\n1\n""\n2\n', {"a": [1, None, 2]}),
        (",a\n0,x\n1,y\n", {"Unnamed: 0": [0, 1], "a": ["x", "y"]}),
        ('a,b\n1,5" disk\n2, "x, y"\n', {"a": [1, 2], "b": ['5" disk', "x, y"]}),
        ("a;b\n1;x,y,z\n2;u,v,w\n", {"a": [1, 2], "b": ["x,y,z", "u,v,w"]}),
        ('a,b\n",",\n"""",\n', {"a": [",", '"'], "b": [None, None]}),
    ],
)
def test_edge_case_csv_is_parsed_to_the_expected_values(read_text, content, expected):
    assert read_text(content) == expected


def test_row_count_is_independent_of_the_selected_columns(read_text):
    assert read_text("a,b\n1,\n,\n2,x\n", columns=["b"]) == {"b": [None, "x"]}


def test_unselected_columns_are_not_validated(read_text):
    oversized_value = b"x" * (MAX_VALUE_BYTES + 1)
    content = (
        b"a,n,n,day,text,huge\n1,1,1,1/2/2020,\xe9,%s\n2,oops,2,3/4/2020,x,y\n" % oversized_value
    )
    assert read_text(content, columns=["a"]) == {"a": [1, 2]}
    assert read_text(content, drop=["n", "day", "text", "huge"]) == {"a": [1, 2]}
    with pytest.raises(ValueError, match=r"'huge'.*limit"):
        read_text(content, columns=["huge"])


def test_row_that_exceeds_max_row_bytes_is_rejected(read_text):
    with pytest.raises(ValueError, match=r"Line 12.*limit"):
        read_text("a,b\n" + "1,2\n" * 10 + '3,"' + "x\n" * MAX_ROW_BYTES)


@pytest.mark.parametrize("seed", range(12))
def test_partitioning_a_file_preserves_its_rows(tmp_path, set_partition_bytes, seed):
    rng = random.Random(seed)
    tokens = ["x", ",", '"', "\n", "\r\n", '\n7,"a",b\n', '""'][: 1 + seed]
    values = ["<" + "".join(rng.choices(tokens, k=rng.randrange(8))) + ">" for _ in range(70)]
    values = [rng.choice([value, value, None]) for value in values]
    sink = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(sink, quoting=quoting)
    writer.writerows([("n", "a", "b"), *zip(range(70), values, values[::-1], strict=True)])
    path = write_file(tmp_path / "data.csv", sink.getvalue())
    set_partition_bytes(rng.choice([23, 150]))
    source = open_source(path)
    assert (
        sum(any(partition.iter_batches(source.schema, 999)) for partition in source.partitions) > 5
    )
    table = read_source(path, batch_bytes=rng.choice([40, 999]))
    assert table.to_pydict() == {"n": list(range(70)), "a": values, "b": values[::-1]}
