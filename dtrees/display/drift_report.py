"""The result of `check_drift`, as text, HTML, a table and a plot."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.display.plots import (
    BLUE,
    GREY,
    NO_MATHJAX,
    Axes,
    format_table,
    get_literal_text_properties,
    get_or_create_axes,
    render_html_table,
    truncate_label,
)
from dtrees_storage.progress import format_count

#: The conventional thresholds of the population stability index.
_MODERATE_PSI, _LARGE_PSI = 0.1, 0.25
_MODERATE_COLOR, _LARGE_COLOR = "#e0a030", "#c8483c"
_MAX_SHOWN_FEATURES = 20
_MAX_NAME_WIDTH = 28
#: With fewer rows, sampling noise alone often gives an index above `_MODERATE_PSI`.
_MIN_RELIABLE_ROWS = 500
#: A plot mentions a fraction that differs from its training value by at least this much.
_MIN_ANNOTATED_CHANGE = 0.005


class DriftReport:
    """A comparison of each feature with its training distribution, in descending order of `psi`.

    Attributes
    ----------
    n_rows, n_training_rows : int
        The numbers of checked rows and of training rows, without those whose weight is 0.
    """

    def __init__(
        self,
        feature_names: Sequence[str],
        columns: Mapping[str, np.ndarray],
        n_rows: int,
        n_training_rows: int,
        lacks_weights: bool,
    ) -> None:
        self._feature_names, self._lacks_weights = feature_names, lacks_weights
        self._order = np.argsort(-columns["psi"], kind="stable")
        self._columns = {name: values[self._order] for name, values in columns.items()}
        self.n_rows, self.n_training_rows = n_rows, n_training_rows

    def to_arrow(self) -> pa.Table:
        """Return the results of all features.

        Returns
        -------
        pyarrow.Table
            The columns `feature`, `psi`, `missing`, `training_missing`, `unseen`,
            `training_unseen` and `out_of_range`. A fraction that does not apply is null.
        """
        names = pa.array(list(self._feature_names), pa.string()).take(self._order)
        arrays = {name: pa.array(item, from_pandas=True) for name, item in self._columns.items()}
        return pa.table({"feature": names, **arrays})

    def to_pandas(self) -> Any:
        """Return the results of all features.

        Returns
        -------
        pandas.DataFrame
            The columns of `to_arrow`.
        """
        return self.to_arrow().to_pandas()

    def format(self, max_features: int | None = _MAX_SHOWN_FEATURES) -> str:
        """Format the report as text.

        Parameters
        ----------
        max_features : int or None, default=20
            The maximum number of features to list; `None` for all.

        Returns
        -------
        str
            A summary and a table.
        """
        rows = self._format_rows(max_features)
        table = format_table(rows, str.rjust)
        return "\n".join([self._format_summary(), "", table, *self._format_notes(len(rows) - 1)])

    def __repr__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        def render_row(tag: str, row: list[str], color: str) -> str:
            first_style = f"text-align:left;border-left:4px solid {color}"
            return "".join(
                f'<{tag} style="padding:.2em .6em;{"text-align:right" if index else first_style}">'
                f"{escape(text)}</{tag}>"
                for index, text in enumerate(row)
            )

        header, *rows = self._format_rows(_MAX_SHOWN_FEATURES)
        colors = (_choose_color(psi, "transparent") for psi in self._columns["psi"][: len(rows)])
        body = (render_row("td", *item) for item in zip(rows, colors, strict=True))
        table = render_html_table(
            [render_row("th", header, "transparent"), *body], "border-collapse:collapse"
        )
        notes = "<br>".join(map(escape, self._format_notes(len(rows))))
        summary = escape(self._format_summary())
        return f"<div {NO_MATHJAX}><p>{summary}</p>{table}<small>{notes}</small></div>"

    def plot(self, ax: Axes | None = None, *, max_features: int = _MAX_SHOWN_FEATURES) -> Axes:
        """Draw a bar for each feature's index, beside the fractions that have changed.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.
        max_features : int, default=20
            The maximum number of bars.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.
        """
        names = self._get_shown_names(max_features)
        indices, psi = range(len(names)), self._columns["psi"][: len(names)]
        ax = get_or_create_axes(ax, 8.5, 1.3 + 0.32 * len(names))
        bars = ax.barh(indices, psi, color=[_choose_color(value, BLUE) for value in psi])
        ax.bar_label(bars, fmt="%.3f", padding=3, size="small")
        # The scale is logarithmic above the thresholds, so that one large index hides no other.
        ax.set_xscale("symlog", linthresh=_LARGE_PSI, linscale=0.5)
        max_psi = max(2 * psi[0], 0.35)
        ticks = [tick for tick in (0, _MODERATE_PSI, _LARGE_PSI, 1, 3, 10) if tick < max_psi]
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        for threshold in (_MODERATE_PSI, _LARGE_PSI):
            ax.axvline(threshold, color=GREY, linestyle=":", linewidth=1, zorder=0)
        ax.set_yticks(indices, names, **get_literal_text_properties())
        changes = ax.secondary_yaxis("right")
        changes.set_yticks(indices, [self._describe_changes(index) for index in indices])
        changes.tick_params(length=0, labelsize="small")
        n_features = len(self._order)
        title = f"The {len(names)} largest of {n_features:,}" if len(names) < n_features else ""
        ax.set(xlabel="population stability index", title=title)
        ax.set(xlim=(0, max_psi), ylim=(len(names) - 0.4, -0.6))
        return ax

    def _get_shown_names(self, max_features: int | None) -> list[str]:
        is_integer = isinstance(max_features, int | np.integer)
        if max_features is not None and not (is_integer and max_features > 0):
            raise ValueError(f"max_features must be a positive integer, not {max_features!r}.")
        indices = self._order[:max_features].tolist()
        return [truncate_label(self._feature_names[index], _MAX_NAME_WIDTH) for index in indices]

    def _format_summary(self) -> str:
        psi = self._columns["psi"]
        n_large, n_shifted = (int((psi >= limit).sum()) for limit in (_LARGE_PSI, _MODERATE_PSI))
        return (
            f"{format_count(self.n_rows, 'row')} against {self.n_training_rows:,} in training\n"
            f"{format_count(len(psi), 'feature')}: {n_large:,} with a large shift (psi >= "
            f"{_LARGE_PSI}), {n_shifted - n_large:,} with a moderate shift (>= {_MODERATE_PSI})"
        )

    def _format_rows(self, max_features: int | None) -> list[list[str]]:
        rows = [["feature", "psi", "missing", "(training)", "unseen", "(training)", "out of range"]]
        for index, name in enumerate(self._get_shown_names(max_features)):
            psi, *fractions = (values[index] for values in self._columns.values())
            rows.append([name, f"{psi:.3f}", *map(_format_fraction, fractions)])
        return rows

    def _format_notes(self, n_shown_features: int) -> list[str]:
        notes = []
        if n_omitted := len(self._order) - n_shown_features:
            notes.append(
                f"and {n_omitted:,} more, with psi <= {self._columns['psi'][n_shown_features]:.3f}"
            )
        if min(self.n_rows, self.n_training_rows) < _MIN_RELIABLE_ROWS:
            notes.append(f"With fewer than {_MIN_RELIABLE_ROWS} rows, psi can be large by chance.")
        if self._lacks_weights:
            notes.append("Only the training rows are weighted. Pass sample_weight to weight both.")
        return notes

    def _describe_changes(self, index: int) -> str:
        row, changes = {name: values[index] for name, values in self._columns.items()}, []
        for name in ("missing", "unseen", "out_of_range"):
            training_fraction = np.nan_to_num(row.get(f"training_{name}", 0.0))
            if abs(row[name] - training_fraction) >= _MIN_ANNOTATED_CHANGE:
                previous = f" (was {_format_fraction(training_fraction)})" * bool(training_fraction)
                changes.append(f"{_format_fraction(row[name])} {name.replace('_', ' ')}{previous}")
        return "\n".join(changes)


def _choose_color(psi: float, stable_color: str) -> str:
    if psi < _MODERATE_PSI:
        return stable_color
    return _MODERATE_COLOR if psi < _LARGE_PSI else _LARGE_COLOR


def _format_fraction(fraction: float) -> str:
    if np.isnan(fraction):
        return "-"
    fraction = float(np.float32(fraction))  # Round like a stored fraction, so that ties agree.
    if 0 < fraction < 0.001:
        return "<0.1%"
    return f"{fraction:.0%}" if fraction in (0, 1) else f"{fraction:.1%}"
