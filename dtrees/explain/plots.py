"""Importance, learning curve and tree plots, Graphviz export and the HTML model summary."""

import itertools
from collections import defaultdict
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
    get_literal_text_properties,
    get_or_create_axes,
    render_html_table,
    render_side_by_side,
    truncate_label,
    wrap_text,
)
from dtrees.explain.rules import NodeInfo, format_terminal_node, get_tree, traverse_depth_first
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree

_MAX_NAME_LENGTH = 36

_MAX_LABEL_CATEGORIES = 6
_MAX_LABEL_WIDTH = 30
_MAX_LABEL_LINES = 6

_MAX_SUMMARY_ITEMS = 10
_MAX_SUMMARY_NAME_LENGTH = 40
_CELL_STYLE = 'style="padding:.15em .6em;text-align:left;vertical-align:top;max-width:28em"'

# Graphviz interprets HTML entities and backslash escapes even in a quoted label.
_GRAPHVIZ_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_GRAPHVIZ_PREAMBLE = [
    "digraph tree {",
    "  graph [rankdir=LR, ordering=out];",
    '  node [shape=box, style="rounded,filled", fontname="Helvetica"];',
    '  edge [color="#777777"];',
]

# `plot_tree` raises ValueError for more than 2 * _MAX_TERMINAL_NODES - 1 nodes, the size of a
# binary tree with this many terminal nodes.
_MAX_TERMINAL_NODES = 256
_FONT_SIZE = 8
#: The height of a text line and the width of a tree level, in inches.
_LINE_HEIGHT_INCHES, _LEVEL_WIDTH_INCHES = 0.145, 2.5


def plot_importance(table: pa.Table, by: str, max_features: int, ax: Axes | None) -> Axes:
    """Plot a bar for each of the `max_features` features with the largest values in column `by`."""
    top_features = table.sort_by([(by, "descending")])[:max_features].to_pydict()
    names = [truncate_label(name, _MAX_NAME_LENGTH) for name in top_features["feature"]]
    ax = get_or_create_axes(ax, 7, 1 + 0.3 * len(names))
    ax.barh(range(len(names)), top_features[by], xerr=top_features.get("std"), color=BLUE)
    ax.set_yticks(range(len(names)), names, **get_literal_text_properties())
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlabel(
        "increase in loss when permuted" if by == "permutation" else f"fraction of total {by}"
    )
    return ax


def plot_learning_curves(
    history: Mapping[str, Mapping[str, Sequence[float]]],
    metric: str | None,
    best_round: int | None,
    ax: Axes | None,
) -> Axes:
    """Plot `metric` per round for each evaluation set.

    If `metric` is None, plot the last recorded metric, which is the early stopping metric.
    """
    if not history:
        raise ValueError("No per-round metrics were recorded. Fit a boosted model with eval_set.")
    metric_names = list(next(iter(history.values())))
    metric = metric or metric_names[-1]
    if metric not in metric_names:
        raise ValueError(
            f"metric={metric!r} was not recorded. Pass one of {metric_names}, or add the metric to "
            "eval_metric and fit again."
        )
    ax = get_or_create_axes(ax)
    for name, metrics in history.items():
        ax.plot(range(1, len(metrics[metric]) + 1), metrics[metric], label=name)
    if best_round:
        ax.axvline(best_round, color=GREY, linestyle=":", label=f"best round, {best_round}")
    ax.set(xlabel="round", ylabel=metric)
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False)
    return ax


def _format_node_label(
    ensemble: Ensemble, tree: Tree, node_info: NodeInfo, output_names: Sequence[Any] | None
) -> list[str]:
    """Return the label's lines: the branch condition, any leaf values, and the cover."""
    texts = [
        node_info.condition.describe(_MAX_LABEL_CATEGORIES) if node_info.condition else "all rows"
    ]
    if node_info.is_terminal:
        values = format_terminal_node(ensemble, tree, node_info.node_index, output_names)
        texts += [f"→ {value}" for value in values]
    texts.append(f"cover {tree.weight[node_info.node_index]:g}")
    return [line for text in texts for line in wrap_text(text, _MAX_LABEL_WIDTH, _MAX_LABEL_LINES)]


def _get_node_color(node_info: NodeInfo) -> str:
    return "#e9f5e4" if node_info.is_terminal else "#e8eef7"


def summarize_ensemble(
    ensemble: Ensemble, output_lists: Mapping[str, Sequence[Any]]
) -> dict[str, str]:
    """Return the rows of the model summary, as a mapping from heading to text.

    `output_lists` maps a heading, such as "classes", to the names that its row lists.
    """
    n_trees, n_leaves = len(ensemble.trees), sum(tree.n_leaves for tree in ensemble.trees)
    n_categorical = sum(feature.kind == "category" for feature in ensemble.features)
    summary = {
        "trees": f"{n_trees:,}, with {n_leaves:,} leaves",
        "features": f"{len(ensemble.features):,}, of which {n_categorical:,} categorical",
    }
    if (widths := {tree.width for tree in ensemble.trees}) - {1}:
        summary["trees"] += f" of {' or '.join(f'{width:,}' for width in sorted(widths))} values"
    for heading, names in output_lists.items():
        shown_names = [
            truncate_label(name, _MAX_SUMMARY_NAME_LENGTH) for name in names[:_MAX_SUMMARY_ITEMS]
        ]
        omitted_count = len(names) - len(shown_names)
        suffix = f" and {omitted_count:,} more" if omitted_count else ""
        summary[heading] = ", ".join(shown_names) + suffix
    if best_round := ensemble.metadata.get("best_iteration"):
        summary["best round"] = f"{best_round:,}, on the validation rows"
    return summary


def render_summary_html(title: str, summary: Mapping[str, str], importances: pa.Table) -> str:
    top_features = importances[:_MAX_SUMMARY_ITEMS].to_pydict()
    bars = [
        (truncate_label(name, _MAX_SUMMARY_NAME_LENGTH), _render_bar(gain, top_features["gain"][0]))
        for name, gain in zip(top_features["feature"], top_features["gain"], strict=True)
    ]
    tables = (
        _render_key_value_table([(name, escape(text)) for name, text in summary.items()]),
        _render_key_value_table([("feature", "fraction of total gain"), *bars]),
    )
    heading = f"<p><strong>{escape(title)}</strong></p>"
    return f"<div {NO_MATHJAX}>{heading}{render_side_by_side(tables)}</div>"


def _render_key_value_table(rows: Sequence[tuple[str, str]]) -> str:
    """Render (plain text header, HTML value) pairs as table rows."""
    return render_html_table(
        f"<th {_CELL_STYLE}>{escape(name)}</th><td {_CELL_STYLE}>{cell}</td>" for name, cell in rows
    )


def _render_bar(fraction: float, max_fraction: float) -> str:
    width = 120 * fraction / (max_fraction or 1)
    style = f"display:inline-block;height:.7em;width:{width:.0f}px;background:{BLUE}"
    return f'<span style="{style}"></span> {fraction:.1%}'


def to_graphviz(
    ensemble: Ensemble,
    tree_index: int = 0,
    *,
    max_depth: int | None = None,
    output_names: Sequence[Any] | None = None,
) -> str:
    """Return the DOT source of one tree, with the root at the left."""
    selected_tree, lines = get_tree(ensemble, tree_index), list(_GRAPHVIZ_PREAMBLE)
    for node_info in traverse_depth_first(ensemble, selected_tree, max_depth):
        texts = _format_node_label(ensemble, selected_tree, node_info, output_names)
        label = "\\n".join(text.translate(_GRAPHVIZ_ESCAPES) for text in texts)
        lines.append(
            f'  {node_info.node_index} [label="{label}", fillcolor="{_get_node_color(node_info)}"];'
        )
        if node_info.condition:
            lines.append(f"  {node_info.parent} -> {node_info.node_index};")
    return "\n".join([*lines, "}", ""])


def plot_tree(
    ensemble: Ensemble,
    tree_index: int,
    max_depth: int | None,
    output_names: Sequence[Any] | None,
    ax: Axes | None,
) -> Axes:
    """Plot one tree with the root at the left."""
    tree = get_tree(ensemble, tree_index)
    node_infos = list(
        itertools.islice(traverse_depth_first(ensemble, tree, max_depth), 2 * _MAX_TERMINAL_NODES)
    )
    if len(node_infos) == 2 * _MAX_TERMINAL_NODES:
        raise ValueError(
            f"The tree has more than {len(node_infos) - 1} nodes to plot at {max_depth=}. "
            "Pass a smaller max_depth."
        )
    labels = {
        node_info.node_index: _format_node_label(ensemble, tree, node_info, output_names)
        for node_info in node_infos
    }
    row_height = _LINE_HEIGHT_INCHES * (1.5 + max(map(len, labels.values())))
    n_terminal_nodes = sum(node_info.is_terminal for node_info in node_infos)
    n_levels = 1 + max(node_info.depth for node_info in node_infos)
    ax = get_or_create_axes(ax, n_levels * _LEVEL_WIDTH_INCHES, 0.2 + n_terminal_nodes * row_height)
    ax.set(xlim=(-0.5, n_levels - 0.5), ylim=(n_terminal_nodes - 0.5, -0.5))
    ax.set_axis_off()
    scale = _compute_max_scale(ax, n_levels * _LEVEL_WIDTH_INCHES, n_terminal_nodes * row_height)
    font_size = min(_FONT_SIZE, _FONT_SIZE * scale)
    y_positions = _compute_y_positions(node_infos)
    for node_info in node_infos:
        _plot_node(ax, node_info, y_positions, "\n".join(labels[node_info.node_index]), font_size)
    return ax


def _compute_max_scale(ax: Axes, width: float, height: float) -> float:
    """Return the largest scale at which `width` x `height` inches fit in the subplot of `ax`."""
    subplot_spec = ax.get_subplotspec()
    n_rows, n_columns = subplot_spec.get_gridspec().get_geometry() if subplot_spec else (1, 1)
    figure_inches = np.divide(ax.figure.bbox.size, ax.figure.dpi)
    return min(figure_inches[0] / n_columns / width, figure_inches[1] / n_rows / height)


def _compute_y_positions(node_infos: list[NodeInfo]) -> dict[int, float]:
    """Assign consecutive positions to terminal nodes, and center each split on its children."""
    terminal_nodes = (node_info.node_index for node_info in node_infos if node_info.is_terminal)
    y_positions: dict[int, float] = {node: position for position, node in enumerate(terminal_nodes)}
    child_positions: dict[int, list[float]] = defaultdict(list)
    for node_info in reversed(node_infos):
        if not node_info.is_terminal:
            positions = child_positions[node_info.node_index]
            y_positions[node_info.node_index] = (positions[0] + positions[-1]) / 2
        child_positions[node_info.parent].append(y_positions[node_info.node_index])
    return y_positions


def _plot_node(
    ax: Axes, node_info: NodeInfo, y_positions: dict[int, float], text: str, font_size: float
) -> None:
    x, y = node_info.depth, y_positions[node_info.node_index]
    if node_info.condition:
        parent_y = y_positions[node_info.parent]
        ax.plot([x - 1, x - 0.5, x - 0.5, x], [parent_y, parent_y, y, y], color=GREY, linewidth=0.8)
    box_style = {"boxstyle": "round,pad=.4", "fc": _get_node_color(node_info), "ec": GREY}
    text_properties = get_literal_text_properties()
    label = ax.text(
        x, y, text, ha="center", va="center", size=font_size, bbox=box_style, **text_properties
    )
    label.set(color="black", in_layout=False)
