"""Evaluation results, with text, HTML and Matplotlib output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple, Self

import numpy as np

from dtrees.display.plots import (
    BLUE,
    GREY,
    NO_MATHJAX,
    Axes,
    format_table,
    get_literal_text_properties,
    get_or_create_axes,
    render_html_table,
    render_side_by_side,
    truncate_label,
)

_MAX_CLASSES_SHOWN = 12
_MAX_LABEL_WIDTH = 20
_CORNER_HEADER = "true \\ predicted"
_TABLE_STYLE = "border-collapse:collapse;text-align:right"
_HTML_RGB = "66,133,244"


class RocCurve(NamedTuple):
    """Up to 200 points of a ROC curve, from (0, 0) to (1, 1).

    Attributes
    ----------
    false_positive_rate : ndarray of shape (n_points,)
        The false positive rate at each threshold, in ascending order.
    true_positive_rate : ndarray of shape (n_points,)
        The true positive rate at the same thresholds.
    """

    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class ConfusionMatrix:
    """Row counts by true and predicted class.

    Text, HTML and plots show only the 12 largest classes.

    Attributes
    ----------
    labels : tuple
        The class labels, in the order of the rows and columns of `counts`.
    counts : ndarray of shape (n_classes, n_classes)
        ``counts[i, j]`` is the number, or total weight, of the rows of class ``labels[i]`` that
        are predicted as ``labels[j]``. It is read-only, and int64 if all values are integers.
    """

    labels: tuple[Any, ...]
    counts: np.ndarray

    @classmethod
    def from_weights(cls, weights: np.ndarray, labels: Sequence[Any] | None) -> Self:
        """Create a confusion matrix from total weights.

        Parameters
        ----------
        weights : ndarray of shape (n_classes, n_classes)
            The total weight by true class (rows) and predicted class (columns).
        labels : sequence or None
            The class labels. None uses the class indices.

        Returns
        -------
        ConfusionMatrix
            The matrix, with a copy of `weights`.
        """
        are_integers = all((row % 1 == 0).all() for row in weights) and weights.max() < 2.0**53
        counts = weights.astype(np.int64 if are_integers else np.float64)
        counts.flags.writeable = False
        return cls(tuple(range(len(weights)) if labels is None else labels), counts)

    def __repr__(self) -> str:
        names, counts, note = self._select_displayed_classes()
        rows = [[name, *map(format_number, row)] for name, row in zip(names, counts, strict=True)]
        table = format_table([[_CORNER_HEADER, *names], *rows], str.rjust)
        return f"{table}\n{note}" if note else table

    def _repr_html_(self) -> str:
        names, counts, note = self._select_displayed_classes()
        rows = ["".join(map(_render_header_cell, [_CORNER_HEADER, *names]))]
        for name, row in zip(names, counts, strict=True):
            cells = map(_render_data_cell, row, _normalize_counts(row), strict=True)
            rows.append(_render_header_cell(name) + "".join(cells))
        return f"<div>{render_html_table(rows, _TABLE_STYLE)}<small>{note}</small></div>"

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the counts, shaded by their fraction of the true class.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.
        """
        names, counts, note = self._select_displayed_classes()
        figure_size = 3.5 + 0.5 * len(names)
        ax, ticks = get_or_create_axes(ax, figure_size, figure_size), range(len(names))
        fractions = np.array([_normalize_counts(row) for row in counts])
        ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for (row, column), fraction in np.ndenumerate(fractions):
            text = format_number(counts[row][column])
            color = "white" if fraction > 0.6 else "black"
            ax.text(column, row, text, color=color, ha="center", va="center", size="small")
        style = get_literal_text_properties()
        ax.set_xticks(ticks, names, rotation=35, ha="right", rotation_mode="anchor", **style)
        ax.set_yticks(ticks, names, **style)
        ax.set(xlabel="predicted", ylabel="true", title=note.partition(";")[0])
        return ax

    def _select_displayed_classes(self) -> tuple[list[str], list[list[float]], str]:
        """Return the names and counts of the largest classes, and a note if any are omitted."""
        indices = np.sort(np.argsort(-self.counts.sum(axis=1), kind="stable")[:_MAX_CLASSES_SHOWN])
        note = f"The {len(indices)} largest of {len(self.labels)} classes; `counts` contains all."
        names = [truncate_label(self.labels[index], _MAX_LABEL_WIDTH) for index in indices]
        counts = self.counts[np.ix_(indices, indices)].tolist()
        return names, counts, note if len(indices) < len(self.labels) else ""


class Report(Mapping[str, float]):
    """The result of `evaluate`: a read-only mapping from metric names to values.

    A metric that is undefined on the evaluated rows is NaN.

    Parameters
    ----------
    values : mapping of str to float
        The value of each metric.
    confusion_matrix : ConfusionMatrix, optional
        Stored as the attribute of the same name.
    roc_curve : RocCurve, optional
        Stored as the attribute of the same name.

    Attributes
    ----------
    confusion_matrix : ConfusionMatrix or None
        Set for a classifier, if a metric of predicted classes such as "accuracy" was computed.
    roc_curve : RocCurve or None
        Set for a binary classifier, if "roc_auc" or "average_precision" was computed and both
        classes occur.
    """

    def __init__(
        self,
        values: Mapping[str, float],
        confusion_matrix: ConfusionMatrix | None = None,
        roc_curve: RocCurve | None = None,
    ) -> None:
        self._values = dict(values)
        self.confusion_matrix = confusion_matrix
        self.roc_curve = roc_curve

    def __getitem__(self, name: str) -> float:
        if name not in self._values:
            raise KeyError(f"The report has no metric {name!r}, only {', '.join(self)}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def to_dict(self) -> dict[str, float]:
        """Return the metrics as a new dictionary.

        Returns
        -------
        dict of str to float
            The value of each metric, by name.
        """
        return dict(self._values)

    def plot_confusion_matrix(self, ax: Axes | None = None) -> Axes:
        """Plot the confusion matrix, shaded by the fraction of each true class.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.

        Raises
        ------
        ValueError
            If `confusion_matrix` is None.
        """
        if self.confusion_matrix is None:
            raise ValueError(
                "The report has no confusion matrix. "
                "Evaluate a classifier with 'accuracy' in metrics."
            )
        return self.confusion_matrix.plot(ax)

    def plot_roc_curve(self, ax: Axes | None = None) -> Axes:
        """Plot the ROC curve of a binary classifier.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.

        Raises
        ------
        ValueError
            If `roc_curve` is None.
        """
        if self.roc_curve is None:
            raise ValueError(
                "The report has no ROC curve. Evaluate a binary classifier on rows of two classes, "
                "with 'roc_auc' in metrics."
            )
        ax = get_or_create_axes(ax, 4.6, 4.6)
        ax.plot([0, 1], [0, 1], color=GREY, linestyle=":")
        ax.plot(*self.roc_curve, color=BLUE)
        title = f"AUC {self['roc_auc']:.4f}" if "roc_auc" in self else ""
        ax.set(xlabel="false positive rate", ylabel="true positive rate", title=title, aspect=1)
        return ax

    def __repr__(self) -> str:
        text = format_table([[name, format_number(self[name])] for name in self], str.rjust)
        return f"{text}\n\n{self.confusion_matrix!r}" if self.confusion_matrix else text

    def _repr_html_(self) -> str:
        rows = [_render_header_cell(name) + _render_data_cell(self[name]) for name in self]
        parts = [render_html_table(rows, _TABLE_STYLE)]
        if self.confusion_matrix:
            parts.append(self.confusion_matrix._repr_html_())
        if self.roc_curve:
            parts.append(_render_roc_curve(self.roc_curve))
        return render_side_by_side(parts)


def _normalize_counts(counts: list[float]) -> list[float]:
    return [count / sum(counts) if count else 0.0 for count in counts]


def format_number(value: float) -> str:
    """Format a count with thousands separators, or a metric with five significant digits."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:#.5g}"


def _render_header_cell(text: str) -> str:
    return f'<th {NO_MATHJAX} style="padding:.2em .6em">{escape(text)}</th>'


def _render_data_cell(value: float, opacity: float = 0.0) -> str:
    style = f"padding:.2em .6em;background:rgba({_HTML_RGB},{0.6 * opacity:.2f})"
    return f'<td style="{style}">{format_number(value)}</td>'


def _render_roc_curve(curve: RocCurve) -> str:
    points = " ".join(f"{200 * x:.1f},{200 * (1 - y):.1f}" for x, y in zip(*curve, strict=True))
    return (
        '<svg width="236" height="236" viewBox="-26 -8 236 236" role="img" font-size="12">'
        "<title>ROC curve</title>"
        '<path d="M0 200V0H200V200H0L200 0" fill="none" stroke="gray" stroke-opacity=".5"/>'
        f'<polyline points="{points}" fill="none" stroke="rgb({_HTML_RGB})" stroke-width="2"/>'
        '<g fill="currentColor" text-anchor="middle">'
        '<text x="-10" y="216">0</text><text x="200" y="216">1</text><text x="-10" y="6">1</text>'
        '<text x="100" y="218">false positive rate</text>'
        '<text transform="translate(-10 100) rotate(-90)">true positive rate</text>'
        "</g></svg>"
    )
