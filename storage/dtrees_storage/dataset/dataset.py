"""The base class of `dtrees.Dataset`: a snapshot, and views of its rows and columns."""

import copy
import functools
import itertools
import json
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dtrees_storage.dataset.arrow_loader import load_first_rows, load_table
from dtrees_storage.dataset.block_reader import DatasetBlock, check_blocks_are_current, list_blocks
from dtrees_storage.dataset.changes import append_rows
from dtrees_storage.dataset.display import format_html, format_text
from dtrees_storage.dataset.ingest import IngestOptions, resolve_key_column
from dtrees_storage.dataset.manifest import encode_json
from dtrees_storage.dataset.ordered_folds import (
    Gap,
    compute_fold_cutoffs,
    convert_cutoff,
    convert_gap,
)
from dtrees_storage.dataset.roots import Location, parse_root, parse_roots
from dtrees_storage.dataset.row_filters import (
    PredicateFilter,
    RowFilter,
    ViewFilter,
    compute_split_salt,
)
from dtrees_storage.dataset.row_selection import BlockMapper, RowSelection, map_blocks_in_process
from dtrees_storage.dataset.transaction import MARKER_FILE, Snapshot, find_snapshot, verify_metadata
from dtrees_storage.filters import Filter, bind_filter
from dtrees_storage.progress import format_count
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import match_columns
from dtrees_storage.sources.source import Source

_DEFAULT_TEST_SIZE = 0.25
_CACHED_PROPERTIES = ("_selection", "blocks", "n_rows")


class BaseDataset:
    """A table stored as hash-sharded blocks on local disks or object stores.

    Create one with `dtrees.ingest` or `dtrees.open_dataset`. `select`, `filter`, `split` and
    `folds` return views, which copy no data.

    Attributes
    ----------
    roots : list of str
        The directories or URLs that contain the blocks.
    shard_key : str or None
        The column whose hash assigns rows to shards.
    n_shards : int
        The number of shards.
    n_rows : int
        The number of rows, which `len` also returns.
    schema : pyarrow.Schema
        The column names and types.
    source_metadata : mapping
        JSON metadata about the source, such as the ingest's read options.
    identity : str
        A digest of the rows and columns, independent of how they are stored.
    blocks : sequence of DatasetBlock
        The stored blocks. `block.read(columns)` returns row ids and an Arrow table.

    Examples
    --------
    >>> data = dtrees.ingest("events/*.parquet", "disk1/events")  # doctest: +SKIP
    >>> train, test = data.split(test_size=0.1, by="user_id")  # doctest: +SKIP
    >>> recent = data.filter([("day", ">=", "2013-10-01")])  # doctest: +SKIP
    >>> train, test = recent.split(by="day", at="2013-12-01")  # doctest: +SKIP
    """

    #: Whether the files are deleted after one call, so that fits do not cache their bins.
    is_temporary: ClassVar[bool] = False

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._columns: list[str] | None = None
        self._filters: tuple[ViewFilter, ...] = ()

    @property
    def roots(self) -> list[str]:
        """The directories or URLs that contain the blocks, in the order passed to `ingest`."""
        return [root.location for root in self.snapshot.roots]

    @property
    def shard_key(self) -> str | None:
        """The column whose hash assigns rows to shards, or None."""
        return self.snapshot.manifest.shard_key

    @property
    def n_shards(self) -> int:
        """The number of shards."""
        return self.snapshot.manifest.n_shards

    @property
    def source_metadata(self) -> Mapping[str, Any]:
        """JSON metadata about the source, such as the ingest's read options. May be empty."""
        return json.loads(self.snapshot.manifest.source_metadata_json)

    @property
    def schema(self) -> pa.Schema:
        """The names and Arrow types of the selected columns."""
        schema = self.snapshot.manifest.layout.schema
        return schema if self._columns is None else pa.schema(map(schema.field, self._columns))

    @functools.cached_property
    def blocks(self) -> Sequence[DatasetBlock]:
        """The stored blocks that may contain rows of this view."""
        return self.resolve_blocks(self._map_blocks)

    @functools.cached_property
    def n_rows(self) -> int:
        """The number of rows. A view counts them once, and may read its filters' columns."""
        blocks = self.blocks
        if any(block.filters for block in blocks):
            return sum(self._map_blocks(DatasetBlock.count_rows, blocks))
        return sum(block.max_rows for block in blocks)

    @property
    def identity(self) -> str:
        """A digest of the rows and columns, independent of files, shards and roots."""
        manifest, schema = self.snapshot.manifest, self.schema
        names = schema.names + [name for item in self._filters for name in item.columns]
        digests = [manifest.digests[manifest.layout.column_indices[name]] for name in names]
        types, filters = list(map(str, schema.types)), [item.to_json() for item in self._filters]
        encoded = encode_json([manifest.n_rows, names, types, digests, filters])
        return xxhash.xxh3_128_hexdigest(encoded)

    def resolve_blocks(self, map_blocks: BlockMapper) -> Sequence[DatasetBlock]:
        """Return `blocks`, with control over where this view's filters are first evaluated.

        Parameters
        ----------
        map_blocks : callable
            `map_blocks(function, blocks)` returns the list of `function(block)` for each block.

        Returns
        -------
        sequence of DatasetBlock
            The blocks that may contain rows of this view.
        """
        return self._selection.resolve_blocks(self._filters, map_blocks)

    def describe_filters(self) -> list[str]:
        """Describe the conditions of this view.

        Returns
        -------
        list of str
            The expression of each `filter` and each split at a cutoff.
        """
        return [str(item) for item in self._filters if isinstance(item, PredicateFilter)]

    def to_arrow(self) -> pa.Table:
        """Load all rows into memory.

        Returns
        -------
        pyarrow.Table
            The rows, in source order.
        """
        return load_table(self.resolve_blocks(map_blocks_in_process), self.schema)

    def head(self, n: int = 5) -> pa.Table:
        """Load the first rows, and read no block after those that contain them.

        Parameters
        ----------
        n : int, default=5
            The maximum number of rows.

        Returns
        -------
        pyarrow.Table
            The rows, in source order.
        """
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ValueError(f"n must be an integer of 0 or more, not {n!r}.")
        return load_first_rows(self._selection.iter_windows(self._filters), self.schema, int(n))

    def select(self, columns: str | Sequence[str]) -> Self:
        """Return a view of a subset of the columns.

        Parameters
        ----------
        columns : str or sequence of str
            The column names, in the order of the result. Each may appear only once.

        Returns
        -------
        Dataset
            A view with the same rows.
        """
        names = match_columns([columns] if isinstance(columns, str) else columns, self.schema.names)
        if not 0 < len(names) == len(set(names)):
            raise ValueError(
                f"columns must name at least one column, and each only once: {names!r:.200}."
            )
        return self._make_view(names, self._filters)

    def filter(self, filters: Filter) -> Self:
        """Return a view of the rows that match a filter.

        A fit on the view gives the same model as a fit on a table of its rows. Blocks whose stored
        minima and maxima exclude a match are never opened.

        Parameters
        ----------
        filters : pyarrow.compute.Expression or list
            An expression, or the list form of `pandas.read_parquet`: a list of
            ``(column, operator, value)`` tuples that must all match, or a list of such lists, of
            which one must match. It may use columns that `select` left out. A row for which it
            evaluates to null does not match.

        Returns
        -------
        Dataset
            A view with the same columns.

        Examples
        --------
        >>> data.filter([("day", ">=", "2013-10-01"), ("origin", "==", "JFK")])  # doctest: +SKIP
        >>> data.filter(pyarrow.compute.field("distance") > 500)  # doctest: +SKIP
        """
        return self._add_filter(self._bind_predicate(filters))

    def split(
        self,
        test_size: float | None = None,
        *,
        by: str | None = None,
        at: Any = None,
        random_state: int = 0,
    ) -> tuple[Self, Self]:
        """Split the rows into a training view and a test view, by a hash or at a cutoff.

        A row stays in the same view when other rows are appended, deleted or filtered out. Splits
        can be nested.

        Parameters
        ----------
        test_size : float, optional
            The expected fraction of keys in the test view, strictly between 0 and 1. By default,
            0.25. Cannot be combined with `at`.
        by : str, optional
            The key column. Rows with equal values are assigned to the same view. By default, the
            key is the row id.
        at : date, datetime, number or str, optional
            Split at this value of `by`, instead of by a hash.
        random_state : int, default=0
            The seed of the hash. Cannot be combined with `at`.

        Returns
        -------
        train : Dataset
            The rows that are not in `test`. With `at`, those whose key is less than `at`.
        test : Dataset
            The rows of about `test_size` of the keys. With `at`, all other rows, which include
            those with a missing key.
        """
        if at is not None:
            _check_unset("at", test_size=test_size, random_state=random_state or None)
            key = self._resolve_ordered_key("at", by)
            predicate = self._bind_predicate([(key.name, "<", convert_cutoff(at, key))])
            return self._add_filter(predicate), self._add_filter(predicate.negate())
        test_size = _DEFAULT_TEST_SIZE if test_size is None else test_size
        if not isinstance(test_size, numbers.Real) or not 0 < test_size < 1:
            raise ValueError(f"test_size must be a fraction between 0 and 1, not {test_size!r}.")
        return self._split_by_range(0.0, float(test_size), by, random_state)

    def folds(
        self,
        n_splits: int = 5,
        *,
        by: str | None = None,
        ordered: bool = False,
        gap: Gap | None = None,
        random_state: int = 0,
    ) -> list[tuple[Self, Self]]:
        """Split the rows into cross-validation folds, by a hash or in the order of their keys.

        Parameters
        ----------
        n_splits : int, default=5
            The number of folds, at least 2.
        by : str, optional
            The key column. Rows with equal values are assigned to the same fold. By default, the
            key is the row id.
        ordered : bool, default=False
            Whether to return expanding windows, as scikit-learn's `TimeSeriesSplit` does for rows
            sorted by `by`. Each test view has about ``1 / (n_splits + 1)`` of the rows, and its
            training view has the rows with smaller keys. The keys may be dates, timestamps, numbers
            or ISO 8601 text, and must not be missing. This call reads them.
        gap : timedelta or number, optional
            With `ordered`, omit the training rows whose key is at most this far before the first
            test key. A number is in the unit of a numeric key, or in days for dates and text.
        random_state : int, default=0
            The seed of the hash. Cannot be combined with `ordered`.

        Returns
        -------
        list of (Dataset, Dataset)
            A (train, test) pair of views for each fold. Without `ordered`, every row is in exactly
            one test view.
        """
        if not isinstance(n_splits, numbers.Integral) or n_splits < 2:
            raise ValueError(f"n_splits must be an integer of 2 or more, not {n_splits!r}.")
        if ordered:
            _check_unset("ordered=True", random_state=random_state or None)
            key = self._resolve_ordered_key("ordered=True", by)
            return self._make_ordered_folds(int(n_splits), key, convert_gap(gap, key))
        if gap is not None:
            raise ValueError("gap requires ordered=True.")
        bounds = (fold / int(n_splits) for fold in range(n_splits + 1))
        intervals = itertools.pairwise(bounds)
        return [self._split_by_range(*interval, by, random_state) for interval in intervals]

    def make_append_options(self, **read_options: Any) -> ReadOptions:
        """Return the options with which `append` reads new rows.

        Parameters
        ----------
        **read_options
            Fields of `ReadOptions`, which override the defaults.

        Returns
        -------
        ReadOptions
            The options. By default, the dataset's text columns are read as text, and the dataset's
            `storage_options` are used.
        """
        layout = self.snapshot.manifest.layout
        text_types = {layout.names[column]: "text" for column in layout.text_columns}
        read_options["column_types"] = text_types | dict(read_options.get("column_types", {}))
        read_options.setdefault("storage_options", self.snapshot.roots[0].storage_options.resolve())
        return ReadOptions(**read_options)

    def append_source(self, source: Source, options: IngestOptions) -> Self:
        """Append the rows of an opened source.

        Parameters
        ----------
        source : Source
            The new rows, with the dataset's columns.
        options : IngestOptions
            The function that writes the partitions, the memory budget and the thread count.

        Returns
        -------
        Dataset
            This object, which now includes the new rows.
        """
        self._check_not_view("append to")
        return self._set_snapshot(append_rows(source, self.snapshot, options))

    def verify(self) -> None:
        """Read every file of the dataset and verify its checksums.

        Raises
        ------
        OSError
            If a file is missing or corrupt. The message names the file.
        """
        blocks = list_blocks(self.snapshot)
        try:
            verify_metadata(self.snapshot)
        except OSError:
            check_blocks_are_current(blocks)
            raise
        for block in blocks:
            block.verify()

    def __len__(self) -> int:
        return self.n_rows

    def __bool__(self) -> bool:
        return True  # Otherwise `if dataset:` would call `__len__`, which may read every block.

    def __getstate__(self) -> dict[str, Any]:
        return _omit_cached_properties(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of dtrees 0.1 may contain `blocks`, which lack their row positions.
        self.__dict__ = _omit_cached_properties(state)

    def __repr__(self) -> str:
        return format_text(self._format_title(), self.roots, self.describe_filters(), self.schema)

    def _repr_html_(self) -> str:
        return format_html(self._format_title(), self.roots, self.describe_filters(), self.schema)

    def _format_title(self) -> str:
        """Describe the size of this view without reading any block."""
        n_rows, is_exact = self._selection.estimate_row_count()
        rows_text = ("" if is_exact else "at most ") + format_count(n_rows, "row")
        if splits := self._filters[len(self._selection.filters) :]:
            fraction = math.prod(item.fraction for item in splits if isinstance(item, RowFilter))
            rows_text = f"about {fraction * 100:.3g}% of {rows_text}"
        key_suffix = "" if self.shard_key is None else f" by {self.shard_key!r}"
        columns_text = format_count(len(self.schema), "column")
        shards_text = format_count(self.n_shards, "shard")
        return f"Dataset: {rows_text}, {columns_text}, {shards_text}{key_suffix}"

    @functools.cached_property
    def _selection(self) -> RowSelection:
        return RowSelection(self.snapshot, self._filters)

    def _map_blocks[Result](
        self, function: Callable[[DatasetBlock], Result], blocks: Sequence[DatasetBlock]
    ) -> list[Result]:
        """Map blocks in calls that have no `client`. `dtrees.Dataset` overrides this method."""
        return map_blocks_in_process(function, blocks)

    def _bind_predicate(self, filters: Filter) -> PredicateFilter:
        return PredicateFilter(bind_filter(filters, self.snapshot.manifest.layout.schema))

    def _resolve_ordered_key(self, argument: str, by: str | None) -> pa.Field:
        layout = self.snapshot.manifest.layout
        if by is None:
            raise ValueError(f"{argument} requires by, the name of the column that orders rows.")
        return layout.schema.field(resolve_key_column("by", by, layout.names))

    def _make_ordered_folds(
        self, n_splits: int, key: pa.Field, gap: float
    ) -> list[tuple[Self, Self]]:
        cutoffs = compute_fold_cutoffs(self.blocks, key.name, n_splits, gap, self._map_blocks)
        column, folds = pc.field(key.name), []
        for train_stop, test_start, test_stop in cutoffs:
            is_test = column >= test_start
            is_test = is_test if test_stop is None else is_test & (column < test_stop)
            folds.append((self.filter(column < train_stop), self.filter(is_test)))
        return folds

    def _split_by_range(
        self, low: float, high: float, by: str | None, random_state: int
    ) -> tuple[Self, Self]:
        by = resolve_key_column("by", by, self.snapshot.manifest.layout.names)
        depth = sum(isinstance(item, RowFilter) for item in self._filters)
        salt = compute_split_salt(random_state, depth)
        train, test = (
            self._add_filter(RowFilter(by, salt, low, high, inside)) for inside in (False, True)
        )
        return train, test

    def _add_filter(self, view_filter: ViewFilter) -> Self:
        return self._make_view(self._columns, (*self._filters, view_filter))

    def _make_view(self, columns: list[str] | None, filters: tuple[ViewFilter, ...]) -> Self:
        view = copy.copy(self)
        view._columns, view._filters = columns, filters
        if len(view._selection.filters) == len(self._selection.filters):
            view._selection = self._selection  # Evaluate the shared filters only once.
        return view

    def _check_not_view(self, action: str) -> None:
        if self._columns is not None or self._filters:
            raise ValueError(
                f"Cannot {action} a view from select, filter, split or folds. Call this method on "
                "the whole dataset."
            )

    def _set_snapshot(self, snapshot: Snapshot) -> Self:
        self.__dict__ = _omit_cached_properties(self.__dict__) | {"snapshot": snapshot}
        return self


def _omit_cached_properties(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in _CACHED_PROPERTIES}


def _check_unset(argument: str, **hash_arguments: object) -> None:
    for name, value in hash_arguments.items():
        if value is not None:
            raise ValueError(
                f"{name} applies only to a split by hash, so it cannot be combined with {argument}."
            )


def open_dataset(
    root: Location | Sequence[Location], storage_options: Mapping[str, Any] | None = None
) -> BaseDataset:
    """Open a dataset from any one root, or from all roots if they were moved separately."""
    return BaseDataset(find_snapshot(parse_roots(root, storage_options)))


def is_dataset(path: Any, storage_options: Mapping[str, Any] | None = None) -> bool:
    """Return whether `path` is a root of a dataset."""
    try:
        root = parse_root(path, storage_options)
    except ValueError:
        return False
    return root.exists(MARKER_FILE)
