"""Format benchmark results as Markdown tables and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

#: The result of `measure_variant`, or {"failure": message}.
type Measurement = dict[str, Any]
#: One cell's measurements, by variant name.
type CellResults = dict[str, list[Measurement]]

_HEADER = (
    "variant",
    "training rows",
    "seconds",
    "time ratio",
    "peak MB",
    "peak ratio",
    "growth MB",
    "test error",
    "error ratio",
    "model MB",
    "digest",
    "note",
)
LEGEND = (
    "Time is the minimum over the repeats. Memory is the maximum, child processes included. "
    "Ratios are relative to the first variant, with time per training row: 2.00 means twice as "
    "slow or as large. Equal digests mean identical predictions."
)
#: A peer is of equal quality if its test error is at most this multiple of dtrees's.
_MAX_ERROR_RATIO = 1.01
#: A cell is listed as slower if dtrees exceeds the peer's time by both of these margins.
_SLOWDOWN_FRACTION = 0.1
_SLOWDOWN_SECONDS = 0.005
_SPEEDUP_TICKS = (0.25, 1, 2, 4, 8, 16, 32, 128)


class Comparison(NamedTuple):
    """The results of dtrees and of the fastest peer in one cell."""

    title: str
    seconds: float
    peer: str
    peer_seconds: float
    #: The test error of dtrees divided by the peer's. None if the job returns no model.
    error_ratio: float | None

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def is_slower(self) -> bool:
        margin = max(_SLOWDOWN_FRACTION * self.peer_seconds, _SLOWDOWN_SECONDS)
        return self.seconds > self.peer_seconds + margin


def compare_with_peers(
    title: str, measurements: list[Measurement], peer_results: CellResults
) -> Comparison | None:
    """Compare dtrees with the fastest peer of equal quality, or else with the fastest peer.

    Return None if dtrees failed or no peer succeeded.
    """
    summary = _summarize_repeats(measurements)
    peers = {name: _summarize_repeats(repeats) for name, repeats in peer_results.items()}
    peers = {name: peer for name, peer in peers.items() if "seconds" in peer}
    if "seconds" not in summary or not peers:
        return None
    max_error = _MAX_ERROR_RATIO * summary.get("error", 1)
    _, seconds, name = min(
        (peer.get("error", 1) > max_error, peer["seconds"], name) for name, peer in peers.items()
    )
    error_ratio = summary["error"] / peers[name]["error"] if "error" in summary else None
    return Comparison(title, summary["seconds"], name, seconds, error_ratio)


def format_results(title: str, results: CellResults) -> str:
    """Return a table with one row per variant. The first variant is the baseline of the ratios."""
    summaries = {name: _summarize_repeats(repeats) for name, repeats in results.items()}
    baseline = next(iter(summaries.values()))
    rows = [_format_row(name, summary, baseline) for name, summary in summaries.items()]
    return f"### {title}\n\n{format_table([_HEADER, *rows])}"


def format_comparisons(comparisons: list[Comparison]) -> str:
    """Return a table with one row per cell, the median speed-up, and the slower cells."""
    if not comparisons:
        return ""
    rows = [("cell", "dtrees, s", "fastest peer", "peer, s", "speed-up", "error / peer's")]
    for cell in comparisons:
        times = f"{cell.seconds:.3g}", cell.peer, f"{cell.peer_seconds:.3g}", f"{cell.speedup:.2f}"
        rows.append((cell.title, *times, f"{cell.error_ratio:.3f}" if cell.error_ratio else ""))
    median = statistics.median(cell.speedup for cell in comparisons)
    rows.append((f"Median of {len(comparisons)} cells", "", "", "", f"{median:.2f}", ""))
    slower_titles = "; ".join(cell.title for cell in comparisons if cell.is_slower) or "none"
    return (
        f"### Against the fastest peer of equal quality\n\n{format_table(rows)}\n"
        f"Over {_SLOWDOWN_FRACTION:.0%} and {_SLOWDOWN_SECONDS * 1000:g} ms slower than the peer: "
        f"{slower_titles}.\n"
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns. `rows[0]` is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    lines = (" | ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return "".join(f"| {line} |\n" for line in lines)


def plot_speedups(comparisons: list[Comparison], path: Path) -> None:
    """Save a two-column bar chart to `path`, with one bar per cell in descending speed-up."""
    from matplotlib.figure import Figure  # Keeps matplotlib out of the measured processes.

    comparisons = sorted(comparisons, key=lambda cell: -cell.speedup)
    n_bars = -(-len(comparisons) // 2)
    columns = comparisons[:n_bars], comparisons[n_bars:]
    x_limits = _SPEEDUP_TICKS[0] * 0.8, _SPEEDUP_TICKS[-1] * 8
    figure = Figure(figsize=(12, 1 + 0.21 * n_bars), layout="constrained")
    for axes, cells in zip(figure.subplots(1, 2, sharex=True), columns, strict=True):
        colors = ["tab:blue" if cell.speedup >= 1 else "tab:red" for cell in cells]
        lengths = [cell.speedup - 1 for cell in cells]
        axes.barh([cell.title for cell in cells], lengths, left=1, color=colors)
        for index, cell in enumerate(cells):
            label = f" {cell.speedup:.2f} ({cell.peer})"
            axes.text(max(1, cell.speedup), index, label, fontsize=7, va="center")
        axes.set(xscale="log", ylim=(n_bars - 0.4, -0.6), xlim=x_limits)
        axes.set_xticks(_SPEEDUP_TICKS, [f"{tick:g}" for tick in _SPEEDUP_TICKS])
        axes.minorticks_off()
        axes.tick_params(labelsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Times as fast as the fastest peer of equal quality, on two cores")
    figure.savefig(path, dpi=100)


def _summarize_repeats(repeats: list[Measurement]) -> dict[str, Any]:
    """Return the fastest measurement with the maximum memory in MB, or the first failure."""
    if failures := [repeat["failure"] for repeat in repeats if "failure" in repeat]:
        return {"note": failures[0]}
    fastest = min(repeats, key=lambda repeat: repeat["seconds"])
    n_rows = fastest["config"]["n_rows"]
    summary = fastest | {"n_rows": n_rows, "seconds_per_row": fastest["seconds"] / n_rows}
    if "peak_bytes" in fastest:
        summary["peak_megabytes"] = max(repeat["peak_bytes"] for repeat in repeats) / 1e6
        summary["growth_megabytes"] = max(repeat["growth_bytes"] for repeat in repeats) / 1e6
    if len({repeat.get("digest") for repeat in repeats}) > 1:
        summary["digest"] = "varies"
    summary["note"] = "; ".join(sorted({repeat["note"] for repeat in repeats if "note" in repeat}))
    return summary


def _format_row(name: str, summary: dict[str, Any], baseline: dict[str, Any]) -> tuple[str, ...]:
    def format_value(key: str, spec: str = "") -> str:
        return format(summary[key], spec) if key in summary else ""

    def format_ratio(key: str, spec: str = ".2f") -> str:
        return (
            format(summary[key] / baseline[key], spec) if key in summary.keys() & baseline else ""
        )

    return (
        f"{name} {format_value('version')}".strip(),
        format_value("n_rows", ","),
        format_value("seconds", ".3f"),
        format_ratio("seconds_per_row"),
        format_value("peak_megabytes", ",.0f"),
        format_ratio("peak_megabytes"),
        format_value("growth_megabytes", ",.0f"),
        format_value("error", ".5f"),
        format_ratio("error", ".4f"),
        format_value("model_megabytes", ".3g"),
        format_value("digest"),
        format_value("note"),
    )
