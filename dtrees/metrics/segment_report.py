"""The result of `evaluate` with `by`: a table of metrics by segment, and its plot."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.display.plots import (
    BLUE,
    GREY,
    Axes,
    format_table,
    get_literal_text_properties,
    get_or_create_axes,
    render_text_table,
    truncate_label,
)
from dtrees.metrics.report import Report, format_number

if TYPE_CHECKING:
    import pandas

_MAX_DISPLAYED_SEGMENTS = 60
#: If there are more segments, this many are displayed at each end.
_N_EDGE_SEGMENTS = 10
_MAX_BARS = 30
#: Up to this many numeric keys are plotted as bars, because they are likely to be codes.
_MAX_NUMERIC_BARS = 6
_MAX_LABEL_WIDTH = 40
_MISSING_LABEL, _OVERALL_LABEL = "(missing)", "(overall)"
_COUNT_COLUMN = "n_rows"


class SegmentReport(Report):
    """The result of `evaluate` with `by`: the `Report` of all rows, and each segment's metrics.

    Segments are in ascending order of their keys. Rows with a missing key form the last segment,
    whose key is None. A metric that is undefined on a segment's rows is NaN.

    Attributes
    ----------
    by : str
        The name of the key column, or "segment" if the keys were passed as unnamed values.
    segments : dict of key to Report
        The metrics of each segment, without a confusion matrix or ROC curve.
    """

    def __init__(
        self,
        overall: Report,
        by: str,
        keys: pa.Array,
        row_counts: np.ndarray,
        values: Sequence[Mapping[str, float]],
    ) -> None:
        super().__init__(overall, overall.confusion_matrix, overall.roc_curve)
        self.by = by
        self._keys, self._row_counts = keys, row_counts
        self._columns = {name: np.array([row[name] for row in values]) for name in overall}

    @functools.cached_property
    def segments(self) -> dict[Any, Report]:
        return {
            key: Report({name: float(column[index]) for name, column in self._columns.items()})
            for index, key in enumerate(self._keys.to_pylist())
        }

    def to_arrow(self) -> pa.Table:
        """Return a table with a row for each segment.

        Returns
        -------
        pyarrow.Table
            The key, "n_rows", and a column for each metric. The key column is named `by`, or
            "segment" if another column has that name.
        """
        columns = {_COUNT_COLUMN: self._row_counts, **self._columns}
        return pa.table({"segment" if self.by in columns else self.by: self._keys, **columns})

    def to_pandas(self) -> pandas.DataFrame:
        """Return the table of `to_arrow` as a DataFrame.

        Returns
        -------
        pandas.DataFrame
            A row for each segment.
        """
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def to_string(self) -> str:
        """Return the table as text. Unlike `print`, this never omits segments.

        Returns
        -------
        str
            A header, a line for each segment, and a line for all rows.
        """
        return format_table(self._make_rows(should_elide=False), str.rjust)

    def plot(self, metric: str | None = None, ax: Axes | None = None) -> Axes:
        """Plot a metric by segment, with its overall value as a dashed line.

        Times, also as ISO 8601 text, and more than 6 numbers are plotted as a line. Other keys are
        plotted as bars, for the 30 largest segments.

        Parameters
        ----------
        metric : str, optional
            The name of the metric. By default, the report's first metric.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.
        """
        metric = metric or next(iter(self))
        title = f"overall {format_number(self[metric])} (dashed)"
        if (positions := _get_line_positions(self._keys.drop_null())) is not None:
            ax, note = self._plot_line(metric, ax, positions)
        else:
            ax, note = self._plot_bars(metric, ax)
        ax.set_title(title + note, size="medium")
        return ax

    def __repr__(self) -> str:
        return format_table(self._make_rows(should_elide=True), str.rjust)

    def _repr_html_(self) -> str:
        return render_text_table(self._make_rows(should_elide=True))

    def _plot_line(self, metric: str, ax: Axes | None, positions: np.ndarray) -> tuple[Axes, str]:
        ax, values = get_or_create_axes(ax, 8), self._columns[metric]
        from matplotlib import dates, ticker

        # Markers show a value whose neighbors are NaN, which has no line.
        marker_size = 4 if len(positions) <= 100 else 1.5
        ax.plot(positions, values[: len(positions)], "o-", color=BLUE, lw=1, ms=marker_size)
        ax.axhline(self[metric], color=GREY, linestyle="--", linewidth=1)
        if positions.dtype.kind == "M":
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2))
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif positions.dtype.kind != "f":
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        ax.set_xlabel(truncate_label(self.by, _MAX_LABEL_WIDTH), **get_literal_text_properties())
        ax.set_ylabel(metric)
        return ax, f", missing key {format_number(values[-1])}" if self._keys.null_count else ""

    def _plot_bars(self, metric: str, ax: Axes | None) -> tuple[Axes, str]:
        indices = np.sort(np.argsort(-self._row_counts, kind="stable")[:_MAX_BARS])
        ax, values = get_or_create_axes(ax, 7, 1.4 + 0.25 * len(indices)), self._columns[metric]
        ax.barh(range(len(indices)), np.nan_to_num(values[indices]), color=BLUE)
        annotations = [
            f"{format_number(values[index])} ({self._row_counts[index]:,} rows)"
            for index in indices
        ]
        right_axis = ax.secondary_yaxis("right")
        right_axis.set_yticks(range(len(indices)), annotations, size="small")
        right_axis.tick_params(length=0)
        ax.axvline(self[metric], color=GREY, linestyle="--", linewidth=1)
        style, labels = get_literal_text_properties(), self._format_keys()
        ax.set_yticks(range(len(indices)), [labels[index] for index in indices], **style)
        ax.set_ylabel(truncate_label(self.by, _MAX_LABEL_WIDTH), **style)
        ax.set(xlabel=metric, ylim=(len(indices) - 0.4, -0.6))
        note = f", the {len(indices)} largest of {len(labels):,} segments"
        return ax, note if len(indices) < len(labels) else ""

    def _format_keys(self) -> list[str]:
        keys = self._keys
        if pa.types.is_timestamp(keys.type):
            local_times = pc.local_timestamp(keys)
            if local_times == pc.floor_temporal(local_times, unit="day"):
                keys = local_times.cast(pa.date32())
        # A float32 such as 0.1 would print with 17 digits as a Python float.
        labels = (keys.cast(pa.string()) if pa.types.is_floating(keys.type) else keys).to_pylist()
        return [
            _MISSING_LABEL if label is None else truncate_label(label, _MAX_LABEL_WIDTH)
            for label in labels
        ]

    def _make_rows(self, should_elide: bool) -> list[list[str]]:
        """Return the cells of the header, of each segment, and of all rows."""
        header = [truncate_label(self.by, _MAX_LABEL_WIDTH), _COUNT_COLUMN, *self]
        columns = [column.tolist() for column in (self._row_counts, *self._columns.values())]
        rows = [
            [label, *map(format_number, numbers)]
            for label, *numbers in zip(self._format_keys(), *columns, strict=True)
        ]
        if should_elide and len(rows) > _MAX_DISPLAYED_SEGMENTS:
            ellipsis_row = [f"({len(rows) - 2 * _N_EDGE_SEGMENTS:,} more)", *["..."] * len(columns)]
            rows[_N_EDGE_SEGMENTS:-_N_EDGE_SEGMENTS] = [ellipsis_row]
        totals = [int(self._row_counts.sum()), *self.values()]
        return [header, *rows, [_OVERALL_LABEL, *map(format_number, totals)]]


def _get_line_positions(keys: pa.Array) -> np.ndarray | None:
    """Return non-null `keys` as local times or numbers, or None if they are categories."""
    if pa.types.is_string(keys.type):
        with contextlib.suppress(pa.ArrowInvalid):
            keys = keys.cast(pa.timestamp("us"))
    if pa.types.is_timestamp(keys.type):
        keys = pc.local_timestamp(keys)
    is_time = pa.types.is_timestamp(keys.type) or pa.types.is_date(keys.type)
    is_number = pa.types.is_integer(keys.type) or pa.types.is_floating(keys.type)
    is_line = (is_time and len(keys) > 1) or (is_number and len(keys) > _MAX_NUMERIC_BARS)
    return keys.to_numpy(zero_copy_only=False) if is_line else None
