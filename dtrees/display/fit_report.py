"""The report of a fit's time and traffic, as text and as HTML."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from dtrees.display.plots import (
    NO_MATHJAX,
    format_table,
    render_html_table,
    render_side_by_side,
    truncate_label,
)

_MAX_DISPLAYED_WORKERS = 12
_MAX_ADDRESS_WIDTH = 48
_TABLE_STYLE = "border-collapse:collapse;color:inherit"
_CELL_STYLE = "padding:.2em .6em;white-space:nowrap"
_BAR_COLOR = "rgba(66,133,244,.35)"

#: A header and rows of text, and the length of each row's bar as a fraction.
type _Table = tuple[list[list[str]], list[float]]


@dataclass(frozen=True)
class WorkerReport:
    """One worker's part of a fit.

    Attributes
    ----------
    n_threads : int
        The number of threads that the memory budget allowed.
    memory_budget : int
        The memory budget in bytes.
    compute_seconds : float
        The time spent on the worker's own rows, or on its trees divided by `n_threads`.
    wait_seconds : float
        The time spent waiting for slower workers and for transfers.
    bytes_paged_out, bytes_paged_in : int
        The bytes that the page cache wrote to disk and read from disk.
    bytes_sent : int
        The bytes sent to the scheduler and to other workers, after the input was read.
    status : {"ok", "slow", "lost"}
        Whether the worker was found to be slow, or was lost, at any time during the fit.
    """

    n_threads: int = 0
    memory_budget: int = 0
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    bytes_paged_out: int = 0
    bytes_paged_in: int = 0
    bytes_sent: int = 0
    status: str = "ok"


@dataclass(frozen=True, repr=False)
class FitReport:
    """The time and traffic of a fit, which is an estimator's `fit_report_`.

    Attributes
    ----------
    seconds : float
        The wall time of the fit.
    phase_seconds : dict of str to float
        The wall time of each phase. The values add up to `seconds`.
    n_steps : int
        The number of passes over the rows, excluding those inside a forest's tasks.
    workers : dict of str to WorkerReport
        The workers by address. A fit without a cluster has one, named ``"local"``.
    """

    seconds: float
    phase_seconds: dict[str, float]
    n_steps: int
    workers: dict[str, WorkerReport]

    @property
    def bytes_paged_out(self) -> int:
        return sum(worker.bytes_paged_out for worker in self.workers.values())

    @property
    def bytes_paged_in(self) -> int:
        return sum(worker.bytes_paged_in for worker in self.workers.values())

    @property
    def bytes_sent(self) -> int:
        return sum(worker.bytes_sent for worker in self.workers.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        total_names = ("bytes_paged_out", "bytes_paged_in", "bytes_sent")
        return asdict(self) | {name: getattr(self, name) for name in total_names}

    def __repr__(self) -> str:
        tables = (format_table(rows, str.rjust) for rows, _ in self._make_tables())
        return "\n\n".join([self._format_summary(), *tables])

    def _repr_html_(self) -> str:
        tables = render_side_by_side(_render_table(*table) for table in self._make_tables())
        return f"<div {NO_MATHJAX}><p>{escape(self._format_summary())}</p>{tables}</div>"

    def _format_summary(self) -> str:
        paging = "nothing paged"
        if self.bytes_paged_out or self.bytes_paged_in:
            sizes = map(format_bytes, (self.bytes_paged_out, self.bytes_paged_in))
            paging = "{} paged out, {} paged in".format(*sizes)
        traffic = f", {format_bytes(self.bytes_sent)} sent" if self.bytes_sent else ""
        return f"Fit in {self.seconds:,.2f} s: {self.n_steps:,} steps, {paging}{traffic}"

    def _make_tables(self) -> list[_Table]:
        fractions = [seconds / self.seconds for seconds in self.phase_seconds.values()]
        rows = [
            [phase, f"{seconds:,.2f} s", f"{fraction:.0%}"]
            for (phase, seconds), fraction in zip(
                self.phase_seconds.items(), fractions, strict=True
            )
        ]
        return [([["phase", "time", "share"], *rows], fractions), self._make_worker_table()]

    def _make_worker_table(self) -> _Table:
        """List lost and slow workers first, then those for which the others waited the longest."""
        workers = sorted(
            self.workers.items(), key=lambda item: (item[1].status == "ok", item[1].wait_seconds)
        )
        header = ["worker", "threads", "budget", "compute", "waiting", "paged out", "paged in"]
        rows, fractions = [[*header, "sent"]], []
        for address, worker in workers[:_MAX_DISPLAYED_WORKERS]:
            status = "" if worker.status == "ok" else f" ({worker.status})"
            sizes = worker.bytes_paged_out, worker.bytes_paged_in, worker.bytes_sent
            rows.append(
                [
                    truncate_label(address, _MAX_ADDRESS_WIDTH) + status,
                    str(worker.n_threads),
                    format_bytes(worker.memory_budget),
                    f"{worker.compute_seconds:,.2f} s",
                    f"{worker.wait_seconds:,.2f} s",
                    *map(format_bytes, sizes),
                ]
            )
            fractions.append(worker.compute_seconds / self.seconds)
        if (n_omitted := len(workers) - _MAX_DISPLAYED_WORKERS) > 0:
            rows.append([f"and {n_omitted:,} more", *[""] * len(header)])
            fractions.append(0.0)
        return rows, fractions


def format_bytes(n_bytes: float) -> str:
    """Format `n_bytes` with three significant digits and a decimal unit, as in "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} PB"


def _render_table(rows: list[list[str]], fractions: list[float]) -> str:
    """Return an HTML table whose first column has each row's bar as its background."""

    def render_row(tag: str, row: list[str], fraction: float) -> str:
        bar = f"linear-gradient(to right,{_BAR_COLOR} {fraction:.1%},transparent 0)"
        first_style = f"text-align:left;min-width:8em;background:{bar}"
        return "".join(
            f'<{tag} style="{_CELL_STYLE};{"text-align:right" if index else first_style}">'
            f"{escape(text)}</{tag}>"
            for index, text in enumerate(row)
        )

    body = (render_row("td", *item) for item in zip(rows[1:], fractions, strict=True))
    return render_html_table([render_row("th", rows[0], 0), *body], _TABLE_STYLE)
