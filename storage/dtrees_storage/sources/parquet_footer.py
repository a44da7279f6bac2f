"""The parsed footer of a Parquet file, and a cache that lets the reads of a source share it."""

import threading
import weakref
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.schema import register_interval_type

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# Spark's INT96 timestamps have microsecond precision. Arrow's default unit, nanoseconds, overflows
# silently outside the years 1677 to 2262.
_INT96_UNIT = "us"


def open_parquet_file(stream: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    import pyarrow.parquet as pq  # Imported lazily: it takes 10 MB, which text files do not need.

    return pq.ParquetFile(stream, coerce_int96_timestamp_unit=_INT96_UNIT, **options)


class ParquetFooter:
    """The metadata and schema of a file. A leaf index identifies a physical column."""

    def __init__(self, file: SourceFile) -> None:
        with file.open() as stream:
            parquet_file = open_parquet_file(stream)
            if register_interval_type(parquet_file.schema_arrow):
                parquet_file = open_parquet_file(stream)
            self.metadata, self.schema = parquet_file.metadata, parquet_file.schema_arrow
        #: The leaf indices of each column. Only a nested column has several.
        self.leaf_indices: dict[str, list[int]] = {}
        for leaf_index, path in enumerate(parquet_file.reader.column_paths):
            self.leaf_indices.setdefault(path[0], []).append(leaf_index)


class FooterCache:
    """Keeps the footer that each thread used last. A pickled cache is empty.

    Parsing the footer of a wide file can take longer than decoding a block of its rows.
    """

    def __init__(self) -> None:
        self._footers = weakref.WeakValueDictionary[str, ParquetFooter]()
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return FooterCache, ()

    def get_footer(self, file: SourceFile) -> ParquetFooter:
        """Return the footer of `file`. Every read verifies that `file` still has this version."""
        key = f"{file.path} {file.version}"
        footer = self._footers.get(key)
        self._thread_state.footer = footer  # Releases the previous footer before another is parsed.
        if footer is None:
            self._thread_state.footer = self._footers[key] = footer = ParquetFooter(file)
        return footer
