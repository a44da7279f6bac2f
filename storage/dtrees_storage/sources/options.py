"""Options that control how a source is parsed."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from dtrees_storage.filters import Filter, list_filter_columns

FileFormat = Literal["parquet", "arrow", "csv", "jsonl", "libsvm", "zarr"]
ColumnType = Literal["text", "number", "time"]

WHITESPACE = r"\s+"  # The delimiter for runs of spaces and tabs, as in pandas.


@dataclass(frozen=True)
class ReadOptions:
    r"""Options that control how a source is parsed.

    `fit`, `predict` and `evaluate` accept these as the dict `read_options`. `ingest` and
    `append` accept them as keywords.

    Parameters
    ----------
    format : {"parquet", "arrow", "csv", "jsonl", "libsvm", "zarr"}, optional
        File format. By default it is detected from the extension, or else from the first bytes.
    delimiter : str, optional
        CSV field delimiter: one character, or ``r"\s+"`` for runs of spaces and tabs. By default
        comma, semicolon, tab, pipe and runs of spaces are detected.
    header : bool, optional
        Whether the first CSV row contains column names. If False, the columns are named ``x0``,
        ``x1``, ... By default the first row is the header, and an error is raised if it
        appears to be data.
    column_names : sequence of str, optional
        Names for a CSV file without a header. With ``header=True``, they replace the header.
    skip_rows : int, default=0
        Number of lines to skip before the CSV header.
    encoding : str, default="utf-8"
        Encoding of text files. Any Python codec is accepted.
    decimal : {".", ","}, optional
        Decimal separator. The default is ``"."``, or ``","`` if ``thousands="."``.
    thousands : {",", ".", " ", "'", "_"}, optional
        Thousands separator. It must differ from `decimal`.
    date_format : str, optional
        A `strptime` pattern such as ``"%d/%m/%Y"``. By default only ISO 8601 is parsed.
    missing_values : sequence of str, default=()
        Additional values that mean missing. They apply to every column of a CSV or JSON Lines
        file, and to the features of any other source.
    column_types : mapping of str to {"text", "number", "time"}, default={}
        Declared type by column name. The types of other columns are inferred.
    filters : list or pyarrow.compute.Expression, optional
        The rows to read, as in `pandas.read_parquet`: a list of ``(column, operator, value)``
        tuples that must all hold, or a list of such lists of which one must hold. Partitions and
        row groups that cannot match are skipped. The filter of a fit does not apply to its
        `eval_set`, and is not stored in the model.
    delta_version : int, optional
        The version to read of a Delta Lake table that is passed as a path. By default, the latest.
    storage_options : mapping, optional
        Passed to the fsspec filesystem. Excluded from `repr`, because it may contain credentials.

    Raises
    ------
    ValueError
        If an option has an invalid value.
    """

    format: FileFormat | None = None
    delimiter: str | None = None
    header: bool | None = None
    column_names: Sequence[str] | None = None
    skip_rows: int = 0
    encoding: str = "utf-8"
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    missing_values: Sequence[str] = ()
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    delta_version: int | None = None
    filters: Filter | None = None

    def __post_init__(self) -> None:
        if self.filters is not None:
            list_filter_columns(self.filters)  # Raises if the filter is malformed.
        _check_choice("format", self.format, (None, *get_args(FileFormat)))
        _check_choice("header", self.header, (None, True, False))
        _check_choice("decimal", self.decimal, (None, ".", ","))
        _check_choice("thousands", self.thousands, (None, ",", ".", " ", "'", "_"))
        for name, column_type in self.column_types.items():
            _check_choice(f"column_types[{name!r}]", column_type, get_args(ColumnType))
        for option in ("column_names", "missing_values"):
            if isinstance(value := getattr(self, option), str):
                raise ValueError(f"{option} must be a list of strings, not the string {value!r}.")
        if self.thousands is not None and self.thousands == self.decimal:
            raise ValueError(f"decimal and thousands must differ, but both are {self.decimal!r}.")
        delimiter = self.delimiter
        if delimiter is not None and delimiter != WHITESPACE and not _is_valid_delimiter(delimiter):
            raise ValueError(
                f"delimiter must be one character like ';', or '{WHITESPACE}', not {delimiter!r}."
            )
        if not isinstance(self.skip_rows, int) or self.skip_rows < 0:
            raise ValueError(f"skip_rows must be a non-negative integer, not {self.skip_rows!r}.")
        version = self.delta_version
        if version is not None and (type(version) is not int or version < 0):
            raise ValueError(f"delta_version must be a non-negative integer, not {version!r}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(
                f"Unknown encoding {self.encoding!r}. Pass a Python codec such as 'cp1252'."
            ) from None


def _is_valid_delimiter(delimiter: str) -> bool:
    return len(delimiter.encode()) == 1 and delimiter not in '"\r\n'


def _check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {list(choices)}, not {value!r}.")
