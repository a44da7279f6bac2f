"""Inspect PyArrow datasets, and stream those whose files cannot be read directly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dtrees_storage.filters import bind_filter
from dtrees_storage.sources.options import ReadOptions

if TYPE_CHECKING:
    import pyarrow.compute as pc


def has_plain_parquet_files(dataset: Any) -> bool:
    """Whether a `FileSystemDataset` consists of whole Parquet files that need no read options."""
    import pyarrow.dataset as ds

    # Only a dataset that was discovered from paths has a partitioning. One that was assembled from
    # fragments may contain parts of files.
    return (
        dataset.partitioning is not None
        and ds.ParquetFileFormat().equals(dataset.format)
        and not _is_encrypted(dataset.format)
    )


def get_dataset_filter(dataset: Any) -> pc.Expression | None:
    """Return the argument of `Dataset.filter`, for which PyArrow has no public accessor."""
    return dataset._scan_options.get("filter")


def list_fragments(dataset: Any, options: ReadOptions | None = None) -> Iterator[Any]:
    """Yield the fragments whose partitions may pass the dataset's filter and `options.filters`."""
    expression = get_dataset_filter(dataset)
    # With `column_types`, `filters` may compare other types than those of the dataset.
    if options and options.filters is not None and not options.column_types:
        with contextlib.suppress(ValueError):  # The caller's evaluation of `filters` reports it.
            requested = bind_filter(options.filters, dataset.schema).expression
            expression = requested if expression is None else expression & requested
    return dataset._get_fragments(expression)  # `get_fragments` rejects a filtered dataset.


def get_scan_schema(scan: Any) -> pa.Schema:
    """Return the schema of a `pyarrow.dataset.Dataset`. Raise ValueError for a `Scanner`."""
    import pyarrow.dataset as ds

    if isinstance(scan, ds.Scanner):
        raise ValueError(
            "A PyArrow Scanner reads ahead without a limit, so it would exceed memory_budget. Pass "
            "its dataset, with dataset.filter(expression) to select rows. If the rows fit in "
            "memory, pass scanner.to_table()."
        )
    return scan.schema


def open_scan_reader(
    scan: Any,
    options: ReadOptions | None = None,
    names: Sequence[str] | None = None,
    batch_rows: int = 2**13,
) -> pa.RecordBatchReader:
    """Return the columns `names` of a dataset, in the row order of `to_table`.

    Partitions that fail `options.filters` are skipped.
    """
    import pyarrow.dataset as ds

    schema = get_scan_schema(scan)
    if names is not None:
        schema = pa.schema(map(schema.field, names))

    # A scanner reads ahead without waiting for its consumer, so each row group gets its own.
    def iter_batches() -> Iterator[pa.RecordBatch]:
        for fragment in list_fragments(scan, options):
            is_parquet = isinstance(fragment, ds.ParquetFileFragment)
            scan_options = None
            if is_parquet and not _is_encrypted(fragment.format):
                scan_options = ds.ParquetFragmentScanOptions(
                    pre_buffer=False, use_buffered_stream=True
                )
            for part in fragment.split_by_row_group() if is_parquet else [fragment]:
                yield from part.to_batches(
                    scan.schema,
                    columns=schema.names,
                    filter=get_dataset_filter(scan),
                    batch_size=batch_rows,
                    batch_readahead=1,
                    fragment_scan_options=scan_options,
                    use_threads=False,
                )

    return pa.RecordBatchReader.from_batches(schema, iter_batches())


def _is_encrypted(parquet_format: Any) -> bool:
    options = parquet_format.default_fragment_scan_options
    return (options.parquet_decryption_config or options.decryption_properties) is not None
